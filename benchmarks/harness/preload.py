"""What the parent of all workers does once, so that each of them starts at once."""

import contextlib
import gc
import importlib
import logging
import os

from torch._inductor.cpu_vec_isa import pick_vec_isa

import benchmarks.devices.cpu.device
import benchmarks.devices.gpu.device
import benchmarks.harness.trials  # noqa: F401
from benchmarks.devices.cpu.timer import PROBING_VARIABLE

_FAMILIES = "bert", "gpt2", "llama", "qwen3_moe", "t5"
_SLOW_IMPORTS = (
    "timm",
    "transformers.models.auto.tokenization_auto",
    *(f"transformers.models.{name}.modeling_{name}" for name in _FAMILIES),
)

logging.disable(logging.WARNING)  # this process writes to the terminal, and not to the log
# What fails here fails again in the row that needs it, and is reported there.
if PROBING_VARIABLE in os.environ:
    with contextlib.suppress(Exception):
        pick_vec_isa()
for module in _SLOW_IMPORTS:
    with contextlib.suppress(Exception):
        importlib.import_module(module)
logging.disable(logging.NOTSET)
gc.freeze()  # or each worker's collector would walk, and so copy, all that was imported
