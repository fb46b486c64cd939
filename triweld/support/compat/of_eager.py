"""The private parts of torch that running a program needs. Nothing here imports Dynamo."""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from triweld.support.compat.versions import having, needing

with needing(torch):
    from torch._C._dynamo.guards import (  # type: ignore[attr-defined]
        TensorGuards,
        _empty_strided_cpu,
        _empty_strided_cuda,
    )

    having(
        torch._C,
        """_get_fp32_precision_getter _get_deterministic_algorithms
        _get_deterministic_algorithms_warn_only _get_cublas_allow_fp16_accumulation
        _get_cublas_allow_fp16_reduced_precision_reduction _get_cudnn_enabled _get_cudnn_benchmark
        _get_cublas_allow_bf16_reduced_precision_reduction _get_cudnn_deterministic""",
    )
    having(
        torch._C,
        """_dispatch_tls_local_include_set _dispatch_keys
        _get_dispatch_mode _TorchDispatchModeKey.PROXY _are_functorch_transforms_active""",
    )
    having(torch, "autograd.forward_ad._current_level Tensor._base Tensor._version")
    having(torch.Tensor, "_is_zerotensor")
    having(torch._C, "_will_engine_execute_node")
    having(torch.autograd, "_profiler_enabled")

# These two skip torch's dispatcher.
empty_on_the_cpu, empty_on_the_current_gpu = _empty_strided_cpu, _empty_strided_cuda
# How many writes to a tensor's storage torch has counted.
version_of = operator.attrgetter("_version")
is_profiling = torch.autograd._profiler_enabled
# The module and the function in which a thread waits for autograd's own.
WAIT_FOR_A_BACKWARD = "torch.autograd.graph", "_engine_run_backward"
# The modules of torch's background threads, which neither draw numbers nor synchronise a device.
HARMLESS_WORKERS = "torch.utils.data._utils.pin_memory", "torch._inductor.compile_worker"


def numeric_settings() -> tuple[Any, ...]:
    """All the global flags that decide the values of a kernel or of a library call.

    It is read on every call, and one public property takes about as long as all of these.
    """
    of: Any = torch._C
    precision = of._get_fp32_precision_getter
    return (
        precision("cuda", "matmul"),
        precision("cuda", "conv"),
        of._get_deterministic_algorithms(),
        of._get_cublas_allow_fp16_accumulation(),
        precision("mkldnn", "matmul"),
        precision("mkldnn", "conv"),
        of._get_deterministic_algorithms_warn_only(),
        of._get_cublas_allow_fp16_reduced_precision_reduction(),
        of._get_cublas_allow_bf16_reduced_precision_reduction(),
        of._get_cudnn_enabled(),
        of._get_cudnn_benchmark(),
        of._get_cudnn_deterministic(),
    )


def stop_allocating_to(device: torch.device, pool: Any) -> None:
    """End a failed capture's use of a pool. Later releases of torch have, and then refuse."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)


def with_its_data(gradient: Any) -> Any:
    """A gradient with real elements. Autograd may pass zeros or a sign as only a flag."""
    if not isinstance(gradient, torch.Tensor):
        return gradient
    return gradient.clone() if gradient._is_zerotensor() else gradient.resolve_neg()


def is_awaited(node: Any) -> bool:
    """Whether the running backward has a use for a gradient that goes to this node of autograd."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # it is a leaf that `autograd.grad` asks for
        return True


def matcher_of(tensors: Sequence[torch.Tensor], minds_strides: bool = True) -> Callable[..., bool]:
    """A quick test that as many others have the same kinds, dtypes, devices, shapes and strides."""
    first = {id(x): k for k, x in reversed(list(enumerate(tensors)))}
    if len(first) < len(tensors):  # torch's guards refuse to see a tensor twice, as a tied weight
        repeats = [(k, first[id(x)]) for k, x in enumerate(tensors) if k != first[id(x)]]
        places = list(first.values())
        matches = matcher_of([tensors[k] for k in places], minds_strides)
        return lambda *others: (
            all(others[a] is others[b] for a, b in repeats)
            and matches(*map(others.__getitem__, places))
        )
    strides = [
        [step if minds_strides and n != 1 else None for n, step in zip(x.shape, x.stride())]
        for x in tensors
    ]
    layouts: dict[str, Any] = {
        "dynamic_dims_sizes": [list(x.shape) for x in tensors],
        "dynamic_dims_strides": strides,
    }
    return TensorGuards(*tensors, **layouts).check


def matcher_of_any(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """As `matcher_of`, but it passes any strides, and may be shown values of any kind."""
    matches = matcher_of(tensors, minds_strides=False)
    names, absent = ["is_nested"] * len(tensors), [True] * len(tensors)
    # torch's guards abort the process at a nested tensor.
    return lambda *others: not any(map(getattr, others, names, absent)) and matches(*others)


def base_of(view: torch.Tensor) -> Any:
    """The tensor that autograd knows `view` to be a view of, or None."""
    return view._base


def wraps_its_data(x: torch.Tensor) -> bool:
    """Whether a subclass stands between ATen's ops and the elements, if it has any."""
    return torch._C._dispatch_keys(x).has(torch._C.DispatchKey.Python)


def is_intercepted() -> bool:
    """Whether a mode, a tracer or a transform sees this thread's ops on their way to a kernel."""
    keys = torch._C._dispatch_tls_local_include_set()
    # These add a key to BackendSelect, and to ADInplaceOrView outside the inference mode.
    return keys.raw_repr().bit_count() != 2 - torch.is_inference_mode_enabled()


def tracer_at_work(values: Sequence[Any]) -> str | None:
    """What records or transforms this thread's ops on these values, and would miss a kernel."""
    of: Any = torch._C
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level >= 0 and not of._are_functorch_transforms_active():
        duals = (forward_ad.unpack_dual(x) for x in values if isinstance(x, torch.Tensor))
        if any(dual.tangent is not None for dual in duals):
            return "forward-mode differentiation"
    if not is_intercepted():
        return None
    names = repr(of._dispatch_tls_local_include_set())  # Python has no other handle on some keys
    if "FuncTorch" in names or "VmapMode" in names or "Functionalize" in names:
        return "vmap or another transform of torch.func"
    if "Tracer" in names:
        return "torch.jit.trace"
    modes = map(of._get_dispatch_mode, of._TorchDispatchModeKey.__members__.values())
    is_traced = "PreDispatch" in names or any(mode is not None for mode in modes)
    return "make_fx, torch.export or fake tensors" if is_traced else None


def holders_of(x: Any) -> tuple[int, int]:
    """The references to a tensor's storage, from C++ and from Python."""
    storage = x.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


def is_for_this_process_alone(storage: torch.UntypedStorage) -> bool:
    """Whether torch allocated it, unlike NumPy's memory, and has sent it to no other process."""
    if storage.device.type == "cuda":  # there `is_shared` always holds
        return torch._C._has_Standard_Deleter(storage._cdata)
    return storage.resizable() and not storage.is_shared()
