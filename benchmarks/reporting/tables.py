"""A run's results as Markdown. The goals come last, so the end of a long output has them."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence

from benchmarks.harness.contenders import CONTENDERS, CUBLAS, EAGER, INDUCTOR, TRIWELD, Contender
from benchmarks.harness.results import Results, RowResults, ratio
from benchmarks.harness.trials import WHOLE_GROUPS
from benchmarks.harness.workers import SETBACKS
from benchmarks.reporting import goals
from benchmarks.workloads import launch_chain

TROUBLES = (*SETBACKS, "skipped")
Column = tuple[str, Callable[[RowResults], str]]


def render(results: Results) -> str:
    machine = results.machine
    heading = (
        f"{machine['name']}; {machine['versions']}; "
        f"CUDA graphs {'on' if results.cuda_graphs else 'off'}.\n"
        f"Ceilings: a copy moves {machine['bytes_per_second'] / 1e9:,.0f} GB/s, "
        f"and a bf16 product runs at {machine['flops_per_second'] / 1e12:,.0f} TFLOP/s."
    )
    parts = [heading, _models(results), *_sections(results), troubles(results), goal_table(results)]
    return "\n\n".join(filter(None, parts))


def goal_table(results: Results) -> str:
    return verdict_table("Goals, which are set for an H100.", goals.judge(results))


def verdict_table(title: str, verdicts: Iterable[dict[str, str]]) -> str:
    lines = [list(verdict.values()) for verdict in verdicts]
    return _table(title, ("Goal", "Bar", "Found", "Verdict"), lines)


def time_cell(row: RowResults, contender: Contender) -> str:
    quartiles = row.quartiles(contender)
    if quartiles is None:
        return next((word for word in TROUBLES if row.get(contender, word)), "")
    low, median, high = quartiles
    host, device = (row.get(contender, "seconds", clock, 1) for clock in ("host", "device"))
    mark = " (host)" if row.group in WHOLE_GROUPS and host > device else ""
    return f"{median * 1e6:,.1f} ±{(high - low) / 2 / median:.1%}{mark}"


def _models(results: Results) -> str:
    """The headline: whole models, from Triweld's worst to its best."""

    def device(row: RowResults, contender: Contender) -> str:
        seconds = row.device_seconds(contender)
        return time_cell(row, contender) if seconds is None else f"{seconds * 1e6:,.0f}"

    def in_a_loop(row: RowResults) -> float | None:
        return row.speedup(TRIWELD, INDUCTOR)

    rows = sorted(results.tried("models"), key=lambda row: goals.over_inductor(row) or 0)
    speeds = {"Speed over inductor": goals.over_inductor, "With the host's time": in_a_loop}
    columns = for_each(CONTENDERS["models"], device)
    columns += [(name, lambda row, of=of: number(of(row), ".2f")) for name, of in speeds.items()]
    table = row_table("Whole models: median µs a step on the device.", rows, columns)
    if both := [row for row in rows if goals.over_inductor(row)]:
        means = (f"{statistics.geometric_mean(map(of, both)):.2f}" for of in speeds.values())
        blanks = " |" * sum(any(cell(row) for row in rows) for _, cell in columns[: -len(speeds)])
        table += f"\n| Geometric mean of {len(both)} |{blanks} {' | '.join(means)} |"
    return table


def _sections(results: Results) -> Iterator[str]:
    def times(group: str) -> list[Column]:
        return for_each(CONTENDERS[group], time_cell)

    def floor(row: RowResults) -> str:
        seconds, bound = results.floor(row)
        return f"{seconds * 1e6:,.1f} ({bound})"

    def distance(row: RowResults) -> str:
        return number(ratio(row.seconds(TRIWELD), results.floor(row)[0]), ".2f")

    def peak(row: RowResults, contender: Contender) -> str:
        return number(ratio(row.get(contender, "peak_bytes"), 1e6), ",.1f")

    roofline = [("Floor", floor), ("triweld / floor", distance)]
    on_the_device = "Over inductor, device", lambda row: number(goals.over_inductor(row), ".2f")
    against_cublas = ("cublas / triweld", lambda row: number(row.speedup(TRIWELD, CUBLAS), ".2f"))
    bandwidth = ("Of a copy's rate", lambda row: number(results.share_of_bandwidth(row), ".0%"))
    tracing = ("Tracing", lambda row: number(row.get(EAGER, "tracing", "seconds"), ".2f"))
    compilers = [each for each in CONTENDERS["workloads"] if each.backend]
    whole = results.tried(*WHOLE_GROUPS)
    for group in ("workloads", "attention"):
        title = f"{group.capitalize()}: median µs a step, ± half the interquartile range."
        yield row_table(title, results.tried(group), [*times(group), on_the_device, *roofline])
    yield row_table("Peak MB.", whole, for_each(CONTENDERS["attention"], peak))
    yield row_table(
        "Compiling, in seconds: cold with tracing aside / warm with tracing.",
        whole,
        [tracing, *for_each(compilers, _compile_cell)],
    )
    yield row_table(
        "Bare bf16 GEMMs, M x N x K: µs on the device.",
        results.tried("gemm", "skinny"),
        [*times("gemm"), against_cublas, *roofline],
    )
    yield row_table(
        "Memory-bound rows: µs, and Triweld's bandwidth on the device.",
        [row for row in results.tried("workloads", "memory") if row.is_memory_bound],
        [*times("memory"), bandwidth],
    )
    title = f"{launch_chain.LENGTH} launches: µs on the host."
    yield row_table(title, results.tried("launch"), times("launch"))


def _compile_cell(row: RowResults, contender: Contender) -> str:
    starts = row.compile_seconds(contender), row.get(contender, "warm", "seconds")
    return " / ".join(number(each, ".2f") or "-" for each in starts) if any(starts) else ""


def troubles(results: Results) -> str:
    return "\n".join(
        f"- {row.name}, {name}: {word}: {found[word]}"
        for row in results.rows
        for name, found in row.trials.items()
        for word in TROUBLES
        if word in found
    )


def for_each(
    contenders: Iterable[Contender], cell: Callable[[RowResults, Contender], str]
) -> list[Column]:
    return [(each.name, lambda row, each=each: cell(row, each)) for each in contenders]


def row_table(title: str, rows: Sequence[RowResults], columns: Sequence[Column]) -> str:
    """Without the columns that are empty."""
    filled = {name: cells for name, cell in columns if any(cells := list(map(cell, rows)))}
    lines = zip((row.name for row in rows), *filled.values())
    return _table(title, ("Row", *filled), lines) if filled else ""


def _table(title: str, header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    body = (f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *lines))
    return "\n".join((title, "", *body))


def number(figure: float | None, form: str) -> str:
    return "" if figure is None else format(figure, form)
