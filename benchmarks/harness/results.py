"""What a run has measured so far, and the figures that follow from it."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.harness.contenders import EAGER, INDUCTOR, TRIWELD, Contender
from triweld.support.files import replacing

Findings = dict[str, dict[str, Any]]  # by the contender's name
SETBACKS = ("failed", "unfinished")
TROUBLES = (*SETBACKS, "skipped")
SHORTEST_COMPILE = 0.01  # a difference of two timings can come out at nothing, or less
LEAST_PEAK_BYTES = 1e6  # the resident size is too coarse to compare smaller peaks
# A loop of steps waits for the slower of a GPU and its host. Other rows go by the GPU's time.
_CLOCKS = {"workloads": "step", "attention": "step", "launch": "host"}


@dataclass
class RowResults:
    """A figure that has not been measured is None."""

    name: str
    group: str
    flops: int
    bytes: int
    trials: Findings = field(default_factory=dict)

    def get(self, contender: Contender, *path: str | int) -> Any:
        found: Any = self.trials
        try:
            for key in (contender.name, *path):
                found = found[key]
        except KeyError:
            return None
        return found

    def quartiles(self, contender: Contender, clock: str | None = None) -> list[float] | None:
        """By the group's usual clock, unless another is named. A CPU has only "wall"."""
        clocks = self.get(contender, "seconds") or {}
        return clocks.get("wall") or clocks.get(clock or _CLOCKS.get(self.group, "device"))

    def seconds(self, contender: Contender, clock: str | None = None) -> float | None:
        quartiles = self.quartiles(contender, clock)
        return quartiles and quartiles[1]

    def speedup(
        self, contender: Contender, over: Contender, clock: str | None = None
    ) -> float | None:
        return ratio(self.seconds(over, clock), self.seconds(contender, clock))

    def compile_seconds(self, contender: Contender) -> float | None:
        """The cold first call, less a first call that only traces."""
        cold, tracing = (
            self.get(contender, "cold", "seconds"),
            self.get(EAGER, "tracing", "seconds"),
        )
        return None if cold is None or tracing is None else max(cold - tracing, SHORTEST_COMPILE)

    def peak_over_inductors(
        self, ours: Contender = TRIWELD, theirs: Contender = INDUCTOR
    ) -> float | None:
        peaks = (self.get(each, "peak_bytes") for each in (ours, theirs))
        return ratio(*(None if peak is None else max(peak, LEAST_PEAK_BYTES) for peak in peaks))

    def compile_time_over_inductors(self) -> float | None:
        return ratio(self.compile_seconds(TRIWELD), self.compile_seconds(INDUCTOR))


@dataclass
class Results:
    """It has every row, chosen or not, since a goal is met only on all of its rows."""

    rows: list[RowResults]
    cuda_graphs: bool = False
    is_rehearsal: bool = False
    machine: dict[str, Any] = field(default_factory=dict)
    commands: list[str] = field(default_factory=list)
    on_cpu: bool = False

    @staticmethod
    def load(path: Path) -> Results:
        fields = json.loads(path.read_bytes())
        fields.pop("goals")
        return Results(**fields | {"rows": [RowResults(**row) for row in fields["rows"]]})

    def save(self, path: Path, goals: list[dict[str, str]]) -> None:
        with replacing(path) as draft:
            draft.write_text(json.dumps({"goals": goals} | asdict(self), indent=1), "utf-8")

    def of(self, *groups: str) -> list[RowResults]:
        return [row for row in self.rows if row.group in groups]

    def tried(self, *groups: str) -> list[RowResults]:
        return [row for row in self.of(*groups) if row.trials]


def ratio(above: float | None, below: float | None) -> float | None:
    return None if above is None or below is None else above / below
