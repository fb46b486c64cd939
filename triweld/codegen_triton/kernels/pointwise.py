"""Pointwise and scatter kernels: each program takes one block of `x`."""

from __future__ import annotations

from triweld.codegen_triton.emit.emitter import Emitter
from triweld.codegen_triton.emit.stores import store_all
from triweld.codegen_triton.emit.writer import Writer
from triweld.fusion.loops.nest import LoopNest


def emit_pointwise(writer: Writer, nest: LoopNest) -> None:
    writer.start_variable("x", f"{writer.program_id} * X_BLOCK")
    store_all(Emitter(writer), writer.schedule.body.outputs)
