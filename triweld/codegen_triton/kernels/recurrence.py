"""A recurrence's kernel. Each step loads the states that the one before it has stored."""

from __future__ import annotations

from collections.abc import Iterable

from triweld.codegen_triton.emit.dots import dot, operand_tile
from triweld.codegen_triton.emit.emitter import Emission, Emitter, Guards
from triweld.codegen_triton.emit.terms import Term, triton_type
from triweld.codegen_triton.emit.writer import COUNTER, Writer
from triweld.codegen_triton.kernels.tiled import TILE
from triweld.fusion.loops.recurrence import RecurrenceNest
from triweld.graph.nodes import Read, Value
from triweld.graph.recurrence import cell_in, recurrence
from triweld.graph.symbolic.expressions import Size, variable
from triweld.graph.symbolic.indexing import Index, offset_of


class _Reader(Emitter):
    """It loads the recurrence's results as it does inputs."""

    def _emit(self, value: Value, at: Index, guards: Guards) -> Emission:
        if value.made_by(recurrence):
            return self._load(value, at, guards)
        return (yield from super()._emit(value, at, guards))


def emit_recurrence(writer: Writer, nest: RecurrenceNest) -> None:
    node, states, reader, m = nest.anchor, nest.states, _Reader(writer), nest.loop("m")
    (weight, *operands), length, reverse = node.operands, nest.extents["g"], node.attrs["reverse"]
    cell = cell_in(node.attrs["cell"], weight.dtype)
    t = length - 1 - nest.loop("g") if reverse else nest.loop("g")
    old, new = (t + 1, t) if reverse else (t, t + 1)

    def loaded(tensors: Iterable[Value], *row: Size) -> list[Term]:
        return [reader.value(x, at) for x in tensors for at in nest.members(x, *row, m)]

    def store(rows: dict[Value, Size], terms: list[Term]) -> None:
        places = ((y, at) for y, row in rows.items() for at in nest.members(y, row, m))
        for (y, at), term in zip(places, terms, strict=True):
            if y in writer.pointers:
                address = writer.address(y, offset_of(at, writer.schedule.strides[y]), TILE)
                parts = filter(None, [address, term, writer.mask_for(TILE)])
                writer.write(f"tl.store({writer.arguments(parts, transposed=False)})", TILE)

    def step() -> None:
        products = _products(reader, nest, old)
        given = [*products, *loaded(states, old), *loaded(operands[len(states) :], t)]
        emitter = reader.given(dict(zip(cell.inputs, given, strict=True)))
        rows = {y: new if y in states else t for y in node.results}
        store(rows, [emitter.value(y, ()) for y in cell.outputs])

    def start() -> None:
        store(dict.fromkeys(states, length * int(reverse)), loaded(operands[: len(states)]))

    programs = f"({writer.index(writer.schedule.programs).code})"
    if not writer.schedule.config.stepwise:
        _share_rows(writer, writer.program_id, programs)
        writer.loop("n", start)
        with writer.steps(writer.end(length)):
            writer.write("tl.debug_barrier()", COUNTER)
            writer.loop("n", step)
        return
    writer.write(f"blocks = {writer.count_blocks('n')}")
    _share_rows(writer, f"{writer.program_id} // blocks", f"({programs} // blocks)")
    writer.start_variable("n", f"{writer.program_id} % blocks * N_BLOCK")
    writer.write(f"g = tl.cast(step - 1, {triton_type(writer.index_dtype)})")
    for header, body in ("if step == 0", start), ("if step > 0", step):
        with writer.scope(header, TILE | COUNTER):
            body()


def _share_rows(writer: Writer, share: str, shares: str) -> None:
    """Start `m` at one of so many equal shares of the batch."""
    batch = writer.end(writer.extents["m"])
    writer.write(f"height = ({batch} - 1) // {shares} + 1")
    writer.write(f"first = {share} * height")
    writer.write(f"last = tl.minimum(first + height, {batch})")
    writer.start_variable("m", "first", end="last")


def _products(reader: Emitter, nest: RecurrenceNest, row: Size) -> list[Term]:
    """A tile for each member of the product of the first state's `row` and the weight."""
    writer, weight = reader.writer, nest.anchor.operands[0]
    left, right = (variable(name, nest.extents["k"]) for name in ("k_left", "k_right"))
    gates, dtype = nest.members(weight, right), weight.dtype
    tiles = [Term(writer.namer.numbered("acc"), dtype, TILE) for _ in gates]
    for tile in tiles:
        writer.write(f"{tile.code} = tl.zeros([M_BLOCK, N_BLOCK], {triton_type(dtype)})", TILE)

    def step() -> None:
        x = operand_tile(reader, Read(nest.states[0], (row, nest.loop("m"), left)), "m", "k_left")
        for (name, *_), at in zip(tiles, gates):
            y = operand_tile(reader, Read(weight, at), "n", "k_right")
            writer.write(f"{name} = {dot(writer, x.code, y.code, name, dtype)}", y.loops)

    writer.loop("k", step)
    return tiles
