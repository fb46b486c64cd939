"""torch's precision and determinism flags. The user may change them between any two calls."""

from __future__ import annotations

import os
from dataclasses import dataclass

from triweld.support.compat.of_eager import numeric_settings


@dataclass(frozen=True)
class Flags:
    """The flags that a plan depends on. A library call reads its own as it runs."""

    tf32: bool = False  # in a GPU's GEMMs
    tf32_convolutions: bool = True
    deterministic: bool = False
    fp16_accumulation: bool = False

    @staticmethod
    def now() -> Flags:
        """The flags as they are, however the user has set them."""
        gemms, convolutions, deterministic, fp16_accumulation, *_ = numeric_settings()
        if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":  # the libraries put it above torch's
            gemms = convolutions = "ieee"
        return Flags(gemms == "tf32", convolutions == "tf32", deterministic, fp16_accumulation)


DEFAULT_FLAGS = Flags()  # as torch starts
