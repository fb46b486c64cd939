"""What the parent of all workers does once in a full run, so that no row pays for it.

In an empty cache, TorchInductor first probes the CPU's vector instructions, which can take half a
minute. A user pays that once for a machine, so counting it in each row would flatter Triweld.
"""

import contextlib
import gc
import importlib
import logging

from torch._inductor.cpu_vec_isa import pick_vec_isa

import benchmarks.harness.cpu.trials  # noqa: F401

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
for _module in _SLOW_IMPORTS:
    with contextlib.suppress(Exception):
        importlib.import_module(_module)
logging.disable(logging.NOTSET)
gc.freeze()  # or each worker's collector would walk, and so copy, all that was imported
