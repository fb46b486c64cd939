"""Which nest prefetches which tensor.

A kernel that makes several passes over a tile would wait for memory in the first and leave it idle
in the rest, and a tile's short rows end before the hardware has noticed them. So the passes over
one tile share the job of fetching the next.

Triton has no prefetch, so a kernel asks for one with a volatile load whose mask is `False`.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from triweld.codegen_c.facts import Fact
from triweld.codegen_c.ir import (
    LONGEST_SHUFFLED_STEP,
    Node,
    bits,
    is_one_vector,
    through_views,
    walk,
)
from triweld.codegen_c.steps import Step, inputs_of, tensor_accesses
from triweld.codegen_c.storage import Storage

FIRST_CACHE_SHARE, SECOND_CACHE_SHARE = 32 << 10, 256 << 10  # bytes that the next tiles may take
STREAM_DISTANCE = 8 << 10  # a reduction of a larger tile only looks ahead, past the end of a page
LINE_BYTES = 64


class Prefetch(NamedTuple):
    access: Node  # a load or a store
    loop: Node | None  # the next tile is that of its next iteration, or else of the next program
    locality: int  # as `__builtin_prefetch` takes it
    distance: int = 0  # in bytes, if it stays in this tile instead


def plan_prefetches(steps: list[Step], storage: Storage) -> dict[Step, list[Prefetch]]:
    planned: dict[Step, list[Prefetch]] = defaultdict(list)
    everything = list(walk(steps))
    if any(step.node.kind == "dot" for step in everything):
        return planned  # a GEMM fetches its own operands, and would push out anything else
    for load in (x for x in storage.facts if x.kind == "load" and not storage.is_live(x)):
        if through_views(load.operands[1])[0].is_constant(0):
            nests = (x for x in everything if x.roots and x.shape == load.shape)
            for nest in itertools.islice((x for x in nests if x.node.loops == load.loops), 1):
                planned[nest].append(Prefetch(load, None, 2, STREAM_DISTANCE))
    for nest in (x for x in everything if any(root.kind == "interleave" for root in x.roots)):
        planned[nest] += _ahead_of_groups(nest, storage)
    bodies = [(None, steps), *((x.node, x.body) for x in everything if x.node.kind == "for")]
    for loop, body in bodies:
        for passes in _passes(body):
            streams = _streams(passes, loop, storage)
            size = math.prod(passes[0].shape) * sum(bits(x.type) for x in streams) // 8
            work = {nest: _work(nest, storage) for nest in passes}
            if size > SECOND_CACHE_SHARE and passes[0].node.kind == "reduce":
                planned[passes[0]] += [Prefetch(x, loop, 2, STREAM_DISTANCE) for x in streams]
            if loop is not None and not streams:
                planned[passes[0]] += _ahead_in_each_run(passes[0], loop, storage)
            for access in streams if size <= SECOND_CACHE_SHARE else ():
                nest = max(passes, key=lambda x: work[x] / (len(planned[x]) + 1))
                planned[nest].append(Prefetch(access, loop, 3 if size <= FIRST_CACHE_SHARE else 2))
    return planned


def epilogue_accesses(dot: Node, storage: Storage) -> list[Node]:
    """A load and a store of rows of a GEMM's tile that follow it, which the GEMM prefetches."""
    if dot.loops or dot in storage.direct:
        return []
    later = list(storage.facts)
    found: dict[str, Node] = {}
    for node in itertools.takewhile(lambda x: x.kind != "dot", later[later.index(dot) + 1 :]):
        if node.kind in ("load", "store") and node.shape == dot.shape and not node.loops:
            offset = storage.facts[node.operands[0]]
            has_rows = offset.is_linear and offset.steps[0] != 0 and offset.steps[1] == 1
            if has_rows and _is_foreseeable(offset) and storage.is_live(node):
                found.setdefault(node.kind, node)
    return list(found.values())


def _passes(body: list[Step]) -> Iterator[list[Step]]:
    """The nests over each matrix of lanes."""
    alike = defaultdict(list)
    for step in body:
        if step.roots and len(step.shape) == 2 and not is_one_vector(step.shape):
            alike[step.shape, step.extents].append(step)
    yield from alike.values()


def _streams(passes: list[Step], loop: Node | None, storage: Storage) -> list[Node]:
    """One access for each range of memory that differs from this tile to the next."""
    found: dict[tuple[int, int], Node] = {}
    for root in (root for nest in passes for root in nest.roots):
        for access, axes in tensor_accesses(root, storage):
            offset = storage.facts[access.operands[0]]
            moves = loop.attribute in offset.loops if loop else offset.has_program
            if moves and offset.is_linear and _is_foreseeable(offset) and axes == (0, 1):
                found[access.attribute, offset.first or 0] = access
    return [found[key] for key in sorted(found)]


def _ahead_in_each_run(nest: Step, loop: Node, storage: Storage) -> list[Prefetch]:
    """Prefetches for loads whose offsets have quotients, as in the parts of a column sum."""
    loads = {
        x for root in nest.roots for x, _ in tensor_accesses(root, storage) if x.kind == "load"
    }
    moving = (x for x in storage.facts if x in loads and len(x.shape) == 2)  # in the kernel's order
    offsets = ((x, storage.facts[x.operands[0]]) for x in moving)
    return [
        Prefetch(x, loop, 2, STREAM_DISTANCE)
        for x, offset in offsets
        if loop.attribute in offset.loops and _is_foreseeable(offset)
    ]


def _ahead_of_groups(nest: Step, storage: Storage) -> Iterator[Prefetch]:
    """Prefetches for a flat loop over short groups, whose shuffles leave few loads in flight."""
    found = {x for root in nest.roots for x, _ in tensor_accesses(root, storage)}
    for access in {x.attribute: x for x in storage.facts if x in found}.values():
        match storage.facts[access.operands[0]].steps:
            case [int(step)] if 1 < step <= LONGEST_SHUFFLED_STEP:
                for k in range(step):
                    yield Prefetch(access, None, 3, STREAM_DISTANCE + k * LINE_BYTES)


def _is_foreseeable(offset: Fact) -> bool:
    """Whether the next tile's address takes no load. There may be no next tile."""
    return offset.first is not None and offset.known_after < 0


def _work(nest: Step, storage: Storage) -> int:
    seen, pending = set(nest.filled), [x for root in nest.roots for x in inputs_of(root)]
    while pending:
        if (node := pending.pop()) not in seen and node not in storage.stored:
            seen.add(node)
            pending += node.operands
    return len(nest.roots) + sum(map(storage.own_work, seen))
