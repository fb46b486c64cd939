"""Kernel times that were measured on an H100. docs/performance.md says how they were taken."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

from triweld.fusion.targets.compiled import CodeProfile, Mix, as_compiled
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.time_model import TimeModel, Work

GAP_SECONDS = 1.2e-6  # between two kernels: an estimate has it, and a profiler's time does not


class Measurement(NamedTuple):
    """One distinct kernel of a workload, which a step launches `count` times.

    `work` is what its plan counts. A library's kernel has no `code`.
    """

    workload: str
    name: str
    count: int
    seconds: float
    tf32: bool
    work: Work
    code: CodeProfile | None

    def estimate(self, gpu: GpuTarget, sees_the_code: bool = True) -> float:
        model = TimeModel(gpu, tf32=self.tf32)
        if self.code is None:
            return model.library_seconds(self.work)
        return model.seconds(as_compiled(self.work, self.code, gpu) if sees_the_code else self.work)


def on_an_h100() -> list[Measurement]:
    lines = Path(__file__).with_name("h100.jsonl").read_text().splitlines()
    return [_measurement(**json.loads(line)) for line in lines]


def _measurement(us: float, work: dict[str, Any], code: Any = None, **rest: Any) -> Measurement:
    dtype = getattr(torch, work.pop("dtype"))
    if code is not None:
        code = CodeProfile(**code | {name: Mix(*code[name]) for name in ("once", "step")})
    seconds = us / 1e6 + GAP_SECONDS
    return Measurement(**rest, seconds=seconds, work=Work(**work, dtype=dtype), code=code)
