"""Which of a CPU's convolutions form chains, as expand, depthwise and project do in a MobileNet."""

from __future__ import annotations

from itertools import pairwise

import torch

from triweld.fusion.grouping.specify import specify_kernels
from triweld.fusion.loops.spec import make_kernel, nest_of
from triweld.fusion.loops.tiled import StripNest
from triweld.fusion.memory.rings import Link, link_between
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.cpu import CpuTarget
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.nodes import Node
from triweld.graph.passes.assembly import Assembly
from triweld.graph.passes.base import PassContext, graph_pass
from triweld.graph.program import Program, extract

MOST_KERNELS = 3  # each adds to the rows that a program computes again at its start
SMALLEST_IMAGE = 0.4  # as a share of L2, which holds a smaller one beside its neighbours
MOST_HELD = 0.5  # of one thread's L2, in rings and weights


@graph_pass(level=2, built_in=True)
def chain_convolutions(program: Program, context: PassContext) -> Program:
    """Run neighbouring convolutions row by row where the image between them outgrows the cache."""
    settings = FusionSettings.of(context)
    model, cpu = settings.model, settings.model.target
    if not (isinstance(cpu, CpuTarget) and settings.fuse):
        return program
    links = _large_links(program := specify_kernels(program), model)
    chains, room = {node: [node] for node in program}, cpu.cache_bytes / cpu.multiprocessors
    for writer, reader in sorted(links, key=lambda pair: -model.bytes(pair[0].result)):
        joined = chains[writer] + chains[reader]
        rings = sum(links[pair].span * links[pair].row_length for pair in pairwise(joined))
        held = torch.float32.itemsize * (rings + sum(_weights_of(x, model) for x in joined))
        if len(joined) <= MOST_KERNELS and held <= MOST_HELD * room:
            chains |= dict.fromkeys(joined, joined)
    assembly = Assembly()
    for node in (x for x in program if x is chains[x][-1]):
        if chains[node][1:]:
            assembly.add(
                make_kernel(*extract("chain", chains[node], node.results), "chain"), node.results
            )
        else:
            assembly.add(node)
    return program if len(assembly.nodes) == len(program) else assembly.program(program)


def _large_links(program: Program, model: TimeModel) -> dict[tuple[Node, Node], Link]:
    """By writer and reader, the large images that nothing else needs."""
    found = {}
    for writer, reader in pairwise(program):
        is_large = sum(map(model.bytes, writer.results)) > SMALLEST_IMAGE * model.target.cache_bytes
        link = link_between(writer, reader) if is_large else None
        if link and program.users(link.image) == [reader] and link.image not in program.outputs:
            found[writer, reader] = link
    return found


def _weights_of(kernel: Node, model: TimeModel) -> int:
    """How many its convolution has."""
    nest = nest_of(kernel)
    assert isinstance(nest, StripNest)
    return model.guess(nest.extents["n"] * nest.extents["g"]) * nest.taps
