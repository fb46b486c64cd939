"""The time model against the times that were measured on an H100."""

import dataclasses

import torch

import triweld as tw
from benchmarks import time_model
from benchmarks.measured import on_an_h100
from triweld.fusion.targets.gpu import GPUS

H100 = GPUS["sm_90"]
SEEN, UNSEEN = time_model.halves([x for x in on_an_h100() if x.code])


def test_most_of_the_time_that_it_was_not_fitted_to_is_near_its_estimate():
    assert time_model.score(UNSEEN, H100).share >= time_model.GOAL


def test_no_kernel_whose_work_a_plan_can_count_is_far_off():
    far_off = {x.workload for x, _ in time_model.score([*SEEN, *UNSEEN], H100).far_off}
    assert far_off <= {"packed_documents"}  # its data decides how many blocks are skipped


def test_a_fit_finds_a_rate_again():
    found = time_model.fitted(SEEN[::3], dataclasses.replace(H100, bandwidth=2.4e12))
    assert 0.9 < found.bandwidth / H100.bandwidth < 1.1


def test_an_estimate_sees_loads_that_only_the_machine_code_shows():
    def sum_of_shifts(x):
        return sum(x[k : k + (1 << 24)] for k in range(1, 30, 2))

    (kernel,) = tw.explain(
        sum_of_shifts, torch.empty(1 << 25, dtype=torch.half, device="meta")
    ).kernels
    assert kernel.estimate_compiled() > 1.3 * kernel.estimated_seconds
