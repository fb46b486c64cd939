"""A report as text for a terminal and as HTML. Both show the same rows."""

from __future__ import annotations

import itertools
import shutil
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from triweld.fusion.targets.cpu import CpuTarget
from triweld.graph.passes.manager import PassRecord
from triweld.support.formatting import abridged, counted, in_bytes, in_seconds, printable, shortened
from triweld.tools.explain.advice import cause_of
from triweld.tools.explain.pages import MOST_LINES, picture_of, render
from triweld.tools.explain.picture import COLOURS, GREY, Caption
from triweld.tools.explain.records import Launches, LaunchReport

MOST_ROWS, MOST_ADVICE = 60, 12
# What a notebook's output holds: lines of source and of programs, and pictures.
LINES_IN_ALL, MOST_PICTURES = 4000, 4
KIND_COLOURS = {
    "matmul": COLOURS["blue"],
    "reduction": COLOURS["green"],
    "pointwise": COLOURS["orange"],
    "attention": COLOURS["purple"],
    "scatter": COLOURS["pink"],
    "bundle": COLOURS["cyan"],
    "chain": COLOURS["cyan"],
    "fallback": COLOURS["red"],
}


@dataclass
class Row:
    """A launch, or `count` that are alike. `number` is the first one's place in the run."""

    number: int
    step: LaunchReport
    count: int = 0
    reasons: dict[str, None] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return _seconds_of(self.step)

    @property
    def distance(self) -> str:
        """From the roofline."""
        ratio = self.step.roofline_distance
        return "" if ratio is None else f"{ratio:,.{int(ratio < 100)}f}x"

    @property
    def ops(self) -> list[str]:
        return [op for op in dict.fromkeys(self.step.ops) if op != self.step.name]

    @property
    def lines(self) -> list[tuple[str, str]]:
        """The place of each of the user's lines, and its code."""
        code = {str(line): shortened(line.code, 160) for line in self.step.source_lines}
        return [(place, code.get(place, "")) for place in self.step.lines]


def rows_of(steps: Sequence[LaunchReport], most: int | None) -> tuple[list[Row], str]:
    """Rows in the order of the run, and a note that says how a long run was made shorter."""
    found: dict[Any, Row] = {}
    for number, step in enumerate(steps, 1):
        alike = step.name, step.ops, step.lines, step.bytes, getattr(step, "source", None)
        row = found.setdefault(alike if len(steps) > MOST_ROWS else number, Row(number, step))
        row.count += 1
        known = set(map(cause_of, row.reasons))
        row.reasons |= dict.fromkeys(x for x in step.reasons if cause_of(x) not in known)
    rows, notes = list(found.values()), []
    if len(rows) < len(steps):
        notes.append("Launches that are alike share a row, whose figures are for one of them.")
    if most is not None and len(rows) > most:
        notes.append(f"These are the {most} costliest of {len(rows):,} rows; save() writes all.")
        rows.sort(key=lambda row: -row.count * row.seconds)
        rows = sorted(rows[:most], key=lambda row: row.number)
    return rows, " ".join(notes)


def as_text(report: Launches) -> str:
    width = max(shutil.get_terminal_size((100, 24)).columns, 60)
    kinds = Counter(step.kind for step in report.steps)
    totals = (
        f"Plan for {report.target.name}: {counted(report.launches, 'launch')}, "
        f"{in_bytes(report.bytes)}, peak memory {in_bytes(report.peak_bytes)}",
        "Kinds: " + (", ".join(f"{count:,} {kind}" for kind, count in kinds.items()) or "none"),
        _times_of(report),
    )
    lines = [line for text in totals for line in textwrap.wrap(text, width)]
    for title, steps in (("launch", report.steps), ("launch that runs once", report.setup)):
        if steps:
            rows, note = rows_of(steps, MOST_ROWS)
            lines += ["", *_text_table(title, rows, width), *textwrap.wrap(note, width)]
    lines += ["", "To fuse more:"] * bool(advice := report.advice)
    for cause, way_out in itertools.islice(advice.items(), MOST_ADVICE):
        text = printable(f"Where {cause}: {way_out}.")
        lines += textwrap.wrap(text, width, initial_indent="  ", subsequent_indent="    ")
    if report.graph_breaks:
        lines += ["", f"Dynamo has {counted(len(report.graph_breaks), 'graph break')}:"]
    for each in map(printable, map(str, report.graph_breaks)):
        lines += textwrap.wrap(each, width, initial_indent="  ", subsequent_indent="    ")
    return "\n".join(lines)


