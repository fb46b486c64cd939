"""A plan's guards as one generated function, for calls that are like one which has passed them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from triweld.runtime.loader import execute
from triweld.runtime.plan import ALIGNMENT, Plan
from triweld.support.compat.of_eager import matcher_of

Guard = Callable[[Sequence[Any], torch.device], bool]


def guard_of(
    plan: Plan,
    arguments: Sequence[Any],
    device: torch.device,
    settings: Callable[[], object],
    unchecked: Collection[int],
) -> Guard:
    """Whether another call with these sizes has such tensors, and meets the same `settings`.

    Types, shapes and strides take one native check. Only the addresses are tested in Python.
    """
    first: dict[int, int] = {}
    tests = []
    for k, (buffer, x) in enumerate(zip(map(plan.buffers.__getitem__, plan.inputs), arguments)):
        if buffer.is_number or k in unchecked:
            continue
        if first.setdefault(id(x), k) != k:
            tests.append(f"x{k} is x{first[id(x)]}")
        elif x.numel():  # a tensor whose storage was freed has the address 0
            remainder = f"{'not ' * (x.data_ptr() % ALIGNMENT == 0)}start & {ALIGNMENT - 1}"
            tests.append(f"(start := x{k}.data_ptr()) and {remainder}")
    matches = matcher_of([arguments[k] for k in first.values()])
    make = _maker(len(arguments), tuple(first.values()), tuple(tests))
    return make(device, settings, settings(), matches)


@functools.lru_cache(256)
def _maker(count: int, tensors: Sequence[int], tests: Sequence[str]) -> Callable[..., Guard]:
    matches = f"matches({', '.join(f'x{k}' for k in tensors)})"
    conditions = ["device == known_device", "settings() == known_settings", matches, *tests]
    source = f"""
def make(known_device, settings, known_settings, matches):
    def guard(arguments, device):
        [{", ".join(f"x{k}" for k in range(count))}] = arguments
        return {" and ".join(conditions)}
    return guard
"""
    return execute(source, {})["make"]
