"""A run's results as one picture: a panel of speeds for each group, and one of compile times."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.harness.contenders import INDUCTOR, TRIWELD, Contender
from benchmarks.harness.device import Device
from benchmarks.harness.results import Results, RowResults

INCHES_PER_BAR = 0.13
_COLOURS = {
    "triweld": "#1f6fb5",
    "triweld-max-autotune": "#7db4e0",
    "triweld-int8": "#7db4e0",
    "triweld-frozen": "#7db4e0",
    "inductor-frozen": "#efbf8f",
    "onnxruntime": "#4c9a5b",
    "inductor": "#d9822b",
    "inductor-max-autotune": "#efbf8f",
    "sdpa": "#4c9a5b",
    "flex": "#a3cfa9",
}
_OTHERS = "#b9bec5"


class Panel(NamedTuple):
    """`mark` is where a dashed line goes."""

    title: str
    rows: Sequence[RowResults]
    contenders: Sequence[Contender]
    figure: Callable[[RowResults, Contender], float | None]
    mark: float | None = None

    def filled(self) -> "Panel":
        """Only the rows and contenders that have a figure, with Triweld's highest first."""
        rows = [row for row in self.rows if any(self.figure(row, c) for c in self.contenders)]
        rows.sort(key=lambda row: self.figure(row, TRIWELD) or 0, reverse=True)
        present = [c for c in self.contenders if any(self.figure(row, c) for row in rows)]
        return self._replace(rows=rows, contenders=present)


def draw(results: Results, device: Device, path: Path) -> None:
    panels = [panel for panel in map(Panel.filled, _panels(results, device)) if panel.rows]
    heights = [0.7 + INCHES_PER_BAR * len(p.rows) * (len(p.contenders) + 1) for p in panels]
    figure = Figure(figsize=(10, 0.6 + sum(heights)), layout="constrained")
    figure.suptitle(f"{results.machine['name']}\n{results.machine['versions']}", fontsize=10)
    if panels:
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
        for axes, panel in zip(grid.flat, panels):
            _draw_panel(axes, panel)
    figure.savefig(path, dpi=110)


def _panels(results: Results, device: Device) -> Iterator[Panel]:
    """Speeds are over Inductor, or in a group without it over the first contender."""
    for name, group in device.groups.items():
        contenders = [each for each in group.contenders if not each.is_yardstick]
        baseline = next((x for x in contenders if x.name == INDUCTOR.name), contenders[0])
        contenders.remove(baseline)
        title, speed = f"speed over {baseline.name}", partial(RowResults.speedup, over=baseline)
        yield Panel(f"{group.title}: {title}", results.of(name), contenders, speed, mark=1)
    compilers, seconds = list(device.contenders().values()), RowResults.compile_seconds
    yield Panel("Cold compile in seconds, tracing aside", results.rows, compilers, seconds)


def _draw_panel(axes: Axes, panel: Panel) -> None:
    count = len(panel.contenders)
    for k, contender in enumerate(panel.contenders):
        figures = [panel.figure(row, contender) or 0 for row in panel.rows]
        lines = [line * (count + 1) + k for line in range(len(panel.rows))]
        colour = _COLOURS.get(contender.name, _OTHERS)
        bars = axes.barh(lines, figures, height=1, label=contender.name, color=colour)
        axes.bar_label(bars, [f"{x:.2f}" if x else "" for x in figures], padding=3, fontsize=7)
    middles = [line * (count + 1) + (count - 1) / 2 for line in range(len(panel.rows))]
    axes.set_yticks(middles, [row.name for row in panel.rows], fontsize=8)
    axes.set_ylim(len(panel.rows) * (count + 1) - 1, -1)
    axes.margins(x=0.08)
    axes.set_title(panel.title, fontsize=10, loc="left")
    if panel.mark is not None:
        axes.axvline(panel.mark, color="black", linestyle="--", linewidth=0.8)
    axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
