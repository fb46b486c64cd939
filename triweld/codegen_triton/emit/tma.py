"""Loads and stores of whole tiles through TMA descriptors. Each gives None if TMA cannot do it."""

from __future__ import annotations

from typing import NamedTuple

import torch

from triweld.codegen_triton.emit.terms import Term
from triweld.codegen_triton.emit.writer import VARIABLES, Descriptor, Writer
from triweld.fusion.schedule.tma import TmaAccess, key_vector_access, tma_access
from triweld.fusion.targets.gpu import GpuTarget
from triweld.graph.nodes import Value
from triweld.graph.symbolic.expressions import Size
from triweld.graph.types import HALF_FLOATS, QUARTER_FLOATS

_NARROW = (torch.bool, torch.int8, torch.uint8, *HALF_FLOATS)


class _Block(NamedTuple):
    descriptor: str
    origin: str
    variables: tuple[str, ...]  # in the order of memory
    sizes: list[str]  # its other axes, which are 1, and then those

    @property
    def is_transposed(self) -> bool:
        return VARIABLES[self.variables[-1]][1] == 0


def load_tile(writer: Writer, tensor: Value, offset: Size) -> Term | None:
    """Load what a loop streams: its operands, and attention's biases and masks."""
    loops = writer.index(offset).loops
    is_streamed = loops & writer.open_variables
    if not is_streamed or (block := _block(writer, tensor, offset)) is None:
        return None
    code = f"{block.descriptor}.load({block.origin})"
    code = f"tl.reshape({code}, [{', '.join(block.sizes[-2:])}])" if len(block.sizes) > 2 else code
    code = f"tl.trans({code})" if block.is_transposed else code
    return writer.assign(code + " != 0" * (tensor.dtype == torch.bool), tensor.dtype, loops)


def store_tile(writer: Writer, tensor: Value, offset: Size, term: Term) -> str | None:
    """The statement, for the caller to write."""
    if (block := _block(writer, tensor, offset, is_a_store=True)) is None:
        return None
    code = writer.broadcast(term, frozenset(block.variables)).code
    code = f"tl.trans({code})" if block.is_transposed else code
    code = f"tl.reshape({code}, [{', '.join(block.sizes)}])" if len(block.sizes) > 2 else code
    return f"{block.descriptor}.store({block.origin}, {code})"


def _block(writer: Writer, tensor: Value, offset: Size, is_a_store: bool = False) -> _Block | None:
    config = writer.schedule.config
    access = _access(writer, tensor.dtype, offset, is_a_store) if config.tma else None
    if access is None or not set(access.loops) <= VARIABLES.keys():
        return None
    loops = [VARIABLES[name][0] for name in access.loops]
    batch = len(access.shape) - len(loops)
    if is_a_store and not writer.ends.keys().isdisjoint(loops):  # it would reach the next group
        return None
    lengths = [config.blocks[loop] // (2 if loop in writer.halved else 1) for loop in loops]
    descriptor = Descriptor(tensor, access.shape, access.strides, (*[1] * batch, *lengths))
    name = f"{writer.pointers[tensor]}_desc{len(writer.descriptors)}"
    name = writer.descriptors.setdefault(descriptor, name)
    origin = [writer.index(i).code for i in access.origin]
    for axis, start in enumerate(map(writer.starts.__getitem__, access.loops), batch):
        origin[axis] = start if origin[axis] == "0" else f"{start} + {origin[axis]}"
    sizes = ["1"] * batch + list(map(writer.block, loops))
    return _Block(name, f"[{', '.join(origin)}]", access.loops, sizes)


def _access(writer: Writer, dtype: torch.dtype, offset: Size, is_a_store: bool) -> TmaAccess | None:
    known, itemsize = writer.schedule.specialisation, dtype.itemsize
    # Triton's own pipeline fetches no vector of narrow elements ahead, so each step would wait.
    is_narrow_load = dtype in _NARROW and not is_a_store
    if is_narrow_load and (vector := key_vector_access(offset, itemsize, known)):
        block_bytes = writer.schedule.config.blocks["j"] * itemsize
        return vector if block_bytes >= GpuTarget.tma_stage_bytes else None
    is_operand = not is_a_store and dtype in (torch.int8, *QUARTER_FLOATS)
    is_float = dtype.is_floating_point and 1 < itemsize < 8
    return tma_access(offset, itemsize, known, is_a_store) if is_operand or is_float else None
