"""A scheduled group as one Triton function, with all that it takes to launch it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from triweld.codegen_triton.emit.helpers import helpers_called_by
from triweld.codegen_triton.emit.writer import Descriptor, Writer, block_name
from triweld.codegen_triton.kernels.attention import emit_attention
from triweld.codegen_triton.kernels.gemm import emit_gemm
from triweld.codegen_triton.kernels.grouped_gemm import emit_grouped_gemm
from triweld.codegen_triton.kernels.pointwise import (
    emit_disjoint_scatter,
    emit_interleaved,
    emit_pointwise,
    emit_row_scatter,
)
from triweld.codegen_triton.kernels.recurrence import emit_recurrence
from triweld.codegen_triton.kernels.reduction import emit_reduction
from triweld.codegen_triton.kernels.tiled import emit_tiled
from triweld.codegen_triton.kernels.window_sum import emit_strips, emit_window_sum
from triweld.fusion.attention.legality import AttentionNest
from triweld.fusion.loops.gemm import GemmNest, GroupedGemmNest
from triweld.fusion.loops.nest import LoopNest
from triweld.fusion.loops.pointwise import (
    DisjointScatterNest,
    InterleavedNest,
    PointwiseNest,
    RowScatterNest,
    ScatterNest,
)
from triweld.fusion.loops.recurrence import RecurrenceNest
from triweld.fusion.loops.reduction import ReductionNest
from triweld.fusion.loops.tiled import (
    PixelNest,
    StripNest,
    TileReductionNest,
    TransposeNest,
    WindowSumNest,
)
from triweld.fusion.memory.layout import overwritten
from triweld.fusion.schedule.program import Schedule
from triweld.graph.nodes import Node, Origin, Value
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import Expr, Size

EMITTERS: dict[type[LoopNest], Callable[[Writer, Any], None]] = {
    PointwiseNest: emit_pointwise,
    InterleavedNest: emit_interleaved,
    ScatterNest: emit_pointwise,
    DisjointScatterNest: emit_disjoint_scatter,
    RowScatterNest: emit_row_scatter,
    TransposeNest: emit_tiled,
    TileReductionNest: emit_tiled,
    PixelNest: emit_tiled,
    WindowSumNest: emit_window_sum,
    StripNest: emit_strips,
    ReductionNest: emit_reduction,
    GemmNest: emit_gemm,
    GroupedGemmNest: emit_grouped_gemm,
    AttentionNest: emit_attention,
    RecurrenceNest: emit_recurrence,
}
PROGRAM_ID = "tl.program_id(0)"


@dataclass(frozen=True)
class KernelCode:
    """The source of a kernel. Groups for which it is equal share one definition."""

    parameters: tuple[str, ...]
    lines: tuple[str, ...]
    helpers: tuple[str, ...]

    def function(self, name: str) -> str:
        body = "".join(f"    {line}\n" for line in self.lines)
        return f"@triton.jit\ndef {name}({', '.join(self.parameters)}):\n{body}"


@dataclass(frozen=True)
class Kernel:
    """A Triton function, and what it is launched with.

    Its arguments are `tensors`, `descriptors`, `sizes`, `streams`, any step, and `blocks`.
    The tensors are the inputs and then the new outputs. Streams are those of random numbers.
    """

    schedules: tuple[Schedule, ...]  # several in a horizontal fusion
    code: KernelCode
    tensors: tuple[Value, ...]
    sizes: tuple[Expr, ...]
    blocks: dict[str, int]
    options: dict[str, Any]
    programs: Size
    descriptors: tuple[Descriptor, ...] = ()
    streams: tuple[int, ...] = ()
    steps: Size | None = None  # if it is launched for each of so many


def pointer_names(body: Program, stem: str = "out") -> dict[Value, str]:
    """Each tensor's parameter. An output that overwrites an input shares that input's."""
    fresh = [value for value in body.outputs if overwritten(value) is None]
    names: dict[Value, str] = {value: f"in{k}" for k, value in enumerate(body.inputs)}
    names |= {value: f"{stem}{k}" for k, value in enumerate(fresh)}
    return names | {v: names[old] for v in body.outputs if (old := overwritten(v)) is not None}


def passed_tensors(pointers: Mapping[Value, str]) -> dict[Value, str]:
    return {value: name for value, name in pointers.items() if overwritten(value) is None}


def generate_kernel(schedule: Schedule, program_id: str = PROGRAM_ID) -> Kernel:
    config, nest = schedule.config, schedule.nest
    # The checked mode expects one launch to fill each tensor whose name starts with `out`.
    pointers = pointer_names(schedule.body, "inout" if config.stepwise else "out")
    writer, tensors = Writer(schedule, program_id, pointers), passed_tensors(pointers)
    EMITTERS[type(nest)](writer, nest)
    blocks = {block_name(loop): block for loop, block in config.blocks.items()}
    parameters = (*tensors.values(), *writer.descriptors.values(), *writer.sizes.values())
    parameters += (*writer.streams.values(), *["step"] * config.stepwise)
    parameters += tuple(f"{name}: tl.constexpr" for name in blocks)
    options = {
        "num_warps": config.warps,
        "num_stages": config.stages,
        "enable_fp_fusion": False,  # a fused multiply-add would skip one of eager's roundings
        # In 16 bits a subnormal weight is lost anyway, and `exp2` is then one instruction.
        "enable_reflect_ftz": isinstance(nest, AttentionNest) and nest.is_16_bit,
    }
    if config.most_registers:
        options["maxnreg"] = config.most_registers
    if writer.has_asserts:
        options |= {"debug": True, "sanitize_overflow": False}
    source = "\n".join([*writer.lines, *writer.helpers.values()])
    helpers = helpers_called_by(source, schedule.specialisation) | writer.helpers
    return Kernel(
        schedules=(schedule,),
        code=KernelCode(parameters, tuple(writer.lines), tuple(helpers.values())),
        tensors=tuple(tensors),
        sizes=tuple(writer.sizes),
        blocks=blocks,
        options=options,
        programs=schedule.programs,
        descriptors=tuple(writer.descriptors),
        streams=tuple(writer.streams),
        steps=nest.extents["g"] + 1 if config.stepwise else None,
    )


def origins(nodes: Iterable[Node]) -> list[Origin]:
    """The user's ops that a group holds, in order."""
    return list(dict.fromkeys(node.origin for node in nodes if node.origin is not None))
