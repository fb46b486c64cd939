"""From a program and the facts about a call to its module: group, schedule, generate and choose.

Each runs by the estimates first. Where a measurement overrules those, it runs again.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from triweld.codegen_triton.host.launch import Launch
from triweld.codegen_triton.host.module import Module, generate_module
from triweld.compiler.choosing.chooser import Choice, Chooser, Region
from triweld.compiler.choosing.contenders import contender_of
from triweld.compiler.choosing.kernels import KernelRegion
from triweld.compiler.choosing.timing import Contender
from triweld.compiler.grouping import Grouping, Passes, group
from triweld.compiler.options import Options
from triweld.fusion.loops.kinds import nest_type
from triweld.fusion.memory.layout import strides_of
from triweld.fusion.offers import Offer, Offers
from triweld.fusion.rewrites.unfuse_attention import unfused_where_too_wide
from triweld.fusion.schedule.config import KernelConfig
from triweld.fusion.schedule.program import schedule_program
from triweld.fusion.schedule.specialisation import Specialisation
from triweld.fusion.settings import FusionSettings
from triweld.graph.nodes import Node, Origin, Value
from triweld.graph.ops.convolution import Convolution
from triweld.graph.ops.group import all_nodes
from triweld.graph.ops.memory import alias
from triweld.graph.ops.patches import Window
from triweld.graph.passes.assembly import Assembly
from triweld.graph.program import Program
from triweld.graph.symbolic.indexing import Shape
from triweld.graph.text.printer import fingerprint
from triweld.runtime.cuda.binary import compile_all
from triweld.support import cache
from triweld.support.errors import TriweldError


@dataclass(frozen=True)
class Variant:
    """One specialisation of a program. `grouped` groups it, given answers to the passes' offers.

    With `checks_the_fit` it compiles each kernel, to be sure that the GPU can launch it.
    """

    grouped: Callable[[Mapping[str, str]], Grouping]
    layouts: Sequence[Shape]
    specialisation: Specialisation
    misaligned: Collection[Value]
    options: Options
    checks_the_fit: bool = False

    def module(self, chooser: Chooser) -> Module:
        grouping = self.grouped({})
        regions = self._regions(module := self._generate(grouping))
        offered = [_OfferedRegion(x, self) for x in grouping.offers if x.ways[1:] and chooser.is_on]
        choices = chooser.choose(offered, beside=regions)
        measured = {x.offer.text: choices[x.key] for x in offered if x.key in choices}
        if any(x.key in choices and choices[x.key].way != x.default for x in offered):
            grouping = self.grouped({text: choice.way for text, choice in measured.items()})
            regions = self._regions(module := self._generate(grouping))
        self._fit(regions, chooser)
        module = self._as_chosen(grouping, module, regions, chooser.choose(regions))
        if self.checks_the_fit:
            _require_a_fit(module.launches, chooser)
        return dataclasses.replace(
            module,
            choices=_with_the_offers(module, grouping.offers, measured),
            remarks=grouping.remarks,
            setup=grouping.setup and self._setup(grouping, chooser),
        )

    def _regions(self, module: Module) -> list[KernelRegion]:
        return [KernelRegion(launch, self.options) for launch in module.launches]

    def _generate(self, grouping: Grouping, configs: Mapping[Program, KernelConfig] = {}) -> Module:
        program = unfused_where_too_wide(grouping.program, self.specialisation)
        layouts = [
            *self.layouts,
            *map(strides_of, grouping.setup.outputs if grouping.setup else ()),
        ]
        return generate_module(
            schedule_program(program, layouts, self.specialisation, self.misaligned, configs)
        )

    def _fit(self, regions: Sequence[KernelRegion], chooser: Chooser) -> None:
        kernels = [x for x in regions if self.checks_the_fit and not x.takes_the_library]
        binaries = dict(
            zip(kernels, compile_all([x.launch.source for x in kernels], chooser.binaries))
        )
        for region in regions if self.specialisation.may_use_ptx else ():
            region.fit(chooser, binaries.get(region))

    def _as_chosen(
        self,
        grouping: Grouping,
        module: Module,
        regions: Sequence[KernelRegion],
        choices: Mapping[str, Choice],
    ) -> Module:
        """The module with each kernel's config or its library calls, and a description of each."""
        of_nodes, assembly, is_changed = {x.launch.node: x for x in regions}, Assembly(), False
        configs: dict[Program, KernelConfig] = {}
        descriptions: dict[Node, str] = {}
        for node in module.program:
            if (region := of_nodes.get(node)) is None:
                assembly.add(node)
                continue
            way = choice.way if (choice := choices.get(region.key)) else region.default
            if way == region.library_way and region.library is not None:
                nodes = [x for x in assembly.inline(region.library, node) if x.op.library]
            else:
                nodes, configs[node.attrs["body"]] = [assembly.add(node)], region.configs[way]
            descriptions |= dict.fromkeys(nodes, region.description(choice))
            is_changed |= way != str(region.schedule.planned)
        if is_changed:
            module = self._generate(
                grouping._replace(program=assembly.program(module.program)), configs
            )
        return dataclasses.replace(module, choices=descriptions)

    def _setup(self, grouping: Grouping, chooser: Chooser) -> Module:
        """Nothing is timed for it, since that would not pay in one run."""
        assert grouping.setup is not None
        layouts = [each for x, each in zip(grouping.program.inputs, self.layouts) if x.const]
        alone = Grouping(grouping.setup, None, (), grouping.remarks)
        variant = dataclasses.replace(self, grouped=lambda _: alone, layouts=layouts)
        key = cache.key_of(fingerprint(grouping.setup), layouts)
        return dataclasses.replace(variant.module(chooser.untimed()), key=key)


