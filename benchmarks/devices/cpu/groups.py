"""Who runs each group of rows on a CPU."""

import functools
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import triweld as tw
from benchmarks.devices.cpu import frozen
from benchmarks.devices.cpu.checks import check, check_tokens, check_two_lengths
from benchmarks.harness.contenders import EAGER, INDUCTOR, TRIWELD, Contender
from benchmarks.harness.device import Group
from benchmarks.workloads.generation import TOKENS, Generator
from benchmarks.workloads.gpu import Workload
from benchmarks.workloads.recurrent import captured


def _bare_product(workload: Workload) -> Callable[..., Tensor]:
    """The GEMM as a compiled program, since the guards of `torch.compile` are no part of it."""
    b = tw.NetBuilder("product")
    x, y = (b.create_input("float32", tuple(factor.shape)) for factor in workload.inputs)
    return tw.compile(b.build(x @ y))


def _in_fp32(workload: Workload) -> Callable[..., Tensor]:
    """The linear layer that a narrow one stands for."""
    x, codes, *_ = workload.inputs
    weight = torch.randn(len(codes), x.size(1))
    return lambda x, *_: x @ weight.T


def _cloning(workload: Workload) -> Callable[..., Tensor]:
    """A copy that allocates its result, as a kernel does."""
    source = _to_copy(workload.inputs[0].shape)
    return lambda *_: source.clone()


def _copying(workload: Workload) -> Callable[..., Tensor]:
    """A copy into a tensor that exists."""
    source = _to_copy(workload.inputs[0].shape)
    target = source.clone()
    return lambda *_: target.copy_(source)


@functools.lru_cache(maxsize=1)
def _to_copy(shape: torch.Size) -> Tensor:
    return torch.randn(shape)


REFERENCE = EAGER._replace(is_checked=False)
EAGER_FP32 = Contender("eager-fp32", respell=_in_fp32, is_checked=False)
TORCH_MM = Contender("torch.mm", is_checked=False)
TRIWELD_PRODUCT = Contender("triweld", respell=_bare_product)
TRIWELD_CAPTURED = Contender("triweld", respell=captured)
TRIWELD_INT8 = Contender(
    "triweld-int8", respell=partial(Generator, backend=tw.backend, in_int8=True)
)
FROZEN_INDUCTOR = Contender("inductor-frozen", respell=frozen.inductor)
ONNX_RUNTIME = Contender("onnxruntime", respell=frozen.onnx_runtime)
FROZEN_TRIWELD = Contender("triweld-frozen", respell=frozen.triweld)
FROZEN_PROGRAM = Contender("triweld-program", respell=frozen.program)
CLONE = Contender("clone", respell=_cloning, is_checked=False, is_yardstick=True)
COPY = Contender("copy_", respell=_copying, is_checked=False, is_yardstick=True)

_THREE = (REFERENCE, INDUCTOR, TRIWELD)
_GENERATORS = [Contender(x.name, respell=partial(Generator, backend=x.backend)) for x in _THREE]
_NARROW = (EAGER_FP32, INDUCTOR, TRIWELD)
_FROZEN = (FROZEN_INDUCTOR, ONNX_RUNTIME, FROZEN_TRIWELD, FROZEN_PROGRAM)
_SERVING = (INDUCTOR, FROZEN_INDUCTOR, ONNX_RUNTIME, TRIWELD, FROZEN_TRIWELD, FROZEN_PROGRAM)

SERVED = "models", "untuned"  # their peers have thread pools of their own
GROUPS = {
    "workloads": Group("Workloads in fp32", _THREE, check, is_whole=True),
    "gemm": Group("Bare fp32 GEMMs, M x N x K", (TORCH_MM, TRIWELD_PRODUCT), check),
    "memory": Group("Bare memory-bound kernels", (CLONE, COPY, REFERENCE, TRIWELD), check),
    "bf16": Group("Workloads in bf16", _THREE, check),
    "dynamic": Group("Workloads with dynamic shapes", _THREE, check_two_lengths, is_dynamic=True),
    "structured": Group("Experts, a recurrence, wide logits and a block mask", _THREE, check),
    "families": Group("Other families of model", _THREE, check),
    "lstm": Group("Captured LSTMs", (REFERENCE, TRIWELD_CAPTURED), check),
    "images": Group("Image models", _THREE, check),
    "narrow": Group("Linear layers with narrow weights, for 1 and 16 tokens", _NARROW, check),
    "generate": Group(f"Generating {TOKENS} tokens", (*_GENERATORS, TRIWELD_INT8), check_tokens),
    "models": Group("Whole models in fp32", _SERVING, check),
    "untuned": Group("Models that were not tuned on, for batches of 1 and 16", _FROZEN, check),
}
