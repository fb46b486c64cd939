"""Updates of an input through views of it: the values, and the bytes that they move."""

import pytest
import torch
import torch.nn.functional as F

import triweld as tw
from tests.helpers import DEVICE, assert_same, compiled, sample
from triweld.fusion.memory import in_place


def one_layer(cache, at, new):
    cache[1][:, at] = new
    return cache[1][:, :4].sum()


def copied_by_index(cache, at, new):
    cache.transpose(1, 2)[2].index_copy_(0, at, new.expand(2, 4, -1))
    cache[0, 1].index_add_(0, at, new.expand(2, -1))
    return cache[2, :, :3] + 1


def pages(cache, at, new):
    cache[1].view(-1, cache.size(-1))[at + 9] = new
    cache.unflatten(-1, (2, -1))[0, 3, at, 1] = new[::2]
    cache.unbind(0)[2].split(2)[1][:, -at] = -new
    return cache[:, :, :2] * 2


def one_in_each_row(cache, at, new):
    cache[1].scatter_(1, at[0].expand(4, 1, new.size(0)), new.expand(4, 1, -1))
    cache.scatter_add_(2, at[1].expand(3, 4, 1, new.size(0)), new.expand(3, 4, 1, -1))
    cache[2, 0].scatter_(0, at[:1].expand(1, new.size(0)), 5.0)
    return cache[:, 0, :4] * 2


def slices(cache, at, new):
    cache[2, 1:3, 5] = new
    cache[0][1][2:9:3, ::2] = 7
    cache.permute(3, 0, 2, 1)[1:4, 1, 6].fill_(3)
    cache[1, 0, : cache.size(-1)].diagonal(1).copy_(new[1:])
    return cache[:, :, 5].sum(-1)


def arithmetic(cache, at, new):
    cache[1][:, at] += new
    cache[1, 2, 3:6].mul_(2).sub_(new)
    cache[0, :, 1] *= cache[1, :, 3]
    cache[2, 0, 1:5] = cache[2, 0, :4].flip(-1)
    return cache[0, :, :2].sin()


def old_contents(cache, at, new):
    copy, total, picked = cache[1, :, :4].clone(), cache[1, :, :8].sum(1), cache[1][:, at] * 2
    product = cache[1, 0, :8] @ cache[1, 1, :8].T
    cache[1][:, at] = new
    now = cache[1, :, :4]
    return copy + now, total + now[:, 3], picked - cache[1][:, at], product * now[0, 3, :8], copy


def layers(cache, at, new):
    for layer in cache.unbind(0):
        layer[:2, at], layer[2:, at] = new, new.cos()
        keys, values = layer[None, :2, :8], layer[None, 2:, :8]
        new = F.scaled_dot_product_attention(new.expand(1, 2, 1, -1), keys, values).sum((0, 1, 2))
    return new


UPDATES = [
    one_layer,
    copied_by_index,
    pages,
    one_in_each_row,
    slices,
    arithmetic,
    old_contents,
    layers,
]


@pytest.mark.parametrize("target", ["sm_90", "cpu"])
@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.sampled(8)
def test_only_what_is_written_moves(update, target):
    with torch.device("meta"):
        given = torch.empty(3, 4, 100_000, 16), torch.empty(2, dtype=torch.long), torch.empty(16)
    report = tw.explain(update, *given, target=target)
    assert report.bytes < 1e5 and report.peak_bytes < 1e5


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_attention_reads_a_cache_that_was_written_in_another_shape(is_deterministic):
    def decode(cache, at, x):
        rows = cache if is_deterministic else cache.view(4, 1, 8, -1, 64)
        for k in range(2):
            for half in (0, 1):
                (rows[k, half] if is_deterministic else rows[2 * k + half])[:, :, at] = x
            x = F.scaled_dot_product_attention(x, cache[k, 0], cache[k, 1])
        return x

    with torch.device("meta"):
        cache, x = torch.empty(2, 2, 1, 8, 8192, 64).half(), torch.empty(1, 8, 1, 64).half()
        at = torch.empty(1, dtype=torch.long)
    torch.use_deterministic_algorithms(is_deterministic)
    try:
        assert tw.explain(decode, cache, at, x, target="sm_90").bytes < 1.1 * cache.nbytes
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.sampled(7)
def test_the_values_are_eagers(update, dynamic, monkeypatch):
    monkeypatch.setattr(in_place, "BYTES_OF_A_LAUNCH", 0)
    cache, at, new = sample(3, 4, 20, 16), torch.tensor([3, 1], device=DEVICE), sample(16)
    twin = cache.clone()
    got = compiled(update, dynamic=dynamic)(cache, at, new)
    assert_same((got, cache), (update(twin, at, new), twin))


