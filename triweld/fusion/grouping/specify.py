"""Specs for groups that have none: written by hand, saved in format 1, or changed by a pass."""

from __future__ import annotations

import contextlib

from triweld.fusion.loops.kinds import anchored_nest
from triweld.fusion.loops.nest import NotOneKernel
from triweld.fusion.loops.spec import make_kernel
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.group import body_of, spec_of
from triweld.graph.passes.base import graph_pass
from triweld.graph.passes.cleanup import dce, decompose
from triweld.graph.program import Program


@graph_pass(built_in=True)
def specify_kernels(program: Program) -> Program:
    """Derive each missing spec, or raise for a group that cannot be one kernel."""
    return program.rebuild(_specified) if any(map(_lacks_a_spec, program)) else program


def _lacks_a_spec(node: Node) -> bool:
    return body_of(node) is not None and spec_of(node) is None


def _specified(node: Node) -> tuple[Value, ...] | None:
    if not _lacks_a_spec(node):
        return None
    body = specify_kernels(dce(decompose(node.attrs["body"])))
    operands, reasons = list(node.operands), node.attrs["reasons"]
    if any(map(spec_of, body)):
        reads_another = any(x.node is not None for part in body for x in part.operands)
        return make_kernel(body, operands, "chain" if reads_another else "bundle", reasons).results
    nest, misfit = anchored_nest(body)
    if misfit is not None and nest.gemms:
        with contextlib.suppress(NotOneKernel):  # then the misfit is the more telling error
            return make_kernel(body, operands, "attention", reasons).results
    return make_kernel(body, operands, None, reasons).results
