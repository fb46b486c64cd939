"""The device functions that an op's template may call. A kernel holds those that it uses."""

HELPERS = {
    "uniform": """\
@triton.jit
def uniform(seed, element, stream):
    low, high = element.to(tl.uint32), (element >> 32).to(tl.uint32)
    bits = tl.philox(seed, low, high, low * 0 + tl.cast(stream, tl.uint32), low * 0)[0]
    return (bits >> 8).to(tl.float32) * 5.9604644775390625e-08  # 2 ** -24
""",
    # Triton assumes that a contiguous dividend is not negative (its issue 7749), so these divide
    # the magnitude. That is negative only for the lowest integer, which divides correctly as it is.
    "truncated_quotient": """\
@triton.jit
def truncated_quotient(a, b):
    size = tl.abs(a)
    result = size // b
    return tl.where(size == a, result, -result)
""",
    "truncated_remainder": """\
@triton.jit
def truncated_remainder(a, b):
    size = tl.abs(a)
    result = size % b
    return tl.where(size == a, result, -result)
""",
    "integer_power": """\
@triton.jit
def integer_power(base, exponent):
    base, exponent = tl.broadcast(base, exponent)
    is_fraction = (exponent < 0) & (tl.abs(base) != 1)
    result = base * 0 + 1
    for _ in range(exponent.dtype.primitive_bitwidth):
        result = tl.where((exponent & 1) != 0, result * base, result)
        base, exponent = base * base, exponent >> 1
    return tl.where(is_fraction, result * 0, result)
""",
}
