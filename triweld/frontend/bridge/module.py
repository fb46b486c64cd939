"""`as_module`: a program as an `nn.Module`."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad

from triweld.compiler import CompiledProgram, Options
from triweld.frontend.bridge.layer import Layer
from triweld.frontend.bridge.operators import call, register
from triweld.graph.eager.arguments import input_spec
from triweld.graph.eager.interface import Interface
from triweld.graph.ops.custom_gradients import weight
from triweld.graph.ops.statistics import stop_gradient
from triweld.graph.program import Program
from triweld.runtime.setup import share_with_a_module
from triweld.support.calling.arguments import as_argument, by_name
from triweld.support.errors import TriweldError, blaming_the_caller
from triweld.support.tensors import per_tensor


class ProgramModule(nn.Module):
    """It takes the program's inputs by position or by name, and gives what the program gives.

    A parameter that the program sets, or that can have no gradient, is a buffer, unless it was an
    `nn.Parameter` of a captured model. `eval()` switches the program to inference mode.
    """

    _saves_inputs = False

    def __init__(self, program: Program, options: Options, save_inputs: bool) -> None:
        super().__init__()
        if not isinstance(program, Program):
            raise TriweldError(f"expected a Program, not {type(program).__name__}")
        self._source, self._options, self._saves_inputs = program, options, save_inputs
        self._start()
        read, updated = self._layer.interface.read, self._layer.interface.set
        if unset := read.keys() - program.parameters.keys():
            raise TriweldError(f"the parameter {min(unset)!r} has no value")
        for name, x in read.items():
            as_argument(input_spec(x), program.parameters[name])
        tensors = per_tensor(torch.as_tensor, program.parameters)
        tensors |= {x: torch.zeros(()) for x in updated.keys() - tensors.keys()}
        weights = _weights_of(self._layer.interface).items()
        trained = {id(tensors[x]): nn.Parameter(tensors[x], is_free) for x, is_free in weights}
        for name, tensor in tensors.items():
            self._register(name, trained.get(id(tensor), share_with_a_module(tensor.detach())))
        self._read, self._held = list(read), list(program.parameters)
        self._marker: torch.Tensor  # `to` converts it, and so says which dtype the user wants
        self.register_buffer("_marker", torch.empty(0, dtype=self._layer.dtype), persistent=False)

    @property
    def program(self) -> Program:
        """With the parameters as they are now, to save or export."""
        return self._source.replace(parameters=per_tensor(torch.detach, LiveParameters(self)))

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        given = by_name(self._input_names, args, kwargs)
        if missing := [name for name in self._input_names if name not in given]:
            raise TriweldError(f"no value was given for the input {missing[0]!r}")
        tensors = [self._as_tensor(k, given[name]) for k, name in enumerate(self._input_names)]
        # The backward may need a value that this call replaces.
        updated, draws = self._set[self.training], self._draws[self.training]
        tensors += [
            self._tensor(x).clone() if x in updated else self._tensor(x) for x in self._read
        ]
        if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
            hint = "b.grad differentiates a program in reverse mode, also twice"
            raise TriweldError("a module of `as_module` has no forward mode", hint=hint)
        device = tensors[-1].device if tensors else self._marker.device
        if self._is_random:
            tensors.append(
                torch.randint(2**62, (), device=device)
                if draws
                else torch.zeros((), dtype=torch.int64, device=device)
            )
        trained = [x.requires_grad and torch.is_grad_enabled() for x in tensors]
        is_cast = device.type != "meta" and torch.is_autocast_enabled(device.type)
        autocast = torch.get_autocast_dtype(device.type) if is_cast else None
        results = call(self._key, tensors, trained, self._marker.dtype, self.training, autocast)
        for name, new in zip(updated, results[self._outputs :]):
            self._update(name, new.detach())
        return results[0] if self._is_single else tuple(results[: self._outputs])

    def extra_repr(self) -> str:
        inputs = ", ".join(f"{x.name}: {x.type}" for x in self._source.inputs)
        return f"{self._source.name}({inputs})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy compiles again."""
        return vars(self) | {"_layer": None, "_source": self._source.replace(parameters={})}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start()

    def _start(self) -> None:
        """`forward` reads only plain values, which Dynamo can trace."""
        program = self._source
        self._layer = Layer(program, self._options, self._saves_inputs)
        self._key, self._is_random = register(self._layer), self._layer.is_random
        self._set = {mode: self._layer.set_in(mode) for mode in (False, True)}
        self._draws = {mode: self._layer.draws_in(mode) for mode in (False, True)}
        self._input_names = [x.name for x in program.inputs]
        self._input_dtypes = [x.dtype for x in program.inputs]
        self._outputs, self._is_single = len(program.outputs), program.single

    def _register(self, name: str, tensor: torch.Tensor) -> None:
        """A name with dots lies in submodules, so that it is the key in `state_dict`."""
        *path, last = name.split(".")
        owner: Any = self
        try:
            for part in path:
                if part not in dict(owner.named_children()):
                    owner.add_module(part, nn.Module())
                owner = getattr(owner, part)
            is_parameter = isinstance(tensor, nn.Parameter)
            (owner.register_parameter if is_parameter else owner.register_buffer)(last, tensor)
        except KeyError as error:
            message = f"a module cannot have a parameter named {name!r}: {error.args[0]}"
            raise TriweldError(message, hint="give it another name") from None

    def _owner(self, name: str) -> tuple[Any, str]:
        *path, last = name.split(".")
        owner = self
        for part in path:
            owner = getattr(owner, part)
        return owner, last

    def _tensor(self, name: str) -> torch.Tensor:
        return getattr(*self._owner(name))

    def _update(self, name: str, new: torch.Tensor) -> None:
        if name in self._read:
            self._tensor(name).detach().copy_(new)
        else:
            setattr(*self._owner(name), new)

    def _as_tensor(self, position: int, x: Any) -> torch.Tensor:
        if isinstance(x, torch.Tensor):
            return x
        if not isinstance(x, int | float):
            name = self._input_names[position]
            raise TriweldError(f"the input {name!r} needs a tensor, not {type(x).__name__}")
        is_exact = self._input_dtypes[position].is_floating_point or isinstance(x, int)
        return torch.tensor(x, dtype=self._input_dtypes[position] if is_exact else None)


