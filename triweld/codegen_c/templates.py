"""The C for each elementwise op.

A register holds `i32`, `i64`, `f32` or `f64`, and a `v` after that names a vector of them. Narrow
integers are kept sign-extended, so true is -1. 16-bit floats are kept as rounded `f32`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from triweld.codegen_c.ir import Node, bits, unsupported

_INFIX = {"addi": "+", "subi": "-", "muli": "*", "andi": "&", "ori": "|", "xori": "^"}
_INFIX |= {"addf": "+", "subf": "-", "mulf": "*", "divf": "/", "precise_divf": "/"}
# Functions of `vectors.h`, which has each for every kind of register that it makes sense for.
_NAMED = {"minsi": "minimum", "maxsi": "maximum", "minimumf": "minimum", "maximumf": "maximum"}
_NAMED |= {"minui": "minimum", "maxui": "maximum", "minnumf": "fmin", "maxnumf": "fmax"}
_NAMED |= {"divsi": "quotient", "divui": "quotient", "remsi": "remainder", "remui": "remainder"}
_NAMED |= {"absf": "absolute", "absi": "absolute", "mulhiui": "high_product", "select": "select"}
_UNSIGNED = ("minui", "maxui", "divui", "remui", "mulhiui", "shrui", "extui", "uitofp")
_CONVERSIONS = ("extsi", "extui", "trunci", "extf", "truncf", "sitofp", "uitofp", "fptosi")
_ON_SCALARS = (*_INFIX, "shli", "shrsi", "shrui", "extsi", "extui", "trunci", "select", "compare")
_ON_SCALARS += ("divsi", "remsi", "minsi", "maxsi")
_ALIASES = {"precise_sqrt": "sqrt", "remf": "fmod", "fsqrt_rn": "sqrt", "dsqrt_rn": "sqrt"}
_ALIASES |= {"powi": "pow", "nearbyint": "rint", "finite": "isfinite", "isfinited": "isfinite"}
_ALIASES |= {"isnand": "isnan", "isinfd": "isinf", "signbitd": "signbit"}
_VECTORISED = {"f32": "exp exp2 expm1 log log2 log10 log1p tanh erf sin cos".split(), "f64": []}
_OWN = "sqrt rsqrt erfinv fmin fmax copysign exp10 isnan isinf isfinite signbit".split()
# Those that SLEEF gets right over their whole domain.
_SLEEF = "acos asin atan atan2 atanh cos erf exp exp2 expm1 log log10 log2 pow sin tan tanh".split()
_LIBM = """
    acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 fabs fdim
    floor fma fmod hypot ilogb j0 j1 ldexp lgamma llrint llround log log10 log1p log2 logb nextafter
    pow remainder rint round scalbn sin sinh tan tanh tgamma trunc y0 y1
