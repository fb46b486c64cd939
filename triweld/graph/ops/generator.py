"""The counter-based random generator: a seed, and numbers that are a pure function of it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from triweld.graph.nodes import Op, Value
from triweld.graph.symbolic.indexing import Shape
from triweld.graph.types import TensorType
from triweld.support import torch_calls
from triweld.support.errors import DTypeError
from triweld.support.philox import philox_2x32, philox_4x32


def _random_type(seed: Value, *, shape: Shape, stream: int, bits: bool = False) -> TensorType:
    if seed.type != _SEED:
        raise DTypeError(f"a seed is {_SEED}, not {seed.type}")
    return TensorType(torch.int32 if bits else torch.float32, shape)


def _draw(seed: torch.Tensor, *, shape: tuple[int, ...], stream: int, bits: bool) -> torch.Tensor:
    """Floats in [0, 1) with 24 random bits, or with `bits` any int32, at a third of the cost."""
    element: Any = np.arange(np.prod(shape, dtype=np.int64), dtype=np.uint64)
    low, high = element & 0xFFFFFFFF, element >> 32
    if bits:
        key, offset = philox_4x32(int(seed), 0, 0, stream, 1)
        drawn = philox_2x32(key, low, high ^ offset).astype(np.uint32).view(np.int32)
    else:
        word, _ = philox_4x32(int(seed), low, high, element * 0 + stream, element * 0)
        drawn = (word >> 8).astype(np.float32) / 2**24
    return torch.from_numpy(drawn).reshape(shape).to(seed.device)


def largest_dropped(probability: float) -> int:
    """The threshold that a random int32 is at or below with that probability."""
    return max(round(probability * 2**32), 1) - 1 - 2**31


_SEED = TensorType(torch.int64, ())
# Drawing the seed is the only effect; `random` is pure, so a kernel may recompute it.
seed = Op("seed", infer=lambda: _SEED, reference=torch_calls.drawn_seed, effect=True, library=True)
random = Op("random", infer=_random_type, reference=_draw)
