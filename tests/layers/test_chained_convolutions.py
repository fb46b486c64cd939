"""A CPU's convolutions that take turns row by row."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import triweld as tw
from tests.helpers import DEVICE, assert_round_trips, assert_same, compiled, sample
from triweld.fusion.grouping import chains
from triweld.fusion.targets.cpu import this_cpu

pytestmark = pytest.mark.skipif(DEVICE.type == "cuda", reason="these kernels are a CPU's")

# The window of the second convolution, and that of the third.
WINDOWS = {
    "inverted residual": ({"kernel_size": 3, "padding": 1, "groups": 24}, {"kernel_size": 1}),
    "strided": ({"kernel_size": 5, "padding": 2, "stride": 2, "groups": 24}, {"kernel_size": 1}),
    "two halos": (
        {"kernel_size": (2, 3), "dilation": 2, "groups": 24},
        {"kernel_size": 3, "padding": 1, "stride": (3, 1)},
    ),
    "more padding than window": (
        {"kernel_size": 3, "padding": 1, "stride": (2, 1), "groups": 24},
        {"kernel_size": (2, 1), "padding": (3, 0)},
    ),
}


@pytest.fixture
def options(monkeypatch):
    """Toy images count as large, and each of five programs begins in the middle of one."""
    monkeypatch.setattr(chains, "SMALLEST_IMAGE", 0)
    target = dataclasses.replace(this_cpu(), multiprocessors=5, cache_bytes=5 << 20)
    with torch.no_grad():
        yield {"target": target, "freezing": True, "tuning": False}


def block(second, third):
    layers = nn.Conv2d(8, 24, 1), nn.ReLU(), nn.Conv2d(24, 24, **second), nn.Hardswish()
    return nn.Sequential(*layers, nn.Conv2d(24, 16, **third))


def image(*shape):
    return sample(*shape).contiguous(memory_format=torch.channels_last)


def chains_in(report):
    return [x for x in report.kernels if x.kind == "chain"]


@pytest.mark.parametrize("name", WINDOWS)
def test_no_image_between_them_is_stored(name, options, native):
    model, x = block(*WINDOWS[name]), image(2, 8, 13, 11)
    report = tw.explain(model, x, **options)
    (chain,) = chains_in(report)
    assert chain.source.count("for visit in") == 3
    assert chain.bytes < x.nbytes + 2 * model(x).nbytes + 16_000
    assert_round_trips(report.programs[-1])
    assert_same(compiled(model, **options)(x), model(x))


def test_programs_neither_race_nor_read_what_is_unwritten(options):
    model, x = block(*WINDOWS["more padding than window"]), image(2, 8, 5, 4)
    with tw.checked():
        assert_same(compiled(model, **options)(x), model(x))


def test_one_chain_takes_any_batch_and_may_end_in_a_mean(options, native):
    model = block(*WINDOWS["inverted residual"])[:4]

    def excite(x):
        y = model(x)
        return y * y.mean((2, 3), keepdim=True)

    run = torch.compile(excite, backend="triweld", options=options)
    assert chains_in(tw.explain(excite, image(3, 8, 20, 20), **options))
    for batch in (3, 2, 7):
        torch._dynamo.mark_dynamic(x := image(batch, 8, 20, 20), 0)
        assert_same(run(x), excite(x))


def test_an_image_that_is_read_again_stays_whole(options, native):
    first, second = nn.Conv2d(8, 16, 1), nn.Conv2d(16, 16, 3, padding=1, groups=16)

    total = image(2, 16, 9, 9)

    def residual(x):
        return (y := first(x)) + second(y)

    def returned(x):
        return (y := first(x)), second(y)

    def skipping(x):
        return F.conv2d(first(x), second.weight, stride=(4, 1), groups=16)

    def in_place(x):
        total.add_(second(first(x)))

    for layers in (residual, returned, skipping, in_place):
        assert not chains_in(tw.explain(layers, image(2, 8, 9, 9), **options))


def test_an_index_out_of_range_is_found_in_any_part(options, native):
    model, table, x = block(*WINDOWS["strided"])[:3], sample(5), image(1, 8, 6, 9)

    def layers(x, ids):
        return model[2](model[0](x) + table[ids])

    ids = torch.zeros(1, 24, 6, 9, dtype=torch.int64)
    assert chains_in(tw.explain(layers, x, ids, **options))
    run = compiled(layers, **options)
    assert_same(run(x, ids), layers(x, ids))
    with pytest.raises(tw.TriweldError, match="out of range"):
        run(x, ids + 5)
