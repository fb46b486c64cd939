"""A chain's kernel. Each convolution is a device function that computes one row of its result.

A program takes a range of the last one's rows. Before each, the convolutions ahead of it compute
the rows that its window newly reaches.
"""

from __future__ import annotations

from collections.abc import Sequence

from triweld.codegen_triton.emit.writer import indented
from triweld.codegen_triton.kernels.horizontal import as_device_function
from triweld.codegen_triton.kernels.kernel import (
    PROGRAM_ID,
    Kernel,
    KernelCode,
    generate_kernel,
    pointer_names,
)
from triweld.fusion.loops.chain import Link, links_of
from triweld.fusion.schedule.chain import ring_starts
from triweld.fusion.schedule.program import Schedule
from triweld.graph.nodes import Value
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import Expr, Size


def generate_chain(body: Program, schedules: Sequence[Schedule], rings: Value) -> Kernel:
    """`rings` has a row for each program."""
    links, pointers, programs = links_of(body), pointer_names(body), rings.shape[0]
    helpers, calls = list[str](), list[str]()
    sizes: dict[Expr, str] = {}
    streams: dict[int, str] = {}

    def passed(size: Size) -> str:
        return str(size) if isinstance(size, int) else sizes.setdefault(size, f"size{len(sizes)}")

    rings_of = {x.image: f"own + {start}" for x, start in zip(links, ring_starts(links))}
    for k, (node, schedule) in enumerate(zip(body, schedules, strict=True)):
        inner, names = schedule.body, pointers | rings_of
        for link in links[k : k + 1]:  # the pointer is moved so that the row lands in its slot
            names[link.image] += f" + (row{k} % {link.span} - row{k}) * {link.row_length}"
        outer = dict(zip((*inner.inputs, *inner.outputs), (*node.operands, *node.results)))
        part = generate_kernel(schedule, "program")
        function, source = as_device_function(part.code)
        arguments = [f"row{k}", *(names[outer[x]] for x in part.tensors), *map(passed, part.sizes)]
        arguments += [streams.setdefault(x, f"stream{len(streams)}") for x in part.streams]
        calls.append(f"{function}({', '.join([*arguments, *map(str, part.blocks.values())])})")
        helpers += [*part.code.helpers, source]
    lines = [calls[0]]
    for k, link in enumerate(links):
        lines = [*_over_rows(k, _new_rows(k, link), lines), calls[k + 1]]
    last, rows = len(links), passed(schedules[-1].programs)
    span = [f"begin{last}, is_new{last} = program * {rows} // {programs}, True"]
    span += [f"end{last} = (program + 1) * {rows} // {programs}"]
    start = [f"program = {PROGRAM_ID}.to(tl.int64)", f"own = rings + program * {rings.shape[1]}"]
    parameters = (*pointers.values(), "rings", *sizes.values(), *streams.values())
    lines = [*start, *_over_rows(last, span, lines)]
    code = KernelCode(parameters, tuple(lines), tuple(dict.fromkeys(helpers)))
    tensors = (*pointers, rings)
    return Kernel(
        tuple(schedules), code, tensors, (*sizes,), {}, part.options, programs, (), (*streams,)
    )


def _over_rows(k: int, span: list[str], body: list[str]) -> list[str]:
    """The loop over the rows of a convolution, which count through all images of the batch."""
    row = f"row{k} = tl.cast(step{k}, tl.int64)"
    return [*span, f"for step{k} in range(begin{k}, end{k}):", *indented([row, *body])]


def _new_rows(k: int, link: Link) -> list[str]:
    """The span of rows that the next convolution's current row needs, and its ring lacks."""
    reader, height = f"row{k + 1}", link.image.shape[2]
    return [
        f"is_new{k} = ({reader} == begin{k + 1}) & is_new{k + 1} | ({reader} % {link.height} == 0)",
        f"first{k} = {reader} // {link.height} * {height}",
        f"top{k} = {reader} % {link.height} * {link.stride} - {link.padding}",
        f"held{k} = tl.where(is_new{k}, 0, {link.span - link.stride})",
        f"begin{k} = first{k} + tl.maximum(top{k} + held{k}, 0)",
        f"end{k} = first{k} + tl.minimum(top{k} + {link.span}, {height})",
    ]
