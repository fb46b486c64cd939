"""Eager's peak memory, found by running a workload on meta tensors and watching its storages."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.workloads.gpu import Workload
from triweld.frontend.sdpa.routing import fused_attention


class _Watching(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.alive: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.peak = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        given, made = (
            {x.untyped_storage() for x in tree_leaves(side) if torch.is_tensor(x)}
            for side in (args, result)
        )
        self.alive.update(made - given)
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return result


class FusedAttention(TorchFunctionMode):
    """As on a GPU. On the meta device, eager would store the scores and look worse than it is."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_attention = function is torch.nn.functional.scaled_dot_product_attention
        return (fused_attention if is_attention else function)(*args, **(kwargs or {}))


def eager_peak_bytes(workload: Workload) -> int:
    """Beyond the inputs, the parameters and the upstream gradient."""
    function, inputs, train = workload
    parameters = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
    leaves = [x for x in tree_leaves(inputs) + parameters if x.requires_grad]
    with FusedAttention(), torch.set_grad_enabled(train):
        upstream = torch.empty_like(function(*inputs)) if train else None
        with _Watching() as watcher:
            output = function(*inputs)
            if train:
                torch.autograd.grad(output, leaves, upstream)
    return watcher.peak
