"""What every kernel with a GEMM needs: whole tiles of its operands, and the call of `tl.dot`."""

from __future__ import annotations

import torch

from triweld.codegen_triton.emit.emitter import Emitter
from triweld.codegen_triton.emit.terms import Term, constant, convert
from triweld.codegen_triton.emit.writer import VARIABLES, Writer, loops_of
from triweld.graph.nodes import Read
from triweld.graph.ops.parts import loaded_base
from triweld.graph.types import QUARTER_FLOATS


def operand_tile(emitter: Emitter, read: Read, kept: str, contracted: str) -> Term:
    """Load or compute an operand over two variables, with zeros past the contracted one's end."""
    writer = emitter.writer
    # A single row is loaded as a masked tile, which can then go straight to shared memory.
    is_loaded = loaded_base(read.value).node is None
    is_single_row = writer.extents[VARIABLES[kept][0]] == 1 and is_loaded
    guards = tuple(writer.loop_masks([kept] if is_single_row else []))
    term = emitter.value(read.value, read.at, guards)
    is_zeroed_by_load = is_loaded and contracted in term.loops
    masks = [] if is_zeroed_by_load else writer.loop_masks([contracted])
    # Triton 3.8 cannot compile a `tl.dot` of a plain broadcast for sm_80, so `tl.where` broadcasts.
    missing = sorted({kept, contracted} - term.loops - loops_of(masks))
    masks += [Term(f"({name} >= 0)", torch.bool, frozenset([name])) for name in missing]
    rounded = convert(writer.where(masks, term, constant(0, term.dtype)), read.value.dtype)
    return convert(rounded, writer.schedule.specialisation.dot_dtype(read.value.dtype))


def dot(writer: Writer, left: str, right: str, accumulator: str, dtype: torch.dtype) -> str:
    """The source of `accumulator + left @ right`. In the program, the operands have `dtype`."""
    known = writer.schedule.specialisation
    given = known.dot_dtype(dtype)
    if dtype == torch.int8 and given != dtype:  # fp32 holds the sum of one block exactly
        return f"{accumulator} + {dot(writer, left, right, 'None', given)}.to(tl.int32)"
    if known.rounds_to_tf32(dtype):  # the tensor cores would truncate
        left, right = f"rounded_to_tf32({left})", f"rounded_to_tf32({right})"
    options = {
        torch.int8: ", out_dtype=tl.int32",
        torch.float32: f', input_precision="{"tf32" if known.tf32 else "ieee"}"',
        torch.float64: ", out_dtype=tl.float64",
    }
    if given in QUARTER_FLOATS and "k" in writer.extents:
        # Tensor cores sum fp8 with few bits, so each block's sum is added in fp32.
        options[given] = ", max_num_imprecise_acc=K_BLOCK"
    return f"tl.dot({left}, {right}, {accumulator}{options.get(given, '')})"