class _OfferedRegion(Region):
    """A pass's offer. Each way is its anchors and their neighbours, compiled alone."""

    def __init__(self, offer: Offer, whole: Variant) -> None:
        self.offer, self._whole, known = offer, whole, whole.specialisation
        self.seconds, self.flops, self.default = offer.seconds, offer.flops, offer.ways[0]
        sizes = sorted((name, known.ranges[name]) for name in offer.alone[0].symbols)
        self.key = cache.key_of(offer.text, sizes, known.target, known.flags, whole.options.gemm)

    def ways(self) -> Mapping[str, float]:
        return dict.fromkeys(self.offer.ways[1:], 1)

    def contender(self, way: str, chooser: Chooser) -> Contender | None:
        (program, layouts), whole = self.offer.alone, self._whole
        gemm = "library" if way == "library" else "triton"
        settings = FusionSettings(
            self.offer.model,
            strides=dict(zip(program.inputs, layouts)),
            gemm=gemm,
            offers=Offers({self.offer.kind: way}),
            flags=whole.specialisation.flags,
        )
        grouping = group(program, settings, Passes(Options(level=whole.options.level)))
        options = dataclasses.replace(whole.options, gemm=gemm)
        alone = Variant(
            lambda _: grouping, layouts, whole.specialisation, (), options, whole.checks_the_fit
        )
        return contender_of(alone.module(chooser.untimed()), chooser, may_spill=True)


def _require_a_fit(launches: Sequence[Launch], chooser: Chooser) -> None:
    target = chooser.target
    for launch, binary in zip(
        launches, compile_all([x.source for x in launches], chooser.binaries)
    ):
        if excess := binary.excess_over(target):
            raise TriweldError(f"the kernel {launch.name} cannot run on {target.name}: it {excess}")


def _with_the_offers(
    module: Module, offers: Sequence[Offer], measured: Mapping[str, Choice]
) -> dict[Node, str]:
    """The module's descriptions, with that of each offer at the steps that came of its anchors."""
    reasons: dict[tuple[str, Origin | None], list[str]] = {}
    for offer in offers:
        choice = measured.get(offer.text) if measured and offer.ways[1:] else None
        reasons.setdefault((offer.kind, offer.anchors[0].origin), []).append(
            str(choice or offer.reason)
        )
    found = dict(module.choices)
    for node in module.program if reasons else ():
        texts = [
            text for x in all_nodes([node]) for text in reasons.get((_kind_of(x), x.origin), ())
        ]
        found[node] = "; ".join(dict.fromkeys(filter(None, [found.get(node), *texts])))
    return found


def _kind_of(node: Node) -> str:
    if isinstance(node.op, Window | Convolution):
        return "convolution"
    return "split" if nest_type(node.op) or (node.op.library and node.op is not alias) else ""
