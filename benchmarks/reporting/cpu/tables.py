"""A CPU's results as Markdown. The goals come last, so the end of a long output has them."""

import statistics
from collections.abc import Iterator
from functools import partial

from benchmarks.harness.contenders import EAGER, INDUCTOR, TRIWELD, Contender
from benchmarks.harness.cpu.contenders import CONTENDERS, COPIES, TORCH_MM
from benchmarks.harness.results import Results, RowResults, ratio
from benchmarks.reporting.cpu import goals
from benchmarks.reporting.goals import Figure
from benchmarks.reporting.tables import (
    TROUBLES,
    Column,
    for_each,
    number,
    row_table,
    troubles,
    verdict_table,
)

_TITLES = {
    "workloads": "Workloads in fp32",
    "gemm": "Bare fp32 GEMMs, M x N x K",
    "memory": "Bare memory-bound kernels",
    "bf16": "Workloads in bf16",
    "dynamic": "Workloads with dynamic shapes",
    "structured": "Experts, a recurrence, wide logits and a block mask",
    "images": "Image models",
    "narrow": "Linear layers with narrow weights, for 1 and 16 tokens",
    "generate": "Generating 64 tokens",
}
_MAIN_RATIOS: dict[str, tuple[str, Figure]] = {
    "workloads": ("inductor", goals.over_inductor),
    "gemm": ("torch.mm", goals.over_torch_mm),
    "memory": ("a copy", goals.share_of_like_copy),
    "bf16": ("inductor", goals.over_inductor),
    "dynamic": ("inductor", goals.over_inductor),
    "structured": ("inductor, or else eager", goals.over_a_peer),
    "images": ("inductor", goals.over_inductor),
    "narrow": ("inductor", goals.over_inductor),
    "generate": ("inductor", goals.over_inductor),
}


def render(results: Results) -> str:
    heading = f"{results.machine['name']}; {results.machine['versions']}."
    verdicts = verdict_table("Goals on a CPU.", goals.judge(results))
    return "\n\n".join(filter(None, [heading, *_sections(results), troubles(results), verdicts]))


def progress(row: RowResults) -> str:
    """A row in one line, and under it what went wrong."""
    cells = [f"{name} {text}" for name, cell in _speed_columns(row.group) if (text := cell(row))]
    problems = [
        f"\n    {name}: {found[word]}"
        for name, found in row.trials.items()
        for word in TROUBLES
        if word in found
    ]
    return f"{row.name}: {'; '.join(cells)}{''.join(problems)}"


def summary(results: Results) -> str:
    """For each group, the geometric mean and the least of its main ratio, over the rows timed."""
    lines = []
    for group, (label, figure) in _MAIN_RATIOS.items():
        rows = [row for row in results.tried(group) if row.name not in goals.OUTSIDE_THE_SPEED_GOAL]
        if found := {row.name: x for row in rows if (x := figure(row))}:
            mean, worst = statistics.geometric_mean(found.values()), min(found, key=found.get)
            lines.append(
                f"{group}, {len(found)} timed: {mean:.2f} times {label} in geometric mean; "
                f"least {found[worst]:.2f} ({worst})"
            )
    return "\n".join(filter(None, [*lines, troubles(results)]))


def _sections(results: Results) -> Iterator[str]:
    for group, title in _TITLES.items():
        caption = f"{title}: median time, ± half the interquartile range, and Triweld's speed."
        yield row_table(caption, results.tried(group), _speed_columns(group))
    whole = results.tried("workloads")
    peaks = for_each(CONTENDERS["workloads"], _peak_cell)
    yield row_table("Peak MB.", whole, [*peaks, _column("Ratio", goals.peak_over_inductors)])
    caption = "Compiling, in seconds. A cold compile is the first call less the tracing."
    yield row_table(caption, whole, _compile_columns())


def _speed_columns(group: str) -> list[Column]:
    times = for_each(CONTENDERS[group], _time_cell)
    if group == "gemm":
        return [
            *times,
            _column("GFLOP/s", lambda row: ratio(row.flops / 1e9, row.seconds(TRIWELD)), ".1f"),
            _column("over torch.mm", goals.over_torch_mm),
            _column("2 threads over 1", goals.two_threads_over_one),
            _column("torch.mm's own", partial(goals.two_threads_over_one, contender=TORCH_MM)),
        ]
    if group == "memory":
        shares = [
            _column(f"of {copy.name}", partial(goals.share_of_copy, copy=copy), ".0%")
            for copy in COPIES
        ]
        rate = _column("GB/s", lambda row: ratio(goals.bytes_per_second(row, TRIWELD), 1e9), ".1f")
        return [*times, rate, *shares]
    over_inductor = _column("over inductor", goals.over_inductor)
    if group == "narrow":
        return [*times, _column("over eager-fp32", goals.over_fp32), over_inductor]
    over_eager = _column("over eager", lambda row: row.speedup(TRIWELD, EAGER))
    with_int8 = [_column("int8 over fp32", goals.int8_over_fp32)] if group == "generate" else []
    return [*times, over_eager, over_inductor, *with_int8]


def _compile_columns() -> list[Column]:
    def recorded(contender: Contender, *path: str) -> Figure:
        return lambda row: row.get(contender, *path)

    compilers = (INDUCTOR, TRIWELD)
    return [
        _column("Tracing", recorded(EAGER, "tracing", "seconds")),
        *(_column(f"{c.name}, first call", recorded(c, "cold", "seconds")) for c in compilers),
        *(
            _column(f"{c.name}, cold", partial(RowResults.compile_seconds, contender=c))
            for c in compilers
        ),
        _column("Ratio, cold", goals.compile_time_over_inductors),
        _column("Ratio, first call", goals.first_call_over_inductors),
        _column("triweld, warm first call", recorded(TRIWELD, "warm", "seconds")),
        _column("Libraries built, cold", recorded(TRIWELD, "cold", "kernels_compiled"), "d"),
        _column("Libraries built, warm", recorded(TRIWELD, "warm", "kernels_compiled"), "d"),
    ]


def _time_cell(row: RowResults, contender: Contender) -> str:
    quartiles = row.quartiles(contender)
    if quartiles is None:
        words = (word for word in TROUBLES if row.get(contender, word))
        return next(words, "").replace("skipped", "not run")
    low, median, high = quartiles
    return f"{median * 1e3:,.3f} ms ±{(high - low) / 2 / median:.0%}"


def _peak_cell(row: RowResults, contender: Contender) -> str:
    return number(ratio(row.get(contender, "peak_bytes"), 1e6), ",.1f")


def _column(name: str, figure: Figure, form: str = ".2f") -> Column:
    return name, lambda row: number(figure(row), form)