class LiveParameters(MutableMapping[str, torch.Tensor]):
    """A module's tensors in the dtypes that its program reads, whatever `to` has made of them."""

    def __init__(self, module: ProgramModule) -> None:
        self._module, self._read = module, module._layer.interface.read
        self._detached: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self._module._held:
            raise KeyError(name)
        own = self._module._tensor(name)
        last, tensor = self._detached.get(name, (None, own))
        # Freezing knows a weight by its identity, so this gives the same tensor while it can.
        if last is not own or len({(x.data_ptr(), x.stride()) for x in (tensor, own)}) > 1:
            self._detached[name] = own, (tensor := share_with_a_module(own.detach()))
        return tensor.to(self._read[name].dtype) if name in self._read else tensor

    def __setitem__(self, name: str, tensor: torch.Tensor) -> None:
        self._module._update(name, tensor)

    def __delitem__(self, name: str) -> None:
        raise TriweldError(f"the parameter {name!r} belongs to a module, and cannot be removed")

    def __iter__(self) -> Iterator[str]:
        return iter(self._module._held)

    def __len__(self) -> int:
        return len(self._module._held)


def _weights_of(interface: Interface) -> dict[str, bool]:
    """The parameters that are no buffers, and whether each requires a gradient."""
    found = {}
    for name, x in interface.read.items():
        readers = interface.core.users(x)
        is_stopped = readers and all(node.op is stop_gradient for node in readers)
        if marks := [node for node in readers if node.op is weight]:
            found[name] = marks[0].attrs["requires_grad"]
        elif x.dtype.is_floating_point and name not in interface.set and not is_stopped:
            found[name] = True
    return found


@blaming_the_caller
def as_module(
    program: Program | CompiledProgram, *, save_inputs: bool = False, **options: Any
) -> ProgramModule:
    """An `nn.Module` whose forward and backward are compiled. The options are those of `compile`.

    Its parameters share their memory with the program's, until `to` converts or moves them. With
    `save_inputs`, the forward also saves the inputs that only a second derivative needs.
    """
    if isinstance(program, CompiledProgram):
        options, program = vars(program.pipeline.options) | options, program.program
    return ProgramModule(program, Options.of(options), save_inputs)
