"""A plan's host function: straight-line Python that allocates buffers and launches kernels.

`run(arguments, sizes, device)` empties `arguments`, and drops each tensor after its last reader.
There are two calling conventions, which differ only in how they allocate and launch.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import torch

from triweld.runtime.plan import (
    IMPORTS,
    Allocate,
    Free,
    KernelCall,
    Plan,
    Rename,
    Size,
    Step,
    TorchCall,
)
from triweld.support import torch_calls
from triweld.support.formatting import printable

# The names that a plan may not give to a buffer, a size or a kernel.
RESERVED = """
    TensorDescriptor arena arena_start arguments complex constants descriptors device empty float
    functions given int is_unshared launch libdevice lone max min object run sizes stream struct
    temporary tl torch torch_calls triton
""".split()


class _Host(ABC):
    parameters = "arguments, sizes, device"

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.imports = "import struct\n\nimport torch\n"
        if plan.torch_calls:
            self.imports += f"import {torch_calls.__name__} as torch_calls\n"

    @property
    def source(self) -> str:
        return f"{self.imports}\n\n{self.function}"

    @property
    def function(self) -> str:
        plan = self.plan
        lines = [
            f"[{', '.join(plan.inputs)}] = arguments",
            "arguments.clear()",
            *(f"{x.variable} = sizes[{name!r}]" for name, x in plan.sizes.items()),
            *self._prologue(),
            *(line for step in plan.steps for line in self._statements(step)),
            f"return [{', '.join(plan.outputs)}]",
        ]
        return f"def run({self.parameters}):\n" + "".join(f"    {line}\n" for line in lines)

    @abstractmethod
    def _allocation(self, allocate: Allocate) -> list[str]: ...

    @abstractmethod
    def _launch(self, launch: KernelCall) -> str: ...

    def _prologue(self) -> list[str]:
        return []

    def _statements(self, step: Step) -> list[str]:
        match step:
            case Allocate():
                return [*self._allocation(step), *self._deletion([step.reused])]
            case Rename(buffer, earlier):
                return [f"{buffer} = {earlier}"]
            case Free(buffers):
                return self._deletion(buffers)
            case TorchCall():
                return [f"[{', '.join(step.results)}] = {step.code}  # {printable(step.name)}"]
        return [self._launch(step)]

    def _deletion(self, buffers: Iterable[str | None]) -> list[str]:
        return [f"del {names}"] if (names := ", ".join(filter(None, buffers))) else []

    def _tensor_argument(self, name: str, suffix: str) -> str:
        """A number is passed as 64 bits, since Triton would narrow a float to fp32."""
        if not (buffer := self.plan.buffers[name]).is_number:
            return name + suffix
        is_float = buffer.dtype.is_floating_point
        return f'struct.unpack("q", struct.pack("d", {name}))[0]' if is_float else f"int({name})"


class TritonHost(_Host):
    """Ordinary Triton: `kernel[grid](...)`, on tensors from `torch.empty_strided`."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        if any(launch.descriptors for launch in plan.launches):
            self.imports += "from triton.tools.tensor_descriptor import TensorDescriptor\n"

    @property
    def module(self) -> str:
        """With the kernels that it launches."""
        helpers = (helper for kernel in self.plan.kernels for helper in kernel.helpers)
        definitions = dict.fromkeys([*helpers, *(kernel.function for kernel in self.plan.kernels)])
        return "\n\n".join([self.imports + IMPORTS, *definitions, self.function])

    def _allocation(self, allocate: Allocate) -> list[str]:
        dtype, shape, strides, *_ = self.plan.buffers[allocate.buffer]
        new = f"torch.empty_strided({_tuples(shape, strides)}, dtype={dtype}, device=device)"
        return [f"{allocate.buffer} = {allocate.reused or new}"]

    def _launch(self, launch: KernelCall) -> str:
        kernel = self.plan.kernels[launch.kernel]
        names = [*launch.tensors, *(each.buffer for each in launch.descriptors)]
        tensors = list(map(self._viewed, names, (x.type for x in kernel.parameters)))
        arguments = [
            *tensors[: len(launch.tensors)],
            *(
                f"TensorDescriptor({base}, {_tuples(x.shape, x.strides)}, {list(x.block)})"
                for x, base in zip(launch.descriptors, tensors[len(launch.tensors) :])
            ),
            *map(str, launch.integers),
            *(f"{name}={value}" for name, value in {**kernel.blocks, **kernel.options}.items()),
        ]
        return f"{kernel.name}[({launch.programs},)]({', '.join(arguments)})"

    def _viewed(self, name: str, type: str) -> str:
        """A kernel may take as bytes what its target has no type for."""
        is_cast = "u8" in type and self.plan.buffers[name].dtype != torch.uint8
        return self._tensor_argument(name, ".view(torch.uint8)" * is_cast)


class DirectHost(_Host):
    """It passes addresses to `launch[k]` and `descriptors[k][j]`, and so skips Triton's dispatch.

    `given` is empty, or has a tensor for each output. It allocates with `empty`, or with
    `temporary` if only kernels see the buffer. On a CPU it may take an operand that `is_unshared`.
    """

    parameters = "arguments, sizes, device, stream, given"

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._allocations = [step for step in plan.steps if isinstance(step, Allocate)]
        self._offsets = {x.buffer: x.offset for x in self._allocations if x.offset is not None}
        self._returned = {name: k for k, name in reversed(list(enumerate(plan.outputs)))}
        self._numbers = {id(launch): k for k, launch in enumerate(plan.launches)}

    def _prologue(self) -> list[str]:
        lines = ["lone = object()"] * any(x.donor and x.offset is None for x in self._allocations)
        if self.plan.arena_bytes is not None:
            lines.append(f"arena = temporary(({self.plan.arena_bytes},), (1,), torch.uint8)")
            lines.append("arena_start = arena.data_ptr()")
        return lines

    def _deletion(self, buffers: Iterable[str | None]) -> list[str]:
        """A buffer in the arena is only an address."""
        return super()._deletion(x for x in buffers if x not in self._offsets)

    def _allocation(self, allocate: Allocate) -> list[str]:
        name, reused, donor, is_temporary, offset = allocate
        if offset is not None:
            return []
        dtype, shape, strides, *_ = self.plan.buffers[name]
        new = f"{'temporary' if is_temporary else 'empty'}({_tuples(shape, strides)}, {dtype})"
        code = new if reused is None or reused in self._offsets else reused
        if donor is not None:
            code = f"({donor} if is_unshared({donor}, lone) else {new})"
        if name in self._returned:
            code = f"given[{self._returned[name]}] if given else {code}"
        return [f"{name} = {code}"]

    def _launch(self, launch: KernelCall) -> str:
        arguments = [
            str(launch.programs),
            "stream",
            *map(self._address, launch.tensors),
            *(
                f"*descriptors[{launch.kernel}][{k}]"
                f"({self._address(x.buffer)}, {_tuples(x.shape, x.strides)})"
                for k, x in enumerate(launch.descriptors)
            ),
            *map(str, launch.integers),
        ]
        name = self.plan.kernels[launch.kernel].name
        return f"launch[{self._numbers[id(launch)]}]({', '.join(arguments)})  # {name}"

    def _address(self, name: str) -> str:
        if name in self._offsets:
            return f"arena_start + {self._offsets[name]}"
        return self._tensor_argument(name, ".data_ptr()")


def _tuples(*tuples: Sequence[Size]) -> str:
    return ", ".join(f"({', '.join(map(str, x))}{',' * (len(x) == 1)})" for x in tuples)
