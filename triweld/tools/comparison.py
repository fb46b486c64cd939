"""Whether two results agree, and where they first do not."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from triweld.graph.errors import TriweldError

_RTOL = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float64: 1e-10}
_OTHER_RTOL = 2e-5
_LEAST_TYPICAL_SIZE = 0.1


@dataclass(frozen=True)
class Tolerance:
    """`|got - want| <= atol + rtol * |want|`. Integers and bools have to be equal.

    By default `rtol` goes by dtype, and `atol` is `rtol` times the result's typical size (at least
    0.1), because a sum that cancels keeps the rounding error of its terms.
    """

    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name, given in (("rtol", self.rtol), ("atol", self.atol)):
            if given is not None and not (isinstance(given, numbers.Real) and float(given) >= 0):
                raise TriweldError(f"{name} is a number that is not negative, not {given!r}")

    def first_difference(self, got: Mapping[str, Any], want: Mapping[str, Any]) -> str | None:
        if got.keys() != want.keys():
            return f"got {list(got)}, but eager gives {list(want)}"
        differences = ((name, self._difference(got[name], want[name])) for name in want)
        return next((f"{name}: {text}" for name, text in differences if text), None)

    def _difference(self, got: Any, want: Any) -> str | None:
        if isinstance(got, int | float | complex) and type(got) is type(want):
            got, want = (torch.from_numpy(np.asarray(x)) for x in (got, want))
        if not isinstance(got, torch.Tensor) or not isinstance(want, torch.Tensor):
            is_same = type(got) is type(want) and (not isinstance(got, str) or got == want)
            return None if is_same else f"got {got!r}, but eager gives {want!r}"
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            mine, eager = (f"{x.dtype} {list(x.shape)}" for x in (got, want))
            return f"got {mine}, but eager gives {eager}"
        if got.device != want.device:
            return f"got a tensor on {got.device}, but eager's is on {want.device}"
        wrong = ~self._agrees(got.detach(), want.detach())
        if not wrong.any():
            return None
        at = tuple(wrong.nonzero()[0].tolist())
        return (
            f"at {list(at)} got {got[at].item()}, but eager gives {want[at].item()} "
            f"({int(wrong.sum())} of {wrong.numel()} elements differ)"
        )

    def _agrees(self, got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
        if not (want.is_floating_point() or want.is_complex()):
            return got == want
        usual = _RTOL.get(want.dtype, _OTHER_RTOL)
        got, want = (x.to(torch.promote_types(x.dtype, torch.float64)) for x in (got, want))
        sizes = want[want.isfinite() & (want != 0)].abs()  # a relu's zeros say nothing of its size
        typical = max(float(sizes.median()) if sizes.numel() else 0.0, _LEAST_TYPICAL_SIZE)
        rtol = usual if self.rtol is None else self.rtol
        atol = usual * typical if self.atol is None else self.atol
        return torch.isclose(got, want, rtol, atol, equal_nan=True)
