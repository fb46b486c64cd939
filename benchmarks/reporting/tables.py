"""A run's results as Markdown. The goals come last, so the end of a long output has them."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence

from benchmarks.harness.contenders import EAGER, INDUCTOR, TRIWELD, Contender
from benchmarks.harness.device import Device
from benchmarks.harness.results import TROUBLES, Findings, Results, RowResults, ratio
from benchmarks.reporting.goals import Column, speed_over

Cell = Callable[[RowResults, Contender], str]


def render(results: Results, device: Device) -> str:
    machine = results.machine
    heading = f"{machine['name']}; {machine['versions']}"
    heading += "; CUDA graphs on." if results.cuda_graphs else "."
    troubles = (line for row in results.rows for line in _troubles(row.name, row.trials))
    parts = [
        heading,
        machine.get("ceilings"),
        *_speed_tables(results, device),
        *_cost_tables(results, device),
        "\n".join(troubles),
        goal_table(results, device),
    ]
    return "\n\n".join(filter(None, parts))


def goal_table(results: Results, device: Device) -> str:
    lines = [list(verdict.values()) for verdict in device.judge(results)]
    return _table(f"Goals for {device.name}.", ("Goal", "Bar", "Found", "Verdict"), lines)


def progress(row: RowResults, found: Findings) -> str:
    """The times of the contenders in `found` on one line, and under it what went wrong."""
    times = "; ".join(f"{name} {_time_cell(row, Contender(name))}" for name in found)
    return "\n".join([f"{row.name}: {times}", *_troubles(row.name, found)])


def _speed_tables(results: Results, device: Device) -> Iterator[str]:
    own_columns = device.columns(results)
    for name, group in device.groups.items():
        rivals = (each for each in group.contenders if not (each.is_ours or each.is_yardstick))
        speeds = [Column(f"over {each.name}", speed_over(each)) for each in rivals]
        title = f"{group.title}: median time, ± half the interquartile range, and Triweld's speed."
        columns = [*speeds, *own_columns.get(name, ())]
        yield _row_table(title, results.tried(name), group.contenders, _time_cell, columns)


def _cost_tables(results: Results, device: Device) -> Iterator[str]:
    def first_calls(row: RowResults) -> float | None:
        return ratio(*(row.get(each, "cold", "seconds") for each in (TRIWELD, INDUCTOR)))

    def recorded(name: str, form: str, contender: Contender, *path: str) -> Column:
        return Column(name, lambda row: row.get(contender, *path), form, is_ratio=False)

    whole = results.tried(*(name for name, group in device.groups.items() if group.is_whole))
    contenders = device.contenders().values()
    peaks = Column("triweld / inductor", RowResults.peak_over_inductors)
    yield _row_table("Peak MB.", whole, contenders, _peak_cell, [peaks])
    columns = [
        recorded("tracing", ".2f", EAGER, "tracing", "seconds"),
        Column("triweld / inductor, cold", RowResults.compile_time_over_inductors),
        Column("the same with tracing", first_calls),
        recorded("triweld's kernels, cold", "d", TRIWELD, "cold", "kernels_compiled"),
        recorded("warm", "d", TRIWELD, "warm", "kernels_compiled"),
    ]
    title = "Compiling, in seconds: cold with tracing aside / warm with tracing."
    yield _row_table(title, whole, contenders, _compile_cell, columns)


def _time_cell(row: RowResults, contender: Contender) -> str:
    quartiles = row.quartiles(contender)
    if quartiles is None:
        return next((word for word in TROUBLES if row.get(contender, word)), "")
    low, median, high = quartiles
    time = f"{median * 1e6:.1f} µs" if median < 1e-3 else f"{median * 1e3:,.3f} ms"
    host, device = (row.seconds(contender, clock) for clock in ("host", "device"))
    waits_for_the_host = host > device and quartiles == row.quartiles(contender, "step")
    return f"{time} ±{(high - low) / 2 / median:.1%}{' (host)' * waits_for_the_host}"


def _peak_cell(row: RowResults, contender: Contender) -> str:
    return _number(ratio(row.get(contender, "peak_bytes"), 1e6), ",.1f")


def _compile_cell(row: RowResults, contender: Contender) -> str:
    starts = row.compile_seconds(contender), row.get(contender, "warm", "seconds")
    return " / ".join(_number(each, ".2f") or "-" for each in starts) if any(starts) else ""


def _troubles(row_name: str, trials: Findings) -> Iterator[str]:
    for name, found in trials.items():
        yield from (f"- {row_name}, {name}: {x}: {found[x]}" for x in TROUBLES if x in found)


def _row_table(
    title: str,
    rows: Sequence[RowResults],
    contenders: Iterable[Contender],
    cell: Cell,
    columns: Iterable[Column],
) -> str:
    """A column for each contender, then `columns` with their means. Empty ones are left out."""
    cells = {each.name: [*(cell(row, each) for row in rows), ""] for each in contenders}
    for column in columns:
        figures = list(map(column.figure, rows))
        known = list(filter(None, figures))
        mean = statistics.geometric_mean(known) if column.is_ratio and len(known) > 1 else None
        cells[column.name] = [_number(figure, column.form) for figure in (*figures, mean)]
    filled = {name: texts for name, texts in cells.items() if any(texts)}
    has_means = any(texts[-1] for texts in filled.values())
    names = [row.name for row in rows] + ["Geometric mean"] * has_means
    return _table(title, ("Row", *filled), zip(names, *filled.values())) if filled else ""


def _table(title: str, header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    body = (f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *lines))
    return "\n".join((title, "", *body))


def _number(figure: float | None, form: str) -> str:
    return "" if figure is None else format(figure, form)
