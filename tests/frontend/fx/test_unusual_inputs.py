"""Inputs whose storage, layout or flags tracing does not show, and calls under autocast."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import triweld as tw
from tests.helpers import DEVICE, assert_same, compiled, sample


def add_in_place(window):
    window.as_strided((3,), (2,), 6).add_(100)
    return window * 2


AT_AN_OFFSET = {
    "method": lambda window: window.as_strided((3,), (2,), 6) + 1,
    "keyword": lambda window: torch.as_strided(window[2:], (3,), (2,), storage_offset=0) + 1,
    "copy": lambda window: torch.as_strided_copy(window, (2, 2), (1, 3), 7),
    "own offset": lambda window: window.as_strided((3,), (2,), window.storage_offset() + 1) * 2,
    "scatter": lambda window: window.as_strided_scatter(window[:3] * 2, (3,), (2,), 6),
    "write": add_in_place,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", AT_AN_OFFSET)
def test_an_explicit_offset_counts_from_the_storage(name, dynamic):
    function = AT_AN_OFFSET[name]
    run = compiled(function, dynamic, fullgraph=False, fallback="allow")
    for start in (0, 5, 2, 3):
        got, want = (torch.arange(40.0, device=DEVICE) for _ in range(2))
        window = slice(start, start + 12)
        assert_same((run(got[window]), got), (function(want[window]), want))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_narrows_the_mask_of_attention(dtype):
    def attend(q, v, mask):
        with torch.autocast(DEVICE.type, dtype):
            return F.scaled_dot_product_attention(q, q, v, attn_mask=mask)

    q, v = torch.zeros(1, 1, 3, 2), torch.tensor([[[[1.0, 1], [3, 3], [9, 9]]]])
    mask = torch.tensor([[-1e9, -1e9, -1e9], [0, 0, 0], [1000, 1000.2, 1001]])
    inputs = [x.to(DEVICE) for x in (q, v, mask)]
    assert_same(compiled(attend, attention="kernel")(*inputs), attend(*inputs))


@pytest.mark.parametrize(
    ("shape", "layout"),
    [((2, 3, 4, 5), torch.channels_last), ((2, 3, 4, 5, 2), torch.channels_last_3d)],
)
def test_roll_has_eagers_strides(shape, layout):
    def rolled(x):
        singly = itertools.product((0, 1, -2), range(4))
        return [x.roll(3), x.roll((1, 2), (2, 3)), *(x.roll(*each) for each in singly)]

    for x in (y := sample(*shape), y.contiguous(memory_format=layout), y.transpose(0, 2)):
        assert_same(compiled(rolled)(x), rolled(x), check_stride=True)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: x[torch.randperm(8, device=x.device)],
        lambda x: x * torch.poisson(x.detach() * 0 + 3),
    ],
    ids=["randperm", "poisson"],
)
def test_a_checkpoint_keeps_a_draw_that_has_no_kernel(draw):
    def function(x):
        return checkpoint(lambda x: draw(x).square(), x, use_reentrant=False)

    x = sample(8, 5, grad=True)
    y = compiled(function, fallback="allow")(x)
    (gradient,) = torch.autograd.grad(y.sum(), x)
    assert_same((gradient * x).sum(), 2 * y.sum())  # it holds only if both halves saw one draw


def cosine():
    b = tw.NetBuilder()
    return tw.compile(b.build(b.cos(b.create_input("float32", (4, 5)))))


@pytest.mark.parametrize("make", [lambda: compiled(torch.cos), cosine])
def test_zeros_that_have_no_storage(make, engine):
    x, run = sample(4, 5, grad=True), make()
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    for given in (x.detach(), zeros, x.detach(), zeros):
        assert_same(run(given), given.cos())


def test_an_input_whose_storage_was_freed_is_an_error(engine):
    x, run = sample(4, 5), cosine()
    run(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(tw.TriweldError, match="has no memory"):
        run(x)


def test_tensors_can_be_resized_after_a_call_and_a_save(engine, tmp_path):
    b = tw.NetBuilder()
    program = b.build(b.create_input("float32", (3,)) * b.parameter(sample(3), "w"))
    y = tw.compile(program)(x := sample(3))
    program.save(tmp_path / "saved.tw")
    for tensor in (x, y, program.parameters["w"], compiled(torch.cos)(x)):
        assert tensor.resize_(20).shape == (20,)


def test_a_program_keeps_its_dtypes_under_autocast(engine):
    b = tw.NetBuilder()
    x, w = b.create_input("float32", (2, 1, 8, 8)), b.parameter(sample(4, 1, 3, 3))
    ramp = b.reshape(b.arange(36, dtype="float32") / 7, (6, 6))
    program, given = b.build(b.conv2d(x, w) @ (ramp @ ramp / 99)), sample(2, 1, 8, 8)
    with torch.backends.cudnn.flags(allow_tf32=False):
        want = tw.evaluate(program, given)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            assert_same([tw.compile(program)(given), tw.evaluate(program, given)], [want] * 2)
