"""The rows on a CPU, in their groups."""

import itertools
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.harness.roofline import Gemm
from benchmarks.harness.rows import MEMORY_BOUND, SKINNY_ROWS, TALL, WIDE, Row, bare_gemm
from benchmarks.workloads import cpu, cpu_models, families, gpu, pretrained, recurrent
from benchmarks.workloads.gpu import Resize, Workload

LAYOUTS = ("nn", "nt", "tn", "tt")

_SQUARE = [
    *(Gemm(side, side, side, layout) for side in (256, 1024) for layout in LAYOUTS),
    *(Gemm(side, side, side, "nn") for side in (512, 2048)),
]
_FROM_MODELS = [
    Gemm(1024, 3072, 768, "nt"),
    Gemm(512, 768, 3072, "nt"),
    Gemm(512, 1536, 384, "nt"),
    Gemm(512, 32000, 256, "nt"),
    Gemm(64, 768, 768, "nt"),
    Gemm(512, 768, 2048, "nn"),
    Gemm(512, 256, 32000, "nn"),
    Gemm(32, 3072, 768, "nn"),
    Gemm(2048, 768, 512, "tn"),
    Gemm(768, 3072, 512, "tn"),
    Gemm(512, 384, 1536, "tt"),
    Gemm(768, 2304, 512, "tt"),
]
_RAGGED = [
    *(Gemm(333, 777, 555, layout) for layout in LAYOUTS),
    Gemm(1000, 1000, 1000, "nn"),
    Gemm(1023, 1025, 511, "nt"),
    Gemm(127, 3001, 769, "tn"),
    Gemm(2049, 65, 1031, "tt"),
]
_SKINNY = [Gemm(m, *rest) for rest in ((3072, 768, "nn"), (4096, 1024, "nt")) for m in SKINNY_ROWS]
GEMMS = [*_SQUARE, *_FROM_MODELS, *_RAGGED, *_SKINNY]

COPIED_SHAPE = (8192, 4096)  # 134 MB in fp32
_MEMORY_SHAPES = {TALL: COPIED_SHAPE, WIDE: (512, 65536)}
# What every size is divided by. Without bf16 instructions, torch's products are very slow.
_BF16 = {"softmax": 1, "rms_norm_train": 1, "linear_gelu": 4, "swiglu_train": 4}
_DYNAMIC = ("softmax", "linear_gelu", "residual_layer_norm_train", "gpt2_block_train")


def all_rows() -> list[Row]:
    return [
        *(Row(name, "workloads", partial(cpu.build, name)) for name in cpu.NAMES),
        *(_whole_model(name, "workloads", pretrained.build) for name in pretrained.NAMES),
        *(Row("gemm_{}x{}x{}_{}".format(*gemm), "gemm", partial(_gemm, gemm)) for gemm in GEMMS),
        *(Row(name, "memory", partial(_memory_bound, name)) for name in MEMORY_BOUND),
        *(Row(f"bf16_{name}", "bf16", partial(_in_bf16, name)) for name in _BF16),
        *(Row(f"dynamic_{name}", "dynamic", partial(cpu.build, name)) for name in _DYNAMIC),
        *(Row(name, "structured", partial(cpu.build, name)) for name in gpu.STRUCTURED),
        *(Row(name, "families", build) for name, build in families.FAMILIES.items()),
        *(Row(name, "lstm", build, False) for name, build in recurrent.LSTMS.items()),
        *(_whole_model(x, "images", pretrained.untrained) for x in pretrained.UNTRAINED),
        *(
            Row(f"int{bits}_linear_{tokens}", "narrow", partial(cpu.narrow_layer, bits, tokens))
            for bits, tokens in itertools.product((8, 4), (1, 16))
        ),
        _whole_model(pretrained.CHAT_MODEL, "generate", pretrained.build),
        *(
            Row(f"model_{name}", "models", partial(cpu_models.build, name), has_counted_work=False)
            for name in cpu_models.MODELS
        ),
        *(_whole_model(name, "untuned", cpu_models.build) for name in cpu_models.UNTUNED),
    ]


def _whole_model(name: str, group: str, build: Callable[[str, Resize], Workload]) -> Row:
    """A row whose work is not counted, since that would load the model."""
    return Row(name, group, partial(build, name), has_counted_work=False)


def _gemm(gemm: Gemm, size: Resize) -> Workload:
    return bare_gemm(gemm, size, torch.float32)._replace(function=torch.mm)


def _memory_bound(name: str, size: Resize) -> Workload:
    function, on_a_gpu = MEMORY_BOUND[name]
    shapes = [_MEMORY_SHAPES.get(shape, shape) for shape in on_a_gpu]
    dtype = torch.bfloat16 if name == "widen" else torch.float32  # its result is the fp32
    return Workload(function, [torch.randn(*map(size, shape), dtype=dtype) for shape in shapes])


def _in_bf16(name: str, size: Resize) -> Workload:
    return cpu.build(name, lambda full: size(full // _BF16[name]), torch.bfloat16)
