"""Whether two results agree, and where they first do not."""

from __future__ import annotations

import functools
import numbers
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from triweld.graph.types import QUARTER_FLOATS
from triweld.support.errors import TriweldError

_RTOL = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float64: 1e-10}
_RTOL |= {dtype: torch.finfo(dtype).eps for dtype in QUARTER_FLOATS}
_OTHER_RTOL = 2e-5
_LEAST_TYPICAL_SIZE = 0.1
_TIMES_EAGERS_WORST_ERROR = 4
_TIMES_EAGERS_OVERALL_ERROR = 2
_FEW_ELEMENTS = 64  # they say little about how much eager errs
_MOST_ROUNDING = 1 / 8
_SMALLEST_MASK_VALUE = 1e4
_ZERO_IN_FP64 = 1e-12

Results = Mapping[str, Any]


@dataclass(frozen=True)
class Tolerance:
    """What counts as agreeing: `|got - want| <= atol + rtol * |want|`, or for integers equality.

    By default `rtol` goes by dtype, and `atol` is `rtol` times the result's typical size (at least
    0.1), because a sum that cancels keeps the rounding error of its terms. With `against_fp64`,
    narrower floats are instead judged by how far each side is from a run in fp64. So are
    those that agree only because they are far below 0.1.
    """

    rtol: float | None = None
    atol: float | None = None
    against_fp64: bool = False

    def __post_init__(self) -> None:
        require_amounts(rtol=self.rtol, atol=self.atol)

    def first_difference(
        self, got: Results, want: Results, in_fp64: Callable[[], Results] = dict
    ) -> str | None:
        """Where `got` first disagrees, in words, or None. `in_fp64` is called only if needed."""
        if got.keys() != want.keys():
            return f"got {list(got)}, but eager gives {list(want)}"
        floats = (x for x in want.values() if torch.is_tensor(x) and x.is_floating_point())
        coarsest = max((_usual_rtol(x.dtype) for x in floats if x.itemsize > 1), default=0.0)
        exact = functools.cache(functools.partial(_if_possible, in_fp64))
        for name in want:
            mine, eager = _comparable(got[name]), _comparable(want[name])
            if text := _difference_in_kind(mine, eager):
                return f"{name}: {text}"
            if not torch.is_tensor(eager) or mine.equal(eager):
                continue
            is_narrow = eager.is_floating_point() and 1 < eager.itemsize < 8
            needs_fp64 = is_narrow and (self.against_fp64 or self._is_too_small(mine, eager))
            right = _comparable(exact().get(name)) if needs_fp64 else None
            if torch.is_tensor(right) and right.shape == eager.shape:
                text = _worse_than_eager(mine, eager, right, coarsest)
            else:
                text = _first_wrong(~self._agrees(mine, eager), mine, eager)
            if text:
                return f"{name}: {text}"
        return None

    def _is_too_small(self, got: torch.Tensor, want: torch.Tensor) -> bool:
        """Whether they agree only thanks to the floor of the default `atol`.

        Sums that cancel do, but so would any wrong result that is tiny.
        """
        if self.atol is not None or self.rtol is not None:
            return False
        return bool(self._agrees(got, want).all() and not self._agrees(got, want, 0).all())

    def _agrees(
        self, got: torch.Tensor, want: torch.Tensor, least: float = _LEAST_TYPICAL_SIZE
    ) -> torch.Tensor:
        if not (want.is_floating_point() or want.is_complex()):
            return got == want
        usual = _usual_rtol(want.dtype)
        got, want = (
            x.to(torch.complex128 if x.is_complex() else torch.float64) for x in (got, want)
        )
        typical = max(_typical_size(got, want), least)
        rtol = usual if self.rtol is None else self.rtol
        atol = usual * typical if self.atol is None else self.atol
        return torch.isclose(got, want, rtol, atol, equal_nan=True)


def require_amounts(**amounts: Any) -> None:
    for name, given in amounts.items():
        if given is not None and not (isinstance(given, numbers.Real) and float(given) >= 0):
            raise TriweldError(f"{name} is a number that is not negative, not {given!r}")


