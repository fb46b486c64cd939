"""Between a register's bits and the numbers that they stand for.

16-bit floats are computed with as fp32. A packed pair is an array of two rows.
"""

import functools
import re

import numpy as np


@functools.cache
def bits_of(type):
    if type == "pred":
        return 1
    return (8 if type[0] == "e" else int(re.search(r"\d+", type)[0])) * (
        2 if type.endswith("x2") else 1
    )


@functools.cache
def unsigned(bits):
    return np.dtype(bool if bits == 1 else f"u{bits // 8}")


def is_float(type):
    return "f" in type or type[0] == "e"


@functools.cache
def _fp8_values(type):
    """Of the codes without a sign. e4m3 has no infinity, and only one NaN."""
    exponent_bits, fraction_bits = int(type[1]), int(type[3])
    exponents, fractions = np.divmod(np.arange(128), 2**fraction_bits)
    significands = fractions / 2**fraction_bits + (exponents > 0)
    values = significands * 2.0 ** (np.maximum(exponents, 1) + 1 - 2 ** (exponent_bits - 1))
    special = [np.nan] if type == "e4m3" else [np.inf, np.nan, np.nan, np.nan]
    return np.array([*values[: -len(special)], *special], np.float32)


def _nearest_fp8(values, type):
    """It saturates, since `cvt` to fp8 always has `.satfinite`."""
    finite = _fp8_values(type)[np.isfinite(_fp8_values(type))]
    halfway, sizes = (finite[1:] + finite[:-1]) / 2, abs(values)
    below, above = (np.searchsorted(halfway, sizes, side) for side in ("left", "right"))
    codes = np.where(below % 2, above, below) | np.signbit(values) << 7
    return np.where(np.isnan(values), 0x7F, codes).astype(np.uint8)


def decode(bits, type):
    if type.endswith("x2"):
        return np.stack([decode(bits, type[:-2]), decode(bits >> bits_of(type) // 2, type[:-2])])
    size = bits_of(type)
    bits = bits.astype(unsigned(size), copy=False)
    if type[0] == "e":
        return np.copysign(_fp8_values(type)[bits & 0x7F], np.where(bits < 0x80, 1, -1), dtype="f4")
    if type == "bf16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    if type == "tf32":  # tensor cores ignore the low bits
        return (bits & 0xFFFFE000).view(np.float32)
    if is_float(type):
        floats = bits.view(f"f{size // 8}")
        return floats.astype(np.float32) if size == 16 else floats
    return bits.view(f"i{size // 8}") if type[0] == "s" else bits


def encode(values, type, rounding="rn"):
    if type.endswith("x2"):
        low, high = (encode(row, type[:-2], rounding).astype(np.uint32) for row in values)
        return (low | high << bits_of(type) // 2).astype(unsigned(bits_of(type)))
    if not is_float(type):
        return values.astype(unsigned(bits_of(type)), copy=False)
    bits = _nearest(values, type)
    if rounding == "rn":
        return bits
    # Floats of one sign are ordered as their bits are, so one step mends a wrong direction.
    excess = abs(decode(bits, type)) - abs(values)
    outward = {"rz": False, "rm": values < 0, "rp": values > 0}[rounding]
    return np.where(outward, bits + (excess < 0), bits - (excess > 0)).astype(bits.dtype)


def _nearest(values, type):
    if type[0] == "e":
        return _nearest_fp8(values, type)
    if type != "bf16":
        size = bits_of(type)
        return values.astype(f"f{size // 8}", copy=False).view(unsigned(size))
    bits = values.astype(np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16)


def flushed(values):
    """With subnormals as zeros."""
    smallest = np.finfo(values.dtype).smallest_normal
    return np.where(abs(values) < smallest, np.copysign(0, values), values)
