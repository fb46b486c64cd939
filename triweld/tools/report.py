"""What a compiled program would launch, and how many bytes each launch moves."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from triweld.codegen_triton.host import Launch, Module
from triweld.codegen_triton.kernel import origins
from triweld.compiler import is_fallback
from triweld.fusion.nest import Nest, Place
from triweld.fusion.target import Target, find_target
from triweld.graph.evaluate import concrete
from triweld.graph.nodes import Node
from triweld.graph.ops.calls import display_name
from triweld.graph.ops.creation import constant
from triweld.graph.ops.memory import alias
from triweld.graph.passes.manager import PassRecord
from triweld.graph.sizes import variables_of
from triweld.runtime.binary import Binary, compile_for


@dataclass(frozen=True)
class LaunchReport:
    """`kind` is "library", "fallback", or a kernel's kind. `lines` are the user's."""

    name: str
    kind: str
    ops: tuple[str, ...]
    lines: tuple[str, ...]
    bytes: int


@dataclass(frozen=True)
class KernelReport(LaunchReport):
    """A launch of a "pointwise", "reduction", "matmul" or "scatter" kernel."""

    source: str = field(repr=False)
    programs: int
    config: Mapping[str, int]
    target: Target = field(repr=False)
    _launch: Launch = field(repr=False)
    _sizes: Mapping[str, int] = field(repr=False)

    def compile(self, target: str | Target | None = None) -> Binary:
        """Compile for the report's target. Another one gets the same tiles."""
        return compile_for(
            self._launch, self.target if target is None else find_target(target), self._sizes
        )


@dataclass
class Report:
    """`steps` are the launches of one run, in order; `setup` are those that run once."""

    target: Target
    steps: list[LaunchReport] = field(default_factory=list)
    setup: list[LaunchReport] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    passes: list[PassRecord] = field(default_factory=list)

    @property
    def launches(self) -> int:
        return len(self.steps)

    @property
    def bytes(self) -> int:
        """For each launch, its distinct inputs read once and its outputs written once."""
        return sum(step.bytes for step in self.steps)

    @property
    def kernels(self) -> list[KernelReport]:
        return [step for step in self.steps if isinstance(step, KernelReport)]

    @property
    def library_calls(self) -> list[str]:
        return [step.name for step in self.steps if step.kind == "library"]

    @property
    def fallbacks(self) -> list[str]:
        return [step.name for step in (*self.setup, *self.steps) if step.kind == "fallback"]

    @property
    def source(self) -> str:
        """The generated modules: their kernels, and the host functions that launch them."""
        return "\n\n".join(self.sources)

    def __str__(self) -> str:
        counts = Counter(step.kind for step in self.steps)
        kinds = ", ".join(f"{count} {kind}" for kind, count in counts.items()) or "none"
        once = f"; {len(self.setup)} more run once" if self.setup else ""
        totals = f"{self.launches} launch{'es' * (self.launches != 1)}, {self.bytes / 1e6:,.1f} MB"
        title = f"Plan for {self.target.name}: {totals} ({kinds}{once})"
        rows = [("launch", "kind", "MB", "lines", "ops")] + [
            (
                step.name,
                step.kind,
                f"{step.bytes / 1e6:,.2f}",
                _abridged(step.lines, 2),
                _abridged(step.ops, 8),
            )
            for step in self.steps
        ]
        name, kind, size, lines = (max(len(row[k]) for row in rows) for k in range(4))
        table = (
            f"  {a:{name}}  {b:{kind}}  {c:>{size}}  {d:{lines}}  {e}".rstrip()
            for a, b, c, d, e in rows
        )
        return "\n".join([title, *table])

    __repr__ = __str__


def describe(module: Module, sizes: Mapping[str, int], target: Target) -> Iterator[LaunchReport]:
    for step in module.steps:
        if isinstance(step, Launch):
            yield _describe_kernel(step, sizes, target)
        elif step.op not in (alias, constant):
            yield _describe_call(step, module, sizes)


def distinct_elements(shape: Sequence[int], strides: Sequence[int]) -> int:
    """An axis that is broadcast counts once."""
    return math.prod(size for size, stride in zip(shape, strides) if stride or not size)


def _describe_call(node: Node, module: Module, sizes: Mapping[str, int]) -> LaunchReport:
    tensors = dict.fromkeys(value for value in (*node.operands, *node.results) if not value.weak)
    moved = sum(
        distinct_elements(*concrete((v.shape, module.strides[v]), sizes)) * v.dtype.itemsize
        for v in tensors
    )
    lines = (str(node.origin.line),) if node.origin and node.origin.line else ()
    name = display_name(node)
    return LaunchReport(name, "fallback" if is_fallback(node) else "library", (name,), lines, moved)


def _describe_kernel(launch: Launch, sizes: Mapping[str, int], target: Target) -> KernelReport:
    kernel, schedule = launch.kernel, launch.kernel.schedule
    found = schedule.analysis
    accesses = [*found.loads.items(), *((value, [place]) for value, place in found.stores.items())]
    moved = 0
    for value, places in accesses:
        if not value.weak:
            whole = distinct_elements(*concrete((value.shape, schedule.strides[value]), sizes))
            moved += (
                min(whole, sum(_reach(found.nest, p, sizes) for p in places)) * value.dtype.itemsize
            )
    users = origins(schedule.body)
    return KernelReport(
        name=launch.name,
        kind=found.nest.kind,
        ops=tuple(origin.op for origin in users),
        lines=tuple(dict.fromkeys(str(origin.line) for origin in users if origin.line)),
        bytes=moved,
        source=launch.source,
        programs=concrete(kernel.programs, sizes),
        config=kernel.blocks | {name: kernel.options[name] for name in ("num_warps", "num_stages")},
        target=target,
        _launch=launch,
        _sizes=sizes,
    )


def _reach(nest: Nest, place: Place, sizes: Mapping[str, int]) -> int:
    """How many elements an access can touch, so that a slice or a gather is not charged for all."""
    names = variables_of(place.at)
    loops = names if names <= nest.extents.keys() else nest.everywhere
    return math.prod(concrete(nest.extents[name], sizes) for name in loops)


def _abridged(items: Sequence[str], most: int) -> str:
    distinct = list(dict.fromkeys(items))
    return ", ".join(distinct[:most]) + (
        f" +{len(distinct) - most}" if len(distinct) > most else ""
    )
