"""Hopper's copies of whole boxes of a tensor, and the barriers that count their bytes."""

import math
from dataclasses import dataclass

import numpy as np

from tests.ptx.memory import require, swizzled
from tests.ptx.threads import instruction


@dataclass(frozen=True)
class TensorMap:
    """Making one checks the rules of `cuTensorMapEncodeTiled`. Strides are in elements."""

    address: int
    shape: tuple
    strides: tuple
    box: tuple
    itemsize: int
    swizzle_bytes: int

    def __post_init__(self):
        *outer, last = (stride * self.itemsize for stride in self.strides)
        row = self.box[-1] * self.itemsize
        require(self.address % 16 == 0, "a tensor map's address is not a multiple of 16")
        require(last == self.itemsize, "a tensor map's rows are not contiguous")
        require([x % 16 == 0 and 0 <= x < 2**40 for x in outer], "a tensor map has a bad stride")
        require([0 < size <= 2**32 for size in self.shape], "a tensor map has a bad size")
        require(max(self.box) <= 256 and row % 16 == 0, "a tensor map has a bad box")
        require(self.swizzle_bytes == 16 or row <= self.swizzle_bytes, "a box outgrows its swizzle")


@dataclass
class Barrier:
    """Its phase ends when all have arrived, and all the bytes that they announced have too."""

    expected: int
    arrived: int = 0
    missing_bytes: int = 0
    phase: int = 0

    def note(self, arrivals, announced_bytes):
        self.arrived += arrivals
        self.missing_bytes += announced_bytes
        require(self.arrived <= self.expected, "too many threads arrive at a barrier")
        if self.arrived == self.expected and not self.missing_bytes:
            self.arrived, self.phase = 0, self.phase + 1


def _each(threads, place, *operands):
    """For each thread that is on: its address in shared memory, and its operands."""
    columns = [threads.address(place) & 0xFFFFFFFF, *(threads.read(x, "s32") for x in operands)]
    return zip(*(column[threads.on].tolist() for column in columns))


def _barrier(threads, address):
    require(address in threads.block.barriers, "a barrier is used before it is made")
    return threads.block.barriers[address]


@instruction("mbarrier.init", "shared(::cta)?")
def _make_barrier(threads, op):
    threads.block.barriers |= {at: Barrier(count) for at, count in _each(threads, *op.operands)}


@instruction("mbarrier.inval", "shared(::cta)?")
def _end_barrier(threads, op):
    for (address,) in _each(threads, *op.operands):
        threads.block.barriers.pop(address, None)


@instruction("mbarrier.arrive.expect_tx", "shared(::cta)?")
def _announce_bytes(threads, op):
    for address, size in _each(threads, *op.operands[1:]):
        _barrier(threads, address).note(1, size)


@instruction("mbarrier.try_wait.parity", "shared(::cta)?", meets=0)
def _wait(threads, op):
    """Copies end at once here, so a phase that has not ended by now never will."""
    for address, parity in set(_each(threads, *op.operands[1:3])):
        require(_barrier(threads, address).phase % 2 != parity, "a wait for a barrier never ends")
    threads.set_bits(op.operands[0], threads.on)


@instruction(
    "cp.async.bulk.tensor", r"\dd shared::\w+ global mbarrier::complete_tx::bytes bulk_group"
)
def _copy_box(threads, op):
    is_load = "bulk_group" not in op.modifiers
    shared, tensor = op.operands[:2] if is_load else op.operands[1::-1]
    handles = threads.read(tensor.base, "u64")[threads.on].tolist()
    for handle, (start, *corner) in zip(handles, _each(threads, shared, *tensor.coordinates[::-1])):
        tensor_map = threads.block.symbols["tensor maps"][handle]
        _copy(threads.block.memories, tensor_map, corner, start, is_load)
    if is_load:
        for (address,) in _each(threads, op.operands[2]):
            _barrier(threads, address).note(0, -math.prod(tensor_map.box) * tensor_map.itemsize)


def _copy(memories, tensor_map, corner, start, is_load):
    """What lies outside the tensor is loaded as zeros, and is not stored."""
    size = tensor_map.itemsize
    require(start % 128 == 0, "a box in shared memory does not start on 128 bytes")
    require(corner[-1] * size % 16 == 0, "a box in a tensor does not start on 16 bytes")
    require(is_load or min(corner) >= 0, "a box is stored at a negative index")
    indices = np.indices(tensor_map.box).reshape(len(corner), -1).T + corner
    is_inside = ((indices >= 0) & (indices < tensor_map.shape)).all(1)
    in_tensor = (tensor_map.address + indices[is_inside] @ tensor_map.strides * size).astype(
        np.uint64
    )
    in_shared = swizzled(start + size * np.arange(len(indices)), tensor_map.swizzle_bytes)
    if is_load:
        elements = np.zeros((len(indices), size), np.uint8)
        if is_inside.any():
            elements[is_inside] = memories["global"].read(in_tensor, size)
        memories["shared"].write(in_shared, elements)
    elif is_inside.any():
        memories["global"].write(in_tensor, memories["shared"].read(in_shared[is_inside], size))


@instruction("cp.async.bulk.commit_group cp.async.bulk.wait_group", "read")
def _order(threads, op):
    """A box is stored as soon as that is begun."""
