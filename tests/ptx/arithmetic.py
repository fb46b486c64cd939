"""The instructions that work within one thread. Approximate ones give the exact result."""

import ctypes
import functools

import numpy as np

from tests.ptx.numbers import bits_of, decode, encode, flushed, is_float, unsigned
from tests.ptx.threads import instruction

ROUNDINGS = "rn", "rz", "rm", "rp"
_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_fma = ctypes.CDLL("libm.so.6").fma
_fma.restype, _fma.argtypes = ctypes.c_double, [ctypes.c_double] * 3

_FLOAT_FUNCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": lambda a, b, c: a * b + c,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcp": np.reciprocal,
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "min": np.fmin,
    "max": np.fmax,
}
_INTEGER_FUNCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "rem": np.fmod,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
}
_RELATIONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_RELATIONS |= {"gt": np.greater, "ge": np.greater_equal}
_UNSIGNED_RELATIONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


def _sources(threads, op, type=None):
    values = [threads.read(x, type or op.type) for x in op.operands[1:]]
    return list(map(flushed, values)) if _flushes(op, type or op.type) else values


def _flushes(op, type):
    return "ftz" in op.modifiers and type in ("f32", "f64")


def _write_float(threads, op, type, exact):
    if "sat" in op.modifiers:
        exact = np.clip(np.nan_to_num(exact), 0, 1)
    bits = encode(exact, type, op.one_of(*ROUNDINGS) or "rn")
    if _flushes(op, type):
        bits = encode(flushed(decode(bits, type)), type)
    threads.set_bits(op.operands[0], bits)


@instruction(" ".join(_FLOAT_FUNCTIONS | _INTEGER_FUNCTIONS), "r[nzmp] ftz sat approx full NaN")
def _elementwise(threads, op):
    operands = _sources(threads, op)
    if not is_float(op.type):
        threads.write(op.operands[0], op.type, _INTEGER_FUNCTIONS[op.opcode](*operands))
        return
    function, wide = _FLOAT_FUNCTIONS[op.opcode], np.float64
    if "NaN" in op.modifiers:
        function = np.minimum if op.opcode == "min" else np.maximum
    if op.type == "f64" and op.one_of(*ROUNDINGS[1:]):
        wide = np.longdouble
    elif (op.opcode, op.type) == ("fma", "f64"):
        function = np.vectorize(_fma, otypes=[np.float64])
    _write_float(threads, op, op.type, function(*(x.astype(wide) for x in operands)))


@instruction("min.relu max.relu")
def _clamped_at_zero(threads, op):
    extreme = _INTEGER_FUNCTIONS[op.opcode](*_sources(threads, op))
    threads.write(op.operands[0], op.type, np.maximum(extreme, 0))


@instruction("mul.lo mul.hi mul.wide mad.lo mad.hi mad.wide")
def _multiply(threads, op):
    size, half = bits_of(op.type), op.modifiers[0]
    a, b = (threads.read(x, op.type) for x in op.operands[1:3])
    type = f"{op.type[0]}{2 * size}" if half == "wide" else op.type
    if half == "hi":
        product = _wrapped(a.astype(object) * b.astype(object) >> size, size)
    else:
        wide = f"{a.dtype.kind}{bits_of(type) // 8}"
        product = encode(a.astype(wide) * b.astype(wide), type)
    added = threads.bits(op.operands[3], bits_of(type)) if op.opcode == "mad" else 0
    threads.set_bits(op.operands[0], product + added)


@instruction("add.cc sub.cc addc subc mad.lo.cc mad.hi.cc madc", "cc lo hi")
def _with_carry(threads, op):
    size = bits_of(op.type)
    *factors, last = (x.astype(object) for x in _sources(threads, op, f"u{size}"))
    first = functools.reduce(np.multiply, factors)
    first = first >> size if "hi" in op.modifiers else first % 2**size
    carried = threads.registers.get("carry", np.zeros(threads.count, bool))
    last = last + carried.astype(int).astype(object) * op.opcode.endswith("c")
    total = first - last if op.opcode.startswith("sub") else first + last
    threads.set_bits(op.operands[0], _wrapped(total, size))
    if "cc" in op.modifiers:
        threads.registers["carry"] = np.where(threads.on, total >> size != 0, carried)


def _wrapped(integers, size):
    return (integers % 2**size).astype(unsigned(size))


@instruction("shl shr")
def _shift(threads, op):
    """NumPy, like PTX, fills the register for a shift beyond its width."""
    x = threads.read(op.operands[1], op.type)
    distance = np.minimum(threads.read(op.operands[2], "u32"), bits_of(op.type)).astype(x.dtype)
    threads.write(op.operands[0], op.type, x << distance if op.opcode == "shl" else x >> distance)


@instruction("shf.l shf.r", "wrap clamp")
def _funnel_shift(threads, op):
    low, high, distance = (x.astype(np.uint64) for x in _sources(threads, op))
    distance = distance % 32 if "wrap" in op.modifiers else np.minimum(distance, 32)
    both = high << 32 | low
    shifted = both << distance >> 32 if op.modifiers[0] == "l" else both >> distance
    threads.write(op.operands[0], "b32", shifted)


