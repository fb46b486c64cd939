"""An assertion about a tensor's value."""

from __future__ import annotations

from triweld.graph.nodes import Op, Value
from triweld.graph.types import TensorType
from triweld.support import torch_calls
from triweld.support.errors import ShapeError


def _no_results(condition: Value, *, message: str) -> list[TensorType]:
    if condition.weak or condition.type.numel != 1:
        raise ShapeError(f"an assertion takes a tensor of one element, not {condition.type}")
    return []


assertion = Op(
    "assertion", infer=_no_results, reference=torch_calls.asserted, effect=True, library=True
)
