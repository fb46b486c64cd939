"""A scheduled group as one Triton function, with all that it takes to launch it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from triweld.codegen_triton.emit.emitter import Emitter
from triweld.codegen_triton.emit.writer import Descriptor, Writer, block_name
from triweld.codegen_triton.kernels.attention import emit_attention
from triweld.codegen_triton.kernels.gemm import emit_tiled
from triweld.codegen_triton.kernels.reduction import emit_pointwise, emit_reduction
from triweld.fusion.attention.nest import ScoreNest
from triweld.fusion.loops.nest import Nest
from triweld.fusion.memory.layout import overwritten
from triweld.fusion.schedule.kernel import Schedule
from triweld.graph.nodes import Node, Origin, Value
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import Expr, Size, ceil_divide, larger, product, smaller

PROGRAM_ID = "tl.program_id(0)"
IMPORTS = (
    "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
)


@dataclass(frozen=True)
class KernelCode:
    """Equal for groups that can share a kernel."""

    parameters: tuple[str, ...]
    lines: tuple[str, ...]
    helpers: tuple[str, ...]

    def function(self, name: str) -> str:
        body = "".join(f"    {line}\n" for line in self.lines)
        return f"@triton.jit\ndef {name}({', '.join(self.parameters)}):\n{body}"


@dataclass(frozen=True)
class Kernel:
    """Its arguments are `tensors`, `descriptors`, `sizes`, `streams` and `blocks`, in that order.

    The tensors are the inputs and then the new outputs. Streams are those of random numbers.
    """

    schedules: tuple[Schedule, ...]  # several in a bundle
    code: KernelCode
    tensors: tuple[Value, ...]
    sizes: tuple[Expr, ...]
    blocks: dict[str, int]
    options: dict[str, Any]
    programs: Size
    descriptors: tuple[Descriptor, ...] = ()
    streams: tuple[int, ...] = ()


def pointer_names(body: Program) -> dict[Value, str]:
    """An output that takes over an input's storage goes by that input's name."""
    fresh = [value for value in body.outputs if overwritten(value) is None]
    names: dict[Value, str] = {value: f"in{k}" for k, value in enumerate(body.inputs)}
    names |= {value: f"out{k}" for k, value in enumerate(fresh)}
    return names | {v: names[old] for v in body.outputs if (old := overwritten(v)) is not None}


def passed_tensors(pointers: Mapping[Value, str]) -> dict[Value, str]:
    return {value: name for value, name in pointers.items() if overwritten(value) is None}


def generate_kernel(schedule: Schedule, program_id: str = PROGRAM_ID) -> Kernel:
    nest, tiles = schedule.analysis.nest, schedule.tiles
    pointers, writer = pointer_names(schedule.body), Writer(schedule, program_id)
    tensors = passed_tensors(pointers)
    _loop_nest(nest)(Emitter(writer, pointers))
    blocks = {block_name(loop): block for loop, block in tiles.blocks.items()}
    parameters = (*tensors.values(), *writer.descriptors.values(), *writer.sizes.values())
    parameters += (*writer.streams.values(), *(f"{name}: tl.constexpr" for name in blocks))
    # A fused multiply-add would skip one of eager's roundings, and eager keeps subnormals.
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
    # In 16-bit attention a subnormal weight is lost anyway, and `exp2` is then one instruction.
    may_flush = isinstance(nest, ScoreNest) and nest.is_16_bit
    options |= {"enable_fp_fusion": False, "enable_reflect_ftz": may_flush}
    if writer.has_checks:
        options |= {"debug": True, "sanitize_overflow": False}
    each = {**tiles.blocks, "x": nest.part_size or tiles.blocks.get("x", 1), "b": 1}
    counts = [
        ceil_divide(nest.extents[loop], each[loop]) for loop in sorted(schedule.analysis.grid)
    ]
    programs = product(larger(count, 1) if nest.operand_sums else count for count in counts)
    if tiles.persistent:
        programs = smaller(programs, schedule.setting.target.multiprocessors)
    code = KernelCode(parameters, tuple(writer.lines), tuple(writer.helpers.values()))
    sizes, passed = tuple(writer.sizes), (tuple(writer.descriptors), tuple(writer.streams))
    return Kernel((schedule,), code, tuple(tensors), sizes, blocks, options, programs, *passed)


def _loop_nest(nest: Nest) -> Callable[[Emitter], None]:
    if isinstance(nest, ScoreNest):
        return emit_attention
    if "m" in nest.extents:
        return emit_tiled
    return emit_reduction if "r" in nest.extents else emit_pointwise


def origins(nodes: Iterable[Node]) -> list[Origin]:
    """The user's ops that a group holds, in order."""
    return list(dict.fromkeys(node.origin for node in nodes if node.origin is not None))
