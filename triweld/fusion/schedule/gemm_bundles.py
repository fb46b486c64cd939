"""The configs of GEMMs that share a launch, and so their warps and pipeline stages."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from triweld.fusion.schedule.config import KernelConfig
from triweld.fusion.schedule.scheduler import Scheduler
from triweld.fusion.targets.time_model import in_one_launch


def joint_configs(schedulers: Sequence[Scheduler[Any]]) -> tuple[float, list[KernelConfig]]:
    """The least estimated time, and each GEMM's config. If they have none in common, no configs.

    Those come last that leave most of the chip idle, throughout or in a second wave.
    """
    model, options = schedulers[0].model, []
    for each in schedulers:
        configs = (
            x for x in each.configs() if not (x.persistent or x.most_registers or x.may_spill)
        )
        options.append({(*x.blocks.values(), x.warps, x.stages): x for x in reversed([*configs])})
    found = []
    for key in (key for key in options[0] if all(key in own for own in options)):
        chosen = [own[key] for own in options]
        work = in_one_launch([each.work(config, model) for each, config in zip(schedulers, chosen)])
        waves = (work.programs or 0) / model.target.multiprocessors
        is_wasteful = model.starves_the_chip(work) or (work.resident == 1 and 1 < waves < 1.5)
        found.append((is_wasteful, model.seconds(work), chosen))
    return min(found, key=lambda x: x[:2], default=(True, math.inf, []))[1:]


def configs_in_one_launch(schedulers: Sequence[Scheduler[Any]]) -> list[KernelConfig]:
    """A config for each part of a bundle, which has the most warps and fewest stages of them."""
    are_gemms = all(each.nest.kind == "matmul" for each in schedulers)
    is_joint = are_gemms and schedulers[0].model.target.runs_in_waves
    joint = joint_configs(schedulers)[1] if is_joint else []
    return joint or [next(x for x in each.configs() if not x.persistent) for each in schedulers]
