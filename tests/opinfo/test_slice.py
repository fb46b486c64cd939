"""A seeded slice of the database, and proof that its checks can fail."""

import random
from unittest import mock

import pytest
import torch

from tests.opinfo.check import FAILURES, Settings, Verdict, check
from tests.opinfo.comparison import Run, wrong_layout, wrong_result
from tests.opinfo.exceptions import RANDOM, TORCH_FAULTS, UNDEFINED
from tests.opinfo.page import render
from tests.opinfo.samples import MODES, entries, names_for
from triweld.frontend.aten.table import LOWERINGS, aten

SEED = 0
# (mode, settings, how many entries)
SLICES = [
    ("fp32", Settings(3, SEED), 24),
    ("bf16", Settings(3, SEED), 12),
    ("int64", Settings(3, SEED), 12),
    ("grad", Settings(2, SEED), 12),
    ("fp32", Settings(2, SEED, inputs="permuted"), 8),
    ("fp32", Settings(1, SEED, dynamic=True), 6),
    ("bf16", Settings(1, SEED, target="sm_90"), 4),
    ("grad", Settings(1, SEED, inputs="edges", captured=True), 8),
    ("complex64", Settings(2, SEED), 6),
]


@pytest.mark.parametrize("number", range(len(SLICES)))
@pytest.mark.sampled(7)
def test_a_slice_agrees_with_eager(number, engine):
    mode, settings, count = SLICES[number]
    names = random.Random(f"{SEED} {number}" + " native" * (engine == "native")).sample(
        sorted(names_for(mode)), count
    )
    verdicts = [check(mode, name, settings) for name in names]
    assert not [verdict for verdict in verdicts if verdict.status in FAILURES]
    assert any(verdict.status == "kernels" for verdict in verdicts)


@pytest.mark.parametrize("name", ["conv1d", "conv3d", "conv_transpose2d"])
def test_convolutions_are_kernels_with_right_gradients(name, native):
    verdict = check("grad", f"nn.functional.{name}", Settings(2, convolution="triton"))
    assert (verdict.status, verdict.samples) == ("kernels", 2)


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("cos", "kernels"),
        ("multinomial", "library"),
        ("linalg.svd", "fallback"),
        ("nonzero", "eager"),
    ],
)
def test_an_entry_gets_its_status(name, status):
    assert check("fp32", name, Settings(2)).status == status


@pytest.mark.parametrize(
    ("mode", "op", "lowering", "status"),
    [
        ("fp32", aten.cos.default, LOWERINGS[aten.sin.default], "wrong"),
        ("bf16", aten.cos.default, LOWERINGS[aten.sin.default], "wrong"),
        ("grad", aten.sin.default, LOWERINGS[aten.cos.default], "wrong"),
        ("fp32", aten.cos.default, lambda out, x: 1 / 0, "crash"),
    ],
)
def test_a_broken_lowering_is_caught(mode, op, lowering, status):
    with mock.patch.dict(LOWERINGS, {op: lowering}):
        assert check(mode, "cos", Settings(2)).status == status


def test_fp64_excuses_only_an_error_like_eagers():
    eager, exact = Run(torch.tensor([1.1]), []), Run(torch.tensor([1.0]).double(), [])
    assert not wrong_result(Run(torch.tensor([0.9]), []), eager, exact.parts)
    assert wrong_result(Run(torch.tensor([0.7]), []), eager, exact.parts)
    assert wrong_result(Run(torch.tensor([torch.nan]), []), eager, exact.parts)


def test_strides_aliasing_and_mutation_are_compared():
    x = torch.ones(2, 2)
    assert wrong_layout(Run(x.T, []), Run(x, []))
    assert wrong_layout(Run(x.clone(), [x]), Run(x, [x]))
    assert wrong_result(Run(None, [x * 2]), Run(None, [x]), dict)


def test_the_page_lists_a_failure_with_its_cause():
    results = {(mode, name): Verdict(mode, name) for mode in MODES for name in names_for(mode)}
    assert "No entry gives a wrong result" in render(results, Settings())
    results["bf16", "cos"].note("wrong", "off by one")
    assert "| `cos` | bf16 | wrong | `off by one` |" in render(results, Settings())


def test_the_exceptions_name_real_entries():
    assert {*RANDOM, *UNDEFINED, *TORCH_FAULTS} <= entries().keys()
