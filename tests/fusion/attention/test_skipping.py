"""The blocks that a kernel passes by, against the mask worked out in full."""

import math

import pytest
import torch

import triweld as tw
from tests.fusion.attention.spellings import scores
from tests.helpers import DEVICE, assert_same, compiled, sample
from triweld.fusion.attention.block_mask import ruled_out, visited_share
from triweld.graph.eager.evaluate import run_program
from triweld.runtime.interpreter import arithmetic

LENGTH, BLOCK = 75, 16
# Whether a query sees a key, and whether every block that the mask rules out is found.
MASKS = {
    "causal": (lambda i, j: j <= i, True),
    "window": (lambda i, j: (i - j).abs() < 7, True),
    "window and first keys": (lambda i, j: (j < 2) | ((i >= j) & (i < j + 9)), True),
    "chunks": (lambda i, j: i // 32 == j // 32, True),
    "stripes": (lambda i, j: (j % 48 < 10) | (i == j), True),
    "in floats": (lambda i, j: ~(j.float() * 0.5 - i > 3), True),
    "negative remainders": (lambda i, j: (i - j) % 64 < 5, False),
    "negative quotients": (lambda i, j: (j - i) // 20 == -1, False),
    "wrapping": (lambda i, j: (j * 5).to(torch.int8) > i, False),
    "hash in a cast": (lambda i, j: (j * 2654435761).int() > 0, False),
    "hash in int64": (lambda i, j: (j * 1103515245 + 12345) * 1103515245 * 251 > 0, False),
    "hash in int32": (lambda i, j: j.int() * 251 * 251 * 251 * 251 > 0, False),
    "repeated positions": (lambda i, j: j[:25].repeat_interleave(3) * 3 <= i, True),
    "tiled positions": (lambda i, j: j[:25].repeat(3) > i, False),
    "truth of an integer": (lambda i, j: ~(j // 32 - i // 32).bool(), True),
    "exclusive or": (lambda i, j: (i < 40) ^ (j >= 40), True),
}


def attending(sees):
    def function(q, k, v):
        steps = torch.arange(q.size(-2), device=q.device)
        return scores(q, k).masked_fill(~sees(steps[:, None], steps), -math.inf).softmax(-1) @ v

    return function


@pytest.mark.parametrize("name", MASKS)
def test_a_block_is_ruled_out_only_if_no_query_sees_any_key(name):
    sees, is_exact = MASKS[name]
    (kernel,) = tw.explain(attending(sees), *torch.empty(3, LENGTH, 8, device="meta")).kernels
    formula, steps = (
        ruled_out(kernel._launch.kernel.schedules[0].nest),
        torch.arange(LENGTH),
    )
    seen, blocks = sees(steps[:, None], steps).expand(LENGTH, -1), steps.split(BLOCK)
    for rows in blocks:
        for keys in blocks:
            ends = map(int, (rows[0], rows[-1], keys[0], keys[-1]))
            bindings = dict(zip(("m_first", "m_last", "j_first", "j_last"), ends))
            program = None if formula is None else tw.Program("formula", [], [formula])
            is_skipped = program and bool(run_program(program, [], bindings, steps.device)[0])
            is_empty = not seen[rows][:, keys].any()
            assert is_skipped == is_empty if is_exact else is_empty or not is_skipped


@pytest.mark.skipif(DEVICE.type != "cpu", reason="it watches the interpreter")
def test_each_kernel_multiplies_only_the_blocks_that_count(monkeypatch):
    products, dot = [], arithmetic._dot
    monkeypatch.setattr(arithmetic, "_dot", lambda *x: products.append(1) or dot(*x))
    sees, steps = MASKS["window and first keys"][0], torch.arange(160)
    counted = int(sees(steps[:, None], steps).view(5, 32, 5, 32).any(3).any(1).sum())
    inputs = [sample(160, 8, grad=True) for _ in range(3)]
    got, want = compiled(attending(sees), gpu_tiles=True)(*inputs), attending(sees)(*inputs)
    assert (counted, len(products)) == (12, 2 * counted)
    assert_same(*(torch.autograd.grad(y.sum(), inputs) for y in (got, want)))
    assert len(products) == (2 + 4 + 3) * counted


@pytest.mark.parametrize(
    "sees", [lambda i, j: (j / 41).floor() == (i / 41).floor(), lambda i, j: (j + 1) / (i + 1) >= 1]
)
def test_a_mask_divides_exactly(sees):
    inputs = sample(3, 96, 8)
    assert_same(compiled(attending(sees))(*inputs), attending(sees)(*inputs))


@pytest.mark.parametrize(("penalty", "skips"), [(-1e9, False), (torch.finfo().min, True)])
def test_an_added_mask_skips_only_if_it_outweighs_any_score(penalty, skips):
    def function(q, k, v):
        steps = torch.arange(q.size(-2), device=q.device)
        return (scores(q, k) + (steps > steps[:, None]) * penalty).softmax(-1) @ v

    q, k, v = sample(3, 160, 8)
    q[0], k[-1] = 1e5, 1e5
    assert_same(compiled(function, gpu_tiles=True)(q, k, v)[0], function(q, k, v)[0])
    (kernel,) = tw.explain(function, q, k, v, attention="kernel").kernels
    assert (visited_share(kernel._launch.kernel.schedules[0].nest, 32, 32, {}) < 1) == skips
