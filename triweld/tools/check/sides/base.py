"""What the sides of any comparison offer, whatever is compared."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from triweld.compiler import Options
from triweld.tools.check.blame import Evidence
from triweld.tools.check.comparison import Tolerance
from triweld.tools.check.state import same_random_numbers

Run = Callable[[], dict[str, Any]]  # one call of one side, and all that it leaves, by name


def observe(run: Run, seed: int = 0) -> dict[str, Any]:
    with same_random_numbers(seed):
        return run()


class Sides:
    options: Options

    def eager(self) -> Run:
        raise NotImplementedError

    def compiled(self) -> Run:
        raise NotImplementedError

    def exact(self) -> Run:
        raise NotImplementedError

    def evidence(self) -> Iterable[Evidence]:
        """Each program that is compiled on the way, with what it is given."""
        raise NotImplementedError

    def culprit(self, tolerance: Tolerance) -> str:
        raise NotImplementedError

    def left_to_eager(self) -> str | None:
        """Once the compiled side has run: why it was no more than eager, if so."""
        raise NotImplementedError

    def expected(self, seed: int = 0) -> dict[str, Any]:
        with torch.compiler.set_stance("force_eager"):  # the subject may be compiled already
            return observe(self.eager(), seed)

    def difference(self, want: Mapping[str, Any], tolerance: Tolerance) -> str | None:
        return tolerance.first_difference(observe(self.compiled()), want, self._exactly)

    def _exactly(self) -> dict[str, Any]:
        with torch.compiler.set_stance("force_eager"):
            return observe(self.exact())

    def _first_culprit(self, tolerance: Tolerance, suspects: str) -> str:
        culprits = (item.culprit(tolerance) for item in self.evidence())
        return next(filter(None, culprits), f"no single pass or kernel: {suspects}")
