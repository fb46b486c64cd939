"""The arithmetic of a library call, such as a convolution, as torch's flop counter sees it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from triweld.frontend.fx.queries import tensors_in
from triweld.fusion.targets.time_model import Work
from triweld.tools.cpu_operators import ATTENTION, ATTENTION_BACKWARD, TWINS


def _with_all_heads(query: Any, *others: Any) -> list[Any]:
    return [query, *((*query[:-2], *shape[-2:]) for shape in others)]


def _forward(*shapes: Any, **_: Any) -> int:
    return sdpa_flop_count(*_with_all_heads(*shapes[:3]))


def _backward(*shapes: Any, **_: Any) -> int:
    return sdpa_backward_flop_count(shapes[0], *_with_all_heads(*shapes[1:4]))


_ATTENTION = {
    each.overloadpacket: count
    for op, count in ((ATTENTION, _forward), (ATTENTION_BACKWARD, _backward))
    for each in (op, TWINS[op])
}


def with_arithmetic(work: Work, run_on_meta_tensors: Callable[[], Any]) -> Work:
    """A call that cannot run without data is taken to have none."""
    try:
        with FlopCounterMode(display=False, custom_mapping=_ATTENTION) as counter:
            results = tensors_in(run_on_meta_tensors())
    except RuntimeError:
        return work
    return (
        work._replace(flops=counter.get_total_flops(), dtype=results[0].dtype) if results else work
    )
