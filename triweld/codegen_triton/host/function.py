"""The host function: straight-line Python that allocates buffers and launches kernels.

`run(arguments, sizes, device)` empties `arguments`, and drops each tensor after its last reader.
Whoever loads it binds `eager`, the list of the ops that torch runs. There are two calling
conventions, which differ only in how they allocate and launch.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence

import torch

from triweld.codegen_triton.emit.helpers import HELPERS
from triweld.codegen_triton.host.launch import Launch
from triweld.fusion.memory.allocation import Allocate, Free, Rename, Step, plan_allocations
from triweld.fusion.memory.arena import outside_of, plan_arena
from triweld.fusion.schedule.donation import overwritable_operands
from triweld.fusion.targets.cpu import CpuTarget
from triweld.graph.nodes import Literal, Node, Value
from triweld.graph.ops.calls import display_name
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import Atom, Expr, Size, render
from triweld.graph.symbolic.indexing import Shape
from triweld.graph.types import QUARTER_FLOATS
from triweld.support.formatting import printable
from triweld.support.names import Namer

RESERVED = [
    *"TensorDescriptor arguments descriptors device eager empty float given int launch".split(),
    *"is_unshared libdevice lone max min object run sizes stream struct temporary".split(),
    *"arena arena_start tl torch triton".split(),
    *HELPERS,
]


class _Host(ABC):
    parameters = "arguments, sizes, device"

    def __init__(
        self, program: Program, steps: Sequence[Launch | Node], strides: Mapping[Value, Shape]
    ) -> None:
        self.program, self.strides = program, strides
        self.launches = {x.node: x for x in steps if isinstance(x, Launch)}
        # Launches and eager steps are each numbered in order.
        self.numbers = {node: k for k, node in enumerate(self.launches)}
        self.numbers |= {x: k for k, x in enumerate(x for x in steps if isinstance(x, Node))}
        self.namer = Namer([*RESERVED, *(launch.name for launch in self.launches.values())])
        self.names: dict[Value, str] = {x: self.namer.like(x.name) for x in program.inputs}
        self.names |= {x: self.namer.numbered("t") for node in program for x in node.results}
        self.size_names: dict[str, str] = {}
        self.returned = {value: k for k, value in reversed(list(enumerate(program.outputs)))}
        self.imports = "import struct\n\nimport torch\n"
        self.function = self._function()

    @property
    def source(self) -> str:
        return f"{self.imports}\n\n{self.function}"

    @abstractmethod
    def _allocation(self, allocate: Allocate) -> str: ...

    @abstractmethod
    def _launch(self, launch: Launch) -> str: ...

    def _overwritable(self) -> dict[Node, list[Value]]:
        return {}

    def _function(self) -> str:
        targets = (launch.specialisation.target for launch in self.launches.values())
        uses_a_pool = any(isinstance(target, CpuTarget) for target in targets)
        plan = plan_allocations(self.program, self.strides, uses_a_pool, self._overwritable())
        statements = self._body(list(plan))
        lines = [
            f"[{self._listed(self.program.inputs)}] = arguments",
            "arguments.clear()",
            *(f"{name} = sizes[{symbol!r}]" for symbol, name in self.size_names.items()),
            *["lone = object()"] * any("is_unshared(" in line for line in statements),
            *statements,
            f"return [{self._listed(self.program.outputs)}]",
        ]
        return f"def run({self.parameters}):\n" + "".join(f"    {line}\n" for line in lines)

    def _body(self, plan: list[Step]) -> list[str]:
        return [line for step in plan for line in self._statements(step)]

    def _statements(self, step: Step) -> list[str]:
        match step:
            case Allocate(value, reused):
                freed = [] if reused is None else [f"del {self.names[reused]}"]
                return [f"{self.names[value]} = {self._allocation(step)}", *freed]
            case Rename(value, earlier):
                return [f"{self.names[value]} = {self.names[earlier]}"]
            case Free(values):
                return [f"del {self._listed(values)}"]
        if step in self.launches:
            return [self._launch(self.launches[step])]
        if step not in self.numbers:  # a kernel with no elements
            return []
        call = f"eager[{self.numbers[step]}]([{self._listed(step.operands)}], sizes, device)"
        return [f"[{self._listed(step.results)}] = {call}  # {printable(display_name(step))}"]

    def _tensor_argument(self, value: Value, suffix: str = "") -> str:
        """A number is passed as 64 bits, since Triton would narrow a float to fp32."""
        text = self._listed([value])
        if not value.weak:
            return text + suffix
        is_float = value.dtype.is_floating_point
        return f'struct.unpack("q", struct.pack("d", {text}))[0]' if is_float else f"int({text})"

    def _descriptors(self, launch: Launch) -> list[tuple[str, str, list[int]]]:
        """For each, the name of its tensor, its shape and strides, and its block."""
        outer = dict(zip(launch.kernel.tensors, launch.tensors))
        return [
            (self.names[outer[tensor]], self._layout(shape, strides), list(block))
            for tensor, shape, strides, block in launch.kernel.descriptors
        ]

    def _integer_arguments(self, launch: Launch) -> list[str]:
        return [*map(self._size, launch.kernel.sizes), *map(str, launch.kernel.streams)]

    def _listed(self, values: Sequence[Value]) -> str:
        return ", ".join(
            self._number(value.number) if isinstance(value, Literal) else self.names[value]
            for value in values
        )

    def _number(self, number: float | Expr) -> str:
        if isinstance(number, Expr):
            return self._size(number)
        return f'float("{number}")' if isinstance(number, float) else repr(number)

    def _layout(self, *tuples: Shape) -> str:
        items = ([*map(self._size, sizes)] for sizes in tuples)
        return ", ".join(f"({x[0]},)" if len(x) == 1 else f"({', '.join(x)})" for x in items)

    def _size(self, size: Size) -> str:
        return render(size, self._symbol_name)

    def _symbol_name(self, atom: Atom) -> str | None:
        if atom.kind == "symbol" and atom.name not in self.size_names:
            self.size_names[atom.name] = self.namer.like(atom.name)
        return self.size_names.get(atom.name) if atom.kind == "symbol" else None


class TritonHost(_Host):
    """Ordinary Triton: `kernel[grid](...)`, on tensors from `torch.empty_strided`."""

    def _allocation(self, allocate: Allocate) -> str:
        value, reused, *_ = allocate
        if reused is not None:
            return self.names[reused]
        layout = self._layout(value.shape, self.strides[value])
        return f"torch.empty_strided({layout}, dtype={value.dtype}, device=device)"

    def _launch(self, launch: Launch) -> str:
        kernel, programs = launch.kernel, self._size(launch.kernel.programs)
        if kernel.descriptors and "TensorDescriptor" not in self.imports:
            self.imports += "from triton.tools.tensor_descriptor import TensorDescriptor\n"
        as_bytes = () if launch.specialisation.gpu_with_fp8 else QUARTER_FLOATS
        views = (".view(torch.uint8)" * (x.tensor.dtype == torch.bool) for x in kernel.descriptors)
        arguments = [
            *(
                self._tensor_argument(x, ".view(torch.uint8)" * (x.dtype in as_bytes))
                for x in launch.tensors
            ),
            *(
                f"TensorDescriptor({x}{view}, {layout}, {block})"
                for (x, layout, block), view in zip(self._descriptors(launch), views)
            ),
            *self._integer_arguments(launch),
            *(f"{name}={value}" for name, value in (kernel.blocks | kernel.options).items()),
        ]
        return f"{launch.name}[({programs},)]({', '.join(arguments)})"


class DirectHost(_Host):
    """It passes addresses to `launch[i]` and `descriptors[i][j]`, and so skips Triton's dispatch.

    `given` is empty, or has a tensor for each output. It allocates with `empty`, or with
    `temporary` if only kernels see the buffer. On a CPU it may take an operand that `is_unshared`.
    """

    parameters = "arguments, sizes, device, stream, given"
    placed: Collection[Value] = ()

    def _body(self, plan: list[Step]) -> list[str]:
        """A value in the arena is only an address."""
        if (arena := plan_arena(plan, self.strides)) is None:
            return super()._body(plan)
        self.placed = arena.offsets.keys()
        self.names |= {x: f"arena_start + {offset}" for x, offset in arena.offsets.items()}
        lines = [f"arena = temporary(({arena.size},), (1,), torch.uint8)"]
        return [*lines, "arena_start = arena.data_ptr()", *super()._body(outside_of(arena, plan))]

    def _overwritable(self) -> dict[Node, list[Value]]:
        launches = self.launches.items()
        return {node: overwritable_operands(node, x.kernel.schedules) for node, x in launches}

    def _allocation(self, allocate: Allocate) -> str:
        value, reused, is_temporary, donor = allocate
        layout = self._layout(value.shape, self.strides[value])
        new = f"{'temporary' if is_temporary else 'empty'}({layout}, {value.dtype})"
        code = new if reused is None else self.names[reused]
        if donor is not None:
            code = f"({self.names[donor]} if is_unshared({self.names[donor]}, lone) else {new})"
        return (
            f"given[{self.returned[value]}] if given else {code}"
            if value in self.returned
            else code
        )

    def _launch(self, launch: Launch) -> str:
        number, descriptors = self.numbers[launch.node], enumerate(self._descriptors(launch))
        arguments = [
            self._size(launch.kernel.programs),
            "stream",
            *(
                self._tensor_argument(x, ".data_ptr()" * (x not in self.placed))
                for x in launch.tensors
            ),
            *(
                f"*descriptors[{number}][{k}]({x}.data_ptr(), {layout})"
                for k, (x, layout, _) in descriptors
            ),
            *self._integer_arguments(launch),
        ]
        return f"launch[{number}]({', '.join(arguments)})  # {launch.name}"
