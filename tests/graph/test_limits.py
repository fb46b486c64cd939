"""What is too large is refused with its cause, and what is just within a limit works."""

import re
from pathlib import Path

import pytest

import triweld as tw
from tests.helpers import assert_round_trips, assert_same, sample
from triweld.graph import limits

SIZES = [f"n{k}" for k in range(300)]
NAMED = "".join(f"x{name}: f32[{name}]\n" for name in SIZES)
SUMS = [f"({name} + 1)" for name in SIZES[:40]]


def groups(depth):
    opening = [" " * k + "with group:" for k in range(depth)]
    closing = [" " * k + "yield y" for k in range(depth, 0, -1)]
    return "\n".join(["x: f32[2]", *opening, " " * depth + "y = exp(x)", *closing, "return y"])


def doubling(first, step):
    lines = (f"t{k + 1} = {step.format(f't{k}')}" for k in range(70))
    return "\n".join([f"t0: {first}", *lines, "return t70"])


TOO_LARGE = {
    "rank": (lambda: f"x: f32[{'1, ' * 65}]; return x", "axes"),
    "growing rank": (lambda: doubling("i64[1, 1]", "index_select({0}, {0})"), "axes"),
    "elements": (lambda: "x: f32[4294967296, 4294967296]; return x", "elements"),
    "growing elements": (lambda: doubling("f32[1]", "concat({0}, {0}, axis=0)"), "elements"),
    "growing count": (lambda: doubling("f32[n]", "concat({0}, {0}, axis=0)"), "bits"),
    "ops": (lambda: "x: f32[2]\n" + "exp(x)\n" * 500_001 + "return x", "ops"),
    "parts": (lambda: "x: f32[0]; split(x, sections=1000000000); return x", "ops"),
    "text": (lambda: "#" * (2**25 + 1), "characters in a program"),
    "literal": (lambda: f"return iota(size=0x{'f' * 100_000})", "bits"),
    "digits": (lambda: f"return iota(size={'9' * 100_000})", "4300"),
    "product": (lambda: f"return iota(size={' * '.join(['99999'] * 500)})", "bits"),
    "degree": (lambda: f"x: f32[{' * '.join('n' * 65)}]; return x", "factors"),
    "terms": (lambda: f"x: f32[{' * '.join(SUMS)}]; return x", "in a size"),
    "terms of a shape": (lambda: f"x: f32[{', '.join(SUMS)}]; return x", "terms"),
    "terms inside an op": (
        lambda: f"{NAMED}return reshape(xn0, shape=({', '.join(SUMS)}))",
        "terms",
    ),
    "size's name": (lambda: f"x: f32[{'n' * 20_000}]; return x", "characters in a size"),
    "signs": (lambda: f"return iota(size={'-' * 300}1)", "nest"),
    "brackets": (lambda: f"return iota(size={'(' * 300}1{')' * 300})", "nest"),
    "groups": (lambda: groups(17), "groups in groups"),
    "sum": (lambda: f"return iota(size={'1 + ' * 20_000}1)", "too long or too deep"),
    "op's name": (lambda: f"return {'a' * 1_000_000}()", "unknown op"),
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_text_beyond_a_limit_gets_a_short_error(case):
    text, cause = TOO_LARGE[case]
    with pytest.raises(tw.ParseError, match=cause) as caught:
        tw.parse(text())
    assert len(str(caught.value)) < 2000


@pytest.mark.parametrize(
    "text",
    [
        f"x: f32[{2**63 - 1}]; return x",
        f"x: i64[1]; return add(x, {-(2**63)})",
        f"x: f32[2]; return {'exp(' * 199}x{')' * 199}",
        f"{NAMED}return concat(x{', x'.join(SIZES)}, axis=0)",
        groups(16),
    ],
    ids=["elements", "integer", "nesting", "sum", "groups"],
)
def test_text_within_the_limits_reads_back(text):
    assert_round_trips(tw.parse(text))


def test_the_highest_rank_compiles_and_one_more_is_refused_at_its_line():
    b = tw.NetBuilder()
    x = b.create_input("float32", (2, *[1] * 62, 3))
    data = sample(*x.shape)
    assert_same(tw.compile(b.build(b.reduce_sum(x * 2, 0)))(data), 2 * (data[0] + data[1]))
    with pytest.raises(tw.LimitError, match=r"axes in a tensor: the limit is 64\n.*test_limits"):
        b.expand_dims(x, 0)


def test_a_program_of_too_many_ops_is_not_built(monkeypatch):
    monkeypatch.setattr(limits, "OPS", limits.OPS._replace(most=2))
    b = tw.NetBuilder()
    y = b.exp(b.exp(b.create_input("float32", (2,))))
    assert len(b.build(y)) == 2
    with pytest.raises(tw.LimitError, match="ops in a program"):
        b.build(b.exp(y))
    with pytest.raises(tw.ParseError, match=r"line 3.*ops in a program"):
        tw.parse("x: f32[2]\nsplit(x, sections=2)\nsplit(x, sections=2)\nreturn x")


def test_the_manual_states_each_limit():
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text("utf-8")
    stated = dict(re.findall(r"^\| (.*?) \| ([\d,]+) \|", page.lower(), re.MULTILINE))
    actual = [limit for limit in vars(limits).values() if isinstance(limit, limits.Limit)]
    assert {limit.what: f"{limit.most:,}" for limit in actual}.items() <= stated.items()
