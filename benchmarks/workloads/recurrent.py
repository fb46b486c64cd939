"""LSTMs of typical sizes, and the same as captured programs with a named batch and length."""

import itertools
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import triweld as tw
from benchmarks.workloads.gpu import Resize, Workload

BATCHES = (1, 8, 64)
LAYERS_AND_STEPS = {64: (1, 200), 128: (2, 50), 256: (1, 100), 512: (2, 30)}  # by the units


class Outputs(nn.LSTM):
    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x)[0]


def captured(workload: Workload) -> Callable[..., Tensor]:
    example = workload.inputs[0].new_zeros(5, 3, workload.inputs[0].size(2))
    program = tw.capture(workload.function, example, sizes={"x": {0: "length", 1: "batch"}})
    return tw.as_module(program) if workload.train else tw.compile(program)


def _lstm(units: int, batch: int, train: bool, size: Resize) -> Workload:
    (layers, steps), width = LAYERS_AND_STEPS[units], size(units)
    x = torch.randn(size(steps), size(batch), width, requires_grad=train)
    return Workload(Outputs(width, width, layers), [x], train)


LSTMS = {
    f"lstm_{units}_batch_{batch}{'_train' * train}": partial(_lstm, units, batch, train)
    for train, units, batch in itertools.product((False, True), LAYERS_AND_STEPS, BATCHES)
}
