"""Work on constants: fills fold now, and the rest is split off to run once."""

from __future__ import annotations

import torch

from triweld.graph.evaluate import run_node
from triweld.graph.nodes import Input, Literal, Node, Value
from triweld.graph.ops.creation import constant, fill_constant, iota, number_tensor
from triweld.graph.ops.memory import Copy
from triweld.graph.ops.pointwise import Pointwise, fmod, quotient
from triweld.graph.ops.views import View, is_plain_view
from triweld.graph.passes.manager import graph_pass
from triweld.graph.program import Program, node_symbols
from triweld.graph.sizes import Expr, symbols_of


@graph_pass(level=1, built_in=True)
def fold_constants(program: Program) -> Program:
    """Turn pointwise ops and views of filled tensors into filled tensors."""

    def fold(node: Node) -> Value | None:
        if not isinstance(node.op, Pointwise | View) or isinstance(node.op, Copy):
            return None
        numbers = [_the_one_number(value) for value in node.operands]
        if any(number is None for number in numbers):
            return None
        if isinstance(node.op, View):
            if len({repr(number) for number in numbers}) > 1:
                return None
            value = numbers[0]
        elif node.op in (quotient, fmod) and numbers[1] == 0:
            return None
        else:
            operands = [
                n if x.weak else number_tensor(n, x.dtype).expand(1 if x.rank else ())
                for x, n in zip(node.operands, numbers)
            ]
            value = run_node(node, operands, {}, torch.device("cpu"))[0].item()
        return fill_constant(shape=node.result.shape, value=value, dtype=node.result.dtype)

    return program.rebuild(fold)


def _the_one_number(value: Value) -> float | None:
    node = value.made_by(fill_constant)
    number = node.attrs["value"] if node else value.number if isinstance(value, Literal) else None
    return None if isinstance(number, Expr) else number


def split_constant_work(program: Program) -> tuple[Program, Program]:
    """The work that depends on constants alone, and the rest, which gets its results as inputs.

    The first program takes the constant inputs. What a kernel gets for nothing (a view, a fill,
    index arithmetic) stays in the second.
    """
    given = [value for value in program.inputs if value.const]
    known_sizes = symbols_of(size for value in given for size in value.shape)
    fixed: set[Value] = set(given)
    in_registers: set[Value] = set()
    worth_keeping: set[Value] = set()
    for node in program:
        operands = [value for value in node.operands if not isinstance(value, Literal)]
        is_pure = not node.op.effect and not isinstance(node.op, Copy)
        if not is_pure or not fixed.issuperset(operands) or not node_symbols(node) <= known_sizes:
            continue
        fixed.update(node.results)
        is_light = isinstance(node.op, Pointwise | View) or node.op in (fill_constant, iota)
        if is_light and in_registers.issuperset(operands):
            in_registers.update(node.results)
        elif node.op is not constant and not is_plain_view(node.result):
            worth_keeping.update(node.results)

    stand_ins = {value: Input("cached", value.type) for value in worth_keeping}
    originals = iter(program.nodes)
    rest = program.rebuild(
        lambda _: (
            [stand_ins[v] for v in old]
            if (old := next(originals).results) and old[0] in stand_ins
            else None
        )
    )
    rest = rest.keeping(rest.live_nodes())
    used = {*rest.outputs, *(value for node in rest for value in node.operands)}
    cached = [value for node in program for value in node.results if stand_ins.get(value) in used]
    for position, value in enumerate(cached):
        stand_ins[value].name = f"<cached {position}>"
    rest = rest.replace(inputs=[*program.inputs, *(stand_ins[value] for value in cached)])
    return Program(f"{program.name}_constants", given, cached), rest
