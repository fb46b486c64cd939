"""A chain's kernel. Each convolution is a device function that computes one row of its result.

A program takes a range of the last one's rows. Before each, the convolutions ahead of it compute
the rows that its window newly reaches.
"""

from __future__ import annotations

from collections.abc import Sequence

from triweld.codegen_triton.emit.writer import indented
from triweld.codegen_triton.kernels.kernel import PROGRAM_ID, Kernel, pointer_names
from triweld.codegen_triton.kernels.parts import Parts
from triweld.fusion.memory.rings import Link, links_of
from triweld.fusion.schedule.chain import ring_starts
from triweld.fusion.schedule.program import Schedule
from triweld.graph.nodes import Value
from triweld.graph.program import Program


def generate_chain(body: Program, schedules: Sequence[Schedule], rings: Value) -> Kernel:
    """`rings` has a row for each program."""
    links, pointers, parts = links_of(body), pointer_names(body), Parts()
    rings_of = {x.image: f"own + {start}" for x, start in zip(links, ring_starts(links))}
    lines: list[str] = []
    for k, (node, schedule) in enumerate(zip(body, schedules, strict=True)):
        addresses = pointers | rings_of
        if k < len(links):  # its result is moved so that the row lands in its slot
            image, span = links[k].image, links[k].span
            addresses[image] += f" + (row{k} % {span} - row{k}) * {links[k].row_length}"
        before = _over_rows(k - 1, _new_rows(k - 1, links[k - 1]), lines) if k else []
        lines = [*before, parts.add(node, schedule, addresses).code(f"row{k}")]
    last, rows, (programs, length) = len(links), parts.passed(schedules[-1].programs), rings.shape
    share = [
        f"program = {PROGRAM_ID}.to(tl.int64)",
        f"own, is_new{last} = rings + program * {length}, True",
        f"begin{last} = program * {rows} // {programs}",
        f"end{last} = (program + 1) * {rows} // {programs}",
    ]
    return parts.kernel(pointers | {rings: "rings"}, _over_rows(last, share, lines), programs)


def _over_rows(k: int, span: list[str], body: list[str]) -> list[str]:
    """The loop over the rows of a convolution, which count through all images of the batch."""
    row = f"row{k} = tl.cast(step{k}, tl.int64)"
    return [*span, f"for step{k} in range(begin{k}, end{k}):", *indented([row, *body])]


def _new_rows(k: int, link: Link) -> list[str]:
    """The span of rows that the next convolution's current row needs, and its ring lacks.

    The ring holds nothing of use at the start of a program or of an image.
    """
    reader, height = f"row{k + 1}", link.image.shape[2]
    return [
        f"is_new{k} = ({reader} == begin{k + 1}) & is_new{k + 1} | ({reader} % {link.height} == 0)",
        f"first{k} = {reader} // {link.height} * {height}",
        f"top{k} = {reader} % {link.height} * {link.stride} - {link.padding}",
        f"held{k} = tl.where(is_new{k}, 0, {link.span - link.stride})",
        f"begin{k} = first{k} + tl.maximum(top{k} + held{k}, 0)",
        f"end{k} = first{k} + tl.minimum(top{k} + {link.span}, {height})",
    ]
