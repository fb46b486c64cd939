"""The speed goals, and whether a run met them. Each is a figure per row that must reach a bar."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from benchmarks.harness.contenders import (
    CUBLAS,
    EAGER,
    FLEX,
    INDUCTOR,
    INDUCTOR_TUNED,
    TRITON_LAUNCHES,
    TRIWELD,
    TRIWELD_TUNED,
    Contender,
)
from benchmarks.harness.results import Results, RowResults, ratio

Figure = Callable[[RowResults], float | None]


class Goal(NamedTuple):
    """The bar is for the geometric mean, or else for each row. `ours` fails the goal by failing.

    The figure must reach the bar, or with `at_most` must not pass it.
    """

    text: str
    rows: Sequence[RowResults]
    figure: Figure
    bar: float
    on_average: bool = False
    ours: Contender = TRIWELD
    at_most: bool = False

    def judged(self, counts: bool) -> dict[str, str]:
        figures = {row.name: x for row in self.rows if (x := self.figure(row)) is not None}
        failed = [row.name for row in self.rows if row.get(self.ours, "failed")]
        is_whole, falls_short, notes = 0 < len(figures) == len(self.rows), False, []
        if figures:
            worst = (max if self.at_most else min)(figures, key=figures.__getitem__)
            if self.on_average:
                mean = statistics.geometric_mean(figures.values())
                notes.append(f"mean {mean:.3f}")
                falls_short = is_whole and self._is_missed_by(mean)
            else:
                falls_short = self._is_missed_by(figures[worst])
            notes.append(f"{'most' if self.at_most else 'least'} {figures[worst]:.3f} ({worst})")
        notes.append(f"{len(figures)} of {len(self.rows)} rows")
        notes += [f"failed on {', '.join(failed)}"] if failed else []
        verdict = "missed" if failed or falls_short else "met" if is_whole else "unmeasured"
        subject = "geometric mean" if self.on_average else "each"
        return {
            "goal": self.text,
            "bar": f"{subject} at {'most' if self.at_most else 'least'} {self.bar:g}",
            "found": "; ".join(notes),
            "verdict": verdict if counts else "unmeasured",
        }

    def _is_missed_by(self, figure: float) -> bool:
        return figure > self.bar if self.at_most else figure < self.bar


def over_inductor(row: RowResults) -> float | None:
    """Triweld's speed over Inductor's on the device, both in their default mode."""
    return row.device_speedup(TRIWELD, INDUCTOR)


def judge(results: Results) -> list[dict[str, str]]:
    return [goal.judged(counts=not results.is_rehearsal) for goal in _goals(results)]


def _goals(results: Results) -> list[Goal]:
    def rows(*groups: str) -> list[RowResults]:
        return [row for row in results.rows if row.group in groups]

    def on_the_device(*groups: str, bar: float, mean: bool) -> Goal:
        text = f"{' and '.join(groups)}: speed of triweld over inductor, on the device"
        return Goal(text, rows(*groups), over_inductor, bar, mean)

    def speed(
        group: str, over: Contender, bar: float, mean: bool, ours: Contender = TRIWELD
    ) -> Goal:
        text = f"{group}: speed of {ours.name} over {over.name}"
        return Goal(text, rows(group), lambda row: row.speedup(ours, over), bar, mean, ours)

    def compiling(theirs: Contender, bar: float) -> Goal:
        def figure(row: RowResults) -> float | None:
            return ratio(row.compile_seconds(theirs), row.compile_seconds(TRIWELD))

        text = f"cold compile: time of {theirs.name} over {TRIWELD.name}"
        return Goal(text, rows("workloads"), figure, bar, on_average=True)

    def warm(ours: Contender) -> Goal:
        def figure(row: RowResults) -> float | None:
            start = row.get(ours, "warm")
            return start and float(not start["kernels_compiled"] and not start["timings_taken"])

        text = f"warm start: {ours.name} compiles no kernel and tunes nothing (1 if so)"
        return Goal(text, rows("workloads"), figure, 1, ours=ours)

    memory_bound = [row for row in results.rows if row.is_memory_bound]
    return [
        on_the_device("models", bar=1.15, mean=True),
        on_the_device("models", bar=0.97, mean=False),
        on_the_device("workloads", "attention", bar=1.5, mean=True),
        speed("workloads", INDUCTOR, 0.97, mean=False),
        speed("workloads", INDUCTOR_TUNED, 1, mean=True),
        speed("workloads", INDUCTOR_TUNED, 1, mean=True, ours=TRIWELD_TUNED),
        speed("workloads", EAGER, 1, mean=False),
        speed("gemm", CUBLAS, 0.95, mean=True),
        speed("skinny", CUBLAS, 0.95, mean=True),
        Goal("memory: share of the copy bandwidth", memory_bound, results.share_of_bandwidth, 0.9),
        speed("launch", TRITON_LAUNCHES, 2, mean=False),
        compiling(INDUCTOR, 1),
        compiling(INDUCTOR_TUNED, 5),
        warm(TRIWELD),
        warm(TRIWELD_TUNED),
        speed("attention", INDUCTOR, 3, mean=False),
        speed("attention", FLEX, 1, mean=False),
    ]
