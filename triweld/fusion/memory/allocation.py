"""When each buffer of a grouped program is allocated, reused and freed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from triweld.fusion.memory.layout import overwritten
from triweld.graph.nodes import Literal, Node, Value
from triweld.graph.ops.group import body_of
from triweld.graph.ops.memory import write
from triweld.graph.program import Program
from triweld.graph.symbolic.indexing import Shape
from triweld.support.algorithms import dead_after


class Allocate(NamedTuple):
    value: Value
    reused: Value | None  # a dead value whose buffer it takes
    is_temporary: bool  # only kernels see it, so it can come from a pool
    donor: Value | None = None  # an operand that it overwrites instead, if no one else holds that


class Rename(NamedTuple):
    """`value` is another name for the buffer of `earlier`."""

    value: Value
    earlier: Value


class Free(NamedTuple):
    values: list[Value]


Step = Allocate | Rename | Free | Node


def plan_allocations(
    program: Program,
    strides: Mapping[Value, Shape],
    overwritable: Mapping[Value, Sequence[Value]],
    is_pooled: bool,
    scratch: Mapping[Node, Value] = {},
) -> Iterator[Step]:
    """The nodes in order, with what happens to memory between them.

    A buffer is reused only by the very next kernel. Keeping it longer would raise the peak.
    """
    temporaries = _temporaries(program)
    for result in () if is_pooled else reversed(list(overwritable)):
        if result not in temporaries:  # it can take only a tensor that torch has allocated
            temporaries.difference_update(overwritable[result])
    reusable: set[Value] = set()  # no other tensor can be a view of these
    touched = [program.inputs, *((*node.operands, *node.results) for node in program)]
    dead, *deaths = dead_after(touched, kept=set(program.outputs))

    def take_a_dead_buffer(value: Value) -> Value | None:
        for old in filter(reusable.__contains__, dead):
            is_alike = (old.type, strides[old]) == (value.type, strides[value])
            if is_alike and (value in temporaries or old not in temporaries):
                dead.remove(old)
                return old
        return None

    for node, dying in zip(program, deaths):
        renames = _renames(node)
        fresh = [x for x in node.results if x not in renames and body_of(node) is not None]
        allocations = []
        for value in fresh:
            is_temporary = value in temporaries
            donors = (x for x in overwritable.get(value, ()) if x in dying)
            donor = next((x for x in donors if is_temporary or x not in temporaries), None)
            reused = take_a_dead_buffer(value) if donor is None else None
            allocations.append(Allocate(value, reused, is_temporary, donor))
        yield from [Free(dead)] if dead else []
        yield from allocations
        yield from [Allocate(scratch[node], None, True)] if node in scratch else []
        yield from map(Rename._make, renames.items())
        yield node
        reusable.update(fresh)
        reusable.difference_update(each.donor for each in allocations)  # its buffer may live on
        reusable.difference_update(node.operands if body_of(node) is None else renames.values())
        dead = [value for value in dying if not isinstance(value, Literal)]
        dead += [scratch[node]] if node in scratch else []
    yield from [Free(dead)] if dead else []


def _renames(node: Node) -> dict[Value, Value]:
    """The results that update an operand in place, or that repeat an earlier result."""
    if (body := body_of(node)) is None:
        return {node.result: node.operands[0]} if node.op is write else {}
    outer: dict[Value, Value] = dict(zip(body.inputs, node.operands, strict=True))
    found = {}
    for inner, value in zip(body.outputs, node.results, strict=True):
        changed = overwritten(inner)
        if (earlier := outer.get(inner if changed is None else changed)) is not None:
            found[value] = earlier
        outer[inner] = value
    return found


def _temporaries(program: Program) -> set[Value]:
    """The results that only kernels read, and that have no second name."""
    results, exposed = set[Value](), set(program.outputs)
    for node in program:
        if body_of(node) is None:
            exposed.update(node.operands, node.results)
        exposed.update(*_renames(node).items())
        results.update(node.results)
    return results - exposed
