"""Assertions for users' own tests: that Triweld computes what eager does, and what it launches."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import shlex
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from triweld.compiler import CompiledProgram
from triweld.fusion.targets.gpu import GpuTarget
from triweld.graph.program import Program
from triweld.runtime.interpreter.checking import checked, is_checked
from triweld.support.compat.of_torch import TRACE_LOG
from triweld.support.errors import TriweldError
from triweld.tools.check.comparison import Tolerance, require_amounts
from triweld.tools.check.coverage import only_fallbacks
from triweld.tools.check.shrinking import shrink
from triweld.tools.check.sides import FunctionSides, Sides, Subject, sides_of
from triweld.tools.explain.planning import explain
from triweld.tools.explain.report import Report

__all__ = ["Mismatch", "assert_matches", "assert_plan"]


class Mismatch(AssertionError):
    """A difference from eager. `script` reproduces it with the ops in `shrunk`, if it was cut."""

    difference: str
    culprit: str
    shrunk: str | None = None
    script: Path | None = None


@contextlib.contextmanager
def _without_trace_records() -> Iterator[None]:
    """Detach pytest's handlers from torch's trace log, whose records would bury a failure."""
    logger = logging.getLogger(TRACE_LOG)
    handlers = logger.handlers
    logger.handlers = [each for each in handlers if not type(each).__module__.startswith("_pytest")]
    try:
        yield
    finally:
        logger.handlers = handlers


def assert_matches(
    subject: Subject,
    /,
    *inputs: Any,
    train: bool | None = None,
    dynamic: bool = False,
    sizes: Mapping[str, int] | None = None,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
    options: Mapping[str, Any] | None = None,
    shrink_seconds: float = 60,
    **named_inputs: Any,
) -> None:
    """Compare a function, module or program with eager: outputs, what it updates, and gradients.

    Against a run in fp64, Triweld may not err much more than eager does; `rtol` and `atol` ask for
    a plain comparison instead. A failure is cut down to a few ops, in a script that reproduces it.
    CPU tensors are compared twice: in the checked mode, and then as an ordinary call runs them.
    It also fails if Triweld compiled nothing.
    """
    __tracebackhide__ = _is_a_finding
    require_amounts(shrink_seconds=shrink_seconds)
    tolerance = Tolerance(rtol, atol, against_fp64=rtol is None and atol is None)
    settings: dict[str, Any] = {"train": train, "dynamic": dynamic, "sizes": sizes, "seed": seed}
    sides = sides_of(subject, inputs, named_inputs, options=options, **settings)
    want = sides.expected()
    with _without_trace_records():
        with checked():
            _compare(sides, want, tolerance, shrink_seconds)
        if not is_checked() and _has_cpu_tensors(want):
            _compare(sides, want, tolerance, shrink_seconds)


def assert_plan(
    subject: Report | Program | CompiledProgram | Callable[..., Any],
    /,
    *inputs: Any,
    max_launches: int | None = None,
    max_bytes: float | None = None,
    max_peak_bytes: float | None = None,
    allow_fallbacks: bool | Collection[str] = False,
    no_spills: bool = False,
    **explained: Any,
) -> Report:
    """Hold a plan to some limits, and give its report. The other arguments go to `explain`.

    `allow_fallbacks` may name ops, as the report does. `no_spills` compiles every kernel for the
    target, which takes no GPU, and checks its registers and shared memory.
    """
    __tracebackhide__ = _is_a_finding
    require_amounts(max_launches=max_launches, max_bytes=max_bytes, max_peak_bytes=max_peak_bytes)
    if isinstance(subject, Report) and (inputs or explained):
        raise TriweldError("a report is already planned, so it takes no inputs or options")
    with _without_trace_records():
        report = subject if isinstance(subject, Report) else explain(subject, *inputs, **explained)
    limits = (
        (report.launches, "launches", max_launches),
        (report.bytes, "bytes moved", max_bytes),
        (report.peak_bytes, "bytes at the peak", max_peak_bytes),
    )
    faults = [
        f"{found:,} {what}, but at most {most:,} may be"
        for found, what, most in limits
        if most is not None and found > most
    ]
    if allow_fallbacks is not True:
        allowed = [allow_fallbacks] if isinstance(allow_fallbacks, str) else allow_fallbacks or ()
        refused = (name for name in dict.fromkeys(report.fallbacks) if name not in allowed)
        faults += [f"{name} falls back to eager" for name in refused]
    if cause := only_fallbacks(report.programs, report.fallbacks):
        faults += [] if report.library_calls else [cause]
    for kernel in {each.name: each for each in report.kernels}.values() if no_spills else ():
        binary, gpu = kernel.compile(), report.target
        assert isinstance(gpu, GpuTarget)  # or it would not have compiled
        if binary.spill_bytes or binary.shared_bytes > gpu.shared_bytes:
            needs = f"{binary.shared_bytes:,} of {gpu.shared_bytes:,} shared bytes"
            faults.append(f"{kernel.name} spills {binary.spill_bytes:,} bytes and needs {needs}")
    if faults:
        raise AssertionError("\n".join([*faults, "", str(report)]))
    return report


def _compare(sides: Sides, want: Mapping[str, Any], tolerance: Tolerance, seconds: float) -> None:
    __tracebackhide__ = _is_a_finding
    try:
        difference = sides.difference(want, tolerance)
    except Exception as error:
        if seconds:
            error.add_note(_shrunk(sides, tolerance, error, seconds)[0])
        raise
    if difference is not None:
        _require_repeatable(sides, want, tolerance)
        raise _mismatch(difference, sides, tolerance, seconds)
    if cause := sides.left_to_eager():
        raise AssertionError(f"{cause}\ntw.explain lists the fallbacks and the graph breaks.")


def _has_cpu_tensors(results: Mapping[str, Any]) -> bool:
    return any(isinstance(x, torch.Tensor) and x.is_cpu for x in results.values())


def _is_a_finding(raised: Any) -> bool:
    """Whether pytest should end the traceback at the user's line, as for a failed assertion."""
    return raised is not None and raised.errisinstance(AssertionError)


