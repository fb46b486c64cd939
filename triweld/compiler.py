"""The whole pipeline, and its options."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from triweld.fusion.attention.fusing import fuse_attention
from triweld.fusion.loops.kinds import is_fusible
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.calibration import calibrated
from triweld.fusion.targets.gpu import target_of
from triweld.fusion.targets.lookup import find_target
from triweld.fusion.targets.target import Target
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.eager.arguments import as_argument, find_device, find_sizes
from triweld.graph.eager.as_an_op import Backward
from triweld.graph.eager.checks import sent_to
from triweld.graph.eager.interface import GRAPH_BREAK, Call, Interface
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.calls import display_name
from triweld.graph.ops.group import body_of
from triweld.graph.ops.memory import materialize, write
from triweld.graph.passes.base import Pass, find_passes
from triweld.graph.passes.folding import split_constant_work
from triweld.graph.passes.manager import PassManager, PassRecord
from triweld.graph.program import Program
from triweld.runtime.autotune.convolutions import convolution_times
from triweld.runtime.constants import Constant, Constants
from triweld.runtime.cuda.streams import Kept, is_only_recorded
from triweld.runtime.engines import ENGINES, Engine, chip_of
from triweld.runtime.executable import Executable, engine_for
from triweld.runtime.hints import Hints
from triweld.support.compat.of_torch import numeric_settings
from triweld.support.errors import TriweldError, blaming_the_caller, unknown
from triweld.support.flags import Flags

SIMPLIFY = (
    "simplify",
    "decompose",
    "dce",
    "remove_identity",
    "simplify",
    "cse",
    "fold_transposes",
    "fold_constants",  # any earlier, it would hide that a fill and its transpose are one operand
    "cse",
    "accumulate_products",
)
GROUP = (
    "scatter_writes",
    "narrow_operands",
    "fuse_attention",
    "drop_hints",
    "split_keys",
    "lay_out_attention",
    "lower_convolutions",
    "widen_variances",
    "order_scatters",
    "lay_out_operands",
    "split_products",
    "unpack_operands",
    "unroll_reductions",
    "reduce_in_parts",
    "split_reductions",
    "cluster",
    "bundle_small_kernels",
    "bundle_gemms",
)
MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
CHOICES: dict[str, Sequence[Any]] = {
    "fallback": ("allow", "error"),
    "fuse": (False, True),
    "level": (0, 1, 2, 3),
    "gpu_tiles": (False, True),
    "debug": (False, True),
    "mode": MODES,
    "attention": ("auto", "kernel", "library"),
    "engine": ENGINES,
    "gemm": ("auto", "triton", "library"),
    "convolution": ("auto", "triton", "library"),
}


@dataclass(frozen=True)
class Options:
    """Described in docs/torch-compile.md."""

    fallback: str = "allow"
    fuse: bool = True
    level: int = 2
    passes: Sequence[str | Pass] = ()
    target: str | Target | None = None
    device: str | torch.device | None = None
    gpu_tiles: bool = False
    debug: bool = False
    mode: str = "default"
    tuning_seconds: float = 10.0
    attention: str = "auto"
    engine: str = "auto"
    gemm: str = "auto"
    convolution: str = "auto"

    @staticmethod
    def of(given: Mapping[str, Any]) -> Options:
        known = [field.name for field in dataclasses.fields(Options)]
        for name in given.keys() - known:
            raise unknown("option", name, known)
        return Options(**{**given, "passes": tuple(find_passes(given.get("passes", ())))})

    def __post_init__(self) -> None:
        for name, allowed in CHOICES.items():
            if getattr(self, name) not in allowed:
                raise unknown(f"value for {name}:", getattr(self, name), map(str, allowed))
        if not (isinstance(self.tuning_seconds, int | float) and self.tuning_seconds >= 0):
            raise TriweldError(
                f"tuning_seconds is a time of 0 or more, not {self.tuning_seconds!r}"
            )
        if self.target is not None:
            find_target(self.target)
        if self.device is not None:
            _check_device(self.device)

    @property
    def tuning_budget(self) -> float | None:
        return self.tuning_seconds if self.mode.startswith("max-autotune") else None

    @property
    def fuses_attention(self) -> bool:
        return self.fuse and self.level >= fuse_attention.level

    @property
    def uses_graphs(self) -> bool:
        return self.mode in ("reduce-overhead", "max-autotune")

    def target_for(self, device: torch.device) -> Target:
        """The named target, or else the GPU that tools plan for."""
        return calibrated(target_of(device)) if self.target is None else find_target(self.target)


def _check_device(device: str | torch.device) -> None:
    try:
        torch.device(device)
    except (RuntimeError, TypeError):
        raise TriweldError(f'a device is named like "cpu" or "cuda:0", not {device!r}') from None


class Pipeline:
    """Runs the passes under one set of options, and keeps what each did."""

    def __init__(self, options: Options, keep_records: bool = False) -> None:
        self.options, self.keep_records = options, keep_records
        self.records: list[PassRecord] = []
        added = find_passes(options.passes)
        self._first = [each for each in added if not each.on_groups]
        on_groups = [each for each in added if each.on_groups]
        self._last: list[str | Pass] = [*on_groups, "specify_kernels"] if on_groups else []

    def simplify(self, program: Program) -> Program:
        program, _ = self._run([*self._first, *SIMPLIFY], program, {})
        for node in filter(is_fallback, program):
            self.allow_fallback(display_name(node), node.line)
        return program

    def group(
        self,
        program: Program,
        sizes: Mapping[str, int],
        device: torch.device,
        strides: Mapping[Value, tuple[int, ...]] | None = None,
        flags: Flags | None = None,
    ) -> Executable:
        """`sizes`, the inputs' `strides` and torch's `flags` are hints: the result runs at any."""
        options = self.options
        passes = [*GROUP, *self._last] if program.nodes else []
        timer = functools.partial(self._convolution_times, device)

        def run(hints: Hints) -> tuple[Program, list[PassRecord]]:
            model = TimeModel(self.target_for(device), hints.sizes, hints.flags.tf32)
            settings = FusionSettings(
                model,
                options.fuse,
                hints.strides,
                options.gemm,
                options.convolution,
                timer,
                options.attention,
                hints.flags,
            )
            return self._run(passes, program, settings.by_name())

        first = Hints(dict(sizes), strides or {}, flags or Flags.now())
        grouped, records = run(first)
        remarks = {origin: text for record in records for origin, text in record.remarks.items()}
        return Executable(
            grouped,
            target=options.target,
            gpu_tiles=options.gpu_tiles,
            tuning_budget=options.tuning_budget,
            uses_graphs=options.uses_graphs,
            remarks=remarks,
            engine=options.engine,
            gemm=options.gemm,
            regroup=lambda call: grouped if first.suit(call, grouped) else run(call)[0],
        )

    def target_for(self, device: torch.device) -> Target:
        """What a program on that device is grouped for."""
        is_the_engines = self.options.target is None and device.type == "cpu"
        return self.engine_for(device).target if is_the_engines else self.options.target_for(device)

    def engine_for(self, device: torch.device) -> Engine:
        options = self.options
        return engine_for(device, options.engine, options.gpu_tiles, options.uses_graphs)

    def allow_fallback(self, name: str, line: object) -> None:
        if self.options.fallback == "error":
            where = f" at {line}" if line else ""
            hint = 'with fallback="allow" it runs in eager, and the rest is still fused'
            raise TriweldError(f"Triweld has no kernel for {name}{where}", hint=hint)

    def _convolution_times(
        self, device: torch.device, node: Node, settings: FusionSettings
    ) -> Sequence[float] | None:
        def compile_as(program: Program, strides: dict[Value, Any], way: str) -> Executable:
            plain = Options(target=self.options.target, convolution=way)
            return Pipeline(plain).group(program, {}, device, strides)

        may_time = self.options.tuning_budget is not None and device.type != "meta"
        chip = chip_of(self.engine_for(device), settings.model.target) if may_time else None
        return convolution_times(node, settings, chip, compile_as)

    def _run(
        self, passes: Sequence[str | Pass], program: Program, settings: Mapping[str, object]
    ) -> tuple[Program, list[PassRecord]]:
        debug, level = self.options.debug, self.options.level
        manager = PassManager(
            passes, level=level, print_after=debug, file=sys.stderr, settings=settings
        )
        program = manager.run(program)
        if self.keep_records:
            self.records += manager.records
        return program, manager.records


def is_fallback(node: Node) -> bool:
    return not (
        is_fusible(node) or node.op.library or node.op is write or body_of(node) is not None
    )


class CompiledProgram:
    """Call it with the program's inputs, by position or by name."""

    def __init__(self, program: Program, pipeline: Pipeline) -> None:
        self.program, self.pipeline = program, pipeline
        self.interface = Interface(program, pipeline.options.device)
        once, self._each_run = split_constant_work(pipeline.simplify(self.interface.core))
        self._once = once.replace(outputs=map(materialize, once.outputs))
        self._executables: tuple[Executable, Executable] | None = None
        self._constants = Constants({})
        self._backward: Backward | None = None

    @torch.compiler.disable(reason=GRAPH_BREAK)
    @blaming_the_caller
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        constants = self._constants  # another thread may replace them
        run = functools.partial(self._run, constants)
        return self.interface.run(args, kwargs, constants.copies, run, self._compiled_backward)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has its own parameters, and compiles again."""
        state = {"_constants": self._constants}
        return CompiledProgram, (self.program, Pipeline(self.pipeline.options)), state

    def _run(self, constants: Constants, call: Call) -> list[torch.Tensor]:
        once, each_run = self.executables(call.sizes, call.device, call.arguments)
        known: list[torch.Tensor] = []
        if self._once.inputs or self._once.outputs:
            known = self._constant_work(once, self._as_given(constants, call), call)
        return each_run([*call.arguments, *known], call.sizes, call.device)

    def _as_given(self, constants: Constants, call: Call) -> Constants:
        """The constants with a copy of each new value. The copies become the call's arguments."""
        for k, value in enumerate(self.program.inputs):
            if not value.const:
                continue
            given, tensor = call.given[k], call.arguments[k]
            kept = constants.values.get(value.name)
            if kept is not None and kept.copy.shape != tensor.shape:
                raise TriweldError(
                    f"the constant input {value.name!r} had the shape {list(kept.copy.shape)}, "
                    f"and is now given {list(tensor.shape)}",
                    hint="replace it with the compiled program's bind method",
                )
            if kept is None or not kept.equals(given, tensor):
                kept = Constant(given, tensor)
                constants = Constants(constants.values | {value.name: kept})
                if not is_only_recorded(call.device):
                    self._constants = constants
            call.arguments[k] = sent_to(call.device, kept.copy)
        return constants

    def _constant_work(
        self, once: Executable, constants: Constants, call: Call
    ) -> list[torch.Tensor]:
        """What the constant inputs alone decide. It is computed again under other flags."""
        key = call.device, numeric_settings()
        if (kept := constants.work.get(key)) is None:
            copies = [x for value, x in zip(self.program.inputs, call.arguments) if value.const]
            results = once(copies.copy(), call.sizes, call.device) if self._once.outputs else []
            kept = Kept(results, copies, call.device)
            if not is_only_recorded(call.device):
                constants.work[key] = kept
        return kept.on_the_current_stream()

    def _compiled_backward(self) -> Backward:
        if self._backward is None:
            pipeline = Pipeline(self.pipeline.options)
            self._backward = self.interface.backward(lambda x: CompiledProgram(x, pipeline))
        return self._backward

    @blaming_the_caller
    def bind(self, /, **values: Any) -> None:
        """Replace constant inputs. The work that depends on them is repeated at the next call."""
        inputs = {value.name: value for value in self.program.inputs if value.const}
        for name in values.keys() - inputs.keys():
            raise unknown("constant input", name, inputs)
        new = {name: Constant(x, as_argument(inputs[name], x)) for name, x in values.items()}
        bound = Constants(self._constants.values | new)
        for check in (find_sizes, find_device):
            check([inputs[name] for name in bound.copies], list(bound.copies.values()))
        self._constants = bound

    def executables(
        self, sizes: Mapping[str, int], device: torch.device, arguments: Sequence[Any] = ()
    ) -> tuple[Executable, Executable]:
        """The work that runs once, and that of each run. The first call guides grouping."""
        if self._executables is None:
            given = zip(self.interface.core.inputs, arguments)
            strides: dict[Value, Any] = {v: x.stride() for v, x in given if not (v.weak or v.const)}
            group = functools.partial(self.pipeline.group, sizes=sizes, device=device)
            once = group(self._once)
            once.tuning_budget, once.uses_graphs = None, False  # neither pays in one run
            self._executables = once, group(self._each_run, strides=strides)
        return self._executables


@blaming_the_caller
def compile(program: Program, **options: Any) -> CompiledProgram:
    """Compile a program to Triton kernels. The options are those of `Options`."""
    return CompiledProgram(program, Pipeline(Options.of(options)))
