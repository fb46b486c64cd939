"""What every kernel that moves much data has to meet."""

import numpy as np

import triweld as tw
from triweld.graph.symbolic.expressions import render, substitute, variables_of

LARGE_BYTES = 10e6
SECTOR_BYTES = 32
MOST_WASTE = 1.5  # a run that starts anywhere has a part of a sector at each end


def faults(case, target="sm_90"):
    options = {"train": case.train, "dynamic": case.dynamic, "gemm": "triton", "target": target}
    report = tw.explain(case.function, *case.inputs, **options)
    found = []
    for kernel in (kernel for kernel in report.kernels if kernel.bytes > LARGE_BYTES):
        binary, waste = kernel.compile(), _waste(kernel)
        problems = {
            f"has {kernel.programs} programs": report.target.is_starved_by(kernel.programs),
            f"reads {waste:.1f} times what it uses": waste > MOST_WASTE,
            f"spills {binary.spill_bytes} bytes": binary.spill_bytes,
            binary.excess_over(report.target): binary.excess_over(report.target),
        }
        config = kernel.choice or kernel.config
        found += [f"{kernel.name} ({config}) {text}" for text, holds in problems.items() if holds]
    return found


def _waste(kernel):
    """The bytes of the sectors that one step of a program touches, over those that it wants."""
    worst = 1
    for schedule in kernel._launch.kernel.schedules:
        addresses, model = schedule.scheduler.addresses, schedule.specialisation.model
        loads = [(x, at) for x, at in addresses.offsets if x in addresses.loads]
        for value in {x for x, _ in loads if model.bytes(x) > LARGE_BYTES / 4}:
            offsets = [_first_tile(at, schedule, model) for x, at in loads if x is value]
            elements = np.unique(np.concatenate(offsets)) * value.dtype.itemsize
            touched = len(np.unique(elements // SECTOR_BYTES)) * SECTOR_BYTES
            worst = max(worst, touched / (len(elements) * value.dtype.itemsize))
    return worst


def _first_tile(offset, schedule, model):
    extents, loops = schedule.scheduler.extents, sorted(variables_of([offset]))
    lengths = [min(schedule.config.blocks.get(loop, 1), extents.get(loop, 1)) for loop in loops]
    indices = dict(zip(loops, np.ix_(*map(np.arange, lengths))))
    code = render(substitute(offset, model.hints))
    return np.ravel(eval(code, {"min": np.minimum, "max": np.maximum}, indices))
