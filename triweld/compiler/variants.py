"""From a grouped program and the facts about a call, to the function that runs it."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch

from triweld.codegen_triton.host.launch import Launch
from triweld.codegen_triton.host.module import Module, generate_module
from triweld.fusion.rewrites.unfuse_attention import unfused_where_too_wide
from triweld.fusion.schedule.config import KernelConfig
from triweld.fusion.schedule.program import schedule_program
from triweld.fusion.schedule.specialisation import Specialisation
from triweld.fusion.targets.cpu import CpuTarget
from triweld.graph.nodes import Value
from triweld.graph.program import Program
from triweld.graph.symbolic.indexing import Shape
from triweld.runtime.autotune import choices, search
from triweld.runtime.autotune.library import Decision
from triweld.runtime.cpu.processor import Processor
from triweld.runtime.cuda.binary import Binary, compile_all
from triweld.runtime.cuda.gpu import Gpu
from triweld.runtime.interpreter.kernel import InterpretedKernel
from triweld.runtime.loader import DirectFunction, HostFunction, eager_steps, execute, load_kernel
from triweld.support.errors import TriweldError
from triweld.support.progress import with_progress


@dataclass(frozen=True)
class Variant:
    """With a `tuning_budget`, in seconds for each kernel, configs are chosen by measurement.

    Not under the deterministic flag, since another config adds in another order.
    """

    program: Program
    layouts: Sequence[Shape]
    specialisation: Specialisation
    misaligned: Collection[Value]
    tuning_budget: float | None
    gemm: str = "auto"

    def planned(self) -> Module:
        """With what the cache knows. It compiles nothing and times nothing."""
        return self._with_choices(*self._recalled())

    def interpreted(self) -> HostFunction:
        return interpreted(self._with_choices(self._generate(self.program, {}), {}, {}))

    def fitted(self) -> Module:
        """As `planned`, but compiled to be sure that each kernel can be launched on the target."""
        module, keys, found = self._recalled()
        wanted = [x for x in self._kernels(module, keys, found) if x in keys]
        _replace_misfits(keys, found, compile_all(x for x in wanted if keys[x] not in found))
        module = self._with_choices(module, keys, found)
        for launch, binary in compile_all(x for x in module.launches if _has_gemms(x)).items():
            if excess := binary.excess_over(target := self.specialisation.target):
                raise TriweldError(
                    f"the kernel {launch.name} cannot run on {target.name}: it {excess}"
                )
        return module

    def compiled(self, gpu: Gpu, sizes: Mapping[str, int]) -> tuple[Module, DirectFunction]:
        module, keys, found = self._recalled()
        may_tune = self._is_tuning and not gpu.is_capturing()
        wanted = module.launches if may_tune else self._kernels(module, keys, found)
        binaries = compile_all(x for x in wanted if keys.get(x) not in found)
        _replace_misfits(keys, found, binaries)
        if may_tune:
            self._tune(keys, found, gpu, sizes)
        module = self._with_choices(module, keys, found)
        return module, gpu.load(module, binaries)

    def native(self, processor: Processor, sizes: Mapping[str, int]) -> DirectFunction:
        """A GPU's plan runs as it is: times taken here would say nothing of that GPU."""
        if not isinstance(self.specialisation.target, CpuTarget):
            return processor.load(self._with_choices(self._generate(self.program, {}), {}, {}))
        module, keys, found = self._recalled()
        self._tune(keys, found, processor, sizes)
        return processor.load(self._with_choices(module, keys, found))

    @property
    def _is_tuning(self) -> bool:
        return self.tuning_budget is not None and not self.specialisation.flags.deterministic

    def _recalled(self) -> tuple[Module, dict[Launch, str], dict[str, choices.Choice]]:
        """The time model's module, the keys of its tunable launches, and their records."""
        module = self._generate(self.program, {})
        keys = choices.tunable_launches(module)
        return module, keys, choices.recall(keys)

    def _decisions(
        self, module: Module, keys: Mapping[Launch, str], found: Mapping[str, choices.Choice]
    ) -> dict[Launch, Decision]:
        made = {
            x: choices.decide(x, found.get(keys.get(x, "")), self.gemm, self._is_tuning)
            for x in module.launches
        }
        return {launch: decision for launch, decision in made.items() if decision is not None}

    def _kernels(
        self, module: Module, keys: Mapping[Launch, str], found: Mapping[str, choices.Choice]
    ) -> list[Launch]:
        """The launches that the library does not take over."""
        decisions = self._decisions(module, keys, found)
        return [x for x in module.launches if x not in decisions or decisions[x].program is None]

    def _tune(
        self,
        keys: Mapping[Launch, str],
        found: dict[str, choices.Choice],
        chip: search.Chip,
        sizes: Mapping[str, int],
    ) -> None:
        if (budget := self.tuning_budget) is None or not self._is_tuning:
            return
        is_library = self.gemm == "library"
        launches = {key: x for x, key in keys.items() if not (is_library and _is_a_gemm(x))}
        wanted = [key for key in launches if _needs_a_search(launches[key], found.get(key), budget)]
        for key in with_progress(wanted, "tuning", len(wanted)):
            launch = launches[key]
            start = found[key].config if key in found else launch.kernel.schedules[0].config
            with contextlib.suppress(torch.OutOfMemoryError):  # the run itself may still fit
                found[key] = choices.record(key, search.fastest(launch, start, chip, sizes, budget))

    def _generate(self, program: Program, chosen: Mapping[Program, KernelConfig]) -> Module:
        program = unfused_where_too_wide(program, self.specialisation)
        return generate_module(
            schedule_program(program, self.layouts, self.specialisation, self.misaligned, chosen)
        )

    def _with_choices(
        self, module: Module, keys: Mapping[Launch, str], found: Mapping[str, choices.Choice]
    ) -> Module:
        chosen = {launch: found[key] for launch, key in keys.items() if key in found}
        return choices.applied(module, chosen, self._decisions(module, keys, found), self._generate)


def interpreted(module: Module) -> HostFunction:
    kernels = {x.name: InterpretedKernel(load_kernel(x.source, x.name)) for x in module.launches}
    return execute(module.host_source, {**kernels, "eager": eager_steps(module)})["run"]


def _replace_misfits(
    keys: Mapping[Launch, str], found: dict[str, choices.Choice], binaries: Mapping[Launch, Binary]
) -> None:
    for key, launch in {key: x for x, key in keys.items() if x in binaries}.items():
        if key not in found and (choice := search.first_that_fits(launch, binaries[launch])):
            found[key] = choices.record(key, choice)


def _has_gemms(launch: Launch) -> bool:
    return any(each.nest.gemms for each in launch.kernel.schedules)


def _is_a_gemm(launch: Launch) -> bool:
    return launch.node.attrs["spec"].kind == "matmul"


def _needs_a_search(launch: Launch, known: choices.Choice | None, budget: float) -> bool:
    if launch.kernel.options.get("debug"):
        return False  # it checks indices, and made-up ones could fail
    if known is None or known.seconds is None:
        return True
    return known.cut_at is not None and known.cut_at < budget
