"""Loads and stores of whole tiles through TMA descriptors. Each gives None if TMA cannot do it."""

from __future__ import annotations

from typing import NamedTuple

import torch

from triweld.codegen_triton.emit.terms import Term
from triweld.codegen_triton.emit.writer import VARIABLES, Descriptor, Writer
from triweld.fusion.schedule.tma import tma_access
from triweld.graph.nodes import Value
from triweld.graph.symbolic.expressions import Size
from triweld.graph.types import QUARTER_FLOATS


class _Block(NamedTuple):
    descriptor: str
    origin: str
    variables: tuple[str, str]  # in the order of memory
    sizes: list[str]  # its batch axes, which are 1, and then those two

    @property
    def is_transposed(self) -> bool:
        return VARIABLES[self.variables[0]][1] == 1


def load_tile(writer: Writer, tensor: Value, pointer: str, offset: Size) -> Term | None:
    """Only what a loop streams is loaded so: its operands, and the tiles of an attention bias."""
    loops = writer.index(offset).loops
    is_streamed = loops & writer.open_variables
    if not is_streamed or (block := _block(writer, tensor, pointer, offset)) is None:
        return None
    code = f"{block.descriptor}.load({block.origin})"
    code = f"tl.reshape({code}, [{', '.join(block.sizes[-2:])}])" if len(block.sizes) > 2 else code
    return writer.assign(f"tl.trans({code})" if block.is_transposed else code, tensor.dtype, loops)


def store_tile(writer: Writer, tensor: Value, pointer: str, offset: Size, term: Term) -> str | None:
    """The statement, for the caller to write."""
    if (block := _block(writer, tensor, pointer, offset, is_a_store=True)) is None:
        return None
    code = writer.broadcast(term, frozenset(block.variables)).code
    code = f"tl.trans({code})" if block.is_transposed else code
    code = f"tl.reshape({code}, [{', '.join(block.sizes)}])" if len(block.sizes) > 2 else code
    return f"{block.descriptor}.store({block.origin}, {code})"


def _block(
    writer: Writer, tensor: Value, pointer: str, offset: Size, is_a_store: bool = False
) -> _Block | None:
    config, itemsize = writer.schedule.config, tensor.dtype.itemsize
    is_operand = itemsize == 1 and not is_a_store and tensor.dtype in (torch.int8, *QUARTER_FLOATS)
    is_supported = config.tma and (
        is_operand or (tensor.dtype.is_floating_point and 1 < itemsize < 8)
    )
    known = writer.schedule.specialisation
    access = tma_access(offset, itemsize, known, is_a_store) if is_supported else None
    if access is None or not set(access.loops) <= VARIABLES.keys():
        return None
    loops, batch = [VARIABLES[name][0] for name in access.loops], len(access.shape) - 2
    if is_a_store and not writer.ends.keys().isdisjoint(loops):  # it would reach the next group
        return None
    lengths = [config.blocks[loop] // (2 if loop in writer.subtiled else 1) for loop in loops]
    descriptor = Descriptor(tensor, access.shape, access.strides, (*[1] * batch, *lengths))
    name = writer.descriptors.setdefault(descriptor, f"{pointer}_desc{len(writer.descriptors)}")
    origin = [writer.index(i).code for i in access.origin]
    for axis, start in enumerate(map(writer.starts.__getitem__, access.loops), batch):
        origin[axis] = start if origin[axis] == "0" else f"{start} + {origin[axis]}"
    sizes = ["1"] * batch + list(map(writer.block, loops))
    return _Block(name, f"[{', '.join(origin)}]", access.loops, sizes)
