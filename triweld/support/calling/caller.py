"""One whole call of a program: from what the user passes, through its core, to what they get."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triweld.support import torch_calls
from triweld.support.calling.arguments import Call, by_name, checked_call, is_array
from triweld.support.calling.as_an_op import (
    Backward,
    begin_writes,
    needing_gradients,
    run_as_an_op,
    with_history,
)
from triweld.support.calling.specs import CallSpec, OutputSpec, value_of
from triweld.support.compat.of_eager import matcher_of_any, tracer_at_work
from triweld.support.errors import TriweldError

Core = Callable[[Call], Sequence[Tensor]]
_UPDATING: weakref.WeakKeyDictionary[Any, threading.RLock] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_UPDATING.clear)  # the threads that held them are gone


class _Checked(NamedTuple):
    """A call whose tensors could go to the core as they were. Any that `matches` can too."""

    matches: Callable[..., bool]
    sizes: dict[str, int]
    device: torch.device
    requires_grad: bool


class Caller:
    """Calls the program that `spec` describes, with the tensors in `owner.parameters`.

    `device` is for a program whose inputs do not name one.
    """

    def __init__(self, spec: CallSpec, owner: Any, device: torch.device | str | None) -> None:
        self.spec, self.device, self._owner = spec, device, owner
        self._inputs = spec.inputs[: len(spec.inputs) - len(spec.read)]
        self._names = [x.name for x in self._inputs]
        self._last: _Checked | None = None

    def run(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        kept: Mapping[str, Any],
        core: Core,
        backward: Callable[[], Backward | None],
    ) -> Any:
        """Bind, check and run a call. `kept` has the values of inputs that may be left out."""
        if not self.spec.set:
            return self._run(self._given(args, kwargs, kept), core, backward)
        # Runs that set the same parameters take turns, so that none loses another's update.
        with _UPDATING.setdefault(self._owner, threading.RLock()):
            return self._run(self._given(args, kwargs, kept), core, backward)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any], kept: Mapping[str, Any]) -> Call:
        """Check a call, and run nothing."""
        return self._check(self._given(args, kwargs, kept))

    def finish(self, results: Sequence[Tensor], call: Call, as_arrays: bool = False) -> Any:
        """Set the parameters, and give what the caller gets for the core's results."""
        spec = self.spec
        if spec.set:
            self._owner.parameters.update(zip(spec.set, results[len(spec.sources) :], strict=True))
        outputs = [
            _view(x, results, call) if x.views else results[x.position] for x in spec.outputs
        ]
        if as_arrays:
            outputs = list(map(_as_array, outputs))
        return outputs[0] if spec.is_single else tuple(outputs)

    def _given(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], kept: Mapping[str, Any]
    ) -> list[Any]:
        """A value for each of the core's inputs."""
        if kwargs or len(args) != len(self._names):
            named = {**kept, **by_name(self._names, args, kwargs)}
            if len(named) < len(self._names):
                missing = (f"{x.name!r} ({x.type})" for x in self._inputs if x.name not in named)
                raise TriweldError(f"no value was given for the input {', '.join(missing)}")
            args = [named[name] for name in self._names]
        try:
            return [*args, *map(self._owner.parameters.__getitem__, self.spec.read)]
        except KeyError as error:
            hint = f"set program.parameters[{error}]"
            raise TriweldError(f"the parameter {error} has no value", hint=hint) from None

    def _run(self, given: list[Any], core: Core, backward: Callable[[], Backward | None]) -> Any:
        """Go straight to the core if the call is like the last, and has nothing for autograd."""
        last = self._last
        if (
            last is None
            or self.spec.written
            or (last.requires_grad and torch.is_grad_enabled())
            or not last.matches(*given)
            or tracer_at_work(given)
        ):
            run = functools.partial(self._run_in_full, core, backward)
            return run_as_an_op(self.spec.name, run, given)
        call = Call(given.copy(), last.sizes, last.device, given)
        return self.finish(core(call), call)

    def _run_in_full(
        self, core: Core, backward: Callable[[], Backward | None], given: Sequence[Any]
    ) -> Any:
        if (last := self._last) is not None and last.matches(*given):
            call, as_arrays = _unchecked(given, last), False
        else:
            call = self._remember(self._check(given))
            as_arrays = any(map(is_array, given[: len(self._inputs)]))
        results = self._writing(core, call) if self.spec.written else core(call)
        if not as_arrays and needing_gradients(call.given):
            results = with_history(self.spec, call.given, results, backward())
        return self.finish(results, call, as_arrays)

    def _check(self, given: Sequence[Any]) -> Call:
        return checked_call(self.spec.inputs, self.spec.conditions, given, self.device)

    def _remember(self, call: Call) -> Call:
        """Keep what the checks found, if they changed no argument.

        The core then gets the same kinds of tensors as in the calls that follow.
        """
        given = call.given
        if not given or not all(
            type(x) in (Tensor, torch.nn.Parameter)
            and not (spec.is_number or x.is_neg() or x.device != call.device)
            for spec, x in zip(self.spec.inputs, given)
        ):
            return call
        matches, requires_grad = matcher_of_any(given), any(x.requires_grad for x in given)
        self._last = last = _Checked(matches, call.sizes, call.device, requires_grad)
        return _unchecked(given, last)

    def _writing(self, core: Core, call: Call) -> Sequence[Tensor]:
        """Run, and pass on each write that went to a copy of what the caller gave."""
        for k in begin_writes(self.spec, call.given):
            call.arguments[k] = call.arguments[k].clone()
        results = core(call)
        for k in self.spec.written:
            _write_back(call.given[k], call.arguments[k])
        return results


def _unchecked(given: Sequence[Tensor], like: _Checked) -> Call:
    """The call of tensors that match a checked one's. Autograd must not record the core's ops."""
    is_recorded = like.requires_grad and torch.is_grad_enabled()
    arguments = [x.detach() if is_recorded and x.requires_grad else x for x in given]
    return Call(arguments, like.sizes, like.device, given)


def _view(output: OutputSpec, results: Sequence[Tensor], call: Call) -> Tensor:
    if not output.is_an_input:
        tensor = results[output.position]
    elif needing_gradients([given := call.given[output.position]]):
        tensor = given.to(call.device)  # so that torch gives the view its gradient
    else:
        tensor = call.arguments[output.position].detach()
    for function, attrs in output.views:
        values = {name: value_of(attr, call.sizes) for name, attr in attrs.items()}
        tensor = getattr(torch_calls, function)(tensor, **values)
    return tensor


def _write_back(given: Any, argument: Tensor) -> None:
    if not isinstance(given, Tensor):
        if given.ctypes.data != argument.data_ptr():
            given[...] = argument.cpu().numpy()
    elif given.data_ptr() != argument.data_ptr():
        given.detach().copy_(argument)


def _as_array(tensor: Tensor) -> Any:
    """The tensor for NumPy, which has no bf16; fp32 holds that exactly."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