@pytest.mark.skipif(DEVICE.type == "cuda", reason="an assertion would end the process")
@pytest.mark.parametrize("length", [1, 3])
def test_an_index_beyond_the_view_is_refused_though_it_is_inside_the_input(length):
    def update(cache, at):
        cache[1 : 1 + length][at] = 1.0

    with pytest.raises(tw.TriweldError, match="out of range"):
        compiled(update)(sample(9, 4), torch.tensor([length]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_view_of_the_updated_input_is_returned_without_a_copy(dynamic):
    def update(cache, at, scale):
        cache[1][:, at] = 1.0
        return scale * 2, cache[1], cache.unbind(0)[2][:, 1:], cache[0, 0, :2].clone()

    cache, at = sample(4, 2, 5000, 3)[1:], torch.tensor([3], device=DEVICE)
    twin, scale = cache.clone(), sample(2, grad=True)
    got = compiled(update, dynamic=dynamic)(cache, at, scale)
    assert_same((got, cache), (update(twin, at, scale), twin))
    assert got[1].data_ptr() == cache[1].data_ptr() and got[3]._base is None
    assert tw.explain(update, cache, at, scale).bytes < 1000


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.bool])
def test_additions_at_repeated_indices_do_not_widen_the_whole_input(dtype):
    def update(cache, at, new):
        cache[1].index_add_(1, at.abs(), new)
        cache[0].index_put_((at[:, None] % 2, at), new[0, :, :1], accumulate=True)
        cache[1, 0, 7].scatter_add_(0, at[:2].abs(), new[1, 0, :2])

    cache, new = (sample(*shape).mul(4).round().to(dtype) for shape in [(2, 2, 9000, 4), (2, 4, 4)])
    at, twin = torch.tensor([3, -3, 3, 8997], device=DEVICE), cache.clone()
    compiled(update)(cache, at, new), update(twin, at, new)
    assert_same(cache, twin)
    assert tw.explain(update, cache, at, new).bytes < cache.nbytes / 10


def test_old_contents_that_are_wanted_whole_are_copied():
    def update(cache, at):
        old = cache.clone()
        cache[0][at] = 1.0
        middle = cache.clone()
        cache[1][at] = 2.0
        return old * cache, middle

    cache, at = sample(2, 5, 3), torch.tensor([3], device=DEVICE)
    twin = cache.clone()
    assert_same((compiled(update)(cache, at), cache), (update(twin, at), twin))


def test_one_version_of_an_input_is_written_to_another_input():
    def update(cache, backup, at):
        cache[at] = 1.0
        backup.copy_(cache)
        cache[at + 1] = 2.0

    got, at = (sample(5, 3), sample(5, 3)), torch.tensor([3], device=DEVICE)
    want = tuple(x.clone() for x in got)
    compiled(update)(*got, at), update(*want, at)
    assert_same(got, want)


def test_a_buffer_that_is_read_between_its_scatters_is_not_copied_for_each():
    def fill(at, rows):
        buffer = rows.new_zeros(at.size(0) * 50, 16)
        for k in range(at.size(0)):
            buffer[at[k]] = rows[k] + buffer[at[k] - 1]
        return buffer

    at, rows = torch.arange(12, device=DEVICE)[:, None], sample(12, 16)
    assert_same(compiled(fill)(at, rows), fill(at, rows))
    assert tw.explain(fill, at, rows).bytes < 4 * fill(at, rows).nbytes


def a_row_of_nothing(cache, at):
    cache[12:].view(1, 0)[:1] = 1.0
    return cache.sum(0)


def no_rows_by_index(cache, at):
    cache[12:].view(0, 1)[at] = 2.0
    return cache.sum(0)


@pytest.mark.parametrize("width", [0, 4096])
@pytest.mark.parametrize("update", [a_row_of_nothing, no_rows_by_index])
def test_a_write_through_an_empty_view_that_begins_past_the_end(update, width):
    cache, at = sample(12, width), torch.arange(0, device=DEVICE)
    twin = cache.clone()
    assert_same((compiled(update)(cache, at), cache), (update(twin, at), twin))
