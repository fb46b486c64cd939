"""The example that extends Triweld from outside."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import triweld as tw
from tests.graph.passes.rewrites import assert_rewrites, assert_unchanged
from tests.helpers import DEVICE, assert_same, sample


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(
        **runpy.run_path(str(Path(__file__).parents[1] / "examples/extending.py"))
    )


def test_the_example_compiles_and_checks_its_program(example, capsys):
    example.main()
    printed = capsys.readouterr().out
    assert printed.count("= acme.softcap(") == 2 and "= abs(" not in printed
    assert "fallback" not in printed
    assert printed.endswith("agrees with eager\n")


def test_the_op_has_the_gradient_that_torch_derives(example):
    program, queries = example.build().to(DEVICE), sample(4, 16, grad=True)
    scores = 3 * torch.tanh(queries @ program.parameters["keys"] / 3)
    assert_same(tw.compile(program)(queries)[1], torch.autograd.grad(scores.sum(), queries)[0])


@pytest.mark.parametrize(
    ("dtype", "limit", "message"), [("i32", 1, "takes floats"), ("f32", -1, "a positive limit")]
)
def test_the_op_is_verified(example, dtype, limit, message):
    with pytest.raises(tw.ParseError, match=message):
        tw.parse(f"x: {dtype}[4]; return acme.softcap(x, limit={limit})")


def test_the_rule_and_the_pass_fire_only_where_they_keep_the_value(example):
    spelt_out = "x: {}[8]; return abs(multiply(2.0, tanh(divide({}, {}))))"
    expect = "x: f32[8]; return acme.softcap(exp(x), limit=2.0)"
    assert_rewrites(example.PASSES, spelt_out.format("f32", "exp(x)", 2.0), expect)
    assert_unchanged(example.PASSES, spelt_out.format("f16", "x", 2.0))
    assert_unchanged(example.PASSES, spelt_out.format("f32", "x", 3.0))
