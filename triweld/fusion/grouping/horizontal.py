"""Small kernels that do not depend on each other are launched as one: a group of groups."""

from __future__ import annotations

import bisect

from triweld.fusion.memory.layout import overwritten, strides_of
from triweld.fusion.targets.target import Cpu
from triweld.fusion.targets.time_model import CostModel
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.group import body_of, make_group
from triweld.graph.ops.lookup import put
from triweld.graph.ops.matmul import matmul
from triweld.graph.ops.memory import alias
from triweld.graph.passes.assembly import Assembly
from triweld.graph.passes.base import PassContext, graph_pass
from triweld.graph.program import Program, extract, node_symbols
from triweld.graph.symbolic.expressions import symbols_of

MOST_KERNELS_IN_A_BUNDLE = 24
MOST_TENSORS_OF_A_PART = 16  # a launch has room for 512 pointers
# In launch times. A GPU's launches overlap its kernels, and a CPU's threads all wait for each.
LONGEST_SMALL_KERNEL, LONGEST_SMALL_CPU_KERNEL = 2, 100


@graph_pass(level=2, built_in=True)
def bundle_small_kernels(program: Program, context: PassContext) -> Program:
    """Each small kernel moves up into the earliest bundle that comes after all it has to follow."""
    if not context.settings.get("fuse", True):
        return program
    costs = CostModel.of(context.settings)
    launches: list[list[Node]] = []
    open_bundles: list[int] = []
    made_at: dict[Value, int] = {}
    read_at: dict[Value, int] = {}
    storage: dict[Value, Value] = {}
    for node in program:
        changed = [storage.get(x, x) for x in map(overwritten, node.results) if x is not None]
        position, is_small = len(launches), _is_small(node, costs)
        if is_small:
            operands = [*node.operands, *(storage.get(x, x) for x in node.operands)]
            earlier = [
                *(made_at.get(x, -1) for x in operands),
                *(read_at.get(x, -1) for x in changed),
            ]
            later = open_bundles[bisect.bisect(open_bundles, max(earlier, default=-1)) :]
            position = later[0] if later else position
        if position == len(launches):
            launches.append([])
            open_bundles += [position] * is_small
        launches[position].append(node)
        if len(launches[position]) == MOST_KERNELS_IN_A_BUNDLE:
            open_bundles.remove(position)
        made_at.update(dict.fromkeys([*node.results, *changed], position))
        for value in (storage.get(x, x) for x in node.operands):
            read_at[value] = max(position, read_at.get(value, -1))
        if node.op is alias:
            storage[node.result] = storage.get(node.operands[0], node.operands[0])
    return program if len(launches) == len(program) else _assembled(program, launches)


def is_bundle(body: Program) -> bool:
    return any(body_of(node) is not None for node in body)


def _is_small(node: Node, costs: CostModel) -> bool:
    body, tensors = body_of(node), (*node.operands, *node.results)
    if body is None or is_bundle(body) or any(inner.op in (matmul, put) for inner in body):
        return False
    is_fixed = not (node_symbols(node) or symbols_of(n for x in tensors for n in strides_of(x)))
    if not is_fixed or len(tensors) > MOST_TENSORS_OF_A_PART or any(0 in x.shape for x in tensors):
        return False
    moved, target = sum(map(costs.bytes, tensors)), costs.target
    longest = LONGEST_SMALL_CPU_KERNEL if isinstance(target, Cpu) else LONGEST_SMALL_KERNEL
    return moved / target.bandwidth <= longest * target.launch_seconds


def _assembled(program: Program, launches: list[list[Node]]) -> Program:
    assembly = Assembly()
    for members in launches:
        results = [value for member in members for value in member.results]
        node = make_group(*extract("bundle", members, results)) if members[1:] else members[0]
        assembly.add(node, results)
    return assembly.program(program)
