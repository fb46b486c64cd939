"""What the parent of a GPU run's workers imports, so that each of them starts at once."""

import benchmarks.harness.trials  # noqa: F401
from benchmarks.harness.workers import import_ahead

_FAMILIES = "bert", "gpt2", "llama", "qwen3_moe", "t5"
import_ahead(["timm", *(f"transformers.models.{name}.modeling_{name}" for name in _FAMILIES)])
