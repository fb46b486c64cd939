"""SubGraphChecker: the whole compiler beside eager, on the same inputs."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from triweld.graph.nodes import Node
from triweld.graph.types import is_integer
from triweld.support.compat.of_torch import compiling_everything_at_once
from triweld.support.errors import TriweldError, blaming_the_caller
from triweld.tools.check.comparison import Tolerance
from triweld.tools.check.sides import Run, Subject, sides_of

WARM_UPS = 2


@dataclass(frozen=True)
class CheckResult:
    """True if the two sides agree. Otherwise `culprit` names the first step that goes wrong.

    It is also false, with no culprit, if Triweld compiled nothing.
    """

    difference: str | None = None
    culprit: str | None = None

    def __bool__(self) -> bool:
        return self.difference is None

    def __str__(self) -> str:
        if self:
            return "agrees with eager"
        blame = f"\nIt first goes wrong in {self.culprit}" if self.culprit else ""
        return f"{self.difference}{blame}"


@dataclass(frozen=True)
class Speed:
    """Median seconds for one call."""

    eager: float
    compiled: float


class SubGraphChecker:
    """Checks a program, a group, or a torch function or module.

    A program's inputs are drawn if they are not given; `ops` picks some of its ops, and a second
    program is compiled in its place. With `train`, a function's gradients are compared too.
    """

    @blaming_the_caller
    def __init__(
        self,
        subject: Subject,
        /,
        *inputs: Any,
        ops: Iterable[Node] | None = None,
        sizes: Mapping[str, int] | None = None,
        seed: int = 0,
        train: bool = False,
        rtol: float | None = None,
        atol: float | None = None,
        options: Mapping[str, Any] | None = None,
        **named_inputs: Any,
    ) -> None:
        self.tolerance = Tolerance(rtol, atol)
        chosen: dict[str, Any] = {"ops": ops, "sizes": sizes, "seed": seed, "train": train}
        self._sides = sides_of(subject, inputs, named_inputs, options=options, **chosen)

    @blaming_the_caller
    def check_result(self, rtol: float | None = None, atol: float | None = None) -> CheckResult:
        """Compare every output's shape, dtype and values, and print where they differ."""
        tolerance = Tolerance(
            self.tolerance.rtol if rtol is None else rtol,
            self.tolerance.atol if atol is None else atol,
        )
        difference = self._sides.difference(self._sides.expected(), tolerance)
        if difference is None:
            result = CheckResult(self._sides.left_to_eager())
        else:
            result = CheckResult(difference, self._sides.culprit(tolerance))
        if not result:
            print(result)
        return result

    @blaming_the_caller
    def check_speed(self, repeats: int = 10) -> Speed:
        """Time both sides, on the inputs' device and the engine that an ordinary call takes."""
        if not is_integer(repeats) or repeats < 1:
            raise TriweldError(f"repeats is a positive integer, not {repeats!r}")
        runs = self._sides.eager(), self._sides.compiled()
        with compiling_everything_at_once():
            speed = Speed(*(_median_seconds(run, repeats) for run in runs))
        if cause := self._sides.left_to_eager():
            raise TriweldError(cause)
        return speed


def _median_seconds(run: Run, repeats: int) -> float:
    times = []
    for _ in range(WARM_UPS + repeats):
        start = time.perf_counter()
        run()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[WARM_UPS:])
