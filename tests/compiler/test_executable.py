import random

import pytest
import torch

import triweld as tw
from tests.helpers import assert_same, sample
from triweld.compiler import layouts
from triweld.compiler import variants as executable


@pytest.fixture
def modules(monkeypatch):
    """Every module that gets generated."""
    made, generate = [], executable.generate_module
    monkeypatch.setattr(
        executable, "generate_module", lambda *args: made.append(generate(*args)) or made[-1]
    )
    return made


def row_sums(shape):
    b = tw.NetBuilder()
    return tw.compile(b.build(b.reduce_sum(b.create_input("float32", shape) * 2, 1)))


def test_each_power_of_two_has_an_aligned_and_a_ragged_variant(modules):
    run = row_sums((3, "n"))
    for n in range(2, 129):
        x = sample(3, n)
        assert_same(run(x), (x * 2).sum(1))
    assert len(modules) == 2 * len([16, 32, 64, 128])


def test_any_layout_is_read_in_place(modules):
    run, base = row_sums(("m", "n")), sample(40, 60)
    for x in (
        base,
        base.T,
        base[3:, 5:],
        base[::2, ::3],
        base[:1].expand(9, 60),
        base[:, :1].expand(40, 7),
        base.unfold(1, 5, 1)[0],
    ):
        assert_same(run(x), (x * 2).sum(1))
    assert {len(module.steps) for module in modules} == {1}


@pytest.mark.parametrize(
    "cut",
    [
        lambda n: sample(3, n, 48)[:, -1],
        lambda n: sample(3, 48 + n)[:, n:],
        lambda n: sample(3, 48, n)[..., -1],
        lambda n: sample(144 + n)[n:].view(3, 48),
    ],
    ids=["last token", "window", "column", "offset"],
)
def test_a_stride_or_an_offset_that_keeps_changing_makes_no_more_variants(cut, modules):
    run = row_sums((3, 48))
    for n in (*range(1, 18), *range(18, 4000, 331)):
        x = cut(n)
        assert_same(run(x), (x * 2).sum(1))
    assert len(modules) <= 5


def test_inputs_that_move_apart_from_each_other_make_few_variants(modules):
    b, rng = tw.NetBuilder(), random.Random(0)
    run = tw.compile(b.build(sum(b.create_input("float32", (2, 16)) for _ in range(8))))
    for _ in range(60):
        xs = [sample(2, 16 + gap)[:, gap:] for gap in rng.choices([0, 1, 4, 16, 32], k=8)]
        assert_same(run(*xs), sum(xs))
    assert len(modules) < 2 * layouts.MOST_EXACT_LAYOUTS


def test_only_the_latest_variants_are_kept(modules, monkeypatch):
    monkeypatch.setattr("triweld.compiler.executable.MOST_VARIANTS", 2)
    run = row_sums((3, "n"))
    for n, made in [(3, 1), (20, 2), (4, 2), (40, 3), (3, 3), (20, 4)]:
        x = sample(3, n)
        assert_same(run(x), (x * 2).sum(1))
        assert len(modules) == made


def test_an_op_that_breaks_its_promise_is_named():
    short = tw.Op("tests.short", infer=lambda x: x.type, reference=lambda x: x[1:])
    b = tw.NetBuilder()
    program = b.build(b.apply(short, b.create_input("float32", (4,))) + 1)
    with pytest.raises(tw.TriweldError, match=r"tests.short has to be .*\[4\], but is .*\[3\]"):
        tw.compile(program)(sample(4))


def test_meta_tensors_are_for_planning():
    with pytest.raises(tw.TriweldError, match="runs on cuda and cpu tensors, not on meta"):
        row_sums((3, 4))(torch.empty(3, 4, device="meta"))


def test_a_library_call_keeps_its_dtype_under_autocast():
    b = tw.NetBuilder()
    x, w = sample(1, 2, 5, 5), sample(3, 2, 3, 3)
    run = tw.compile(b.build(b.conv2d(*(b.create_input("float32", t.shape) for t in (x, w)))))
    want = run(x, w)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert_same(run(x, w), want)
