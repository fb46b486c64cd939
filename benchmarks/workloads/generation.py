"""Greedy generation from a pretrained model, with a static cache."""

import copy
from typing import Any

import torch
from torch import Tensor

import triweld as tw
from benchmarks.workloads.gpu import Workload
from benchmarks.workloads.inference import quantise

TOKENS = 64


class Generator:
    """A call reads the prompt and makes all the tokens.

    The first one compiles two graphs with `backend`: one for the prompt, and one for a token.
    """

    def __init__(self, workload: Workload, backend: Any = None, in_int8: bool = False) -> None:
        self._model: Any = workload.function
        if in_int8:
            self._model = copy.deepcopy(self._model)
            quantise(self._model)
        self._compiled = copy.copy(self._model)
        if backend is not None:
            options = {"fallback": "error"} if backend is tw.backend else None
            self._compiled.forward = torch.compile(
                self._model.forward, backend=backend, dynamic=False, options=options
            )

    def __call__(self, prompt: Tensor) -> Tensor:
        return _generate(self._compiled, prompt)

    def in_eager(self, prompt: Tensor) -> Tensor:
        return _generate(copy.copy(self._model), prompt)


def _generate(model: Any, prompt: Tensor) -> Tensor:
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    return model.generate(prompt, **lengths, do_sample=False, cache_implementation="static")
