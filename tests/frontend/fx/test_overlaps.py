"""Inputs that were apart on the first call, and share storage on a later one."""

import itertools

import pytest
import torch

import triweld as tw
from tests.helpers import DEVICE, assert_same, compiled, sample
from triweld.frontend.fx.overlaps import detach_overlaps


def update_both(a, b):
    a.add_(1)
    b.mul_(2)


def read_after_an_update(a, b):
    a.add_(1)
    return b * 3


PLACES = {
    "apart": lambda x: (x[:4].clone(), x[:4].clone()),
    "equal": lambda x: (x[:4], x[:4]),
    "ahead": lambda x: (x[:4], x[1:5]),
    "behind": lambda x: (x[1:5], x[:4]),
    "beside": lambda x: (x[:4], x[4:]),
}


@pytest.mark.parametrize(
    ("function", "dynamic", "order"),
    [
        (read_after_an_update, False, "apart equal beside ahead apart"),
        (read_after_an_update, True, "beside ahead apart"),
        (update_both, False, "ahead behind apart ahead"),
    ],
)
def test_each_call_sees_its_own_overlap(function, dynamic, order):
    run = compiled(function, dynamic)
    for place in map(PLACES.get, order.split()):
        want = (x := sample(8)).clone()
        assert_same((run(*place(x)), x), (function(*place(want)), want))


def test_an_update_that_autograd_makes_after_the_graph_is_seen():
    def gradient(function, place):
        leaf = torch.arange(8.0, device=DEVICE, requires_grad=True)
        result = function(*place(leaf * 1))
        return result, *torch.autograd.grad(result.sum(), leaf)

    def scale(a, b):
        a.mul_(2)
        return b * 3

    run = compiled(scale)
    for place in (PLACES["beside"], PLACES["ahead"]):
        assert_same(gradient(run, place), gradient(scale, place))


def test_inputs_that_stay_apart_share_a_graph():
    run, x = compiled(read_after_an_update), sample(12)
    run(sample(4), sample(4))
    with torch.compiler.set_stance("fail_on_recompile"):
        for a, b in itertools.permutations(x.chunk(3), 2):
            assert_same(run(a, b), b * 3)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_written_input_that_overlaps_itself_is_refused(dynamic):
    run, x = compiled(lambda windows: (windows[0].add_(1), windows * 2)[1], dynamic), sample(30)
    run(x.unfold(0, 4, 7)[:3])
    with pytest.raises(tw.TriweldError, match="overlaps itself or another"):
        run(x.unfold(0, 4, 2)[:3])


def test_an_overlap_of_two_storages_is_refused():
    run, x = compiled(read_after_an_update), torch.zeros(5)
    with pytest.raises(tw.TriweldError, match="overlaps itself or another"):
        run(torch.from_numpy(x.numpy()[:4]), torch.from_numpy(x.numpy()[1:]))
    assert not x.any()
    assert run(x[:4], x[1:]).tolist() == [3, 3, 3, 0]


@pytest.mark.parametrize(
    "halves", [lambda x: (x[:4], x[4:]), lambda x: (x[::2], x[1::2]), lambda x: x.chunk(2, 1)]
)
def test_two_written_parts_of_one_buffer(halves):
    run, x = compiled(update_both, gpu_tiles=True), sample(8, 70)
    run(halves(sample(8, 70))[0], halves(sample(8, 70))[1])
    want = x.clone()
    run(*halves(x))
    update_both(*halves(want))
    assert_same(x, want)


def test_an_input_is_copied_only_if_one_of_its_bytes_is_written():
    flat = torch.zeros(24, device=DEVICE)
    grid, half = flat.view(4, 6), flat.view(torch.float16)
    views = [flat[:8], flat[8:], flat[::2], flat[1::4], flat[5:5], flat[7], half[15:17], half[1::4]]
    views += [grid[:, :2], grid[:, 2:].T, grid[1].expand(3, 6), grid[2:, 3:]]
    for written, read in itertools.permutations(views, 2):
        flat.zero_()
        written.view(torch.int16 if written.itemsize == 2 else torch.int32).fill_(-1)
        arguments = [read, 3, written]
        detach_overlaps(arguments, {2})
        assert arguments[2] is written
        assert (arguments[0] is not read) == bool(read.ne(0).any())
