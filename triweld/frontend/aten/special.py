"""Lowerings of special functions, to a few units in fp32's last place. fp64 is left to torch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from numpy import euler_gamma
from numpy.polynomial import Polynomial

from triweld.frontend.aten.table import Decline, aten, lowers, wide
from triweld.graph.nodes import Value, as_value
from triweld.graph.ops import pointwise as p
from triweld.graph.ops.arithmetic import is_inf
from triweld.graph.ops.pointwise import equal, select
from triweld.graph.types import TensorType

# Least-squares fits of the relative error, for `_fit`: the midpoint, then the coefficients from
# the lowest. They are of i0e(t) (t + 1)^0.5, i1e(t) (t + 1.5)^1.5 / t, erfcx(t) (t + 0.5), and
# ndtri(x) / (2x - 1) / (t + 1)^0.5 for t = -log(4x (1 - x)).
_I0E = """5 0.44958135 -0.10467836 0.116583996 -0.13948256 0.16329452 -0.14671335 0.042961974
    0.09919261 -0.120612286 -0.009707969 0.08048697 -0.0003359575 -0.04755099 0.001003627
    0.018278928 0.00019309002 -0.0035533404"""
_I1E = """4 0.5764109 -0.319219 0.20911014 -0.029845074 -0.1442709 0.16107641 0.00964889 -0.12484368
    0.01333209 0.09126825 -0.0064858347 -0.05795026 0.0008224327 0.024512904 0.00018278781
    -0.0048078015"""
_ERFCX = """2.5 0.63241905 -0.061178766 -0.049509212 0.0788225 -0.051509686 0.01633773
    0.00054276804 -0.0020889244 0.00015193039 0.0002022809"""
_NDTRI = """6 1.2221452 0.23356335 -0.029291505 -0.12965088 0.19198576 0.0009870407 -0.16859123
    -0.035478555 0.22044331 0.04798287 -0.19706856 -0.06619841 0.13912204 0.039098643 -0.06048822
    -0.01032899 0.015032412"""
# For orders 0 and 1, and x = t + 1: Hankel's P(x) and x Q(x), and K(x) exp(x) x^0.5.
_HANKEL_P = (
    """2 0.99315506 0.016332567 -0.012344211 0.0031601745 -0.0004493934 0.000205382 -6.6299865e-05
    6.778576e-06""",
    """1.5 1.0163449 -0.035119865 0.020638088 -0.0016595279 0.00012306141 -0.00026509198
    -7.008599e-05 -3.960971e-06 1.2427135e-05""",
)
_HANKEL_Q = (
    """2.5 -0.12003852 -0.012094001 0.009358564 -0.002257983 6.0559276e-05 -7.1195514e-05
    4.0004856e-05 1.5986436e-06""",
    """2 0.36575195 0.020763835 -0.013236648 0.001339996 0.00016844447 0.00021818509 -8.7015803e-07
    -8.9727354e-07""",
)
_SCALED_K = (
    "1.5 1.2009519 0.05352518 -0.002072218 0.0008582576 1.063731e-06 4.201667e-05 7.810655e-06",
    "1.5 1.4233007 -0.186935 0.020845892 -0.004319054 0.00057598297 -0.00016547773 1.11869895e-05",
)
_BERNOULLI = 1 / 12, -1 / 720, 1 / 30240, -1 / 1209600  # B(2k) / (2k)!
_HIGHEST_POLYGAMMA = 8  # rounding errors grow with the order


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    first, *rest = map(as_value, reversed(coefficients))
    return functools.reduce(lambda total, c: p.multiply_add(total, x, c), rest, first)


def _fit(t: Value, numbers: str) -> Value:
    """A polynomial in a variable that goes from -1 to 1 as `t` goes from 0 to infinity."""
    midpoint, *coefficients = map(float, numbers.split())
    return _polynomial(1 - 2 * midpoint / (t + midpoint), coefficients)


def _i0e(x: Value) -> Value:
    return _fit(abs(x), _I0E) / p.sqrt(abs(x) + 1)


def _i1e(x: Value) -> Value:
    shifted = abs(x) + 1.5
    return select(is_inf(x), 0.0, x / shifted * _fit(abs(x), _I1E) / p.sqrt(shifted))


def _bessel_series(x: Value, n: int, sign: int) -> tuple[Value, Value]:
    """For `x` up to 1: J and Y π/2 if `sign` is -1, and otherwise I and ±K. `n` is 0 or 1."""
    terms = [1 / (math.factorial(k) * math.factorial(k + n)) for k in range(6)]
    harmonic = [sum(1 / j for j in range(1, k + 1)) for k in range(7)]
    weighted = [c * (harmonic[k] + harmonic[k + n]) / 2 for k, c in enumerate(terms)]
    first, rest = (_polynomial(x * x * (sign / 4), c) * (x / 2) ** n for c in (terms, weighted))
    second = (p.log(x) + (euler_gamma - math.log(2))) * first - rest
    return first, select(equal(x, 0), sign * math.inf, second + sign / x) if n else second


def _bessel_far(x: Value, n: int, is_y: bool) -> Value:
    """Hankel's form of J or Y. The phase is turned after the sine, which keeps its precision."""
    cosine, sine = p.sin(x) + p.cos(x), p.sin(x) - p.cos(x)
    for _ in range(n + is_y):
        cosine, sine = sine, -cosine
    wave = _fit(x - 1, _HANKEL_P[n]) * cosine - _fit(x - 1, _HANKEL_Q[n]) / x * sine
    return wave * p.rsqrt(x) * math.pi**-0.5


