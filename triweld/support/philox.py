"""The Philox generators on NumPy's integers, as kernels compute them."""

from typing import Any

_LOW = 0xFFFFFFFF


def philox_4x32(seed: int, a: Any, b: Any, c: Any, d: Any) -> tuple[Any, Any]:
    """The first two words after ten rounds, as Triton computes them."""
    key0, key1 = seed & _LOW, seed >> 32
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (
            (second >> 32) ^ b ^ key0,
            second & _LOW,
            (first >> 32) ^ d ^ key1,
            first & _LOW,
        )
        key0, key1 = (key0 + 0x9E3779B9) & _LOW, (key1 + 0xBB67AE85) & _LOW
    return a, b


def philox_2x32(key: Any, a: Any, b: Any) -> Any:
    """The first word after seven rounds. A lane of a kernel has no use for more than one word."""
    for _ in range(7):
        product = a * 0xD256D193
        a, b, key = (product >> 32) ^ b ^ key, product & _LOW, (key + 0x9E3779B9) & _LOW
    return a
