"""The instructions by which the threads of a warp exchange values."""

import numpy as np

from tests.ptx.memory import require
from tests.ptx.threads import WARP, instruction

_FOLDS = {"add": np.add, "min": np.minimum, "max": np.maximum}
_FOLDS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


@instruction("shfl.sync", "up down bfly idx", meets=WARP)
def _shuffle(threads, op):
    targets, source, *settings, _ = op.operands
    distance, limits = (threads.read(x, "s32") for x in settings)
    ids = threads.block.ids
    lane, distance, segment = ids % WARP, distance % WARP, limits >> 8 & 31
    limit = lane & segment | limits & 31 & ~segment
    mode = op.modifiers[1]
    partner = {
        "up": lane - distance,
        "down": lane + distance,
        "bfly": lane ^ distance,
        "idx": lane & segment | distance & ~segment,
    }[mode]
    exists = partner >= limit if mode == "up" else partner <= limit
    values = threads.read(source, "b32")[np.where(exists, ids - lane + partner, ids)]
    for target, result in zip(
        targets if isinstance(targets, tuple) else [targets], (values, exists)
    ):
        threads.set_bits(target, result)


@instruction("redux.sync", " ".join(_FOLDS), meets=WARP)
def _fold(threads, op):
    """Each thread folds the lanes of its own mask, which has to include it."""
    ids, (own, members) = threads.block.ids, (threads.read(x, op.type) for x in op.operands[1:])
    is_member = members[:, None].astype(np.int64) >> np.arange(WARP) & 1 == 1
    require(is_member[ids, ids % WARP][threads.on], "a thread is not in its own member mask")
    fold, values = _FOLDS[op.modifiers[1]], own.reshape(-1, WARP).repeat(WARP, 0)
    spare = 0 if fold in (np.add, np.bitwise_xor) else own[:, None]
    threads.write(op.operands[0], op.type, fold.reduce(np.where(is_member, values, spare), 1))


@instruction("elect.sync", meets=WARP)
def _elect(threads, op):
    leader, is_leader = op.operands[0]
    threads.set_bits(leader, np.zeros(threads.count, np.uint32))
    threads.set_bits(is_leader, threads.block.ids % WARP == 0)


@instruction("ldmatrix stmatrix", "sync aligned m8n8 x[124] trans shared(::cta)?", meets=WARP)
def _move_matrices(threads, op):
    """Eight lanes give the rows of each 8 by 8 matrix, and every lane has two of its elements."""
    registers, place = op.operands if op.opcode == "ldmatrix" else op.operands[::-1]
    registers = registers if isinstance(registers, tuple) else (registers,)
    memory, is_on = threads.block.memories["shared"], threads.on[::WARP]
    rows = threads.address(place).reshape(-1, 4, 8)[is_on]

    def as_stored(matrices):
        matrices = matrices.view(np.uint16).reshape(-1, 8, 8)
        return np.ascontiguousarray(matrices.mT if "trans" in op.modifiers else matrices)

    for number, register in enumerate(registers):
        if op.opcode == "ldmatrix":
            loaded = np.zeros(threads.count, np.uint32)
            loaded[threads.on] = as_stored(memory.read(rows[:, number], 16)).view(np.uint32).ravel()
            threads.set_bits(register, loaded)
        else:
            matrices = as_stored(threads.read(register, "b32")[threads.on])
            memory.write(rows[:, number], matrices.view(np.uint8))