def _usual_rtol(dtype: torch.dtype) -> float:
    return _RTOL.get(dtype, _OTHER_RTOL)


def _if_possible(in_fp64: Callable[[], Results]) -> Results:
    """The fp64 results, or none if the code has no meaning in fp64, as a view of bits has not."""
    try:
        return in_fp64()
    except Exception as error:
        warnings.warn(f"compared with eager alone, since fp64 fails: {error!r}", stacklevel=1)
        return {}


def _comparable(result: Any) -> Any:
    if isinstance(result, float):  # it may be the `item()` of any float tensor
        return torch.tensor(result, dtype=torch.float32, device="cpu")
    is_array = isinstance(result, np.ndarray | np.generic) and result.dtype.kind in "biufc"
    if is_array or isinstance(result, int | complex):
        return torch.from_numpy(np.array(result))
    return result.detach().to_dense() if torch.is_tensor(result) else result


def _difference_in_kind(got: Any, want: Any) -> str | None:
    if not isinstance(got, torch.Tensor) or not isinstance(want, torch.Tensor):
        is_same = type(got) is type(want) and (not isinstance(got, str) or got == want)
        return None if is_same else f"got {got!r}, but eager gives {want!r}"
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        mine, eager = (f"{x.dtype} {list(x.shape)}" for x in (got, want))
        return f"got {mine}, but eager gives {eager}"
    if got.device != want.device:
        return f"got a tensor on {got.device}, but eager's is on {want.device}"
    return None


def _first_wrong(
    wrong: torch.Tensor, got: torch.Tensor, want: torch.Tensor, exact: torch.Tensor | None = None
) -> str | None:
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    in_fp64 = "" if exact is None else f" and fp64 {exact[at].item()}"
    return (
        f"at {list(at)} got {got[at].item()}, but eager gives {want[at].item()}{in_fp64} "
        f"({int(wrong.sum())} of {wrong.numel()} elements differ)"
    )


def _is_data(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    """A mask of all but infinities, NaNs and the huge values with which both sides fill a mask."""
    return want.isfinite() & ((got != want) | (want.abs() < _SMALLEST_MASK_VALUE))


def _typical_size(got: torch.Tensor, want: torch.Tensor) -> float:
    sizes = want[_is_data(got, want) & (want != 0)].abs()  # a relu's zeros say nothing of its size
    return float(sizes.median()) if sizes.numel() else 0.0


def _worse_than_eager(
    got: torch.Tensor, want: torch.Tensor, exact: torch.Tensor, coarsest_rtol: float
) -> str | None:
    """How `got` errs more against fp64 than docs/testing.md allows, or None. It is scale-free."""
    is_few = want.numel() < _FEW_ELEMENTS
    rtol = max(_usual_rtol(want.dtype), coarsest_rtol if is_few else 0)
    got, want, exact = (x.double() for x in (got, want, exact))
    typical = _typical_size(got, want)
    if exact.abs().max() < _ZERO_IN_FP64:  # it cancels, and both sides give only their noise
        typical = max(typical, _LEAST_TYPICAL_SIZE)
    agrees = torch.isclose(got, want, rtol, rtol * typical, equal_nan=True)
    error, eagers = (got - exact).abs(), (want - exact).abs()
    # Where fp64 takes another branch than both sides, its distance is not a rounding error.
    branches = agrees & (eagers > _MOST_ROUNDING * (want.abs() + typical))
    counted = _is_data(got, want) & exact.isfinite() & ~branches
    worst = float(torch.where(counted, eagers, 0).max())
    allowed = _TIMES_EAGERS_WORST_ERROR * worst + rtol * typical
    wrong = ~(agrees | torch.isclose(got, exact, rtol, allowed))
    if wrong.any() or is_few or not counted.any():
        return _first_wrong(wrong, got, want, exact)
    mine, theirs, size = (float(x[counted].square().mean().sqrt()) for x in (error, eagers, exact))
    if mine <= _TIMES_EAGERS_OVERALL_ERROR * theirs + rtol / 4 * max(size, typical):
        return None
    return f"its root-mean-square error against fp64 is {mine:.2e}, but eager's is {theirs:.2e}"
