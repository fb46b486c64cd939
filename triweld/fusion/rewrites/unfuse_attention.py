"""Undoing the fusion of attention, for a call whose head dimension no kernel can hold."""

from __future__ import annotations

from triweld.fusion.attention.legality import AttentionNest
from triweld.fusion.grouping.cluster import cluster
from triweld.fusion.loops.spec import nest_of
from triweld.fusion.schedule.attention import fits_the_target
from triweld.fusion.schedule.specialisation import Specialisation
from triweld.fusion.settings import FusionSettings
from triweld.graph.ops.group import spec_of
from triweld.graph.passes.assembly import Assembly
from triweld.graph.passes.manager import PassManager
from triweld.graph.program import Program


def unfused_where_too_wide(program: Program, specialisation: Specialisation) -> Program:
    """A symbolic head dimension may have grown since grouping, or the target may be smaller.

    Then no attention stays fused, since kernels that share a row max have to round scores alike.
    """
    kernels = (node for node in program if (spec := spec_of(node)) and spec.kind == "attention")
    nests = {node: nest for node in kernels if isinstance(nest := nest_of(node), AttentionNest)}
    if all(fits_the_target(x.attrs["body"], nest, specialisation) for x, nest in nests.items()):
        return program
    passes = PassManager([cluster], settings=FusionSettings(specialisation.model).by_name())
    assembly = Assembly()
    for node in program:
        if node in nests:
            assembly.inline(passes.run(node.attrs["body"]), node)
        else:
            assembly.add(node)
    return assembly.program(program)