@instruction("bfe")
def _extract_field(threads, op):
    x = threads.read(op.operands[1], op.type)
    start, length = (threads.read(each, "u8").astype(x.dtype) for each in op.operands[2:])
    spare = bits_of(op.type) - np.minimum(length, bits_of(op.type))
    threads.write(op.operands[0], op.type, x >> start << spare >> spare)


@instruction("bfi")
def _insert_field(threads, op):
    field, x = (threads.read(each, op.type) for each in op.operands[1:3])
    start, length = (threads.read(each, "u8").astype(x.dtype) for each in op.operands[3:])
    mask = ((1 << length) - 1) << start
    threads.write(op.operands[0], op.type, x & ~mask | field << start & mask)


@instruction("clz popc")
def _count_bits(threads, op):
    x, size = threads.read(op.operands[1], op.type).tolist(), bits_of(op.type)
    counts = [size - n.bit_length() if op.opcode == "clz" else n.bit_count() for n in x]
    threads.write(op.operands[0], "u32", np.array(counts))


@instruction("lop3")
def _truth_table(threads, op):
    *inputs, _ = _sources(threads, op)
    result = np.zeros_like(inputs[0])
    for row in (row for row in range(8) if op.operands[4] >> row & 1):
        a, b, c = (x if row & bit else ~x for x, bit in zip(inputs, (4, 2, 1)))
        result |= a & b & c
    threads.write(op.operands[0], op.type, result)


@instruction("prmt")
def _permute_bytes(threads, op):
    low, high, choices = (x.astype(np.uint64) for x in _sources(threads, op))
    result = np.zeros_like(low)
    for position in range(4):
        choice = choices >> 4 * position
        byte = (high << 32 | low) >> 8 * (choice & 7) & 0xFF
        result |= np.where(choice & 8, (byte >> 7) * 0xFF, byte) << 8 * position  # or its sign
    threads.write(op.operands[0], "b32", result)


@instruction("dp2a dp4a", "lo hi")
def _dot_product(threads, op):
    def pieces(operand, type, size):
        whole = threads.read(operand, "u32").copy()
        return whole.view(f"{'i' if type[0] == 's' else 'u'}{size}").reshape(threads.count, -1)

    result, a, b, start = op.operands
    left = pieces(a, op.types[0], 2 if op.opcode == "dp2a" else 1).astype(np.int64)
    right = pieces(b, op.types[1], 1)[:, 2 * ("hi" in op.modifiers) :][:, : left.shape[1]]
    threads.write(result, "b32", (left * right).sum(1) + threads.read(start, "u32"))


@instruction("setp", "(eq|ne|lt|le|gt|ge)u? lo ls hi hs nan num ftz")
def _compare(threads, op):
    (a, b), name = _sources(threads, op), op.modifiers[0]
    is_unordered = (a != a) | (b != b)
    if name in ("nan", "num"):
        holds = is_unordered == (name == "nan")
    else:
        holds = _RELATIONS[_UNSIGNED_RELATIONS.get(name, name[:2])](a, b)
        holds = np.where(is_unordered, name.endswith("u"), holds)
    if holds.ndim == 1:
        threads.set_bits(op.operands[0], holds)
    else:
        list(map(threads.set_bits, op.operands[0], holds))


@instruction("testp", "finite infinite")
def _classify(threads, op):
    test = np.isfinite if "finite" in op.modifiers else np.isinf
    threads.set_bits(op.operands[0], test(*_sources(threads, op)))


@instruction("selp")
def _select(threads, op):
    yes, no = (threads.read(x, f"b{bits_of(op.type)}") for x in op.operands[1:3])
    threads.set_bits(op.operands[0], np.where(threads.read(op.operands[3], "pred"), yes, no))


@instruction("mov")
def _move(threads, op):
    """It also packs a vector into a register, and unpacks one."""
    size = bits_of(op.type)
    targets, sources = (x if isinstance(x, tuple) else (x,) for x in op.operands)
    if len(targets) == len(sources) == 1:
        threads.set_bits(targets[0], threads.bits(sources[0], size))
        return
    whole = np.stack([threads.read(x, f"b{size // len(sources)}") for x in sources], 1)
    for target, part in zip(targets, whole.view(unsigned(size // len(targets))).T):
        threads.set_bits(target, part.copy())


@instruction("cvt.rna")
def _round_to_tf32(threads, op):
    x = threads.read(op.operands[1], "b32")
    is_finite = np.isfinite(x.view(np.float32))
    threads.set_bits(op.operands[0], np.where(is_finite, (x + 0x1000) & 0xFFFFE000, x))


@instruction("cvt", "r[nzmp]i? ftz sat satfinite")
def _convert(threads, op):
    to, source = op.types
    *high, x = _sources(threads, op, source)
    x = np.stack([x, *high]) if high else x
    if whole := op.one_of(*_WHOLE):
        x = _WHOLE[whole](x)
    if is_float(to):
        _write_float(threads, op, to, x if is_float(source) else x.astype(np.longdouble))
        return
    if is_float(source) or "sat" in op.modifiers:
        ends = np.iinfo(decode(np.zeros(1, np.uint64), to).dtype)
        x = np.clip(np.nan_to_num(x.astype(np.longdouble)), ends.min, ends.max).astype(ends.dtype)
    threads.write(op.operands[0], to, x)
