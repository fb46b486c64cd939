"""Random ops as pure functions of one seed a graph.

Kernels can then generate the numbers, and activation checkpointing can recompute them. The seed
comes from torch's generator, so `torch.manual_seed` holds, but the numbers are not eager's.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from triweld.frontend.aten.operators import define
from triweld.frontend.aten.table import aten, lowers
from triweld.graph.eager.evaluate import run_node
from triweld.graph.nodes import Input, Value
from triweld.graph.ops import fills
from triweld.graph.ops.generator import largest_dropped, random
from triweld.graph.ops.generator import seed as new_seed
from triweld.graph.types import TensorType, widened
from triweld.support.compat.of_torch import statically_known_true

Draw = Callable[[Any], torch.Tensor]
_MOST_INTEGERS = 2**32  # a draw has 48 bits, and more integers would come up unevenly
_EXACT = {torch.int32: 2**31, torch.int64: 2**63, torch.float32: 2**24, torch.float64: 2**53}
_BLOCK = 256  # categories
_MOST_RACES = 16  # for one row; beyond that, torch's search of a cumulative sum is quicker
_BAD_WEIGHTS = "multinomial needs weights that are finite, not negative, and not all zero in a row"


def _define_fill(name: str, fill: Callable[..., Value]) -> Any:
    """A torch operator that lowers to `fill`. Its eager version serves subgraphs left to torch."""

    def real(
        seed: torch.Tensor, shape: Sequence[int], stream: int, dtype: torch.dtype
    ) -> torch.Tensor:
        node = fill(Input("seed", new_seed().type), shape=shape, stream=stream, dtype=dtype).node
        assert node is not None
        return run_node(node, [seed], {}, seed.device)[0]

    schema = f"{name}(Tensor seed, SymInt[] shape, int stream, ScalarType dtype) -> Tensor"
    op = define(schema, real, lambda seed, shape, stream, dtype: seed.new_empty(shape, dtype=dtype))

    @lowers(op)
    def lowering(out: TensorType, seed: Value, shape: Any, stream: int, dtype: Any) -> Value:
        return fill(seed, shape=out.shape, stream=stream, dtype=dtype)

    return op


seed = define(
    "seed(Device device) -> Tensor",
    lambda device: torch.randint(2**62, (), device=device),
    lambda device: torch.empty((), dtype=torch.int64, device=device),
    torch.Tag.nondeterministic_seeded,
)
uniform = _define_fill("uniform", fills.uniform_random)
normal = _define_fill("normal", fills.gaussian_random)
bits = _define_fill("bits", lambda seed, dtype, **attrs: random(seed, bits=True, **attrs))


def _uniform(draw: Draw, dtype: torch.dtype, low: float = 0.0, high: float = 1.0) -> Any:
    if not -math.inf < low <= high < math.inf:
        return None
    drawn = (draw(uniform) * (high - low) + low).to(dtype)
    return torch.where(drawn == high, low, drawn)  # rounding can reach the open end


def _exponential(draw: Draw, dtype: torch.dtype, rate: float = 1.0) -> Any:
    """An exponential draw that is never 0 or infinite: samplers divide by it and take its log."""
    smallest = torch.finfo(widened(dtype)).eps / 4
    return -draw(uniform).clamp_min(smallest).log() / rate if rate > 0 else None


def _gaussian(draw: Draw, dtype: torch.dtype, mean: float = 0.0, std: float = 1.0) -> Any:
    return draw(normal) * std + mean if std >= 0 else None


# Each gives None for parameters that eager rejects, and eager is then left to say so.
_DISTRIBUTIONS: dict[Any, Callable[..., Any]] = {
    aten.uniform.default: _uniform,
    aten.exponential.default: _exponential,
    aten.normal_functional.default: _gaussian,
    aten.log_normal.default: lambda draw, dtype, mean=1.0, std=2.0: (
        _gaussian(draw, dtype, mean, std).exp() if std > 0 else None
    ),
    aten.geometric.default: lambda draw, dtype, p: (
        _exponential(draw, dtype, -math.log1p(-p)).ceil() if 0 < p < 1 else None
    ),
    aten.cauchy.default: lambda draw, dtype, median=0.0, sigma=1.0: (
        (math.pi * (draw(uniform) - 0.5)).tan() * sigma + median if sigma > 0 else None
    ),
}
_NORMALS = (aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor)


def _is_drawable(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _relative(weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Weights over their row's largest, and that one: an infinity if any is negative or a NaN."""
    peaks = torch.where(weights >= 0, weights, math.inf).amax(-1, keepdim=True)
    return weights / torch.where(peaks > 0, peaks, 1), peaks


