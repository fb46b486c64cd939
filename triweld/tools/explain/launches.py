"""The facts about each launch of a generated module: its ops, bytes, time and reasons."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from triweld.codegen_triton.host.launch import Launch
from triweld.codegen_triton.host.module import Module
from triweld.codegen_triton.kernels.kernel import origins
from triweld.compiler.pipeline import is_fallback
from triweld.fusion.rewrites.library_calls import cublas, cublas_seconds
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.time_model import TimeModel, Work
from triweld.graph.eager.evaluate import concrete, run_node
from triweld.graph.nodes import Node, Origin, Value
from triweld.graph.ops.calls import display_name
from triweld.graph.ops.convolution import Convolution
from triweld.graph.ops.creation import constant
from triweld.graph.ops.group import body_of
from triweld.graph.ops.memory import alias
from triweld.graph.ops.patches import Window
from triweld.support.errors import SourceLine
from triweld.support.tensors import distinct_elements
from triweld.tools.explain.library_work import with_arithmetic
from triweld.tools.explain.records import KernelReport, LaunchReport

INDEPENDENT = "it reads nothing from earlier launches, and sharing one would gain no time"


def describe(module: Module, model: TimeModel) -> Iterator[LaunchReport]:
    """At the sizes of `model`."""
    names: dict[Node | None, str] = {}
    convolutions = {origin for step in module.steps for origin in _convolutions_in(step)}
    for step in module.steps:
        node = step.node if isinstance(step, Launch) else step
        if node.op in (alias, constant):
            continue
        reasons = tuple(dict.fromkeys(_reasons(node, names))) or ((INDEPENDENT,) if names else ())
        if isinstance(step, Launch):
            report: LaunchReport = _describe_kernel(
                step, reasons + _remarks(step, module, convolutions), model
            )
        else:
            report = _describe_call(step, reasons, module, model)
        names[node] = report.name
        choices = [
            module.choices.get(node) or report.choice,
            *map(module.remarks.get, _convolutions_in(step)),
        ]
        yield replace(report, choice="; ".join(dict.fromkeys(filter(None, choices))))


def _reasons(node: Node, names: Mapping[Node | None, str]) -> Iterator[str]:
    """Why a launch is apart from each earlier one that it reads."""
    for operand in node.operands:
        view = operand.made_by(alias)
        producer = (operand if view is None else view.operands[0]).node
        if producer is None or producer not in names:
            continue
        if eager := [each for each in (node, producer) if body_of(each) is None]:
            reason = f"torch runs {display_name(eager[0])}"
        else:
            reason = _recorded_reason(node, operand) or "the program came with these groups"
        yield f"after {names[producer]}: {reason}"


def _recorded_reason(group: Node, operand: Value) -> str | None:
    """In a horizontal fusion, each kernel has its own."""
    if operand not in group.operands or (body := body_of(group)) is None:
        return None
    inner = body.inputs[group.operands.index(operand)]
    of_parts = (_recorded_reason(part, inner) for part in body)
    return (group.attrs["reasons"] or {}).get(inner.name) or next(filter(None, of_parts), None)


def _remarks(launch: Launch, module: Module, convolutions: set[Origin]) -> tuple[str, ...]:
    ordinary = (each for each in launch.kernel.schedules if each.nest.kind != "attention")
    found = (x for x in origins(n for each in ordinary for n in each.body) if x not in convolutions)
    return tuple(dict.fromkeys(filter(None, map(module.remarks.get, found))))


def _convolutions_in(step: Launch | Node) -> list[Origin]:
    """The remark on one says why it is a kernel or a library call."""
    bodies = [[step]] if isinstance(step, Node) else [each.body for each in step.kernel.schedules]
    return origins(x for body in bodies for x in body if isinstance(x.op, Window | Convolution))


def _describe_call(
    node: Node, reasons: tuple[str, ...], module: Module, model: TimeModel
) -> LaunchReport:
    layouts = {
        value: concrete((value.shape, module.strides[value]), model.hints)
        for value in (*node.operands, *node.results)
        if not value.weak
    }
    moved = sum(distinct_elements(*layouts[value]) * value.dtype.itemsize for value in layouts)
    work = Work(bytes=moved)
    if node.op.library:
        meta = {x: torch.empty_strided(*layouts[x], dtype=x.dtype, device="meta") for x in layouts}
        operands = [meta.get(value, 1) for value in node.operands]
        work = with_arithmetic(
            work, lambda: run_node(node, operands, model.hints, torch.device("meta"))
        )
    work = work._replace(dtype=node.operands[0].dtype) if node.op is cublas else work
    kind = "fallback" if is_fallback(node) else "library"
    report = torch_launch(display_name(node), node.line, kind, reasons, work, model)
    if node.op is cublas:
        return replace(report, estimated_seconds=cublas_seconds(node, module.strides, model))
    return report


def torch_launch(
    name: str,
    line: SourceLine | None,
    kind: str,
    reasons: tuple[str, ...],
    work: Work,
    model: TimeModel,
) -> LaunchReport:
    lines, is_a_gpu = (line,) if line else (), isinstance(model.target, GpuTarget)
    return LaunchReport(
        name=name,
        kind=kind,
        ops=(name,),
        lines=tuple(map(str, lines)),
        bytes=int(work.bytes),
        reasons=reasons,
        estimated_seconds=model.library_seconds(work) if is_a_gpu else model.seconds(work),
        roofline_seconds=model.roofline_seconds(work),
        source_lines=lines,
    )


def _bytes_moved(launch: Launch, model: TimeModel) -> int:
    """An input that several kernels of one launch read counts once."""
    schedules, body = launch.kernel.schedules, launch.node.attrs["body"]
    read: Counter[Value] = Counter()
    written = 0
    for node, schedule in zip(body if schedules[1:] else [launch.node], schedules):
        outer = dict(zip(schedule.body.inputs, node.operands))
        for value, size in schedule.scheduler.addresses.bytes_of_each(model).items():
            if value in outer:
                read |= Counter({outer[value]: size})
            else:
                written += size
    return read.total() + written


def _describe_kernel(launch: Launch, reasons: tuple[str, ...], model: TimeModel) -> KernelReport:
    kernel, first = launch.kernel, launch.kernel.schedules[0]
    users = origins(node for schedule in kernel.schedules for node in schedule.body)
    source_lines = tuple(dict.fromkeys(origin.line for origin in users if origin.line))
    launch_options = ("num_warps", "num_stages") if isinstance(model.target, GpuTarget) else ()
    work, moved = launch.work(model), _bytes_moved(launch, model)
    return KernelReport(
        name=launch.name,
        kind=launch.node.attrs["spec"].kind,
        ops=tuple(origin.op for origin in users),
        lines=tuple(dict.fromkeys(map(str, source_lines))),
        source_lines=source_lines,
        bytes=moved,
        reasons=reasons,
        estimated_seconds=model.seconds(work),
        roofline_seconds=model.roofline_seconds(work._replace(bytes=moved)),
        choice=f"{first.config}: by the cost model" if first.candidates[1:] else "",
        source=launch.source,
        programs=model.guess(kernel.programs),
        config=kernel.blocks | {name: kernel.options[name] for name in launch_options},
        target=model.target,
        _launch=launch,
        _sizes=model.hints,
    )
