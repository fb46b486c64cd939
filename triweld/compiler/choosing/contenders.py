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
from triweld.runtime.setup import Setup, Work
from triweld.support.tensors import span_of


def contender_of(module: Module, chooser: Chooser, may_spill: bool) -> Contender | None:
    """Compile its kernels. None if one of them does not fit the chip. Its setup runs once."""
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

    def load(part: Any) -> Any:
        return chip.load(dataclasses.replace(part, binaries=chooser.binaries))

    loaded, work = functools.cache(lambda: load(plan)), Work()
    setup = plan.setup and Setup(plan, lambda: load(plan.setup))

    def run(inputs: list[Any], results: Sequence[Any]) -> list[torch.Tensor]:
        kept = setup.results(inputs, sizes, chip.device, work) if setup else []
        return loaded()(inputs + kept, sizes, chip.device, chip.stream(), results)

    return Contender(
        run,
        inputs=[buffers[name] for name in plan.given_inputs],
        bytes=sum(span_of(x.shape, x.strides) * x.dtype.itemsize for x in buffers.values()),
        library_calls=sum(call.kind == "library" for call in plan.torch_calls),
        writes=any(isinstance(step, Rename) for step in plan.steps),
    )
