"""The parts of a run on a CPU: its rows, the rounds, the peak and the pretrained models."""

import collections
import functools
import sys
from types import SimpleNamespace

import pytest
import torch

from benchmarks.devices.cpu import rounds, rows
from benchmarks.harness import steps
from benchmarks.harness.pool import Job
from benchmarks.workloads import cpu as cpu_workloads
from benchmarks.workloads import gpu, pretrained
from tests.benchmarks import pool_jobs
from tests.benchmarks.test_pool import pool_of


def test_the_rows_are_distinct_and_the_gemms_have_the_layouts_that_they_name():
    found = rows.all_rows()
    assert len({row.name for row in found}) == len(found)
    assert collections.Counter(row.group for row in found)["workloads"] == 17
    for row in (row for row in found if row.group == "gemm"):
        assert [row.name] == ["gemm_{}x{}x{}_{}".format(*gemm) for gemm in row.work().gemms]
    assert {gemm.layout for gemm in rows.GEMMS} == set(rows.LAYOUTS)
    assert {1, 2, 4, 8, 16} <= {gemm.m for gemm in rows.GEMMS}


@pytest.mark.parametrize("name", cpu_workloads.NAMES)
def test_each_workload_runs_in_fp32(name):
    for result in steps.Step(cpu_workloads.build(name, gpu.small))():
        assert result.dtype == torch.float32 and result.isfinite().all()


def test_fewer_tokens_keep_the_weights():
    workload = cpu_workloads.build("residual_layer_norm_train", gpu.small)
    shorter = cpu_workloads.with_fewer_tokens(workload)
    assert [tuple(x.shape) for x in shorter.inputs] == [(37, 40), (37, 40), (40,), (40,)]
    assert all(x.is_leaf and x.requires_grad for x in shorter.inputs)


def test_each_contender_takes_each_place_in_a_round_equally_often():
    calls = []
    runs = {name: functools.partial(calls.append, name) for name in "abc"}
    taken = rounds.alternate(runs, least_rounds=6, seconds=0)
    assert [len(each) for each in taken.values()] == [6, 6, 6]
    orders = {"".join(calls[start : start + 3]) for start in range(3, len(calls), 3)}
    assert len(orders) == 6
    assert rounds.alternate({}, least_rounds=6, seconds=0) == {}


def test_the_peak_is_what_steps_add_in_a_forked_worker(tmp_path):
    ((_, found),) = pool_of([Job(pool_jobs.peak_of_20_megabytes)], tmp_path).run()
    assert found["peak"] == pytest.approx(20e6, rel=0.15)


def test_a_model_that_cannot_be_had_gives_the_cause(monkeypatch):
    def offline(name):
        raise OSError("no connection\nand a page of advice")

    library = SimpleNamespace(AutoTokenizer=SimpleNamespace(from_pretrained=offline))
    monkeypatch.setitem(sys.modules, "transformers", library)
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(pretrained.Unavailable, match=r"could not be loaded: no connection$"):
        pretrained.build("minilm", int)
    with pytest.raises(pretrained.Unavailable, match="timm"):
        pretrained.build("resnet18", int)
