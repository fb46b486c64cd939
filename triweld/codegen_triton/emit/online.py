"""Sums that would wait for another reduction of their row, computed in the same pass instead.

Each function writes one step of the loop, and gives what finishes the sum after it.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from triweld.codegen_triton.emit.reducer import Reducer
from triweld.codegen_triton.emit.terms import Term, constant, convert
from triweld.graph.nodes import Node
from triweld.graph.ops.pointwise import add, minimum
from triweld.graph.ops.shifted_sums import Shifted
from triweld.graph.symbolic.indexing import broadcast_index


def accumulate_online(reducer: Reducer, node: Node, shifted: Shifted) -> Callable[[], None]:
    x = reducer.emitter.value(shifted.x, reducer.reads[node])
    step = _softmax_step if shifted.is_exponential else _welford_step
    finish_at = step(reducer, node, shifted, convert(x, shifted.x.dtype))
    at = broadcast_index(reducer.reads[node], shifted.shift.shape)
    return lambda: finish_at(reducer.emitter.value(shifted.shift, at).code)


def _softmax_step(reducer: Reducer, node: Node, shifted: Shifted, x: Term) -> Callable[[str], None]:
    """A row has one running maximum, not one for each lane, so an element takes only one `exp`.

    That maximum is kept finite, since an infinite one would give `inf - inf`.
    """
    writer, largest = reducer.writer, torch.finfo(x.dtype).max
    tile = reducer.padded(x, constant(-math.inf, x.dtype), 1)
    row_max = reducer.declare(constant(-largest, x.dtype), frozenset(reducer.variables[:1]))
    total = reducer.declare(constant(0, x.dtype), reducer.tile)
    higher = reducer.combined(minimum, reducer.raised(row_max, tile), constant(largest, x.dtype))
    shift = writer.assign(higher, x.dtype, reducer.tile, "shift").code
    rescaled = f"{total.code} * libdevice.exp({row_max.code} - {shift})"
    reducer.update(total, f"{rescaled} + libdevice.exp({tile.code} - {shift})")
    reducer.update(row_max, shift)

    def finish_at(final: str) -> None:
        code = f"{reducer.reduced(add, total, 1)} * libdevice.exp({row_max.code} - {final})"
        reducer.emitter.computed[node.result] = writer.assign(code, x.dtype, row_max.loops)

    return finish_at


def _welford_step(reducer: Reducer, node: Node, shifted: Shifted, x: Term) -> Callable[[str], None]:
    """Welford's method: each lane keeps a count, a mean, and squared deviations from that mean."""
    writer, zero, tile = reducer.writer, constant(0, x.dtype), reducer.tile
    masks = writer.loop_masks(reducer.variables[1:])
    if (mask := shifted.mask) is not None:
        masks.append(reducer.emitter.value(mask, broadcast_index(reducer.reads[node], mask.shape)))
    counts = writer.all_of(masks) if masks else None
    lanes = frozenset(reducer.variables[1:] if writer.schedule.config.peeled else ())
    count = reducer.declare(zero, lanes | counts.loops if counts else lanes)
    mean, squares = reducer.declare(zero, tile), reducer.declare(zero, tile)
    reducer.update(count, f"{count.code} + {convert(counts, x.dtype).code if counts else 1}")
    element = f"tl.where({counts.code}, {x.code}, {mean.code})" if counts else x.code
    deviation = writer.assign(f"{element} - {mean.code}", x.dtype, tile).code
    move = writer.assign(f"{deviation} * (1 / tl.maximum({count.code}, 1))", x.dtype, tile).code
    reducer.update(mean, f"{mean.code} + {move}")
    reducer.update(squares, f"{squares.code} + {deviation} * ({deviation} - {move})")

    def finish_at(final: str) -> None:
        gap = writer.assign(f"tl.where({count.code} > 0, {mean.code} - {final}, 0)", x.dtype, tile)
        code = f"{squares.code} + {count.code} * {gap.code} * {gap.code}"
        reducer.finish(node, writer.assign(code, x.dtype, tile))

    return finish_at
