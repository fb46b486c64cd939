import pytest
import torch

from tests.sweep.cases import Case, alibi_attention, draw
from tests.sweep.checks import faults


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 5, 8, 27, 65, 93, 101])
@pytest.mark.sampled(4)
def test_large_kernels_fill_the_chip_read_whole_sectors_and_fit(seed):
    assert not faults(case := draw(seed)), case


def test_alibi_at_a_ragged_length_and_head_size_does_not_spill():
    shape = (2, 12, 1500, 96)
    inputs = [torch.empty(shape, device="meta").bfloat16().requires_grad_() for _ in "qkv"]
    assert not faults(Case("alibi", alibi_attention, inputs, train=True))


def test_the_checks_see_a_starved_kernel_and_wasted_sectors(monkeypatch):
    monkeypatch.setattr("triweld.fusion.rewrites.split_reductions._best_split", lambda *_: None)
    x = torch.empty(2, 32768, 32, 5, dtype=torch.half, device="meta")
    found = " ".join(faults(Case("unsplit", lambda x: x.sum((1, 3)), [x])))
    assert "programs" in found and "times what it uses" in found
