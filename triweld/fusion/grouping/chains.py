"""Which of a CPU's convolutions form chains, as expand, depthwise and project do in a MobileNet."""

from __future__ import annotations

from itertools import pairwise

from triweld.fusion.grouping.specify import specify_kernels
from triweld.fusion.loops.chain import Link, link_between
from triweld.fusion.loops.spec import make_kernel, nest_of
from triweld.fusion.loops.tiled import StripNest
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.cpu import CpuTarget
from triweld.graph.nodes import Node
from triweld.graph.passes.assembly import Assembly
from triweld.graph.passes.base import PassContext, graph_pass
from triweld.graph.program import Program, extract

MOST_KERNELS = 3  # each adds to the rows that a program computes again at its start
CACHES_OF_AN_IMAGE = 0.4  # a smaller one is read again from L2 or L3 soon enough


@graph_pass(level=2, built_in=True)
def chain_convolutions(program: Program, context: PassContext) -> Program:
    """Run neighbouring convolutions row by row where the image between them outgrows the cache."""
    settings = FusionSettings.of(context)
    model, cpu = settings.model, settings.model.target
    if not (isinstance(cpu, CpuTarget) and settings.fuse):
        return program
    program, links = specify_kernels(program), dict[Node, Link]()
    for writer, reader in pairwise(program):
        is_large = sum(map(model.bytes, writer.results)) > CACHES_OF_AN_IMAGE * cpu.cache_bytes
        link = link_between(writer, reader) if is_large else None
        if link and program.users(link.image) == [reader] and link.image not in program.outputs:
            links[reader] = link
    chains = {node: [node] for node in program}
    for reader in sorted(links, key=lambda x: -model.bytes(links[x].image)):
        writer = links[reader].image.node
        assert writer is not None
        joined = chains[writer] + chains[reader]
        if (
            len(joined) <= MOST_KERNELS
            and _held_bytes(joined, links, settings) <= cpu.cache_bytes // cpu.multiprocessors // 2
        ):
            chains |= dict.fromkeys(joined, joined)
    assembly = Assembly()
    for node in (x for x in program if x is chains[x][-1]):
        members = chains[node]
        chain = (
            make_kernel(*extract("chain", members, node.results), "chain") if members[1:] else node
        )
        assembly.add(chain, node.results)
    return program if len(assembly.nodes) == len(program) else assembly.program(program)


def _held_bytes(chain: list[Node], links: dict[Node, Link], settings: FusionSettings) -> int:
    """Those of its rings and its weights, which a thread reads again for each row."""
    rings = sum(4 * links[x].span * links[x].row_length for x in chain[1:])
    weights = 0
    for nest in map(nest_of, chain):
        assert isinstance(nest, StripNest)
        weights += 4 * settings.model.guess(nest.extents["n"] * nest.extents["g"]) * nest.taps
    return rings + weights
