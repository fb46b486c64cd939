"""What a compiled program would launch, and how many bytes each launch moves."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from triweld.codegen_triton.host.launch import Launch
from triweld.codegen_triton.host.single_launch import SingleLaunch
from triweld.fusion.targets.cpu import CpuTarget
from triweld.fusion.targets.lookup import find_target
from triweld.fusion.targets.target import Target
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.passes.manager import PassRecord
from triweld.graph.program import Program
from triweld.runtime.cpu.lowering import lowered
from triweld.runtime.cuda.binary import Binary, compile_kernel
from triweld.runtime.host import TritonHost
from triweld.runtime.plan import Plan
from triweld.support.errors import SourceLine, TriweldError
from triweld.tools.eager_work import GraphBreak
from triweld.tools.explain.advice import advice_for
from triweld.tools.explain.machine_code import compiled_seconds


@dataclass(frozen=True)
class LaunchReport:
    """`kind` is "library", "fallback", or a kernel's kind. `lines` are the user's.

    `reasons` says, for each earlier launch that it reads from, why the two are not one.
    `estimated_seconds` comes from the target's rates, not from a clock. `choice` says which config
    a kernel has, and whether the time model or a measurement chose it. `source_lines` are
    `lines` with their files and their code. `roofline_seconds` is the time of its bytes or of its
    arithmetic at the target's full rates, whichever is longer.
    """

    name: str
    kind: str
    ops: tuple[str, ...]
    lines: tuple[str, ...]
    bytes: int
    reasons: tuple[str, ...]
    estimated_seconds: float = field(default=0.0, kw_only=True)
    choice: str = field(default="", kw_only=True)
    source_lines: tuple[SourceLine, ...] = field(default=(), kw_only=True, repr=False)
    roofline_seconds: float = field(default=0.0, kw_only=True, repr=False)
    measured_seconds: float | None = field(default=None, kw_only=True)

    @property
    def roofline_distance(self) -> float | None:
        """The measured time over the roofline's. Data that is in a cache can bring it below 1."""
        if self.measured_seconds is None or not self.roofline_seconds:
            return None
        return self.measured_seconds / self.roofline_seconds


@dataclass(frozen=True)
class KernelReport(LaunchReport):
    """Its kind is such as "pointwise", "reduction", "matmul", "attention" or "bundle"."""

    source: str = field(repr=False)
    programs: int
    config: Mapping[str, int]
    target: Target = field(repr=False)
    _launch: Launch = field(repr=False)
    _sizes: Mapping[str, int] = field(repr=False)

    @property
    def c_source(self) -> str | None:
        """What `source` is lowered to, in a plan for the CPU. It takes no C compiler."""
        return lowered(self._launch.source).source if isinstance(self.target, CpuTarget) else None

    def compile(self, target: str | Target | None = None) -> Binary:
        """Compile for the report's GPU. For another one, the kernel is scheduled anew."""
        chip = self.target if target is None else find_target(target)
        if isinstance(chip, CpuTarget):
            hint = 'name one, such as "sm_90"; c_source shows a kernel for the CPU'
            raise TriweldError("registers and shared memory are counted for a GPU", hint=hint)
        launch = self._launch
        if chip != launch.specialisation.target:
            launch = SingleLaunch(launch, target=chip).launch_with(None)
        return compile_kernel(launch.source)

    def estimate_compiled(self) -> float:
        """Compile it, and estimate its seconds anew from the machine code."""
        model = TimeModel(self.target, self._sizes, self._launch.specialisation.tf32)
        return compiled_seconds(self._launch, self.compile(), model)


@dataclass(repr=False)
class Launches:
    """`steps` are the launches of one run, in order; `setup` are those that run once.

    `peak_bytes` is the most memory that a run holds at once, beyond its inputs and parameters.
    `programs` are the grouped programs that the `plans` were made from. `graph_breaks` are
    where Dynamo ends a graph or gives up on one; tensor work that it leaves out is a fallback.
    With `measure=True`, `measured_seconds` is a whole call's, and `eager_seconds` is eager's.
    """

    target: Target
    steps: list[LaunchReport] = field(default_factory=list)
    setup: list[LaunchReport] = field(default_factory=list)
    plans: list[Plan] = field(default_factory=list)
    passes: list[PassRecord] = field(default_factory=list)
    peak_bytes: int = 0
    programs: list[Program] = field(default_factory=list)
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    measured_seconds: float | None = None
    eager_seconds: float | None = None

    @property
    def launches(self) -> int:
        return len(self.steps)

    @property
    def bytes(self) -> int:
        """For each launch, its distinct inputs read once and its outputs written once."""
        return sum(step.bytes for step in self.steps)

    @property
    def estimated_seconds(self) -> float:
        """From the target's rates, not from a clock."""
        return sum(step.estimated_seconds for step in self.steps)

    @property
    def advice(self) -> dict[str, str]:
        """What you can do about each cause that the steps give as a reason."""
        return advice_for(reason for step in self.steps for reason in step.reasons)

    @property
    def kernels(self) -> list[KernelReport]:
        return [step for step in self.steps if isinstance(step, KernelReport)]

    @property
    def library_calls(self) -> list[str]:
        return [step.name for step in self.steps if step.kind == "library"]

    @property
    def fallbacks(self) -> list[str]:
        return [step.name for step in (*self.setup, *self.steps) if step.kind == "fallback"]

    @property
    def sources(self) -> list[str]:
        return [TritonHost(plan).module for plan in self.plans]

    @property
    def source(self) -> str:
        """The generated modules: their kernels, and the host functions that launch them."""
        return "\n\n".join(self.sources)

    @property
    def c_source(self) -> str:
        """Each distinct kernel's C under its name. It is empty in a plan for a GPU."""
        kernels = (x for x in (*self.setup, *self.steps) if isinstance(x, KernelReport))
        listings = (f"// {x.name}\n{code}" for x in kernels if (code := x.c_source))
        return "\n".join(dict.fromkeys(listings))
