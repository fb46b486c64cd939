"""A generated module as a `Plan`, in which no node or scheduler is left."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import torch

from triweld.codegen_triton.host.launch import Launch
from triweld.codegen_triton.host.module import Module, host_namer
from triweld.fusion.memory import allocation
from triweld.fusion.memory.arena import Placement, plan_arena
from triweld.fusion.schedule.donation import overwritable_operands
from triweld.graph.eager.evaluate import run_node
from triweld.graph.nodes import Literal, Node, Value
from triweld.graph.ops.calls import CALLS, Slot, display_name
from triweld.graph.ops.creation import constant
from triweld.graph.ops.generator import seed
from triweld.graph.ops.memory import alias
from triweld.graph.symbolic.expressions import Atom, Expr, Size, render, symbol
from triweld.runtime import plan
from triweld.support import torch_calls

_WRITTEN_AS_THEY_PRINT = (
    int,
    float,
    str,
    type(None),
    torch.dtype,
    torch.layout,
    torch.memory_format,
)


class _NotCode(Exception):
    """An attribute that cannot be written as Python."""


def plan_of(module: Module) -> plan.Plan:
    return _Planner(module).build()


class _Planner:
    def __init__(self, module: Module) -> None:
        self.module, self.program = module, module.program
        self.namer = host_namer(launch.name for launch in module.launches)
        self.names: dict[Value, str] = {x: self.namer.like(x.name) for x in self.program.inputs}
        self.names |= {x: self.namer.numbered("t") for node in self.program for x in node.results}
        self.names |= {x: self.namer.numbered("rings") for x in module.scratch.values()}
        self.variables: dict[str, str] = {}  # for the named sizes
        self.kernels: dict[str, tuple[int, plan.KernelSource]] = {}
        self.constants: list[torch.Tensor] = []
        self.functions: list[Any] = []
        self.following: dict[Launch | Node, Launch | Node] = dict(pairwise(module.steps))

    def build(self) -> plan.Plan:
        module, known = self.module, self.module.specialisation
        donors, is_pooled = dict[Value, list[Value]](), known.target.pools_buffers
        for launch in module.launches:
            donors |= overwritable_operands(launch.node, launch.kernel.schedules)
        steps = list(
            allocation.plan_allocations(
                self.program, module.strides, donors, is_pooled, module.scratch
            )
        )
        placed = plan_arena(steps, module.strides, known.model.guess, is_pooled)
        arena, places = (None, {}) if placed is None else self._arena(placed)
        planned = tuple(self._steps(steps, places))
        buffers = {name: self._buffer(value) for value, name in self.names.items()}
        outputs = self._listed(self.program.outputs)
        offsets = self._sizes({size for launch in module.launches for size in launch.limited})
        sizes = {
            name: plan.SizeRange(variable, *known.ranges[name], known.divisor(symbol(name)))
            for name, variable in self.variables.items()
        }
        return plan.Plan(
            key=module.key,
            target=known.target.name,
            flags=known.flags,
            sizes=sizes,
            offsets=tuple(sorted(offsets, key=str)),
            buffers=buffers,
            inputs=self._listed(self.program.inputs),
            outputs=outputs,
            kernels=tuple(source for _, source in self.kernels.values()),
            steps=planned,
            arena=arena,
            constants=tuple(self.constants),
            functions=tuple(self.functions),
            setup=None if module.setup is None else plan_of(module.setup),
            constant_inputs=tuple(k for k, x in enumerate(self.program.inputs) if x.const),
        )

    def _arena(self, placed: Placement) -> tuple[plan.Arena, dict[Value, plan.Size]]:
        """With the offset of each tensor, which is a number or one of the arena's variables."""
        levels, variables = list[Any](), {}
        for sums in placed.levels:
            pairs: Any = [(levels[k], *self._sizes([size])) for k, size in sums]
            if all(isinstance(n, int) for pair in pairs for n in pair):
                levels.append(max(map(sum, pairs), default=0))
            else:
                levels.append(self.namer.numbered("level"))
                variables[levels[-1]] = f"max({', '.join(f'{a} + {b}' for a, b in pairs)}, 0)"
        offsets = {x: levels[k] for x, k in placed.places.items()}
        return plan.Arena(levels[-1], variables, placed.most_bytes), offsets

    def _buffer(self, value: Value) -> plan.Buffer:
        shape, strides = map(self._sizes, (value.shape, self.module.strides.get(value, ())))
        is_aligned = value not in self.module.misaligned
        return plan.Buffer(value.dtype, shape, strides, value.weak, is_aligned)

    def _steps(self, steps: Iterable[allocation.Step], offsets: Any) -> Iterator[plan.Step]:
        names: Any = self.names
        work = {x.node if isinstance(x, Launch) else x: x for x in self.module.steps}
        for step in steps:
            match step:
                case allocation.Allocate(value, reused, is_temporary, donor):
                    buffers = names[value], names.get(reused), names.get(donor)
                    yield plan.Allocate(*buffers, is_temporary, offsets.get(value))
                case allocation.Rename(value, earlier):
                    yield plan.Rename(names[value], names[earlier])
                case allocation.Free(values):
                    yield plan.Free(self._listed(values))
                case _ if isinstance(launch := work.get(step), Launch):
                    yield self._kernel_call(launch)
                case _ if step in work:  # a write is not, nor a kernel with no elements
                    yield self._torch_call(step)

    def _kernel_call(self, launch: Launch) -> plan.KernelCall:
        kernel, entry = launch.kernel, (len(self.kernels), launch.source)
        self.names |= {x: self._listed([x])[0] for x in launch.tensors if isinstance(x, Literal)}
        outer = dict(zip(kernel.tensors, self._listed(launch.tensors)))
        # Only Triweld's own kernels start early: those of others may read before they wait.
        following, starts_next = self.following.get(launch), []
        if launch.is_dependent:
            starts_next = [
                int(isinstance(following, Launch) and following.may_start_beside(launch))
            ]
        steps = [] if kernel.steps is None else [kernel.steps]
        return plan.KernelCall(
            kernel=self.kernels.setdefault(repr(launch.source), entry)[0],
            programs=self._sizes([kernel.programs])[0],
            tensors=self._listed(launch.tensors),
            descriptors=tuple(
                plan.Descriptor(
                    outer[tensor], self._sizes(shape), self._sizes(strides), tuple(block)
                )
                for tensor, shape, strides, block in kernel.descriptors
            ),
            integers=self._sizes([*kernel.sizes, *kernel.streams, *starts_next, *steps]),
            estimated_seconds=launch.seconds,
            choice=self.module.choices.get(launch.node, ""),
            is_repeated=bool(steps),
        )

    def _torch_call(self, node: Node) -> plan.TorchCall:
        kind: Any = "library" if node.op.library else "fallback"
        if node.op is constant:
            kind, code = "constant", f"[constants[{len(self.constants)}]]"
            self.constants.append(node.attrs["value"])
        elif node.op is alias:
            attrs = (f"{name}={self._code(attr, node)}" for name, attr in node.attrs.items())
            kind, code = (
                "view",
                f"[torch_calls.aliased({self.names[node.operands[0]]}, {', '.join(attrs)})]",
            )
        else:
            code = self._checked_call(node)
        return plan.TorchCall(
            name=display_name(node),
            kind=kind,
            code=code,
            operands=self._listed(node.operands),
            results=self._listed(node.results),
            may_draw=node.op is seed or node.op in CALLS.values(),
            choice=self.module.choices.get(node, ""),
        )

    def _checked_call(self, node: Node) -> str:
        try:
            function, arguments, positions = self._by_name(node)
        except _NotCode:
            function, positions = f"functions[{len(self.functions)}]", range(len(node.results))
            arguments = f"[[{', '.join(self._listed(node.operands))}], sizes, device], {{}}"
            self.functions.append(functools.partial(run_node, node))
        if all(value.weak for value in node.operands):
            function = f"torch_calls.on(device, {function})"
        results = [
            (k, x.dtype, x.shape, self.module.strides[x]) for k, x in zip(positions, node.results)
        ]
        checked = self._code(results, node)
        return (
            f"torch_calls.call({display_name(node)!r}, device, {function}, {arguments}, {checked})"
        )

    def _by_name(self, node: Node) -> tuple[str, str, Iterable[int]]:
        """The function and its arguments as code, and the positions of the results that count."""
        attrs, reference = node.attrs, node.op.reference
        if node.op in CALLS.values():
            function = f"torch_calls.find_operator({attrs['target']!r})"
            args, kwargs, positions = (
                attrs["args"],
                attrs["kwargs"],
                [x[0] for x in attrs["results"]],
            )
        elif getattr(reference, "__module__", None) == torch_calls.__name__:
            function, args = (
                f"torch_calls.{reference.__name__}",
                [*map(Slot, range(len(node.operands)))],
            )
            kwargs, positions = attrs, [*range(len(node.results))]
        else:
            raise _NotCode
        return function, f"{self._code(args, node)}, {self._code(kwargs, node)}", positions

    def _code(self, attr: Any, node: Node | None = None) -> str:
        code = functools.partial(self._code, node=node)
        match attr:
            case Expr():
                return render(attr, self._variable)
            case Slot() if node is not None:
                (name,) = self._listed([node.operands[attr.position]])
                return f"torch_calls.as_complex({name})" if attr.is_complex else name
            case tuple():
                return f"({', '.join(map(code, attr))}{',' * (len(attr) == 1)})"
            case list():
                return f"[{', '.join(map(code, attr))}]"
            case dict():
                return f"{{{', '.join(f'{key!r}: {code(item)}' for key, item in attr.items())}}}"
            case float() if not math.isfinite(attr):
                return f'float("{attr}")'
            case complex():
                return f"complex({code(attr.real)}, {code(attr.imag)})"
            case torch.device():
                return f"torch.device({str(attr)!r})"
        if type(attr) not in (bool, *_WRITTEN_AS_THEY_PRINT):
            raise _NotCode
        return repr(attr)

    def _listed(self, values: Iterable[Value]) -> tuple[str, ...]:
        return tuple(
            self._code(x.number) if isinstance(x, Literal) else self.names[x] for x in values
        )

    def _sizes(self, sizes: Iterable[Size]) -> tuple[plan.Size, ...]:
        return tuple(n if isinstance(n, int) else render(n, self._variable) for n in sizes)

    def _variable(self, atom: Atom) -> str | None:
        if atom.kind == "symbol" and atom.name not in self.variables:
            self.variables[atom.name] = self.namer.like(atom.name)
        return self.variables.get(atom.name) if atom.kind == "symbol" else None
