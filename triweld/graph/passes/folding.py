"""Work on constants: fills fold now, and the rest is split off to run once."""

from __future__ import annotations

from typing import Any

import torch

from triweld.graph.eager.evaluate import run_node
from triweld.graph.nodes import Input, Literal, Node, Value, exact_key
from triweld.graph.ops.creation import constant, fill_constant, iota, number_in, number_tensor
from triweld.graph.ops.group import body_of
from triweld.graph.ops.lookup import take
from triweld.graph.ops.memory import Copy, alias, materialize
from triweld.graph.ops.panels import to_panels
from triweld.graph.ops.parts import Padded
from triweld.graph.ops.patches import Window
from triweld.graph.ops.pointwise import Pointwise, fmod, quotient, select
from triweld.graph.ops.views import View, is_plain_view, view_base
from triweld.graph.passes.base import graph_pass
from triweld.graph.passes.cleanup import dce
from triweld.graph.program import Program, node_symbols
from triweld.graph.symbolic.expressions import symbols_of

LARGEST_KEPT_TABLE = 256 << 10  # bytes, of a value that is computed from next to nothing


@graph_pass(level=1, built_in=True)
def fold_constants(program: Program) -> Program:
    """Turn pointwise ops and views of filled tensors into filled tensors, and decide selects.

    A padded view is left, since it also holds zeros.
    """

    def fold(node: Node) -> Value | None:
        if not isinstance(node.op, Pointwise | View) or isinstance(node.op, Copy | Padded):
            return None
        numbers = [number_in(value) for value in node.operands]
        if node.op is select and numbers[0] is not None:
            chosen = node.operands[1 if numbers[0] else 2]
            if chosen.type == node.result.type and not chosen.weak:
                return chosen
        if any(number is None for number in numbers):
            return None
        value = _moved(numbers) if isinstance(node.op, View) else _computed(node, numbers)
        if value is None:
            return None
        return fill_constant(shape=node.result.shape, value=value, dtype=node.result.dtype)

    return program.rebuild(fold)


def _moved(numbers: list[Any]) -> float | None:
    """What a view of these fills holds, if they all have the same bits."""
    return numbers[0] if len(set(map(exact_key, numbers))) == 1 else None


def _computed(node: Node, numbers: list[Any]) -> float | None:
    """What a pointwise op makes of these fills, as eager computes it."""
    dtype = node.result.dtype
    is_integer_division = node.op in (quotient, fmod) and not dtype.is_floating_point
    # Both divisors can trap the processor, and the program may never use the result.
    if is_integer_division and number_tensor(numbers[1], dtype).item() in (0, -1):
        return None
    # No rank becomes 0, since a 0-d tensor ranks lower in type promotion.
    operands = [
        number if x.weak else number_tensor(number, x.dtype).expand(1 if x.rank else ())
        for x, number in zip(node.operands, numbers)
    ]
    return run_node(node, operands, {}, torch.device("cpu"))[0].item()


def split_constant_work(program: Program) -> tuple[Program, Program]:
    """The work that depends on constants alone, and the rest, which gets its results as inputs.

    The first program takes the constant inputs. What a kernel gets for nothing (a view, a fill,
    index arithmetic) stays in the second.
    """
    if not (cached := _worth_caching(program)):
        return Program(program.name, (), ()), program
    stand_ins = {value: Input(f"<cached {k}>", value.type) for k, value in enumerate(cached)}

    def read_cache(node: Node, original: Node) -> list[Value] | None:
        is_cached = any(value in stand_ins for value in original.results)
        return [stand_ins[value] for value in original.results] if is_cached else None

    rest = program.rebuild_with_originals(read_cache)
    rest = dce(rest)
    read = {*rest.outputs, *(value for node in rest for value in node.operands)}
    needed = {value: stand_in for value, stand_in in stand_ins.items() if stand_in in read}
    buffers = (x if x.made_by(materialize) else materialize(x) for x in needed)
    once = Program(f"{program.name}_constants", (x for x in program.inputs if x.const), buffers)
    return once, rest.replace(inputs=[*program.inputs, *needed.values()])


def known_values(program: Program) -> set[Value]:
    """The values that are the same in every run, but for those that are better not stored."""
    fixed: set[Value] = {value for value in program.inputs if value.const}
    known_sizes = symbols_of(size for value in fixed for size in value.shape)
    in_registers: set[Value] = set()
    aliased = (node.operands[0] for node in program if node.op is alias)
    handed_out = set(map(view_base, (*program.outputs, *aliased)))
    for node in program:
        operands = [value for value in node.operands if not isinstance(value, Literal)]
        is_fixed = fixed.issuperset(operands) and node_symbols(node) <= known_sizes
        if not (is_fixed and _is_pure(node, handed_out)):
            continue
        fixed.update(node.results)
        if _is_light(node) and in_registers.issuperset(operands):
            in_registers.update(node.results)
    return fixed - in_registers - _expansions(program, fixed)


def _is_light(node: Node) -> bool:
    """Whether a kernel can compute any element of its result where it needs it."""
    return isinstance(node.op, Pointwise | View) or node.op in (fill_constant, iota, take)


def _expansions(program: Program, fixed: set[Value]) -> set[Value]:
    """The steps to each value that is much larger than its sources, as a dequantised weight is."""
    light = [x for x in program if _is_light(x) and x.op is not to_panels and x.result in fixed]
    sources: dict[Value, set[Value]] = {}
    found: set[Value] = set()
    for node in light:
        y = node.result
        sources[y] = set().union(*(sources.get(x, [x]) for x in node.operands))
        is_large = _bytes(y) > 1.5 * sum(map(_bytes, sources[y])) + LARGEST_KEPT_TABLE
        if node.operands[0] in found if is_plain_view(y) else is_large:
            found.add(y)
    for node in reversed(light):
        if node.result in found:
            found.update(sources.keys() & node.operands)
    return found


def _bytes(x: Value) -> int:
    return x.type.numel * x.dtype.itemsize if isinstance(x.type.numel, int) else 0


def _worth_caching(program: Program) -> list[Value]:
    """The known values that cost something to make, in order."""
    known = known_values(program)
    costly = (x for x in program if not (x.op is constant or isinstance(x.op, Window)))
    return [x for node in costly for x in node.results if x in known and not is_plain_view(x)]


def _is_pure(node: Node, handed_out: set[Value]) -> bool:
    """Whether its result may be kept. A caller's buffer may not, since the caller may change it."""
    if node.op is materialize:
        return node.result not in handed_out
    inside = body_of(node) or [node]
    return not any(x.op.effect or isinstance(x.op, Copy) for x in inside)
