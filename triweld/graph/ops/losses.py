"""Losses."""

from __future__ import annotations

from triweld.graph.nodes import Value
from triweld.graph.ops import pointwise as p
from triweld.graph.ops.composite import composite, require_float
from triweld.graph.ops.reductions import reduce_sum
from triweld.graph.ops.shaping import gather
from triweld.graph.ops.statistics import log_softmax, reduce_mean
from triweld.graph.ops.views import reshaped
from triweld.support.errors import DTypeError, ShapeError, TriweldError, unknown

REDUCTIONS = ("mean", "sum", "none")


@composite(promote=False)
def cross_entropy(
    logits: Value,
    labels: Value,
    *,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Value:
    """Softmax cross-entropy as in torch, but with the classes on the last axis."""
    require_float("cross_entropy", logits)
    if labels.dtype.is_floating_point or labels.dtype.itemsize == 1:
        raise DTypeError(f"the labels are integers of 16 bits or more, not {labels.type}")
    if logits.rank == 0 or labels.shape != logits.shape[:-1]:
        raise ShapeError(f"{logits.type} needs a label for each row, not {labels.type}")
    if reduction not in REDUCTIONS:
        raise unknown("reduction", reduction, REDUCTIONS)
    if not 0 <= label_smoothing <= 1:
        raise TriweldError(f"label_smoothing lies in [0, 1], not {label_smoothing}")
    logs, counts = log_softmax(p.widen(logits)), p.not_equal(labels, ignore_index)
    classes = reshaped(p.select(counts, labels, 0), (*labels.shape, 1))
    likelihood = reshaped(gather(logs, classes, axis=-1), labels.shape)
    if label_smoothing:
        likelihood = (
            likelihood * (1 - label_smoothing) + reduce_mean(logs, axes=-1) * label_smoothing
        )
    losses = p.select(counts, -likelihood, 0.0)
    if reduction != "none":
        losses = reduce_sum(losses)
    if reduction == "mean":
        losses = losses / reduce_sum(p.converted(counts, losses.dtype))
    return p.converted(losses, logits.dtype)
