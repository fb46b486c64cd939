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
    return int(re.search(r"\d+", type)[0]) * (2 if type.endswith("x2") else 1)


@functools.cache
def unsigned(bits):
    return np.dtype(bool if bits == 1 else f"u{bits // 8}")


def is_float(type):
    return "f" in type


def decode(bits, type):
    if type.endswith("x2"):
        return np.stack([decode(bits, type[:-2]), decode(bits >> 16, type[:-2])])
    size = bits_of(type)
    bits = bits.astype(unsigned(size), copy=False)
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
        return low | high << 16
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