def _require_repeatable(sides: Sides, want: Mapping[str, Any], tolerance: Tolerance) -> None:
    """Raise if two eager runs of a function differ, since its random draws are then no fault."""
    if isinstance(sides, FunctionSides) and (
        difference := tolerance.first_difference(sides.expected(seed=1), want)
    ):
        raise TriweldError(
            f"two runs in eager differ, so there is nothing to compare with: {difference}",
            hint="turn dropout off with eval(), and pass random numbers and state in as arguments",
        )


def _mismatch(difference: str, sides: Sides, tolerance: Tolerance, seconds: float) -> Mismatch:
    culprit = sides.culprit(tolerance)
    text, shrunk, script = _shrunk(sides, tolerance, None, seconds) if seconds else ("", None, None)
    blame = f"It first goes wrong in {culprit.splitlines()[0] if shrunk else culprit}"
    error = Mismatch(f"Triweld differs from eager in {difference}\n{blame}\n{text}".rstrip())
    error.difference, error.culprit = difference, culprit
    error.shrunk, error.script = shrunk, script
    return error


def _shrunk(
    sides: Sides, tolerance: Tolerance, error: Exception | None, seconds: float
) -> tuple[str, str | None, Path | None]:
    """What to tell the user, the ops that are left, and their script."""
    try:
        found = shrink(sides, tolerance, error, seconds)
    except Exception as other:  # it must not take the place of the failure that the user has
        return f"It could not be cut down: {other!r}", None, None
    if found is None:
        return "No part of it was found that fails alone.", None, None
    case, ops = found
    where = f" ({', '.join(dict.fromkeys(case.lines))})" if case.lines else ""
    text = f"{case.ops} of {ops} ops are enough{where}:\n\n{textwrap.indent(case.source, '    ')}\n"
    parent = os.environ.get("TRIWELD_REPRODUCERS")
    test = os.environ.get("PYTEST_CURRENT_TEST", "mismatch").split("::")[-1].removesuffix(" (call)")
    name = re.sub(r"\W+", "-", test, flags=re.ASCII)[:60].strip("-")
    try:
        script = case.write(Path(parent) if parent else None, name, sides.options, tolerance)
    except OSError as refusal:
        return f"{text}Its script could not be written: {refusal}", case.source, None
    return f"{text}To reproduce it: python {shlex.quote(str(script))}", case.source, script
