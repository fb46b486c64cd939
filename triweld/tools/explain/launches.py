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
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.calls import display_name
from triweld.graph.ops.creation import constant
from triweld.graph.ops.group import body_of
from triweld.graph.ops.memory import alias
from triweld.runtime.plan import KernelCall, Plan, TorchCall
from triweld.support.errors import SourceLine
from triweld.support.tensors import distinct_elements
from triweld.tools.explain.library_work import with_arithmetic
from triweld.tools.explain.records import KernelReport, LaunchReport

INDEPENDENT = "it reads nothing from earlier launches, and sharing one would gain no time"


def describe(module: Module, plan: Plan, model: TimeModel) -> Iterator[LaunchReport]:
    """Each launch of the plan, explained by the module that it came from, at the model's sizes."""
    names: dict[Node | None, str] = {}
    calls = (step for step in plan.steps if isinstance(step, KernelCall | TorchCall))
    for step, call in zip(module.steps, calls, strict=True):
        node = step.node if isinstance(step, Launch) else step
        if node.op in (alias, constant):
            continue
        reasons = tuple(dict.fromkeys(_reasons(node, names))) or ((INDEPENDENT,) if names else ())
        if isinstance(step, Launch):
            report: LaunchReport = _describe_kernel(step, reasons + _remarks(step, module), model)
        else:
            report = _describe_call(step, reasons, module, model)
        names[node] = report.name
        yield replace(report, choice=call.choice)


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


def _remarks(launch: Launch, module: Module) -> tuple[str, ...]:
    """What the passes have said of the user's ops that a kernel holds."""
    ordinary = (each for each in launch.kernel.schedules if each.nest.kind != "attention")
    found = origins(node for each in ordinary for node in each.body)
    return tuple(dict.fromkeys(filter(None, map(module.remarks.get, found))))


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
    passed_on = (x for node in body.nodes[:-1] for x in node.results if x not in body.outputs)
    is_a_chain = launch.node.attrs["spec"].kind == "chain"
    return read.total() + written - sum(2 * model.bytes(x) for x in passed_on if is_a_chain)


def _describe_kernel(launch: Launch, reasons: tuple[str, ...], model: TimeModel) -> KernelReport:
    kernel = launch.kernel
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
        source=launch.source.module,
        programs=model.guess(kernel.programs),
        config=kernel.blocks | {name: kernel.options[name] for name in launch_options},
        target=model.target,
        _launch=launch,
        _sizes=model.hints,
    )
