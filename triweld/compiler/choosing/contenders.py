"""A generated module as something that the timer can run."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from triweld.codegen_triton.host.module import Module
from triweld.codegen_triton.host.planning import plan_of
from triweld.compiler.choosing.chooser import Chooser
from triweld.compiler.choosing.timing import Contender
from triweld.runtime.plan import Rename
from triweld.support.tensors import span_of


def contender_of(module: Module, chooser: Chooser, may_spill: bool) -> Contender | None:
    """Compile its kernels. None if one of them does not fit the chip."""
    plan, chip, sizes = plan_of(module), chooser.chip, chooser.sizes
    assert chip is not None
    for binary in (chip.compile(kernel, chooser.binaries) for kernel in plan.kernels):
        if binary.excess_over(chooser.target) or (binary.spill_bytes and not may_spill):
            return None
    buffers: Any = {
        name: x._replace(
            shape=plan.evaluate(x.shape, sizes), strides=plan.evaluate(x.strides, sizes)
        )
        for name, x in plan.buffers.items()
    }
    loaded = functools.cache(
        lambda: chip.load(dataclasses.replace(plan, binaries=chooser.binaries))
    )

    def run(inputs: list[Any], results: Sequence[Any]) -> list[torch.Tensor]:
        return loaded()(inputs.copy(), sizes, chip.device, chip.stream(), results)

    return Contender(
        run,
        inputs=[buffers[name] for name in plan.inputs],
        bytes=sum(span_of(x.shape, x.strides) * x.dtype.itemsize for x in buffers.values()),
        library_calls=sum(call.kind == "library" for call in plan.torch_calls),
        writes=any(isinstance(step, Rename) for step in plan.steps),
    )
