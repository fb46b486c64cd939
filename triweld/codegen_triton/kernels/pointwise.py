"""Pointwise and scatter kernels: each program takes one block of `x`."""

from __future__ import annotations

from triweld.codegen_triton.emit.emitter import Emitter
from triweld.codegen_triton.emit.stores import store_all
from triweld.fusion.loops.nest import LoopNest


def emit_pointwise(emitter: Emitter, nest: LoopNest) -> None:
    emitter.writer.start_variable("x", f"{emitter.writer.program_id} * X_BLOCK")
    store_all(emitter, emitter.writer.schedule.body.outputs)