""".split()
# Each predicate as `less`, `at_most` or `equal`: whether it swaps the sides, and negates.
_PREDICATES = {
    "lt": ("less", False, False),
    "gt": ("less", True, False),
    "le": ("at_most", False, False),
    "ge": ("at_most", True, False),
    "eq": ("equal", False, False),
    "ne": ("equal", False, True),
}
_FLOAT_PREDICATES = ("olt", "ogt", "ole", "oge", "oeq", "une")  # Triton's front end makes no other
_SIGNS = {"less": "<", "at_most": "<=", "equal": "=="}


def register(type: str) -> str:
    return ("f" if "f" in type else "i") + ("64" if type.endswith("64") else "32")


def literal(number: float, type: str) -> str:
    if "f" not in type:
        whole = int(number)
        text = f"({whole + 1}L - 1)" if whole == -(2**63) else str(whole)
        return f"(i64){text}" if type == "i64" else f"(i32){text}" if whole == -(2**31) else text
    if math.isnan(number):
        return "NOT_A_NUMBER"
    if math.isinf(number):
        return "INFINITE" if number > 0 else "-INFINITE"
    return repr(float(number))


def works_on_scalars(node: Node) -> bool:
    """Whether an op can. Floats take vectors, so that their bits never depend on the lane."""
    return node.kind in _ON_SCALARS and not any(x.is_float for x in (node, *node.operands))


def expression(node: Node, operands: Sequence[str], as_vectors: bool) -> str:
    code = _unwrapped(node, operands, "v" * as_vectors)
    if node.kind in ("select", "compare", "andi", "ori", "xori", "extsi", "bitcast"):
        return code
    if node.type in ("f16", "bf16"):
        return f"round_{node.type}({code})"
    spare = bits(register(node.type)) - bits(node.type)
    return f"({code}) << {spare} >> {spare}" if spare and not _clears_sign(node) else code


def _clears_sign(node: Node) -> bool:
    last = node.operands[-1]
    return node.kind == "shrui" and last.kind == "constant" and 0 < last.attribute < bits(node.type)


def _unwrapped(node: Node, operands: Sequence[str], v: str) -> str:
    kind, given = node.kind, node.operands[-1].type
    source, result = register(given), register(node.type)
    if kind in _UNSIGNED or (kind == "compare" and source[0] + node.attribute[0] == "iu"):
        source = f"u{source[1:]}"
        narrowed = f" & {(1 << bits(given)) - 1}" * (bits(given) < 32)
        operands = [f"(({source}{v}){x}{narrowed})" for x in operands]
    if kind in _INFIX:
        return f" {_INFIX[kind]} ".join(operands)
    if kind in ("shli", "shrsi", "shrui"):  # C leaves a longer shift undefined
        sign = "<<" if kind == "shli" else ">>"
        return f"({result}{v})({operands[0]} {sign} ({operands[1]} & {bits(result) - 1}))"
    if kind == "uitofp" and bits(given) < 32:  # AVX2 converts only signed integers
        return f"CONVERT((i32v){operands[0]}, {result}v)"
    if kind in _CONVERSIONS:
        return f"CONVERT({operands[0]}, {result}v)" if v else f"({result}){operands[0]}"
    if kind == "fptoui":
        return f"({result}v)CONVERT({operands[0]}, u{result[1:]}v)"
    if kind == "bitcast":
        return f"widen_{node.type}((raw_{node.type})narrow_{given}({operands[0]}))"
    if kind == "negf":
        return f"-{operands[0]}"
    if kind == "clampf":
        return "minimum_{0}(maximum_{0}({1}, {2}), {3})".format(result, *operands)
    if kind == "compare":
        return _comparison(node.attribute, operands, source, v)
    last = node.operands[-1]
    if kind in ("divsi", "remsi") and last.kind == "constant" and last.attribute > 0:
        return f"{operands[0]} {'/' if kind == 'divsi' else '%'} {last.attribute}"  # it multiplies
    is_limit = last.kind == "constant" and source == "f32" and abs(last.attribute) > 0
    if kind == "minimumf" and is_limit:
        return f"at_most({operands[0]}, {literal(last.attribute, given)})"
    if kind == "maximumf" and source == "f32" and last.kind != "constant":
        return f"larger({', '.join(operands)})"
    if kind in _NAMED and not v:
        return f"{_NAMED[kind].upper()}({', '.join(operands)})"
    if kind in _NAMED:
        cast = f"({result}v)" * (source != result)
        return f"{cast}{_NAMED[kind]}_{source}({', '.join(operands)})"
    return _function(node, operands)


def _comparison(predicate: str, operands: Sequence[str], source: str, v: str) -> str:
    if source[0] == "f" and predicate not in _FLOAT_PREDICATES:
        raise unsupported(f"the comparison {predicate}")
    name, swaps, negates = _PREDICATES[predicate[-2:]]
    left, right = operands[::-1] if swaps else operands
    code = f"{name}_{source}({left}, {right})" if v else f"-({left} {_SIGNS[name]} {right})"
    return "~" * negates + code


def _function(node: Node, operands: Sequence[str]) -> str:
    real, name = register(node.operands[0].type), node.kind
    if node.kind == "libdevice":
        name = node.attribute.removeprefix("fast_")
        name = name.removesuffix("f") if real == "f32" else name
    name = _ALIASES.get(name, name)
    if (real, name) == ("f32", "fma"):
        return f"multiply_add({', '.join(operands)})"
    if real in _VECTORISED and name in (*_VECTORISED[real], *_OWN):
        return f"{name}_{real}({', '.join(operands)})"
    if real not in _VECTORISED or name not in _LIBM:
        raise unsupported(f"libdevice.{name}" if node.kind == "libdevice" else f"the op {name}")
    lanes = ", ".join(f"({operand})[lane]" for operand in operands)
    by_lane = f"BY_LANE({register(node.type)}v, __builtin_{name}{'f' * (real == 'f32')}({lanes}))"
    if name in _SLEEF and register(node.operands[-1].type) == real:
        return f"SLEEF({real}, {name}, {operands[0]}, {operands[-1]}, {by_lane})"
    return by_lane
