"""`explain`: the plan for a program, a function or a module, made with no GPU and no run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import torch

from triweld.compiler import CompiledProgram, Options, Pipeline
from triweld.frontend.fx_nodes import example, is_library_call, name_of, origin_of, tensors_in
from triweld.frontend.fx_runner import GraphRunner
from triweld.frontend.fx_steps import Step, Stretch, TorchStep
from triweld.fusion.cost import UNKNOWN_SIZE
from triweld.fusion.target import DEFAULT_TARGET, Target, target_of
from triweld.graph.errors import TriweldError, blaming_the_caller, unknown
from triweld.graph.evaluate import concrete
from triweld.graph.indexing import dense_strides
from triweld.graph.program import Program
from triweld.runtime.executable import Executable
from triweld.tools.report import LaunchReport, Report, describe, distinct_elements
from triweld.tools.tracing import at_example_sizes, trace


@blaming_the_caller
def explain(
    subject: Program | CompiledProgram | Callable[..., Any],
    /,
    *inputs: Any,
    train: bool = False,
    target: str | Target | None = None,
    dynamic: bool = False,
    sizes: Mapping[str, int] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Report:
    """Plan `subject` for `target`: by default this machine's GPU, or an H100 if it has none.

    A function or module needs `inputs` (and `kwargs`), for which meta tensors will do; `train` adds
    its backward. A program needs none: `sizes` gives its named sizes, which are otherwise 256.
    """
    if isinstance(subject, CompiledProgram):
        options = vars(subject.pipeline.options) | options
        subject = subject.program
    if isinstance(subject, Program):
        named = {x.name for x in subject.inputs} - {field.name for field in fields(Options)}
        kwargs = {**(kwargs or {}), **{name: options.pop(name) for name in named & options.keys()}}
    own_gpu = (
        target_of(torch.device("cuda", torch.cuda.current_device()))
        if torch.cuda.is_available()
        else None
    )
    options["target"] = target or options.get("target") or own_gpu or DEFAULT_TARGET
    pipeline = Pipeline(Options.of(options), keep_records=True)
    report = Report(pipeline.options.target_for(torch.device("meta")), passes=pipeline.records)
    if isinstance(subject, Program):
        if train:
            raise TriweldError(
                "a program's backward is part of it", hint="add it with builder.grad"
            )
        _explain_program(
            CompiledProgram(subject, pipeline), inputs, kwargs or {}, sizes or {}, report
        )
    else:
        for runner in trace(subject, inputs, kwargs or {}, pipeline, train, dynamic):
            for step in runner.steps:
                report.steps += _explain_step(step, runner, report)
    return report


def _explain_program(
    compiled: CompiledProgram,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    given: Mapping[str, int],
    report: Report,
) -> None:
    symbols = compiled.program.symbols
    for name in given.keys() - symbols:
        raise unknown("size", name, symbols)
    sizes, strides = dict.fromkeys(sorted(symbols), UNKNOWN_SIZE) | dict(given), {}
    if args or kwargs:
        call = compiled.interface.bind(args, kwargs, {})
        inputs = zip(compiled.interface.core.inputs, call.arguments)
        sizes, strides = call.sizes, {v: x.stride() for v, x in inputs if not (v.weak or v.const)}
    for executable, steps in zip(
        compiled.executables(sizes, torch.device("meta")), (report.setup, report.steps)
    ):
        if executable.program.outputs or executable.program.nodes:
            layouts = [
                strides.get(v) or concrete(dense_strides(v.shape), sizes)
                for v in executable.program.inputs
            ]
            steps += _plan(executable, layouts, sizes, report)


def _explain_step(step: Step, runner: GraphRunner, report: Report) -> list[LaunchReport]:
    if isinstance(step, Stretch):
        sizes = {name: runner.symbols.hints[name] for name in step.executable.program.symbols}
        strides = [
            () if value.weak else [at_example_sizes(n) for n in example(node).stride()]
            for value, node in zip(step.executable.program.inputs, step.operands, strict=True)
        ]
        return _plan(step.executable, strides, sizes, report)
    if not (isinstance(step, TorchStep) and step.is_launch):
        return []
    (node,) = step.results
    tensors = tensors_in([example(x) for x in (*step.operands, node)])
    moved = sum(
        distinct_elements(*at_example_sizes((tuple(x.shape), x.stride()))) * x.dtype.itemsize
        for x in tensors
        if x.layout == torch.strided
    )
    line, name = origin_of(node).line, name_of(node)
    kind = "library" if is_library_call(node) else "fallback"
    return [LaunchReport(name, kind, (name,), (str(line),) if line else (), moved)]


def _plan(
    executable: Executable,
    strides: Sequence[Sequence[int]],
    sizes: Mapping[str, int],
    report: Report,
) -> list[LaunchReport]:
    module, sizes = executable.plan(strides, sizes, report.target)
    report.sources.append(module.source)
    return list(describe(module, sizes, report.target))
