"""The workloads, at sizes that fill an H100. Build one under `torch.device("meta")` to plan it.

Each takes `size`, which maps a full size to the one to use, so tests can run them small.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from benchmarks.workloads import images, inference, layers, models

Resize = Callable[[int], int]


class Workload(NamedTuple):
    function: Callable[..., Any]
    inputs: list[Any]
    train: bool = False


_SMALL = {65536: 90, 32000: 131, 14336: 70, 8192: 37, 4096: 48, 2048: 19, 1024: 24, 768: 40}
_SMALL |= {128: 12, 64: 10, 32: 2, 8: 2, 4: 2, 320: 6, 200704: 150, 32768: 300}


def small(size: int) -> int:
    """Ragged sizes that the interpreter gets through quickly."""
    return _SMALL.get(size, max(size // 9, 1))


def build(name: str, size: Resize = int, dtype: torch.dtype | None = None) -> Workload:
    def data(*shape: int, grad: bool = False, usual: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn(*map(size, shape), dtype=dtype or usual).requires_grad_(grad)

    def module(layer: Callable[..., torch.nn.Module], *sizes: int) -> torch.nn.Module:
        return layer(*map(size, sizes)).to(dtype or torch.bfloat16)

    def trained(function: Callable[..., Any], *shapes: tuple[int, ...], rest: Any = ()) -> Workload:
        return Workload(function, [*(data(*shape, grad=True) for shape in shapes), *rest], True)

    def image_batch(*shape: int, grad: bool = False) -> list[torch.Tensor]:
        return [data(*shape).contiguous(memory_format=torch.channels_last).requires_grad_(grad)]

    def labels() -> list[torch.Tensor]:
        return [torch.randint(size(vocabulary), (size(tokens),))]

    def codes(*shape: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.randint(100, tuple(map(size, shape))).to(dtype)

    def scales(*shape: int) -> torch.Tensor:
        return torch.rand(shape, dtype=dtype or torch.bfloat16) / 1000

    def caches(length: int) -> list[torch.Tensor]:
        shape = 1, size(1024) // size(128), size(length), size(128)
        full = [torch.randn(shape, dtype=dtype or torch.bfloat16) for _ in "kv"]
        return [*full, torch.tensor([size(length) - 1])]

    def experts(count: int, chosen: int) -> list[torch.Tensor]:
        shapes = (768, 2048), (768, 2048), (2048, 768)
        weights = [data(count, *shape) / 32 for shape in shapes]
        return [*weights, torch.randperm(size(count))[: size(chosen)], data(chosen)]

    def sorted_by_expert(rows: int, count: int) -> list[torch.Tensor]:
        """torch traces a grouped GEMM only in bf16, with rows of whole multiples of 16 bytes."""
        width, hidden = (-(-size(n) // 8) * 8 for n in (2048, 768))
        shapes = (hidden, width), (hidden, width), (width, hidden)
        weights = (torch.randn(size(count), *x) / x[1] ** 0.5 for x in shapes)
        leaves = (x.bfloat16().requires_grad_() for x in (torch.randn(size(rows), width), *weights))
        return [*leaves, layers.uneven_ends(size(rows), size(count))]

    def eight_bit_layer(code: torch.dtype, *leading: int) -> list[torch.Tensor]:
        """On CUDA, torch takes 8-bit weights only with both sides in whole multiples of 16."""
        outputs = -(-size(hidden) // 16) * 16
        weight = torch.randint(100, (outputs, size(width))).to(code)
        return [data(width, width), weight, scales(*leading, outputs).float()]

    def optimizer_state() -> list[torch.Tensor]:
        return [data(256 + 64 * k, 64 + 8 * k, usual=torch.float32) for k in range(24)]

    tokens, width, hidden, vocabulary = 8192, 4096, 14336, 32000
    rows, heads = (tokens, width), (4, 32, 2048, 128)
    builders: dict[str, Callable[[], Workload]] = {
        "small_mlp_train": lambda: Workload(
            models.small_mlp().to(dtype or torch.half),
            [torch.randn(1, size(512), 64, dtype=dtype or torch.half)],
            True,
        ),
        "linear_gelu": lambda: Workload(
            models.linear_gelu, [data(tokens, 1024), data(width, 1024), data(width)]
        ),
        "softmax": lambda: Workload(models.softmax, [data(*rows)]),
        "residual_layer_norm_train": lambda: trained(
            models.residual_layer_norm, rows, rows, (width,), (width,)
        ),
        "rms_norm_train": lambda: trained(models.rms_norm, rows, (width,)),
        "swiglu_train": lambda: trained(module(models.GatedMLP, width, hidden), rows),
        "cross_entropy_train": lambda: trained(
            models.cross_entropy, (tokens, vocabulary), rest=labels()
        ),
        "linear_cross_entropy_train": lambda: trained(
            models.linear_cross_entropy, rows, (vocabulary, width), rest=labels()
        ),
        "momentum_step": lambda: Workload(
            models.momentum_step, [optimizer_state() for _ in range(3)]
        ),
        "gpt2_block_train": lambda: trained(module(models.GPT2Block, 768, 64), (8, 1024, 768)),
        "llama_block_train": lambda: trained(
            module(models.LlamaBlock, width, 1024, hidden),
            (4, 2048, width),
            rest=[data(2048, 128), data(2048, 128)],
        ),
        "causal_attention": lambda: Workload(
            models.causal_attention, [data(*heads) for _ in "qkv"]
        ),
        "capped_window_attention": lambda: Workload(
            models.capped_window_attention, [data(*heads) for _ in "qkv"]
        ),
        "causal_attention_train": lambda: trained(models.causal_attention, heads, heads, heads),
        "batch_norm_relu_train": lambda: Workload(
            module(models.batch_norm_relu, 256), image_batch(64, 256, 56, 56, grad=True), True
        ),
        "group_norm_silu": lambda: Workload(
            module(models.group_norm_silu, 32, 320), image_batch(2, 320, 128, 128)
        ),
        "tall_linear_train": lambda: trained(module(torch.nn.Linear, 96, 384), (200704, 96)),
        "decode_layer": lambda: Workload(
            module(inference.DecodingLlamaBlock, width, 1024, hidden),
            [data(1, 1, width), data(1, 128), data(1, 128), *caches(8192)],
        ),
        "long_cache_attention": lambda: Workload(
            inference.long_cache_attention, [data(1, 8, 4, 128), *caches(32768)]
        ),
        "int8_weights": lambda: Workload(
            inference.int8_linear,
            [data(16, width), codes(hidden, width, dtype=torch.int8), scales(size(hidden))],
        ),
        "int4_weights": lambda: Workload(
            inference.int4_linear,
            [
                data(16, width),
                torch.randint(256, (size(hidden), size(width) // 2), dtype=torch.uint8),
                scales(size(hidden), size(32), 1),
                data(hidden, 32, 1),
            ],
        ),
        "routed_token": lambda: Workload(inference.routed_token, [data(2048), *experts(64, 8)]),
        "fp8_linear_gelu": lambda: Workload(
            inference.fp8_linear_gelu, eight_bit_layer(inference.FP8, 1)
        ),
        "w8a8_linear": lambda: Workload(inference.w8a8_linear, eight_bit_layer(torch.int8)),
        "experts_train": lambda: Workload(layers.experts, sorted_by_expert(32768, 64), True),
        "linear_recurrence": lambda: Workload(
            layers.linear_recurrence, [data(8, 2048, 1536, usual=torch.float32) for _ in "ax"]
        ),
        "linear_cross_entropy": lambda: Workload(
            models.linear_cross_entropy, [data(*rows), data(vocabulary, width), *labels()]
        ),
        "packed_documents": lambda: Workload(
            layers.DocumentAttention(size(tokens), 6), [data(1, 32, tokens, 128) for _ in "qkv"]
        ),
        "bottleneck": lambda: Workload(
            module(images.Bottleneck, 256, 64).eval(), image_batch(64, 256, 56, 56)
        ),
        "inverted_residual": lambda: Workload(
            module(images.inverted_residual, 32, 192), image_batch(64, 32, 56, 56)
        ),
        "bottleneck_train": lambda: Workload(
            module(images.Bottleneck, 256, 64), image_batch(64, 256, 56, 56, grad=True), True
        ),
    }
    return builders[name]()


# Launches and megabytes: what TorchInductor 2.14 plans for an H100 by default, and Triweld's goal.
FIGURES = {
    "small_mlp_train": ((25, 3.6), (12, 2.7)),
    "linear_gelu": ((2, 226.5), (1, 92.3)),
    "softmax": ((1, 134.2), (1, 134.3)),
    "residual_layer_norm_train": ((6, 503.6), (3, 504)),
    "rms_norm_train": ((4, 352.4), (3, 353)),
    "swiglu_train": ((11, 5721.0), (7, 4650)),
    "cross_entropy_train": ((3, 1573.2), (3, 1574)),
    "linear_cross_entropy_train": ((6, 4133.8), (6, 3700)),
    "momentum_step": ((24, 86.1), (2, 86.2)),
    "gpt2_block_train": ((39, 1522.3), (23, 1320)),
    "llama_block_train": ((39, 9972.3), (29, 7950)),
    "causal_attention": ((3, 4563.4), (1, 270)),
    "capped_window_attention": ((3, 4563.4), (1, 270)),
    "causal_attention_train": ((9, 12629.0), (4, 1250)),
}
# Layers of other kinds of model, in which few results are made from much data.
LAYERS = {
    "batch_norm_relu_train": ((9, 981.5), (6, 840)),
    "group_norm_silu": ((4, 64.9), (3, 66)),
    "tall_linear_train": ((5, 733.6), (4, 600)),
}
# Inductor cannot plan fp8 without a GPU.
INFERENCE = {
    "decode_layer": ((18, 738.6), (9, 475)),
    "long_cache_attention": ((5, 144.7), (2, 138)),
    "int8_weights": ((3, 295.1), (2, 64)),
    "int4_weights": ((2, 266.7), (2, 36)),
    "routed_token": ((6, 226.6), (3, 77)),
    "fp8_linear_gelu": (None, (2, 244)),
    "w8a8_linear": ((3, 713.1), (2, 244)),
}
# Inductor's plans for the last two have not been counted.
STRUCTURED = {
    "experts_train": ((12, 4278.2), (7, 3450)),
    "linear_recurrence": ((1, 302.0), (1, 303)),
    "linear_cross_entropy": (None, (3, 390)),
    "packed_documents": (None, (3, 270)),
}
# The goals are for plans in which every convolution is Triweld's kernel.
IMAGES = {
    "bottleneck": ((6, 719.5), (4, 415)),
    "inverted_residual": ((6, 668.0), (4, 336)),
    "bottleneck_train": ((43, 3451.5), (28, 2600)),
}
CORE = list(FIGURES)
FIGURES |= LAYERS | INFERENCE | STRUCTURED | IMAGES
# Inductor's plan if its Triton GEMM templates always win under max-autotune, where that differs.
WITH_TEMPLATES = {
    "small_mlp_train": (20, 2.8),
    "linear_gelu": (1, 92.3),
    "swiglu_train": (8, 4882.2),
    "gpt2_block_train": (36, 1346.2),
    "llama_block_train": (36, 9133.5),
}
NAMES = list(FIGURES)


def on_meta(name: str) -> Workload:
    """At full size, with no data."""
    with torch.device("meta"):
        return build(name)
