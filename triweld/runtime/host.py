"""A plan's host function: straight-line Python that allocates buffers and launches kernels.

`run(arguments, sizes, device)` empties `arguments`, and drops each tensor after its last reader.
There are two calling conventions, which differ only in how they allocate and launch.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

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
from triweld.runtime.runs import Run, in_runs
from triweld.support import torch_calls
from triweld.support.formatting import printable

# The names that a plan may not give to a buffer, a size or a kernel.
RESERVED = """
    TensorDescriptor arena arena_start arguments complex constants device empty float
    functions given int is_unshared launch libdevice max min object over range run sizes step stream
    struct temporary tl torch torch_calls triton without_arena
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
            *(f"{x.variable} = sizes[{name!r}]" for name, x in plan.sizes.items()),
            *self._prologue(),
            f"[{', '.join(plan.inputs)}] = arguments",
            "arguments.clear()",
            *self._body(),
            f"return [{', '.join(plan.outputs)}]",
        ]
        return f"def run({self.parameters}):\n" + "".join(f"    {line}\n" for line in lines)

    @abstractmethod
    def _body(self) -> Iterable[str]: ...

    def _prologue(self) -> Iterable[str]:
        return []

    def _statements(self, step: Step) -> list[str]:
        """A step that neither allocates nor launches."""
        match step:
            case Rename(buffer, earlier):
                return [f"{buffer} = {earlier}"]
            case TorchCall():
                return [f"[{', '.join(step.results)}] = {step.code}  # {printable(step.name)}"]
        assert isinstance(step, Free)
        return self._deletion(step.buffers)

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

    def _body(self) -> Iterator[str]:
        for step in self.plan.steps:
            if isinstance(step, Allocate):
                dtype, shape, strides, *_ = self.plan.buffers[step.buffer]
                new = (
                    f"torch.empty_strided({_tuples(shape, strides)}, dtype={dtype}, device=device)"
                )
                yield from [f"{step.buffer} = {step.reused or new}", *self._deletion([step.reused])]
            elif isinstance(step, KernelCall):
                yield from self._launch(step)
            else:
                yield from self._statements(step)

    def _launch(self, launch: KernelCall) -> list[str]:
        if launch.is_repeated:
            *integers, steps = launch.integers
            (line,) = self._launch(launch._replace(integers=(*integers, "step"), is_repeated=False))
            return [f"for step in range({steps}):", f"    {line}"]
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
        return [f"{kernel.name}[({launch.programs},)]({', '.join(arguments)})"]

    def _viewed(self, name: str, type: str) -> str:
        """A kernel may take as bytes what its target has no type for."""
        is_cast = "u8" in type and self.plan.buffers[name].dtype != torch.uint8
        return self._tensor_argument(name, ".view(torch.uint8)" * is_cast)


def in_stream_order(module: str) -> str:
    """A `TritonHost`'s module without dependent launch, which GPUs before sm_90 lack."""
    module = re.sub(r"(?m)^( +)tl\.extra\.cuda\.gdc_\w+\(\)$", r"\1pass", module)
    return module.replace(", launch_pdl=True", "")


class DirectHost(_Host):
    """It passes the frame of each of its `runs` to `launch[k]`, and so skips Triton's dispatch.

    `given` is empty, or has a tensor for each output. It allocates with `empty`, or with
    `temporary` if only kernels see the buffer. It may take an operand that `is_unshared`.
    """

    parameters = "arguments, sizes, device, stream, given"

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        allocations = [step for step in plan.steps if isinstance(step, Allocate)]
        self._offsets = {x.buffer: x.offset for x in allocations if x.offset is not None}
        self._temporaries = {x.buffer for x in allocations if x.is_temporary}
        self._returned = {name: k for k, name in reversed(list(enumerate(plan.outputs)))}
        self._steps = [self._run(x) if isinstance(x, list) else x for x in in_runs(plan)]
        self.runs = [step for step in self._steps if isinstance(step, Run)]

    def _prologue(self) -> Iterator[str]:
        if (arena := self.plan.arena) is None:
            return
        yield from (f"{name} = {size}" for name, size in arena.levels.items())
        if arena.most_bytes is not None:
            yield f"if {arena.bytes} > {arena.most_bytes}:"
            yield f"    return without_arena()({self.parameters})"
        yield f"arena = temporary(({arena.bytes},), (1,), torch.uint8)"
        yield "arena_start = arena.data_ptr()"

    def _body(self) -> Iterator[str]:
        numbers = iter(range(len(self.runs)))
        for step in self._steps:
            if isinstance(step, Run):
                names = dict.fromkeys(self.plan.kernels[x.kernel].name for x in step.launches)
                yield f"launch[{next(numbers)}]({', '.join(step.frame)})  # {', '.join(names)}"
            elif not isinstance(step, Allocate):
                yield from self._statements(step)
            elif step.offset is None:
                yield self._allocation(step)

    def _deletion(self, buffers: Iterable[str | None]) -> list[str]:
        """A buffer in the arena is only an address."""
        return super()._deletion(x for x in buffers if x not in self._offsets)

    def _allocation(self, allocate: Allocate) -> str:
        name, reused, donor, is_temporary, _ = allocate
        dtype, shape, strides, *_ = self.plan.buffers[name]
        new = f"{'temporary' if is_temporary else 'empty'}({_tuples(shape, strides)}, {dtype})"
        code = new if reused is None or reused in self._offsets else reused
        if donor is not None:
            test = f"is_unshared({donor} := {donor}.detach())"
            asking = f"(over({donor}, {_tuples(shape, strides)}) if {test} else {new})"
            code = donor if donor in self._temporaries else asking
        if name in self._returned:
            code = f"given[{self._returned[name]}] if given else {code}"
        return f"{name} = {code}"

    def _run(self, launches: list[KernelCall]) -> Run:
        slots = {"0": 0, "stream": 1}

        def word(size: Size, plus: int = 0) -> tuple[int, int]:
            return (
                (0, size) if isinstance(size, int) else (slots.setdefault(size, len(slots)), plus)
            )

        def address(name: str) -> tuple[int, int]:
            if (offset := self._offsets.get(name)) is None:
                return word(self._tensor_argument(name, ".data_ptr()"))
            is_fixed = isinstance(offset, int)
            return word("arena_start", int(offset)) if is_fixed else word(f"arena_start + {offset}")

        def words(launch: KernelCall) -> Iterator[tuple[int, int]]:
            yield from [word(launch.programs), *map(address, launch.tensors)]
            for x in launch.descriptors:
                yield from [address(x.buffer), *map(word, (*x.shape, *x.strides))]
            yield from map(word, launch.integers)

        return Run(launches, [list(words(launch)) for launch in launches], list(slots)[1:])


def _tuples(*tuples: Sequence[Size]) -> str:
    return ", ".join(f"({', '.join(map(str, x))}{',' * (len(x) == 1)})" for x in tuples)