def _bessel_j(n: int, x: Value) -> Value:
    y = select(abs(x) > 1, _bessel_far(abs(x), n, False), _bessel_series(abs(x), n, -1)[0])
    return select(x < 0, -y, y) if n else y


def _bessel_y(n: int, x: Value) -> Value:
    return select(x > 1, _bessel_far(x, n, True), _bessel_series(x, n, -1)[1] * (2 / math.pi))


def _bessel_k(n: int, x: Value, scaled: bool = False) -> Value:
    far, near = _fit(x - 1, _SCALED_K[n]) * p.rsqrt(x), _bessel_series(x, n, 1)[1] * (2 * n - 1)
    far, near = (far, near * p.exp(x)) if scaled else (far * p.exp(-x), near)
    return select(x > 1, far, near)


def _erfcx(x: Value) -> Value:
    tail = _fit(abs(x), _ERFCX) / (abs(x) + 0.5)
    return select(x < 0, 2 * p.exp(x * x) - tail, tail)


def _log_ndtr(x: Value) -> Value:
    tail, exponent = _erfcx(abs(x) * math.sqrt(0.5)) * 0.5, -0.5 * x * x
    return select(x < 0, p.log(tail) + exponent, p.log1p(-tail * p.exp(exponent)))


def _ndtri(x: Value) -> Value:
    t = -p.log(4 * x * (1 - x))
    return (2 * x - 1) * p.sqrt(t + 1) * _fit(t, _NDTRI)


def _zeta(s: int, x: Value) -> Value:
    """Hurwitz's zeta function of a positive `x`, by Euler-Maclaurin. For `s = 1`, minus digamma."""
    *first, last = (1 / (x + k) for k in range(5))
    series = [b * math.prod(range(s, s + 2 * k + 1)) for k, b in enumerate(_BERNOULLI)]
    rest = (_polynomial(last * last, series) * last + 0.5) * last
    tail = rest - p.log(x + 4) if s == 1 else math.prod([last] * (s - 1), start=rest + 1 / (s - 1))
    return sum((math.prod([y] * (s - 1), start=y) for y in reversed(first)), tail)


def _polygamma(x: Value, n: int = 0) -> Value:
    """A negative `x` is reflected, by the sum of `(x + k) ** -(n + 1)` over all integers."""
    below = select(x < 0, x, -0.5)  # a pole in the unused branch would make a gradient NaN
    offset, sign = below - p.nearest(below), (-1) ** (n + 1)
    in_cotangent = Polynomial([0, math.pi])
    for k in range(1, n + 1):
        in_cotangent = in_cotangent.deriv() * Polynomial([1, 0, 1]) * (math.pi / k)
    cotangent = p.sin(math.pi * (0.5 - abs(offset))) / p.sin(math.pi * offset)
    periodic = _polynomial(cotangent, list(map(float, in_cotangent.coef)))
    periodic = select(equal(x, p.floor(x)), math.inf if n else math.nan, periodic)
    if n == 1:  # as in eager, where rounding leaves the negative poles finite
        periodic = (math.pi / p.sin(math.pi * below)) ** 2
    direct = _zeta(n + 1, select(x < 0, 1 - x, x))
    zeta = select(x < 0, periodic - sign * direct, direct)
    at_zero = math.inf if n else 1 / x
    zeta = select(equal(x, 0), at_zero, select(equal(x, math.inf) & (n > 1), math.nan, zeta))
    return zeta * float(sign * math.factorial(n))


def _in_fp32(function: Callable[..., Value], out: TensorType, x: Value, *rest: int) -> Value:
    if out.dtype == torch.float64:
        raise Decline
    return function(wide(x, out.dtype), *rest)


@lowers(aten.polygamma.default)
def polygamma(out: TensorType, n: int, x: Value) -> Value:
    if not (isinstance(n, int) and 0 <= n <= _HIGHEST_POLYGAMMA):
        raise Decline
    return _in_fp32(_polygamma, out, x, n)


_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "digamma": _polygamma,
    "i0 special_modified_bessel_i0": lambda x: p.exp(abs(x)) * _i0e(x),
    "special_i1 special_modified_bessel_i1": lambda x: p.exp(abs(x)) * _i1e(x),
    "special_i0e": _i0e,
    "special_i1e": _i1e,
    "special_erfcx": _erfcx,
    "special_log_ndtr": _log_ndtr,
    "special_ndtri": _ndtri,
    "special_spherical_bessel_j0": lambda x: select(
        is_inf(x), 0.0, select(equal(x, 0), 1.0, p.sin(x) / x)
    ),
}
for _n in (0, 1):
    _FUNCTIONS |= {
        f"special_bessel_j{_n}": functools.partial(_bessel_j, _n),
        f"special_bessel_y{_n}": functools.partial(_bessel_y, _n),
        f"special_modified_bessel_k{_n}": functools.partial(_bessel_k, _n),
        f"special_scaled_modified_bessel_k{_n}": functools.partial(_bessel_k, _n, scaled=True),
    }
for _names, _function in _FUNCTIONS.items():
    lowers(*(getattr(aten, x) for x in _names.split()))(functools.partial(_in_fp32, _function))
