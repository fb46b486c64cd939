"""Each case is drawn from its seed. Its tensors are not filled."""

import math
import random
from typing import NamedTuple

import torch
import torch.nn.functional as F

from benchmarks.workloads import models

DTYPES = (torch.bfloat16, torch.bfloat16, torch.float16, torch.float32)
SIDES = (3, 10, 56, 64, 96, 100, 256, 320, 768, 1000, 1500, 4096, 50257, 200704, 1_000_003)


class Case(NamedTuple):
    name: str
    function: object
    inputs: list
    train: bool = False
    dynamic: bool = False

    def __str__(self):
        tensors = (f"{x.dtype} {list(x.shape)} by {list(x.stride())}" for x in self.inputs)
        flags = " in training" * self.train + " with symbolic sizes" * self.dynamic
        return f"{self.name}{flags} of {'; '.join(tensors)}"


def draw(seed, device="meta"):
    chance = random.Random(seed)
    family = FAMILIES[seed % len(FAMILIES)]
    with torch.device(device):
        case = family(chance, chance.choice(DTYPES))
    for x in case.inputs:
        x.requires_grad_(case.train and x.is_floating_point())
    return case


def _shape(chance, rank, least=6e6, most=2e8):
    while not least < math.prod(shape := [chance.choice(SIDES) for _ in range(rank)]) < most:
        pass
    return shape


def _in_any_order(chance, shape, dtype):
    order = chance.sample(range(len(shape)), len(shape))
    return torch.empty_permuted(shape, order, dtype=dtype)


def _reduction(chance, dtype):
    shape = _shape(chance, chance.randint(2, 4))
    axes = tuple(chance.sample(range(len(shape)), chance.randint(1, len(shape))))
    name = chance.choice(["sum", "amax", "var_mean", "logsumexp"])
    x = _in_any_order(chance, shape, dtype)
    return Case(
        f"{name}{axes}", lambda x: getattr(torch, name)(x, axes), [x], False, chance.random() < 0.2
    )


def _along_an_axis(chance, dtype):
    shape = _shape(chance, chance.randint(2, 3))
    name, axis = chance.choice(["softmax", "cumsum", "argmax"]), chance.randrange(len(shape))
    x = _in_any_order(chance, shape, dtype)
    return Case(f"{name}({axis})", lambda x: getattr(torch, name)(x, axis), [x])


def _image_norm(chance, dtype):
    channels, side = chance.choice([32, 96, 256, 320]), chance.choice([7, 28, 56, 128])
    batch = math.ceil(chance.uniform(6e6, 6e7) / (channels * side * side))
    layout = chance.choice([torch.channels_last, torch.contiguous_format])
    x = torch.empty(batch, channels, side, side, dtype=dtype, memory_format=layout)
    name, module = chance.choice(
        [
            ("batch_norm", models.batch_norm_relu(channels)),
            ("group_norm", models.group_norm_silu(32, channels)),
        ]
    )
    return Case(name, module.to(dtype), [x], chance.random() < 0.5)


def _linear(chance, dtype):
    while True:
        m, k, n = _shape(chance, 3, 1e8, 1e12)
        if 6e6 < max(m * k, k * n, m * n) < 5e8 and min(m, k, n) >= 56:
            break
    inputs = [_in_any_order(chance, shape, dtype) for shape in ([m, k], [n, k], [n])]
    function = chance.choice([F.linear, models.linear_gelu])
    return Case(function.__name__, function, inputs, chance.random() < 0.5, chance.random() < 0.2)


def alibi_attention(q, k, v):
    steps = torch.arange(q.size(-2), device=q.device)
    slopes = 2 ** (-0.5 * torch.arange(1, q.size(1) + 1, device=q.device))
    ages = steps[:, None] - steps
    scores = q @ k.mT / q.size(-1) ** 0.5 - (slopes[:, None, None] * ages).to(q.dtype)
    return scores.masked_fill(ages < 0, -math.inf).softmax(-1) @ v


def _attention(chance, dtype):
    length, head = chance.choice([1000, 1500, 2048, 4096]), chance.choice([64, 80, 96, 128])
    function = chance.choice(
        [alibi_attention, models.causal_attention, models.capped_window_attention]
    )
    order = chance.choice([(0, 1, 2, 3), (0, 2, 1, 3)])
    inputs = [torch.empty_permuted((2, 12, length, head), order, dtype=dtype) for _ in "qkv"]
    return Case(function.__name__, function, inputs, chance.random() < 0.4)


FAMILIES = (_reduction, _along_an_axis, _image_norm, _linear, _reduction, _linear, _attention)
