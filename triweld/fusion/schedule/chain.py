"""Scheduling a chain: each convolution by rows, and a set of ring buffers for each program."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from triweld.fusion.memory.rings import Link
from triweld.fusion.schedule.config import KernelConfig
from triweld.fusion.schedule.window_sum import Stream, StripScheduler
from triweld.fusion.targets.time_model import TimeModel, Work
from triweld.graph.nodes import Input, Value
from triweld.graph.symbolic.expressions import Size
from triweld.graph.symbolic.indexing import Index
from triweld.graph.types import TensorType

LINE = 16  # elements
ROWS_FOR_EACH_REPEAT = 12  # a program's rows, for each that its neighbour computes as well


class RowScheduler(StripScheduler):
    """Each of its programs is one row. `rings` has the rows that are held of some tensors."""

    def __init__(self, rings: Mapping[Value, int], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.rings = rings

    def programs(self, config: KernelConfig) -> Size:
        batch, _, height, _ = self.nest.anchor.result.shape
        return batch * height

    def offset_to_load(self, x: Value, at: Index) -> Size:
        if x in self.rings:
            image, channel, row, column = at
            at = 0, channel, (image * x.shape[2] + row) % self.rings[x], column
        return super().offset_to_load(x, at)

    def work(self, config: KernelConfig, model: TimeModel) -> Work:
        work, held = super().work(config, model), list(map(model.bytes, self.rings))
        return work._replace(bytes=max(work.bytes - sum(held), 0), fresh_bytes=0)

    def streams(self) -> list[Stream]:
        return [x for x in super().streams() if x.tensor not in self.rings]

    @property
    def goes_by_channels(self) -> bool:
        return False


def ring_starts(links: Sequence[Link]) -> list[int]:
    """Where each ring lies among those of a program, and then where they end."""
    lengths = (math.ceil(x.span * x.row_length / LINE) * LINE for x in links)
    return [0, *itertools.accumulate(lengths)]


def rings_for(links: Sequence[Link], model: TimeModel) -> Value:
    """The buffer with a row for each program. There are few where each would repeat much."""
    target, widest = model.target, max(links, key=lambda x: x.span - x.stride)
    rows = model.guess(widest.image.shape[0] * widest.image.shape[2]) // target.multiprocessors
    each = rows // (ROWS_FOR_EACH_REPEAT * max(widest.span - widest.stride, 1))
    programs = target.multiprocessors * min(max(each, 1), target.balancing_programs)
    return Input("rings", TensorType(torch.float32, (programs, ring_starts(links)[-1])))
