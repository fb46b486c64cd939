"""The whole models, and the check of their values."""

import functools

import pytest
import torch

from benchmarks.harness import steps
from benchmarks.harness.model_check import check_model
from benchmarks.workloads import gpu, whole_models


def checked(name, wrap=lambda step: step):
    step = steps.Step(whole_models.build(name, gpu.small), shares=True)
    return check_model(step, wrap(step), step.workload, settle=lambda run: run())


@pytest.mark.parametrize("name", whole_models.NAMES)
def test_eager_passes_the_check(name):
    has_noise = name in ("bert_train", "resnet50_train")  # dropout; batch norms of 8 values in bf16
    assert checked(name) < (0.5 if has_noise else 1e-2)


@pytest.mark.parametrize("position", [0, 1, -1])
@pytest.mark.parametrize("name", ["gpt2_train", "mlp_fp32_train"])
def test_a_wrong_loss_or_one_wrong_gradient_fails_the_check(name, position):
    def erring(step):
        results = step()
        results[position] = results[position] * 1.1
        return results

    with pytest.raises(steps.WrongValues):
        checked(name, lambda step: functools.partial(erring, step))


@pytest.mark.parametrize("name", ["llama_decode_32", "bert_batch", "adamw"])
def test_a_step_that_only_replays_its_result_fails_the_check(name):
    with pytest.raises(steps.WrongValues):
        checked(name, functools.cache)


def test_decoding_does_the_same_work_in_every_call():
    step = steps.Step(whole_models.build("llama_decode", gpu.small))
    first = step()
    assert all(torch.equal(step()[0], first[0]) for _ in range(20))


def test_tf32_is_allowed_for_the_step_alone_and_not_for_its_reference():
    workload, seen = whole_models.build("mlp_tf32_train", gpu.small), []
    workload.function.register_forward_pre_hook(
        lambda *_: seen.append(torch.get_float32_matmul_precision())
    )
    step = steps.Step(workload)
    check_model(step, step, workload, settle=lambda run: None)
    assert seen == ["high", "high", "highest"] and torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize(
    ("name", "device", "millions"), [("llama_decode", "meta", 506), ("gpt2_train", "cpu", 68)]
)
def test_a_model_without_data_has_its_full_size_and_its_tied_head(name, device, millions):
    function, inputs, _ = whole_models.on_meta(name)
    assert {x.device.type for x in (inputs[0], *function.parameters())} == {device}
    assert round(sum(x.numel() for x in function.parameters()) / 1e6) == millions
