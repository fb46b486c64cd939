"""The gradient of many slices of one tensor."""

import pytest
import torch

import triweld as tw
from tests.helpers import assert_same, compiled, sample
from triweld.fusion.memory import piecewise, slice_sums


def recurrence(x):
    out = torch.zeros_like(x)
    for i in range(len(x)):
        out[i] = (x[i] + out[i - 1] * 0.5).tanh()
    return list(out[None])


# Each gives pieces of a matrix.
CUTS = {
    "rows": lambda x: [x[i] for i in range(len(x))],
    "some rows, backwards": lambda x: [x[i] for i in reversed(range(len(x))) if i % 7],
    "neighbours": lambda x: [x[i + 1] * x[i] for i in range(len(x) - 1)],
    "windows": lambda x: [x[i : i + 2, :5] for i in range(len(x) - 1)],
    "of a view": lambda x: [x.view(2, -1, x.size(1))[i % 2, i // 2] for i in range(len(x))],
    "of a transpose": lambda x: [x.T[:, i] for i in range(len(x))],
    "widened": lambda x: [x.double()[i].float() for i in range(len(x))],
    "rows and columns": lambda x: [y for i in range(len(x) // 2) for y in (x[i], x[:, i % 16])],
    "steps": lambda x: [x.view(-1)[i :: len(x)] for i in range(len(x))],
    "gathers": lambda x: [x[x.new_full((1,), i // 2).long()] for i in range(len(x))],
    "beside the whole": lambda x: [x, *(x[i] for i in range(len(x))), x * 2],
    "a recurrence": recurrence,
}


def loss_of(cut):
    return lambda x: torch.cat([piece.flatten() for piece in CUTS[cut](x)]).square().sum()


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.sampled(4)
def test_the_gradient_is_eagers(cut, monkeypatch):
    for module in (slice_sums, piecewise):
        monkeypatch.setattr(module, "MOST_PIECES", 3)
    monkeypatch.setattr(slice_sums, "BYTES_OF_A_LAUNCH", 0)
    monkeypatch.setattr(slice_sums, "LARGEST_SHARE", 1 / 4)
    x, loss = sample(8, 16, grad=True), loss_of(cut)
    assert_same(*(torch.autograd.grad(run(x), x) for run in (compiled(loss), loss)))


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.sampled(2)
def test_the_work_for_each_element_does_not_grow_with_the_slices(cut):
    def work(count):
        x = torch.empty(count, 1024, device="meta", requires_grad=True)
        report = tw.explain(loss_of(cut), x, train=True, target="sm_90")
        kernels = [part for kernel in report.passes[-1].after for part in _kernels_in(kernel)]
        ops = sum(len(body) * _elements_of(body) for body in kernels)
        return ops / x.numel(), report.bytes / x.nbytes

    (few_ops, few_bytes), (ops, moved) = work(48), work(96)
    assert ops < 1.4 * few_ops and moved < 1.4 * few_bytes


def _kernels_in(node):
    if (body := node.attrs.get("body")) is None:
        return []
    return [x.attrs["body"] for x in body] if node.attrs["spec"].kind == "bundle" else [body]


def _elements_of(body):
    scatters = [node.operands[1] for node in body if node.op is tw.ops.put]
    return max(x.type.numel for x in scatters or body.outputs)


def test_a_sum_of_padded_patches_keeps_its_order_and_the_signs_of_its_zeros(monkeypatch):
    def total(base, patches):
        for k, patch in enumerate(patches):
            base = base + torch.nn.functional.pad(patch, (k, 40 - k))
        return base

    monkeypatch.setattr(slice_sums, "MOST_PIECES", 3)
    base, patches = sample(42).bfloat16(), sample(6, 2).bfloat16()
    base[[0, 30]], patches[0, 0] = -0.0, -0.0
    got, want = compiled(total)(base, patches), total(base, patches)
    assert torch.equal(got.view(torch.int16), want.view(torch.int16))
