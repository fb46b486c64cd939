"""What the parent of all workers does once in a full run, so that no row pays for it.

In an empty cache, TorchInductor first probes the CPU's vector instructions, which can take half a
minute. A user pays that once for a machine, so counting it in each row would flatter Triweld.
"""

import contextlib
import logging

from torch._inductor.cpu_vec_isa import pick_vec_isa

import benchmarks.harness.cpu.trials  # noqa: F401
from benchmarks.harness.workers import import_ahead

_SLOW_IMPORTS = (
    "transformers.models.auto.tokenization_auto",
    "transformers.models.bert.modeling_bert",
    "transformers.models.gpt2.modeling_gpt2",
    "timm",
)

logging.disable(logging.WARNING)  # this process writes to the terminal, and not to the log
# What fails here fails again in the row that needs it, and is reported there.
with contextlib.suppress(Exception):
    pick_vec_isa()
import_ahead(_SLOW_IMPORTS)
