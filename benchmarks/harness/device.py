"""What the harness needs to know of a device. `benchmarks.devices` has one for each kind."""

import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
import triton

import triweld as tw
from benchmarks.harness import steps
from benchmarks.harness.contenders import Contender
from benchmarks.harness.results import Findings, Results
from benchmarks.harness.rows import Row
from benchmarks.harness.steps import Run, Step
from benchmarks.harness.turns import Turns
from benchmarks.reporting.goals import Column, Goal
from benchmarks.workloads import gpu
from benchmarks.workloads.gpu import Workload

Runs = Mapping[str, Run]  # by the contender's name
# It gives the relative error, or raises `WrongValues`. Its last argument is `Timer.settle`.
Check = Callable[[Step, Run, Workload, Callable[[Run], None]], float]


class Group(NamedTuple):
    """Rows that have the same contenders, and share a table."""

    title: str
    contenders: tuple[Contender, ...]
    check: Check = steps.check
    is_whole: bool = False  # not bare kernels: compiling is timed, and CUDA graphs apply
    copies_inputs: bool = False  # each contender runs on its own copy of the workload
    is_dynamic: bool = False  # it is compiled for symbolic sizes


class Timer(ABC):
    """How a device is measured. A rehearsal takes the same steps on a CPU, at small sizes."""

    # Whether a row's contenders are timed in turns in one process, which has the machine to itself.
    alternates: ClassVar[bool]

    def __init__(self, is_rehearsal: bool) -> None:
        self.is_rehearsal = is_rehearsal
        self.size: gpu.Resize = gpu.small if is_rehearsal else int

    @abstractmethod
    def environment(self, runs_inductor: bool) -> dict[str, str]:
        """The variables that its worker processes start with."""

    @abstractmethod
    def describe(self, runs_inductor: bool, turns: Turns) -> Iterator[dict[str, Any]]:
        """The first job of a run: the device's "name", "versions" and "free_bytes"."""

    @abstractmethod
    def build(self, row: Row, measures_peak: bool) -> Workload:
        """The row's workload on the device, with torch's libraries started."""

    @abstractmethod
    def compiling(self, caches: Path | None, turns: Turns) -> AbstractContextManager[dict]:
        """Wrap a first call. Its dict then has "kernels_compiled", and any other counts."""

    @abstractmethod
    def peak_meter(self, step: Step) -> Callable[[Run], int]:
        """Made before `step` is compiled, it gives the most bytes that a call adds."""

    @abstractmethod
    def time(
        self, row: Row, workload: Workload, prepare: Callable[[], Runs], turns: Turns
    ) -> Iterator[Findings]:
        """The contenders' "seconds". `prepare` compiles them, and gives those that are right."""

    def steady(self, step: Step, cuda_graphs: bool) -> Run:
        """How to call a step again and again."""
        return step

    def settle(self, run: Callable[[], object]) -> None:
        """Reach the steady state."""
        run()

    def wait(self) -> None:  # noqa: B027
        """Wait for the work that is queued on the device."""

    def release(self) -> None:  # noqa: B027
        """Wait, and leave the memory that is not in use to other processes."""


class Device(NamedTuple):
    """A kind of device. `columns` gives each group's own figures, to show beside the times."""

    name: str
    rows: Callable[[], list[Row]]
    groups: Mapping[str, Group]
    timer: type[Timer]
    goals: Callable[[Results], list[Goal]]
    columns: Callable[[Results], Mapping[str, list[Column]]]

    def contenders(self) -> dict[str, Contender]:
        return {each.name: each for group in self.groups.values() for each in group.contenders}

    def judge(self, results: Results) -> list[dict[str, str]]:
        return [goal.judged(counts=not results.is_rehearsal) for goal in self.goals(results)]


def versions() -> str:
    return (
        f"Triweld {tw.__version__}, torch {torch.__version__}, "
        f"Triton {triton.__version__}, Python {platform.python_version()}"
    )
