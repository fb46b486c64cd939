"""Identities that say what changes with a module's mode. Decomposing removes them."""

from __future__ import annotations

from triweld.graph.nodes import Value
from triweld.graph.ops.composite import composite
from triweld.support.errors import ShapeError

_A_GRADIENT = "it computes a gradient of training mode"


def _training_gradient(
    dy: Value, y: Value, x: Value, *rest: Value, **attrs: str
) -> list[Value | None]:
    return [training_only(dy), *[None] * len(rest)]


@composite(promote=False, gradient=_training_gradient)
def training_only(x: Value, *, reason: str = _A_GRADIENT) -> Value:
    """`x`, which has no counterpart in inference mode."""
    return x


@composite(promote=False, gradient=_training_gradient)
def by_mode(training: Value, inference: Value) -> Value:
    """The first operand, until the program is switched to inference mode."""
    if training.type != inference.type:
        raise ShapeError(f"by_mode takes values of one type: {training.type}, {inference.type}")
    return training


@composite(promote=False, gradient=lambda dy, y, x: dy)
def full_precision(x: Value) -> Value:
    """`x`, whose GEMMs and convolutions keep their dtype under autocast."""
    return x
