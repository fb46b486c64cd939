"""The workloads on a CPU as one bar chart: Triweld's and eager's speed over TorchInductor."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness.contenders import EAGER, INDUCTOR, TRIWELD
from benchmarks.harness.results import Results
from benchmarks.reporting.cpu.goals import over_inductor

BAR_HEIGHT = 0.38
# The contender, its label, its colour and how far its bar is from the middle of the row.
_BARS = (
    (TRIWELD, "Triweld", "#1f6fb5", -BAR_HEIGHT / 2),
    (EAGER, "Eager", "#b9bec5", BAR_HEIGHT / 2),
)


def draw(results: Results, path: Path) -> None:
    rows = [row for row in results.tried("workloads") if row.seconds(INDUCTOR)]
    rows.sort(key=lambda row: over_inductor(row) or 0, reverse=True)
    figure = Figure(figsize=(8, 1.5 + 0.36 * len(rows)), layout="constrained")
    figure.suptitle("Speed over TorchInductor on a CPU, in fp32 (higher is faster)", weight="bold")
    axes = figure.subplots()
    axes.set_title(f"{results.machine['name']}\n{results.machine['versions']}", fontsize=8)
    for contender, label, colour, offset in _BARS:
        speeds = [row.speedup(contender, INDUCTOR) or 0 for row in rows]
        lines = [line + offset for line in range(len(rows))]
        bars = axes.barh(lines, speeds, BAR_HEIGHT, color=colour, label=label)
        axes.bar_label(
            bars,
            [f"{speed:.2f}" if speed else "" for speed in speeds],
            padding=3,
            fontsize=7.5,
            bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.3},
        )
    axes.axvline(1, color="#333333", linestyle="--", linewidth=0.8, label="TorchInductor")
    axes.set_yticks(range(len(rows)), [row.name for row in rows], fontsize=9)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.margins(x=0.08)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    figure.savefig(path, dpi=150)
