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


def test_two_written_inputs_that_overlap_are_refused_and_left_as_they_were():
    run, x = compiled(update_both, gpu_tiles=True), sample(301)
    run(sample(300), sample(300))
    before = x.clone()
    with pytest.raises(tw.TriweldError, match="updated in place overlap"):
        run(x[:-1], x[1:])
    assert torch.equal(x, before)
    compiled(update_both)(x[:-1], x[1:])  # as the hint says
    update_both(before[:-1], before[1:])
    assert torch.equal(x, before)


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
