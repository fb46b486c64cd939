"""A figure for each row: as a column of a table, or as a goal with a bar to reach."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from benchmarks.harness.contenders import TRIWELD, Contender
from benchmarks.harness.results import Results, RowResults

Figure = Callable[[RowResults], float | None]


class Column(NamedTuple):
    """The table ends with the geometric mean of a column that `is_ratio`."""

    name: str
    figure: Figure
    form: str = ".2f"
    is_ratio: bool = True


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


def speed_goal(
    results: Results,
    group: str,
    over: Contender,
    bar: float,
    on_average: bool = False,
    ours: Contender = TRIWELD,
) -> Goal:
    text = f"{group}: speed of {ours.name} over {over.name}"
    return Goal(text, results.of(group), speed_over(over, ours), bar, on_average, ours)


def speed_over(theirs: Contender, ours: Contender = TRIWELD, clock: str | None = None) -> Figure:
    return lambda row: row.speedup(ours, theirs, clock)
