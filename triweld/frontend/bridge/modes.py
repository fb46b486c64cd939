"""A program in inference mode, which is what `eval()` and `for_inference` make of it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from triweld.graph.nodes import Node, Value
from triweld.graph.ops.fills import dropout
from triweld.graph.ops.memory import get_parameter, set_parameter, write
from triweld.graph.ops.modes import by_mode, training_only
from triweld.graph.ops.norms import batch_norm
from triweld.graph.passes.cleanup import cse, dce
from triweld.graph.passes.simplification import remove_identity
from triweld.graph.program import Program, inline_with_effects, producers
from triweld.support.errors import TriweldError


def in_inference_mode(program: Program) -> Program:
    """The program with dropout off, and the running statistics in each batch norm."""
    result = dce(program.rebuild(switched))
    for node in (node for node in result if node.op is training_only):
        raise TriweldError(
            f"the program {program.name!r} has no inference mode: {node.attrs['reason']}",
            hint="build it for inference, or capture its model in eval() mode",
        )
    return result


def switched(node: Node) -> Sequence[Value] | None:
    """What takes the place of a node in inference mode."""
    if node.op is dropout:
        return node.operands[:1]
    if node.op is by_mode:
        return node.operands[1:]
    if node.op is not batch_norm or node.attrs["is_test"]:
        return None
    return [batch_norm(*node.operands, **node.attrs | {"is_test": True}), *node.operands[3:]]


def with_both_modes(training: Program, inference: Program) -> Program:
    """The first, which becomes the second in inference mode.

    A parameter is set in that mode too if its new value is a `by_mode`.
    """
    if [y.type for y in training.outputs] != [y.type for y in inference.outputs]:
        raise TriweldError("the model gives other results")
    wanted, effects = inline_with_effects(inference, training.inputs)
    inferring = training.rebuild(switched)
    if not all(_are_equal(_writes(inferring), _writes(effects))):
        raise TriweldError("the model writes other values to its inputs")
    each = zip(training.outputs, wanted, _are_equal(inferring.outputs, wanted))
    outputs = [y if is_equal else by_mode(y, other) for y, other, is_equal in each]
    updates = _updates(training)
    for name, new in _updates(effects).items():
        old = get_parameter(name=name, shape=new.shape, dtype=new.dtype)
        updates[name] = by_mode(updates.get(name, old), new)
    sets = [set_parameter.apply(new, name=name) for name, new in updates.items()]
    merged = training.replace(
        nodes=[*(node for node in training if node.op is not set_parameter), *sets],
        parameters={**inference.parameters, **training.parameters},
    )
    return cse(with_outputs(merged, outputs))


def with_outputs(program: Program, outputs: Sequence[Value]) -> Program:
    """The program with other outputs, whose ops come before its updates."""
    updates = [node for node in program if node.op in (set_parameter, write)]
    others = [node for node in program if node.op not in (set_parameter, write)]
    needed = producers([*outputs, *(x for node in updates for x in node.operands)])
    return program.replace(outputs=outputs, nodes=[*others, *needed, *updates])


def _are_equal(these: Sequence[Value], those: Sequence[Value]) -> list[bool]:
    """Whether each pair is computed in the same way."""
    merged = cse(remove_identity(Program("both", (), [*these, *those]))).outputs
    return [a is b for a, b in itertools.zip_longest(merged[: len(these)], merged[len(these) :])]


def _writes(nodes: Iterable[Node]) -> list[Value]:
    return [x for node in nodes if node.op is write for x in node.operands]


def _updates(nodes: Iterable[Node]) -> dict[str, Value]:
    return {node.attrs["name"]: node.operands[0] for node in nodes if node.op is set_parameter}
