"""The workloads at sizes for a small CPU. `size` maps a full size to the one to use."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.workloads import gpu, inference, layers, models
from benchmarks.workloads.gpu import Resize, Workload

NAMES = gpu.CORE
# In place of the GPU's rows, experts, width and hidden width.
_EXPERTS = {32768: 2048, 64: 16, 2048: 768, 768: 384}


def build(name: str, size: Resize = int, dtype: torch.dtype = torch.float32) -> Workload:
    def data(*shape: int) -> torch.Tensor:
        return torch.randn(*map(size, shape), dtype=dtype)

    def module(layer: Callable[..., torch.nn.Module], *sizes: int) -> torch.nn.Module:
        return layer(*map(size, sizes)).to(dtype)

    def trained(function: Callable[..., Any], *leaves: torch.Tensor, rest: Any = ()) -> Workload:
        return Workload(function, [*(x.requires_grad_() for x in leaves), *rest], True)

    def labels() -> list[torch.Tensor]:
        return [torch.randint(size(32000), (size(512),))]

    def heads() -> list[torch.Tensor]:
        return [data(2, 8, 1024, 64) for _ in "qkv"]

    # A weight is divided by about the root of its width, so that products stay near 1.
    builders: dict[str, Callable[[], Workload]] = {
        "small_mlp_train": lambda: gpu.build(name, size, dtype),
        "linear_gelu": lambda: Workload(
            models.linear_gelu, [data(1024, 768), data(3072, 768) / 28, data(3072)]
        ),
        "softmax": lambda: Workload(models.softmax, [data(4096, 1000)]),
        "residual_layer_norm_train": lambda: trained(
            models.residual_layer_norm, data(4096, 768), data(4096, 768), data(768), data(768)
        ),
        "rms_norm_train": lambda: trained(models.rms_norm, data(4096, 1024), data(1024)),
        "swiglu_train": lambda: trained(module(models.GatedMLP, 768, 2048), data(512, 768)),
        "cross_entropy_train": lambda: trained(
            models.cross_entropy, data(512, 32000), rest=labels()
        ),
        "linear_cross_entropy_train": lambda: trained(
            models.linear_cross_entropy, data(512, 256), data(32000, 256) / 16, rest=labels()
        ),
        "momentum_step": lambda: gpu.build(name, size, dtype),
        "gpt2_block_train": lambda: trained(module(models.GPT2Block, 768, 64), data(2, 256, 768)),
        "llama_block_train": lambda: trained(
            models.LlamaBlock(size(768), size(4) * size(64), size(2048)).to(dtype),
            data(2, 256, 768),
            rest=[data(256, 64), data(256, 64)],
        ),
        "causal_attention": lambda: Workload(models.causal_attention, heads()),
        "capped_window_attention": lambda: Workload(models.capped_window_attention, heads()),
        "causal_attention_train": lambda: trained(models.causal_attention, *heads()),
        "experts_train": lambda: gpu.build(name, lambda full: size(_EXPERTS[full])),
        "linear_recurrence": lambda: Workload(
            layers.linear_recurrence, [data(4, 1024, 768) for _ in "ax"]
        ),
        "linear_cross_entropy": lambda: Workload(
            models.linear_cross_entropy, [data(512, 256), data(32000, 256) / 16, *labels()]
        ),
        "packed_documents": lambda: Workload(
            layers.DocumentAttention(size(2048), 6), [data(1, 8, 2048, 64) for _ in "qkv"]
        ),
    }
    return builders[name]()


def with_fewer_tokens(workload: Workload) -> Workload:
    """The same function and weights, on about three quarters of the first input's rows."""
    tokens = workload.inputs[0].size(-2)

    def shortened(x: torch.Tensor) -> torch.Tensor:
        if x.dim() < 2 or x.size(-2) != tokens:
            return x
        kept = x.detach()[..., : tokens * 3 // 4 + 1, :]
        return kept.clone(memory_format=torch.contiguous_format).requires_grad_(x.requires_grad)

    return workload._replace(inputs=[shortened(x) for x in workload.inputs])


def narrow_layer(bits: int, tokens: int, size: Resize = int) -> Workload:
    """A linear layer whose fp32 weights would take 134 MB. int4 has groups of 128."""
    outputs, groups, group = size(8192), size(32), size(128)
    x = torch.randn(tokens, groups * group)
    if bits == 8:
        codes = torch.randint(-127, 128, (outputs, groups * group), dtype=torch.int8)
        return Workload(inference.int8_linear, [x, codes, torch.rand(outputs)])
    packed = torch.randint(256, (outputs, groups * group // 2), dtype=torch.uint8)
    scales, zeros = torch.rand(2, outputs, groups, 1)
    return Workload(inference.int4_linear, [x, packed, scales, zeros * 15])
