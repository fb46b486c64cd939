"""The facts about each launch of a generated module: its ops, bytes, time and reasons."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from triweld.codegen_triton.kernel import origins
from triweld.codegen_triton.module import Launch, Module
from triweld.compiler import is_fallback
from triweld.fusion.boundaries import reason_apart
from triweld.fusion.nest import Nest
from triweld.fusion.schedule import Schedule
from triweld.fusion.target import Cpu, Target
from triweld.graph.evaluate import concrete
from triweld.graph.indexing import Index
from triweld.graph.nodes import Node
from triweld.graph.ops.calls import display_name
from triweld.graph.ops.creation import constant
from triweld.graph.ops.matmul import contracted_size
from triweld.graph.ops.memory import alias
from triweld.graph.sizes import bound, extents_of
from triweld.graph.storage import distinct_elements
from triweld.tools.report import KernelReport, LaunchReport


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
            report: LaunchReport = _describe_kernel(
                step, reasons + _notes(step, module), sizes, target
            )
        else:
            report = _describe_call(step, reasons, module, sizes)
        names[node] = report.name
        flops = _flops(step, sizes) if isinstance(step, Launch) else 0
        busy = max(report.bytes / target.bandwidth, flops / target.matrix_rate)
        choice = module.choices.get(node) or _default_choice(step)
        yield replace(report, estimated_seconds=target.launch_seconds + busy, choice=choice)


def _describe_call(
    node: Node, reasons: tuple[str, ...], module: Module, sizes: Mapping[str, int]
) -> LaunchReport:
    tensors = dict.fromkeys(value for value in (*node.operands, *node.results) if not value.weak)
    moved = sum(
        distinct_elements(*concrete((v.shape, module.strides[v]), sizes)) * v.dtype.itemsize
        for v in tensors
    )
    found = (node.line,) if node.line else ()
    name, kind = display_name(node), "fallback" if is_fallback(node) else "library"
    lines = tuple(map(str, found))
    return LaunchReport(name, kind, (name,), lines, moved, reasons, source_lines=found)


def _notes(launch: Launch, module: Module) -> tuple[str, ...]:
    ordinary = (each for each in launch.kernel.schedules if each.analysis.form is None)
    found = origins(node for each in ordinary for node in each.body)
    return tuple(dict.fromkeys(module.notes[origin] for origin in found if origin in module.notes))


def _default_choice(step: Launch | Node) -> str:
    first = step.kernel.schedules[0] if isinstance(step, Launch) else None
    return f"{first.tiles}: by the cost model" if first and first.candidates[1:] else ""


def _describe_kernel(
    launch: Launch, reasons: tuple[str, ...], sizes: Mapping[str, int], target: Target
) -> KernelReport:
    kernel = launch.kernel
    kinds = [schedule.analysis.nest.kind for schedule in kernel.schedules]
    moved = sum(_bytes_moved(schedule, sizes) for schedule in kernel.schedules)
    users = origins(node for schedule in kernel.schedules for node in schedule.body)
    source_lines = tuple(dict.fromkeys(origin.line for origin in users if origin.line))
    launch_options = () if isinstance(target, Cpu) else ("num_warps", "num_stages")
    return KernelReport(
        name=launch.name,
        kind="bundle" if kinds[1:] else kinds[0],
        ops=tuple(origin.op for origin in users),
        lines=tuple(dict.fromkeys(map(str, source_lines))),
        source_lines=source_lines,
        bytes=moved,
        reasons=reasons,
        source=launch.source,
        programs=concrete(kernel.programs, sizes),
        config=kernel.blocks | {name: kernel.options[name] for name in launch_options},
        target=target,
        _launch=launch,
    )


def _bytes_moved(schedule: Schedule, sizes: Mapping[str, int]) -> int:
    found, moved = schedule.analysis, 0
    stores = [(value, [place]) for value, place in found.stores.items()]
    for value, places in (*found.loads.items(), *stores):
        if not value.weak:
            whole = distinct_elements(*concrete((value.shape, schedule.strides[value]), sizes))
            reached = sum(_reach(found.nest, at, sizes) for at in {place.at for place in places})
            moved += min(whole, reached) * value.dtype.itemsize
    return moved


def _reach(nest: Nest, at: Index, sizes: Mapping[str, int]) -> int:
    """How many elements an access can touch, so that a slice or a gather is not charged for all."""
    extents = {name: extent for i in at for name, extent in extents_of(i).items()}
    if not extents.keys() <= {*nest.extents, "part"}:
        extents = {name: nest.extents[name] for name in nest.everywhere}
    iterations = math.prod(concrete(list(extents.values()), sizes))
    ends = [(bound(i, upper=False), bound(i, upper=True)) for i in at]
    spans = [high - low + 1 for low, high in ends if low is not None and high is not None]
    is_bounded = len(spans) == len(ends)
    return min(iterations, max(math.prod(concrete(spans, sizes)), 0)) if is_bounded else iterations


def _flops(launch: Launch, sizes: Mapping[str, int]) -> int:
    products = [node for each in launch.kernel.schedules for node in each.analysis.nest.products]
    return sum(2 * concrete(x.result.type.numel * contracted_size(x), sizes) for x in products)
