"""The counter-based random generator: a seed, and numbers that are a pure function of it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from triweld.graph.nodes import Op, Value
from triweld.graph.ops import torch_calls
from triweld.graph.symbolic.indexing import Shape
from triweld.graph.types import TensorType
from triweld.support.errors import DTypeError


def _random_type(seed: Value, *, shape: Shape, stream: int) -> TensorType:
    if seed.type != _SEED:
        raise DTypeError(f"a seed is {_SEED}, not {seed.type}")
    return TensorType(torch.float32, shape)


def _philox_uniform(seed: torch.Tensor, *, shape: tuple[int, ...], stream: int) -> torch.Tensor:
    """Philox 4x32-10 of (element, stream), as Triton computes it; 24 bits make a float."""
    low = 0xFFFFFFFF
    element: Any = np.arange(np.prod(shape, dtype=np.int64), dtype=np.uint64)
    a, b, c, d = element & low, element >> 32, element * 0 + stream, element * 0
    key0, key1 = int(seed) & 0xFFFFFFFF, int(seed) >> 32
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (second >> 32) ^ b ^ key0, second & low, (first >> 32) ^ d ^ key1, first & low
        key0, key1 = (key0 + 0x9E3779B9) & 0xFFFFFFFF, (key1 + 0xBB67AE85) & 0xFFFFFFFF
    return torch.from_numpy((a >> 8).astype(np.float32) / 2**24).reshape(shape).to(seed.device)


_SEED = TensorType(torch.int64, ())
# Drawing the seed is the only effect; `random` is pure, so a kernel may recompute it.
seed = Op("seed", infer=lambda: _SEED, reference=torch_calls.drawn_seed, effect=True, library=True)
random = Op("random", infer=_random_type, reference=_philox_uniform)
