"""What a compiled program would launch, and how many bytes each launch moves."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from triweld.codegen_triton.host import Launch, Module
from triweld.codegen_triton.kernel import origins
from triweld.compiler import is_fallback
from triweld.fusion.boundaries import reason_apart
from triweld.fusion.nest import Nest, Place
from triweld.fusion.schedule import Schedule
from triweld.fusion.target import Target, find_target
from triweld.graph.evaluate import concrete
from triweld.graph.nodes import Node
from triweld.graph.ops.calls import display_name
from triweld.graph.ops.creation import constant
from triweld.graph.ops.memory import alias
from triweld.graph.passes.manager import PassRecord
from triweld.graph.sizes import extents_of
from triweld.runtime.binary import Binary, compile_for


@dataclass(frozen=True)
class LaunchReport:
    """`kind` is "library", "fallback", or a kernel's kind. `lines` are the user's.

    `reasons` says, for each earlier launch that it reads from, why the two are not one.
    """

    name: str
    kind: str
    ops: tuple[str, ...]
    lines: tuple[str, ...]
    bytes: int
    reasons: tuple[str, ...]


@dataclass(frozen=True)
class KernelReport(LaunchReport):
    """A launch of a "pointwise", "reduction", "matmul" or "scatter" kernel, or a "bundle"."""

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
    """`steps` are the launches of one run, in order; `setup` are those that run once.

    `peak_bytes` is the most memory that a run holds at once, beyond its inputs and parameters.
    """

    target: Target
    steps: list[LaunchReport] = field(default_factory=list)
    setup: list[LaunchReport] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    passes: list[PassRecord] = field(default_factory=list)
    peak_bytes: int = 0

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
        peak = f"peak memory {self.peak_bytes / 1e6:,.1f} MB"
        lines = [f"Plan for {self.target.name}: {totals}, {peak} ({kinds}{once})"]
        rows = [("launch", "kind", "MB", "lines", "ops"), *map(_row, self.steps)]
        name, kind, size, where = (max(len(row[k]) for row in rows) for k in range(4))
        for (a, b, c, d, e), step in zip(rows, [None, *self.steps]):
            lines.append(f"  {a:{name}}  {b:{kind}}  {c:>{size}}  {d:{where}}  {e}".rstrip())
            lines += [f"      {reason}" for reason in step.reasons] if step else []
        return "\n".join(lines)

    __repr__ = __str__


def describe(module: Module, sizes: Mapping[str, int], target: Target) -> Iterator[LaunchReport]:
    names: dict[Node, str] = {}
    for step in module.steps:
        node = step.node if isinstance(step, Launch) else step
        if node.op in (alias, constant):
            continue
        operands = (
            x.node.operands[0] if x.node and x.node.op is alias else x for x in node.operands
        )
        found = (
            f"after {names[x.node]}: {reason_apart(x, node)}" for x in operands if x.node in names
        )
        reasons = tuple(dict.fromkeys(found))
        if names and not reasons:
            reasons = (
                "it reads nothing from earlier launches, and only small kernels are bundled",
            )
        if isinstance(step, Launch):
            report: LaunchReport = _describe_kernel(step, reasons, sizes, target)
        else:
            report = _describe_call(step, reasons, module, sizes)
        names[node] = report.name
        yield report


def _row(step: LaunchReport) -> tuple[str, str, str, str, str]:
    megabytes = f"{step.bytes / 1e6:,.2f}"
    return step.name, step.kind, megabytes, _abridged(step.lines, 2), _abridged(step.ops, 8)


def distinct_elements(shape: Sequence[int], strides: Sequence[int]) -> int:
    """An axis that is broadcast counts once."""
    return math.prod(size for size, stride in zip(shape, strides) if stride or not size)


def _describe_call(
    node: Node, reasons: tuple[str, ...], module: Module, sizes: Mapping[str, int]
) -> LaunchReport:
    tensors = dict.fromkeys(value for value in (*node.operands, *node.results) if not value.weak)
    moved = sum(
        distinct_elements(*concrete((v.shape, module.strides[v]), sizes)) * v.dtype.itemsize
        for v in tensors
    )
    lines = (str(node.origin.line),) if node.origin and node.origin.line else ()
    name = display_name(node)
    return LaunchReport(
        name, "fallback" if is_fallback(node) else "library", (name,), lines, moved, reasons
    )


def _describe_kernel(
    launch: Launch, reasons: tuple[str, ...], sizes: Mapping[str, int], target: Target
) -> KernelReport:
    kernel = launch.kernel
    kinds = [schedule.analysis.nest.kind for schedule in kernel.schedules]
    moved = sum(_bytes_moved(schedule, sizes) for schedule in kernel.schedules)
    users = origins(node for schedule in kernel.schedules for node in schedule.body)
    return KernelReport(
        name=launch.name,
        kind="bundle" if kinds[1:] else kinds[0],
        ops=tuple(origin.op for origin in users),
        lines=tuple(dict.fromkeys(str(origin.line) for origin in users if origin.line)),
        bytes=moved,
        reasons=reasons,
        source=launch.source,
        programs=concrete(kernel.programs, sizes),
        config=kernel.blocks | {name: kernel.options[name] for name in ("num_warps", "num_stages")},
        target=target,
        _launch=launch,
        _sizes=sizes,
    )


def _bytes_moved(schedule: Schedule, sizes: Mapping[str, int]) -> int:
    found, moved = schedule.analysis, 0
    stores = [(value, [place]) for value, place in found.stores.items()]
    for value, places in (*found.loads.items(), *stores):
        if not value.weak:
            whole = distinct_elements(*concrete((value.shape, schedule.strides[value]), sizes))
            reached = sum(_reach(found.nest, place, sizes) for place in places)
            moved += min(whole, reached) * value.dtype.itemsize
    return moved


def _reach(nest: Nest, place: Place, sizes: Mapping[str, int]) -> int:
    """How many elements an access can touch, so that a slice or a gather is not charged for all."""
    extents = {name: extent for i in place.at for name, extent in extents_of(i).items()}
    if not extents.keys() <= {*nest.extents, "part"}:
        extents = {name: nest.extents[name] for name in nest.everywhere}
    return math.prod(concrete(list(extents.values()), sizes))


def _abridged(items: Sequence[str], most: int) -> str:
    distinct = list(dict.fromkeys(items))
    return ", ".join(distinct[:most]) + (
        f" +{len(distinct) - most}" if len(distinct) > most else ""
    )
