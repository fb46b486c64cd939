"""Matrix products: a warp's `mma`, and Hopper's `wgmma` for a group of four warps.

A warp's lanes stand in 8 rows of 4. Each register is one such patch of a matrix, and in an operand
of 16 or 8 bits it holds two or four neighbours along the depth.
"""

import re

import numpy as np

from tests.ptx.memory import require, swizzled
from tests.ptx.numbers import bits_of, decode, unsigned
from tests.ptx.threads import WARP, instruction

GROUP = 4 * WARP
_SWIZZLE_BYTES = {0: 16, 1: 128, 2: 64, 3: 32}  # by a descriptor's two highest bits


def _operand(threads, registers, type, patches_down):
    """Each warp's matrix, as rows by depth. Its registers go down before they go across."""
    size = bits_of(type)
    words = (threads.read(x, f"b{max(size, 32)}") for x in registers)
    patches = [decode(np.ascontiguousarray(x).view(unsigned(size)), type) for x in words]
    warps = threads.count // WARP
    patches = np.stack(patches).reshape(-1, patches_down, warps, 8, patches[0].size // warps // 8)
    return patches.transpose(2, 1, 3, 0, 4).reshape(warps, 8 * patches_down, -1).astype(np.float64)


def _as_accumulators(products):
    """From each warp's matrix to a row for each register. A lane has two neighbouring columns."""
    warps, rows, columns = products.shape
    pieces = products.reshape(warps, rows // 8, 8, columns // 8, 4, 2)
    return pieces.transpose(3, 1, 5, 0, 2, 4).reshape(-1, warps * WARP)


def _shape(op):
    return map(int, re.search(r"\.m(\d+)n(\d+)k(\d+)", op.text).groups())


@instruction("mma.sync", "aligned m(8|16)n8k(4|8|16|32) row col satfinite", meets=WARP)
def _warp_product(threads, op):
    (results, a, b, starts), (rows, _, _) = op.operands, _shape(op)
    left, right = _operand(threads, a, op.types[1], rows // 8), _operand(threads, b, op.types[2], 1)
    sums = _as_accumulators(left @ right.mT) + [threads.read(x, op.types[3]) for x in starts]
    for register, values in zip(results, sums, strict=True):
        threads.write(register, op.types[0], values)


def _shared_operand(threads, descriptor, type, rows, is_transposed):
    """The matrix, as rows by depth, that a descriptor finds in shared memory."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    require(descriptor >> 49 & 7 == 0, "a matrix descriptor has a base offset")
    width, size = _SWIZZLE_BYTES[descriptor >> 62], bits_of(type) // 8
    row, depth = np.ogrid[:rows, : 32 // size]
    if is_transposed:
        next_rows, next_depths = (stride, leading) if width == 16 else (leading, stride)
        offsets = row * size % width + row * size // width * next_rows
        offsets = offsets + depth % 8 * width + depth // 8 * next_depths
    else:
        offsets = row % 8 * width + row // 8 * stride
        offsets = offsets + depth * size % width + depth * size // width * leading
    found = threads.block.memories["shared"].read(swizzled(start + offsets, width), size)
    return decode(found.view(unsigned(8 * size))[..., 0], type).astype(np.float64)


@instruction("wgmma.mma_async", r"sync aligned m64n\d+k(8|16|32) satfinite", meets=GROUP)
def _group_product(threads, op):
    results, a, b, adds, *rest = op.operands
    scale_a, scale_b, *transposes = rest or (1, 1)  # integers have none of these
    (_, columns, _), (total, type_a, type_b) = _shape(op), op.types
    transposes_a, transposes_b = [0, 0, *transposes][-2:]

    def for_each_group(descriptor, type, rows, is_transposed):
        descriptors = threads.read(descriptor, "u64")[::GROUP].tolist()
        return np.stack(
            [_shared_operand(threads, x, type, rows, is_transposed) for x in descriptors]
        )

    left = (
        _operand(threads, a, type_a, 2)
        if isinstance(a, tuple)
        else for_each_group(a, type_a, 64, transposes_a)
    )
    right = for_each_group(b, type_b, columns, transposes_b)
    products = left.reshape(len(right), 64, -1) @ right.mT * (scale_a * scale_b)
    sums, is_added = _as_accumulators(products.reshape(-1, 16, columns)), threads.read(adds, "pred")
    for register, values in zip(results, sums, strict=True):
        threads.write(
            register, total, values + np.where(is_added, threads.read(register, total), 0)
        )


@instruction("wgmma.fence wgmma.commit_group wgmma.wait_group", "sync aligned", meets=GROUP)
def _order(threads, op):
    """A product is done as soon as it is begun."""
