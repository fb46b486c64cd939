"""A run's results as one picture, with a panel for each kind of figure that it has."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.harness import contenders
from benchmarks.harness.contenders import (
    CONTENDERS,
    CUBLAS,
    EAGER,
    INDUCTOR,
    TRIWELD,
    TRIWELD_TUNED,
    Contender,
)
from benchmarks.harness.results import Results, RowResults
from benchmarks.harness.trials import WHOLE_GROUPS

INCHES_PER_BAR = 0.09


class Panel(NamedTuple):
    """`mark` is where a dashed line goes."""

    title: str
    rows: Sequence[RowResults]
    contenders: Sequence[Contender]
    figure: Callable[[RowResults, Contender], float | None]
    mark: float | None = None

    def filled(self) -> "Panel":
        """Without the rows and contenders that have no figure."""
        rows = [row for row in self.rows if any(self.figure(row, c) for c in self.contenders)]
        present = [c for c in self.contenders if any(self.figure(row, c) for row in rows)]
        return self._replace(rows=rows, contenders=present)


def draw(results: Results, path: Path) -> None:
    panels = [
        Panel(
            "Whole models: speed over Inductor on the device",
            results.tried("models"),
            (EAGER, TRIWELD),
            lambda row, contender: row.device_speedup(contender, INDUCTOR),
            1,
        ),
        *(
            Panel(
                f"{group.capitalize()}: speed over eager",
                results.tried(group),
                CONTENDERS[group][1:],
                lambda row, contender: row.speedup(contender, EAGER),
                1,
            )
            for group in ("workloads", "attention")
        ),
        Panel(
            "Cold compile in seconds, tracing aside",
            results.tried(*WHOLE_GROUPS),
            CONTENDERS["workloads"][1:],
            RowResults.compile_seconds,
        ),
        Panel(
            "Bare GEMMs: speed over cuBLAS",
            results.tried("gemm", "skinny"),
            (TRIWELD, TRIWELD_TUNED),
            lambda row, contender: row.speedup(contender, CUBLAS),
            1,
        ),
        Panel(
            "Memory-bound rows: share of the copy bandwidth",
            [row for row in results.rows if row.is_memory_bound],
            (TRIWELD,),
            lambda row, contender: results.share_of_bandwidth(row),
            1,
        ),
    ]
    panels = [panel for panel in map(Panel.filled, panels) if panel.rows]
    heights = [0.7 + INCHES_PER_BAR * len(p.rows) * (len(p.contenders) + 1) for p in panels]
    figure = Figure(figsize=(10, 0.6 + sum(heights)), layout="constrained")
    figure.suptitle(f"{results.machine['name']}\n{results.machine['versions']}", fontsize=10)
    if panels:
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
        for axes, panel in zip(grid.flat, panels):
            _draw_panel(axes, panel)
    figure.savefig(path, dpi=110)


def _draw_panel(axes: Axes, panel: Panel) -> None:
    count = len(panel.contenders)
    for k, contender in enumerate(panel.contenders):
        axes.barh(
            [line * (count + 1) + k for line in range(len(panel.rows))],
            [panel.figure(row, contender) or 0 for row in panel.rows],
            height=1,
            label=contender.name,
            color=f"C{contenders.NAMES.index(contender.name)}",
        )
    middles = [line * (count + 1) + (count - 1) / 2 for line in range(len(panel.rows))]
    axes.set_yticks(middles, [row.name for row in panel.rows], fontsize=8)
    axes.set_ylim(len(panel.rows) * (count + 1) - 1, -1)
    axes.set_title(panel.title, fontsize=10, loc="left")
    if panel.mark is not None:
        axes.axvline(panel.mark, color="black", linestyle="--", linewidth=0.8)
    axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