def _times_of(report: Launches) -> str:
    estimated = in_seconds(report.estimated_seconds)
    if report.measured_seconds is None or report.eager_seconds is None:
        return f"Estimated time {estimated}, not measured"
    launches = in_seconds(sum(map(_seconds_of, report.steps)))
    return (
        f"Measured time {in_seconds(report.measured_seconds)}, eager "
        f"{in_seconds(report.eager_seconds)}; launches {launches}, estimated {estimated}"
    )


def _seconds_of(step: LaunchReport) -> float:
    return step.estimated_seconds if step.measured_seconds is None else step.measured_seconds


def _text_table(title: str, rows: Sequence[Row], width: int) -> Iterator[str]:
    digits = len(str(rows[-1].number))
    names = [row.step.name + f" x{row.count:,}" * (row.count > 1) for row in rows]
    columns = 2 if rows[0].step.measured_seconds is None else 4
    room = min(max(map(len, [title, *names])), max(width - digits - 13 - 11 * columns, 8))

    def line(number: object, name: str, kind: str, *figures: str) -> str:
        cells = "".join(f"  {figure:>9}" for figure in figures[:columns])
        return f"{number:>{digits}}  {shortened(name, room):{room}}  {kind:9}{cells}"

    def detail(label: str, text: str) -> list[str]:
        first = f"{'':{digits}}    {label:5}"
        rest = " " * (len(first) + 2)
        return textwrap.wrap(printable(text), width, initial_indent=first, subsequent_indent=rest)

    yield line("#", title, "kind", "bytes", "est. time", "measured", "roofline")
    for row, name in zip(rows, names):
        step = row.step
        figures = in_bytes(step.bytes), in_seconds(step.estimated_seconds)
        yield line(row.number, name, step.kind, *figures, in_seconds(row.seconds), row.distance)
        yield from detail("ops", abridged(row.ops, 12))
        yield from detail("at", abridged(step.lines, 6))
        yield from detail("tile", step.choice)
        for reason in itertools.islice(row.reasons, 4):
            yield from detail("why", reason)
        if len(row.reasons) > 4:
            yield from detail("why", f"and {len(row.reasons) - 4} more")


def as_html(report: Launches, is_whole: bool) -> str:
    """A whole page, or a fragment that is small enough to keep in a notebook."""
    most_rows = None if is_whole else MOST_ROWS
    steps, setup = rows_of(report.steps, most_rows), rows_of(report.setup, most_rows)
    changed = sum(map(_changes, report.passes))
    languages = 1 + isinstance(report.target, CpuTarget)
    listings = languages * (len(steps[0]) + len(setup[0])) + changed + 2 * len(report.programs)
    share = min(max(LINES_IN_ALL // max(listings, 1), 8), MOST_LINES)
    captions = {
        step._launch.node: Caption(step.name, _colour_of(step.kind))
        for step in (*report.setup, *report.steps)
        if hasattr(step, "_launch")
    }
    drawn = report.programs[: None if is_whole else MOST_PICTURES]
    seconds: Counter[str] = Counter()
    for step in report.steps:
        seconds.update({step.kind: _seconds_of(step)})
    return render(
        "page.html" if is_whole else "report.html",
        report=report,
        title=abridged(list(dict.fromkeys(program.name for program in report.programs)), 3),
        steps=steps,
        setup=setup,
        counts=Counter(step.kind for step in report.steps),
        seconds=seconds,
        pictures=[(program, picture_of(program, captions)) for program in drawn],
        runs=[list(run) for _, run in itertools.groupby(report.passes, lambda x: x.before.name)],
        changes=_changes,
        most_lines=None if is_whole else share,
        colour_of=_colour_of,
        in_bytes=in_bytes,
        in_seconds=in_seconds,
    )


def _changes(record: PassRecord) -> bool:
    before, after = record.before, record.after
    return (before.nodes, before.outputs) != (after.nodes, after.outputs)


def _colour_of(kind: str) -> str:
    return KIND_COLOURS.get(kind, GREY)
