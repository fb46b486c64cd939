"""The ways to run one kernel: with each of its configs, or as library calls and what they leave."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping

import torch

from triweld.codegen_triton.host.launch import Launch
from triweld.codegen_triton.host.single_launch import SingleLaunch
from triweld.compiler.choosing.chooser import Choice, Chooser, Region
from triweld.compiler.choosing.contenders import contender_of
from triweld.compiler.choosing.estimates import by_estimate, is_a_convolution, library_of
from triweld.compiler.choosing.timing import Contender
from triweld.compiler.options import Options
from triweld.fusion.attention.legality import AttentionNest
from triweld.fusion.loops.gemm import GroupedGemmNest
from triweld.fusion.loops.spec import nest_of
from triweld.fusion.rewrites.library_calls import with_library_gemms
from triweld.fusion.schedule.config import KernelConfig
from triweld.fusion.schedule.program import Schedule
from triweld.graph.eager.evaluate import concrete
from triweld.graph.ops.matmul import plane_count
from triweld.graph.ops.panels import is_in_panels
from triweld.graph.ops.views import view_base
from triweld.graph.passes.assembly import Assembly
from triweld.graph.program import Program
from triweld.runtime.cuda.binary import Binary, compile_kernel
from triweld.support import cache

MOST_OF_ONE_SHAPE = 3  # configs with the same blocks, so that a search covers several
MOST_RETRIES = 6


class KernelRegion(Region):
    def __init__(self, launch: Launch, options: Options) -> None:
        self.launch, self.options, known = launch, options, launch.specialisation
        self.schedule, *self._others = launch.kernel.schedules
        self.config = self.schedule.planned  # the time model's, or the nearest one that fits
        self.library_way = f"{library_of(launch)} and separate kernels"
        self.takes_the_library, self.reason = self._by_option_or_estimate()
        self.seconds, self.flops = (
            launch.seconds,
            launch.work(known.model).flops if launch.gemms else 0,
        )
        if self.schedule.nest.kind == "matmul" and not _was_offered(launch):
            self.verdict = self.takes_the_library, launch.gemms[0].operands[0].dtype
        source, sizes = launch.source, list(map(known.largest, launch.kernel.sizes))
        layouts = [(x.shape, launch.strides.get(x)) for x in launch.tensors]
        code = source.digest, source.parameters, source.blocks, source.options, source.most_programs
        settings = known.target, known.flags, options.gemm, options.attention
        self.key = cache.key_of("kernel", code, sizes, layouts, settings)

    @property
    def default(self) -> str:  # type: ignore[override]
        return self.library_way if self.takes_the_library else str(self.config)

    @property
    def configs(self) -> dict[str, KernelConfig]:
        """By name, best first. Kernels that share a launch keep theirs."""
        others = () if self._others else self.schedule.candidates
        return {str(config): config for config in (self.config, *others)}

    @functools.cached_property
    def library(self) -> Program | None:
        """The grouped program that leaves its GEMMs to the library, as TorchInductor would."""
        launch, model = self.launch, self.launch.specialisation.model
        if _was_offered(launch) or not all(map(self._may_come_apart, launch.kernel.schedules)):
            return None
        parts = [with_library_gemms(x.body, x.strides, model) for x in launch.kernel.schedules]
        if not self._others or None in parts:
            return None if self._others else parts[0]
        assembly, body = Assembly(), launch.node.attrs["body"]
        for node, part in zip(body, filter(None, parts), strict=True):
            assembly.inline(part, node)
        return assembly.program(body)

    def ways(self) -> Mapping[str, float]:
        # On made-up positions or tables, attention would skip other blocks than it does for users.
        dtypes = {x.dtype for x in self.launch.tensors if not x.weak}
        is_indexed = self.schedule.nest.kind == "attention" and dtypes & {torch.int32, torch.int64}
        if is_indexed or (self.options.gemm == "library" and self.takes_the_library):
            return {}
        has_library = not self.schedule.uses_int64 and self.library is not None
        ways = dict.fromkeys([self.library_way] * has_library + [str(self.config)], 1.0)
        # The best config for one size says little about a general plan's others.
        configs = [] if self.schedule.scheduler.is_wide else _varied([*self.configs.values()])[1:]
        ways |= {str(config): 1 / (4 + 6 * rank) for rank, config in enumerate(configs)}
        return {way: promise for way, promise in ways.items() if way != self.default}

    def contender(self, way: str, chooser: Chooser) -> Contender | None:
        single = SingleLaunch(self.launch, checks_indices=chooser.chip.device.type == "cpu")  # type: ignore[union-attr]
        if way == self.library_way and self.library is not None:
            module = single.module_of(self.library)
        else:
            module = single.module_with(self.configs[way])
        found = contender_of(module, chooser, may_spill=way in (self.default, self.library_way))
        return found and found._replace(given=_even_groups(single, chooser.sizes))

    def description(self, choice: Choice | None) -> str:
        if choice is not None:
            return str(choice)
        if self.takes_the_library:
            return self.reason
        how = "by the time model" if self.config == self.schedule.planned else "the best that fits"
        own = [f"{self.config}: {how}"] * (len(self.configs) > 1)
        return "; ".join(filter(None, [*own, self.reason]))

    def fit(self, chooser: Chooser, binary: Binary | None) -> None:
        """Take a smaller config if the first, compiled as `binary`, spills or is too large."""
        if self._others or (self.options.gemm == "library" and self.takes_the_library):
            return
        choice = chooser.recall(key := cache.key_of("fitting config", self.key))
        if choice is None and binary is not None and not binary.fits(chooser.target):
            choice = chooser.record(key, Choice(str(first_that_fits(self.launch, binary)), {}))
        self.config = self.configs.get(choice.way if choice else "", self.config)

    def _may_come_apart(self, schedule: Schedule) -> bool:
        """A GEMM may, and attention that gives no row statistics, which others would rely on."""
        if isinstance(nest := schedule.nest, AttentionNest):
            is_whole = nest.softmax is not None and len(schedule.body.outputs) == 1
            return is_whole and self.options.attention == self.options.gemm == "auto"
        # The library would have to unpack panels, which only its narrow products may make up for.
        rights = (node.operands[1] for node in nest.gemms)
        is_packed = any(is_in_panels(y) and y.dtype.itemsize >= 4 for y in rights)
        return nest.kind == "matmul" and self.options.gemm != "triton" and not is_packed

    def _by_option_or_estimate(self) -> tuple[bool, str]:
        """Whether the library takes it, and why."""
        launch, gemm = self.launch, self.options.gemm
        if launch.node.attrs["spec"].kind != "matmul" or gemm == "triton" or _was_offered(launch):
            return False, ""
        if gemm == "auto":
            return by_estimate(launch, lambda: self.library)
        if self.library is None:
            return False, "it updates an input in place, which a library call cannot"
        return True, 'gemm="library" asks for it'


def _was_offered(launch: Launch) -> bool:
    """Whether a pass has already weighed its GEMMs against the library."""
    return is_a_convolution(launch) or any(plane_count(node) > 1 for node in launch.gemms)


def first_that_fits(launch: Launch, binary: Binary) -> KernelConfig:
    """The first of the smaller configs that fits the chip, or else the one that comes nearest."""
    schedule, target = launch.kernel.schedules[0], launch.specialisation.target
    single, tried = SingleLaunch(launch), [(schedule.config, binary)]
    for config in _smaller(schedule.config, schedule.candidates):
        if tried[-1][1].fits(target):
            break
        tried.append((config, compile_kernel(single.launch_with(config).source)))
    return min(tried, key=lambda x: (bool(x[1].excess_over(target)), x[1].spill_bytes))[0]


def _smaller(config: KernelConfig, candidates: list[KernelConfig]) -> list[KernelConfig]:
    """In the order of their estimates, the candidates that each give a thread fewer elements."""
    found: list[KernelConfig] = []
    most = config.elements_per_thread
    for other in candidates:
        if other.elements_per_thread < most or (not found and other != config):
            found.append(other)
            most = min(most, other.elements_per_thread)
    return found[:MOST_RETRIES]


def _varied(configs: list[KernelConfig]) -> list[KernelConfig]:
    """In their order, but with each repeat of some blocks put back by a few places."""
    counts: Counter[tuple[int, ...]] = Counter()
    ranks: list[tuple[int, int, KernelConfig]] = []
    for config in configs:
        if counts[shape := tuple(config.blocks.values())] < MOST_OF_ONE_SHAPE:
            ranks.append((len(counts) + 2 * counts[shape] - (shape in counts), len(ranks), config))
        counts[shape] += 1
    return [config for *_, config in sorted(ranks)]


def _even_groups(single: SingleLaunch, sizes: Mapping[str, int]) -> dict[int, torch.Tensor]:
    """The ends of a grouped GEMM, by the input's position. Random ones would be an error."""
    kernel = single.program.nodes[0]
    if kernel.attrs["spec"].has_parts or not isinstance(nest := nest_of(kernel), GroupedGemmNest):
        return {}
    ends = kernel.operands[kernel.attrs["body"].inputs.index(view_base(nest.ends))]
    length, count = concrete((nest.extents[nest.grouped_loop], ends.type.numel), sizes)
    even = torch.arange(1, count + 1) * length // count
    return {single.program.inputs.index(ends): even.view(concrete(ends.shape, sizes))}
