"""Calls that torch would send to its math backend on a GPU, which take the 16-bit kernel."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import triweld as tw
from tests.fusion.attention.accuracy import assert_errs_like_eager
from tests.helpers import DEVICE, compiled
from triweld.frontend.sdpa.backends import SdpaCall, is_fused_by_torch

sdpa = F.scaled_dot_product_attention


def heads(*shapes, dtype=torch.bfloat16):
    return [torch.randn(shape).to(dtype) for shape in shapes * (3 // len(shapes))]


def with_an_expanded_mask(q, k, v):
    is_a_query = torch.arange(q.size(2), device=q.device)[:, None] >= 0
    return sdpa(q, k, v, is_a_query.expand(q.size(0), 1, -1, k.size(2)))


def with_relative_positions(q, k, v, table):
    return sdpa(q, k, v, table.permute(2, 0, 1)[None])


def with_groups_and_a_bias(q, k, v, bias):
    return sdpa(q, k, v, bias, enable_gqa=True)


def told_to(q, k, v):
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(q, k, v, is_causal=True)


def under_autocast(*inputs):
    with torch.autocast(inputs[0].device.type, torch.bfloat16):
        return with_relative_positions(*inputs)


SHAPE = 2, 2, 40, 16
MATH = {
    "expanded mask": lambda: (with_an_expanded_mask, heads(SHAPE)),
    "permuted bias": lambda: (with_relative_positions, [*heads(SHAPE), heads((40, 40, 2))[0]]),
    "odd heads": lambda: (
        sdpa,
        [*heads((2, 2, 40, 13), dtype=torch.half), torch.rand(40, 40) < 0.8],
    ),
    "three axes": lambda: (sdpa, heads(SHAPE[1:], dtype=torch.half)),
    "five axes": lambda: (sdpa, heads((2, *SHAPE))),
    "groups": lambda: (
        with_groups_and_a_bias,
        [*heads((2, 4, 40, 16), SHAPE, SHAPE), heads((40, 40))[0]],
    ),
    "sdpa_kernel": lambda: (told_to, heads(SHAPE)),
}


def planned(function, inputs, **options):
    leaves = [x.requires_grad_(x.is_floating_point()) for x in inputs]
    return tw.explain(function, *leaves, train=True, target="sm_90", **options)


def assert_all_gemms_are_in_16_bit_kernels(report):
    kinds = [step.kind for step in report.steps]
    assert kinds.count("attention") >= 3 and "matmul" not in kinds
    assert "input_precision" not in report.source


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", MATH)
@pytest.mark.sampled(4)
def test_it_is_planned_as_16_bit_kernels(name, device):
    function, inputs = MATH[name]()
    assert_all_gemms_are_in_16_bit_kernels(planned(function, [x.to(device) for x in inputs]))


def test_autocast_narrows_its_operands_first():
    inputs = [x.float() for x in MATH["permuted bias"]()[1]]
    assert_all_gemms_are_in_16_bit_kernels(planned(under_autocast, inputs))


@pytest.mark.parametrize("name", MATH)
@pytest.mark.sampled(1)
def test_its_values_and_gradients(name, simulated):
    function, inputs = MATH[name]()
    assert_errs_like_eager(compiled(function, target="sm_90"), function, inputs)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("has_a_bias", [False, True])
def test_what_a_gpu_has_a_kernel_for_stays_a_library_call(has_a_bias, device):
    """A CPU has none for dropout, or for the gradient of a bias."""
    inputs = [*heads(SHAPE), *heads((2, 40, 40))[:has_a_bias]]
    report = planned(lambda *xs: sdpa(*xs, dropout_p=0.1), [x.to(device) for x in inputs])
    kinds = [step.kind for step in report.steps]
    assert kinds.count("library") == 2 and not {"attention", "matmul"} & set(kinds)


def test_gradients_under_a_sharp_softmax():
    q, k, v = (x.to(DEVICE) for x in heads((4, 128, 64)))
    assert_errs_like_eager(compiled(sdpa, target="sm_90"), sdpa, [q * 8, k, v])


def test_a_checkpoint_keeps_its_scores_in_fp32():
    def function(*inputs):
        return checkpoint(told_to, *inputs, use_reentrant=False)

    inputs = [x.to(DEVICE) for x in heads((2, 2, 128, 16))]
    assert_errs_like_eager(compiled(function, target="sm_90"), told_to, inputs)


def test_a_head_that_no_kernel_holds_keeps_its_scores_in_fp32():
    inputs = [x.to(DEVICE) * 4 for x in heads((2, 9, 264))]
    assert_errs_like_eager(compiled(sdpa, target="sm_90"), sdpa, inputs)


@pytest.mark.parametrize("is_math", [False, True])
def test_the_call_inside_torchs_own_layer(is_math):
    layer = torch.nn.MultiheadAttention(32, 2, dropout=0.1).bfloat16()

    def function(x):
        with sdpa_kernel(SDPBackend.MATH) if is_math else contextlib.nullcontext():
            return layer(x, x, x, need_weights=False)[0]

    report = planned(function, heads((40, 2, 32))[:1])
    assert [step.kind for step in report.steps].count("attention") == 3 * is_math
    assert "input_precision" not in report.source


def test_torch_is_asked_about_tensors_on_its_own_device():
    q = torch.empty(SHAPE, dtype=torch.bfloat16, device=DEVICE)
    assert is_fused_by_torch(SdpaCall(q, q, q, q.new_empty(40, 40)))
    assert not is_fused_by_torch(SdpaCall(q, q.mT.contiguous().mT, q))
    with torch.inference_mode():
        assert not is_fused_by_torch(SdpaCall(*[q[0, 0]] * 3))
    with sdpa_kernel(SDPBackend.MATH):
        assert not is_fused_by_torch(SdpaCall(q, q, q))
