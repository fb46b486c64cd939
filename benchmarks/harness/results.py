"""What a run has measured so far, and the figures that follow from it."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.harness.contenders import EAGER, TRIWELD, Contender
from triweld.support.files import replacing

SHORTEST_COMPILE = 0.01  # a difference of two timings can come out at nothing, or less
# A loop of steps waits for the slower of host and device. Bare rows are about one of them.
_CLOCKS = {"models": "step", "workloads": "step", "attention": "step", "launch": "host"}


@dataclass
class RowResults:
    """A figure that has not been measured is None. `trials` go by the contender's name."""

    name: str
    group: str
    flops: int
    bytes: int
    trials: dict[str, dict[str, Any]] = field(default_factory=dict)

    def get(self, contender: Contender, *path: str | int) -> Any:
        found: Any = self.trials
        try:
            for key in (contender.name, *path):
                found = found[key]
        except KeyError:
            return None
        return found

    def quartiles(self, contender: Contender) -> list[float] | None:
        """A CPU has the one clock, "wall"."""
        clocks = self.get(contender, "seconds") or {}
        return clocks.get("wall") or clocks.get(_CLOCKS.get(self.group, "device"))

    def seconds(self, contender: Contender) -> float | None:
        quartiles = self.quartiles(contender)
        return quartiles and quartiles[1]

    def speedup(self, contender: Contender, over: Contender) -> float | None:
        return ratio(self.seconds(over), self.seconds(contender))

    def device_seconds(self, contender: Contender) -> float | None:
        return self.get(contender, "seconds", "device", 1)

    def device_speedup(self, contender: Contender, over: Contender) -> float | None:
        return ratio(self.device_seconds(over), self.device_seconds(contender))

    def compile_seconds(self, contender: Contender) -> float | None:
        """The cold first call, less a first call that only traces."""
        cold, tracing = (
            self.get(contender, "cold", "seconds"),
            self.get(EAGER, "tracing", "seconds"),
        )
        return None if cold is None or tracing is None else max(cold - tracing, SHORTEST_COMPILE)

    @property
    def is_memory_bound(self) -> bool:
        return self.group in ("workloads", "memory") and not self.flops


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

    def tried(self, *groups: str) -> list[RowResults]:
        return [row for row in self.rows if row.group in groups and row.trials]

    def floor(self, row: RowResults) -> tuple[float, str]:
        """The roofline: the least seconds that the ceilings allow, and which of them decides."""
        return max(
            (row.bytes / self.machine["bytes_per_second"], "memory"),
            (row.flops / self.machine["flops_per_second"], "arithmetic"),
        )

    def share_of_bandwidth(self, row: RowResults) -> float | None:
        """Of Triweld's kernels. A workload's launches move more than the floor's bytes."""
        moved = row.get(TRIWELD, "planned_bytes") or row.bytes
        rate = ratio(moved, row.device_seconds(TRIWELD))
        return ratio(rate, self.machine.get("bytes_per_second"))


def ratio(above: float | None, below: float | None) -> float | None:
    return None if above is None or below is None else above / below
