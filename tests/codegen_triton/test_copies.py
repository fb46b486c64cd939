"""A copy keeps every bit: the payload of a NaN, whether it signals, and the sign of a zero."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import DEVICE, FLOATS, assert_same, compiled

BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def awkward(dtype, *shape):
    """Random bits, half of them with the exponent of a NaN."""
    bits = torch.randint(-(2**63), 2**63 - 1, shape).to(BITS[dtype.itemsize])
    exponent = torch.tensor(torch.inf).to(dtype).view(bits.dtype)
    return torch.where(torch.rand(shape) < 0.5, bits | exponent, bits).to(DEVICE).view(dtype)


def copies(x, y, rows, mask):
    return [
        x.mT.contiguous(),
        x[:, ::2].flip(0),
        x[:, :1].expand(-1, 20).contiguous(),
        x[1, 2].repeat(5),
        torch.cat([x, y], 1),
        x[rows],
        x.index_copy(0, rows, y[:3]),
        torch.where(mask, x, y),
        F.pad(x, (1, 2)),
    ]


def assert_keeps_bits(function, dtype):
    """The reference moves integers, since eager's own gathers lose some bits of floats."""
    x, y = awkward(dtype, 2, 19, 37)
    rest = torch.tensor([7, 0, 3], device=DEVICE), torch.rand(19, 37, device=DEVICE) < 0.5
    bits = BITS[dtype.itemsize]
    got = [each.view(bits) for each in compiled(function)(x, y, *rest)]
    assert_same(got, function(x.view(bits), y.view(bits), *rest))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float8_e5m2], ids=str)
def test_copies_keep_their_bits(dtype, engine):
    assert_keeps_bits(copies, dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_copies_keep_their_bits_in_ptx(dtype, simulated):
    assert_keeps_bits(lambda *given: copies(*given)[::4], dtype)


def test_a_choice_between_a_copy_and_a_sum_keeps_the_copy(engine):
    x, mask = awkward(torch.half, 50), torch.arange(50, device=DEVICE) % 3 > 0
    ones = torch.ones_like(x)
    got = compiled(lambda x, y, mask: torch.where(mask, x, y + 1))(x, ones, mask)
    assert_same(got.view(torch.int16), torch.where(mask, x.view(torch.int16), 0x4000))