def _checked(weights: torch.Tensor) -> torch.Tensor:
    """The relative weights, with an assertion that each row can be drawn from."""
    shares, peaks = _relative(weights)
    aten._assert_async.msg(((peaks > 0) & (peaks < math.inf)).all(), _BAD_WEIGHTS)
    return shares


class RandomDecompositions:
    """Random ops as draws that each get the next stream. A user's generator is left to torch."""

    def __init__(self) -> None:
        self._streams = itertools.count(1)

    def table(self) -> dict[Any, Callable[..., Any]]:
        return {
            **{op: self._sampler(rule) for op, rule in _DISTRIBUTIONS.items()},
            **dict.fromkeys(_NORMALS, self._normal),
            aten.normal.float_float: lambda mean, std, shape, generator=None, **kwargs: (
                aten.normal_functional(torch.empty(shape, **kwargs), mean, std, generator=generator)
            ),
            aten.randint.default: functools.partial(self._integers, torch.empty, 0),
            aten.randint.low: functools.partial(self._integers, torch.empty),
            aten.randint_like.default: lambda x, high, **kwargs: self._integers(
                torch.empty_like, 0, high, x, **kwargs
            ),
            aten.randint_like.low_dtype: lambda x, low, high, **kwargs: self._integers(
                torch.empty_like, low, high, x, **kwargs
            ),
            aten.multinomial.default: self._multinomial,
            aten.native_dropout.default: self._dropout,
            aten.rrelu_with_noise_functional.default: self._rrelu,
            aten.bernoulli.default: self._bernoulli,
            aten.bernoulli.p: self._bernoulli,
            aten.bernoulli.Tensor: self._bernoulli,
            aten.rand.default: self._fill(uniform, torch.empty),
            aten.rand_like.default: self._fill(uniform, torch.empty_like),
            aten.randn.default: self._fill(normal, torch.empty),
            aten.randn_like.default: self._fill(normal, torch.empty_like),
        }

    def _draw(self, fill: Any, like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return fill(seed(like.device), like.shape, next(self._streams), dtype)

    def _fill(self, fill: Any, empty: Callable[..., torch.Tensor]) -> Callable[..., Any]:
        def decomposition(*args: Any, **kwargs: Any) -> Any:
            dtype = kwargs.get("dtype") or getattr(args[0], "dtype", torch.get_default_dtype())
            if not _is_drawable(dtype):
                return NotImplemented
            layout = empty(*args, **kwargs)
            return aten.copy(layout, self._draw(fill, layout, dtype))

        return decomposition

    def _sampler(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        def decomposition(x: torch.Tensor, *args: Any, generator: Any = None) -> Any:
            if generator is not None or not _is_drawable(x.dtype):
                return NotImplemented
            drawn = rule(lambda fill: self._draw(fill, x, widened(x.dtype)), x.dtype, *args)
            return NotImplemented if drawn is None else aten.copy(torch.empty_like(x), drawn)

        return decomposition

    def _normal(self, mean: Any, std: Any = 1.0, *, generator: Any = None) -> Any:
        tensors = [x for x in (mean, std) if isinstance(x, torch.Tensor)]
        dtype, is_negative = tensors[0].dtype, isinstance(std, int | float) and std < 0
        if generator is not None or is_negative or not _is_drawable(dtype):
            return NotImplemented
        drawn = self._draw(normal, torch.broadcast_tensors(*tensors)[0], widened(dtype))
        return (drawn * std + mean).to(dtype)

    def _integers(
        self, empty: Callable[..., torch.Tensor], low: int, high: int, like: Any, **kwargs: Any
    ) -> Any:
        dtype = kwargs["dtype"] = kwargs.get("dtype") or getattr(like, "dtype", torch.int64)
        bound = _EXACT.get(dtype, 0)  # up to which it holds every integer
        if not (-bound <= low < high <= bound and high - low <= _MOST_INTEGERS):
            return NotImplemented
        layout = empty(like, **kwargs)
        steps = (self._draw(uniform, layout, torch.float64) * (high - low)).long()
        return aten.copy(layout, steps + low)

    def _bernoulli(self, x: torch.Tensor, p: Any = None, *, generator: Any = None) -> Any:
        if generator is not None:
            return NotImplemented
        drawn = self._draw(uniform, x, torch.float32) < (x if p is None else p)
        return aten.copy(x.new_empty(x.shape) if p is None else torch.empty_like(x), drawn)

    def _multinomial(
        self, x: torch.Tensor, count: int, replacement: bool = False, *, generator: Any = None
    ) -> Any:
        """The winners of a race in which each category's time is exponential, at its weight's rate.

        With replacement, a long row's blocks race first, and then the categories of the winner.
        """
        length = x.shape[-1] if x.ndim in (1, 2) else 0
        is_valid = length > 0 and count > 0 and (replacement or count <= length)
        if generator is not None or not (is_valid and _is_drawable(x.dtype)):
            return NotImplemented
        if replacement and count > _MOST_RACES:
            return NotImplemented

        def speeds(rates: torch.Tensor) -> torch.Tensor:
            return rates / _exponential(lambda f: self._draw(f, rates, rates.dtype), rates.dtype)

        def winners(rates: torch.Tensor) -> torch.Tensor:
            return speeds(rates.expand(*x.shape[:-1], count, -1)).argmax(-1)

        weights = x.to(widened(x.dtype))
        if not replacement and count > 1:
            return speeds(_checked(weights)).topk(count).indices.contiguous()
        if statically_known_true(length <= 2 * _BLOCK):
            return winners(_checked(weights).unsqueeze(-2))
        number = (length + _BLOCK - 1) // _BLOCK
        blocks = F.pad(weights, (0, number * _BLOCK - length)).unflatten(-1, (number, _BLOCK))
        shares, peaks = _relative(blocks)
        chosen = winners((shares.sum(-1) * _checked(peaks.squeeze(-1))).unsqueeze(-2))
        index = chosen.unsqueeze(-1).expand(*chosen.shape, _BLOCK)
        return chosen * _BLOCK + winners(_relative(blocks.gather(-2, index))[0])

    def _rrelu(
        self,
        x: torch.Tensor,
        noise: torch.Tensor,
        lower: float = 1 / 8,
        upper: float = 1 / 3,
        training: bool = False,
        generator: Any = None,
    ) -> Any:
        if generator is not None or not (_is_drawable(x.dtype) and lower <= upper):
            return NotImplemented
        if not training:
            return F.leaky_relu(x, (lower + upper) / 2).contiguous(), noise.clone()
        slopes = self._draw(uniform, x, widened(x.dtype)) * (upper - lower) + lower
        slopes = torch.where(x <= 0, slopes.to(x.dtype), 1)
        return (x * slopes).contiguous(), aten.copy(noise, slopes)

    def _dropout(
        self, x: torch.Tensor, p: float, train: bool | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if train is False or p == 0:
            return x.clone(), torch.ones_like(x, dtype=torch.bool)
        is_kept = self._draw(bits, x, torch.int32) > largest_dropped(p)
        kept = aten.copy(torch.empty_like(x, dtype=torch.bool), is_kept)
        wide = x.to(widened(x.dtype))
        return (wide * kept * (1 / (1 - p) if p < 1 else 0.0)).to(x.dtype), kept
