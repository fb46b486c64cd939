"""What a CPU's results were measured on."""

import platform
import re
from pathlib import Path

import torch

from benchmarks.harness.machine import versions


def describe(is_rehearsal: bool) -> dict[str, str]:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    model = models[0] if models else platform.machine()
    name = f"{model}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    return {"name": f"a rehearsal on {name}" if is_rehearsal else name, "versions": versions()}
