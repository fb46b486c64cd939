"""The device functions that convert between fp32 and fp8, exactly as torch does."""

from __future__ import annotations

import torch

from triweld.fusion.targets.gpu import GpuTarget


def _saturates() -> bool:
    """Whether torch gives e4m3's maximum for what is too large. Early releases give NaN."""
    return not torch.tensor(torch.inf, device="cpu").to(torch.float8_e4m3fn).float().isnan()


def _rounding(fraction_bits: int, bias: int, largest: int) -> list[str]:
    """Lines that round to nearest even. For a subnormal, adding a large power of two does it."""
    dropped, rebias, magic = 23 - fraction_bits, 127 - bias, 24 - bias - fraction_bits
    return [
        "bits = x.to(tl.int32, bitcast=True)",
        "size = bits & 0x7FFFFFFF",
        f"normal = size - {(rebias << 23) - (1 << dropped - 1) + 1:#x} + (size >> {dropped} & 1)",
        f"small = (tl.abs(x) + {2.0**magic}).to(tl.int32, bitcast=True) - {127 + magic << 23:#x}",
        f"code = tl.where(size < {rebias + 1 << 23:#x}, small, normal >> {dropped})",
        f"code = tl.where(x != x, 0x7F, tl.minimum(code, {largest:#x})) | (bits >> 24 & 0x80)",
    ]


def fp8_helpers(gpu: GpuTarget | None) -> dict[str, tuple[str, str]]:
    """The parameter and the body of each. With no `gpu` that has the types, an fp8 is a byte."""
    overflow = [] if _saturates() else ['x = tl.where(tl.abs(x) > 464, float("nan"), x)']
    e4m3, e5m2 = (f".to(tl.{x}, bitcast=True)" if gpu else "" for x in ("float8e4nv", "float8e5"))
    half = "to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)"
    bodies = {
        "to_f8e4m3": [*overflow, *_rounding(3, 7, 0x7E), f"return code.to(tl.uint8){e4m3}"],
        # The chip's own conversion would saturate, where torch gives infinity.
        "to_f8e5m2": [*_rounding(2, 15, 0x7C), f"return code.to(tl.uint8){e5m2}"],
        "from_f8e4m3": [
            "code = x.to(tl.int32)",
            f"scaled = ((code & 0x80) << 8 | (code & 0x7F) << 7).{half}",
            'return tl.where((code & 0x7F) == 0x7F, float("nan"), scaled * 256)',
        ],
        "from_f8e5m2": [f"return (x.to(tl.int32) << 8).{half}"],
    }
    if gpu is not None:
        bodies |= {name: ["return x.to(tl.float32)"] for name in ("from_f8e4m3", "from_f8e5m2")}
    if gpu is not None and gpu.has_tma:  # on earlier chips, Triton rounds twice
        bodies["to_f8e4m3"] = [*overflow, "return x.to(tl.float8e4nv)"]
    return {name: ("x", "".join(f"    {x}\n" for x in body)) for name, body in bodies.items()}
