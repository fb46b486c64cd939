"""`tw.for_inference`: a predictor beside a training step."""

import pytest
import torch
import torch.nn.functional as F

import triweld as tw
from tests.helpers import DEVICE, assert_same, sample


@pytest.fixture
def training():
    b = tw.NetBuilder()
    x, labels = b.create_input("float32", ("n", 8), "x"), b.create_input("int64", ("n",), "labels")
    w = b.parameter(sample(8, 3), "w")
    logits = b.dropout(x, 0.25) @ w
    loss = b.cross_entropy(logits, labels)
    b.set_parameter(w - 0.1 * b.grad(loss, w), "w")
    return tw.compile(b.build([loss, logits])), logits


def test_a_predictor_needs_no_labels_follows_training_and_changes_nothing(training):
    (step, logits), x = training, sample(5, 8)
    predictor, start = tw.for_inference(step, logits), step.program.parameters["w"].clone()
    predict = tw.compile(predictor)
    assert [value.name for value in predictor.inputs] == ["x"]
    for _ in range(2):
        step(x, torch.arange(5, device=DEVICE) % 3)
        w = step.program.parameters["w"].clone()
        assert_same((predict(x), predict(x), step.program.parameters["w"]), (x @ w, x @ w, w))
    assert not torch.equal(w, start)


def test_it_is_saved_with_the_trained_weights(training, tmp_path):
    (step, _), x = training, sample(5, 8)
    predictor = tw.for_inference(step, -1)
    step(x, torch.zeros(5, dtype=torch.int64, device=DEVICE))
    predictor.save(tmp_path / "predictor.tw")
    loaded = tw.load(tmp_path / "predictor.tw", device=DEVICE)
    assert_same(tw.evaluate(loaded, x), x @ step.program.parameters["w"])


def test_a_batch_norm_takes_its_running_statistics():
    b, x = tw.NetBuilder(), sample(4, 3, 2, 2)
    tensors = dict(zip(("scale", "bias", "mean", "variance"), sample(4, 3).abs().clone()))
    parameters = [b.parameter(tensor, name) for name, tensor in tensors.items()]
    y, mean, variance = b.batch_norm(b.create_input("float32", x.shape), *parameters)
    b.set_parameter(mean, "mean"), b.set_parameter(variance, "variance")
    tw.compile(program := b.build(y))(x)
    scale, bias, mean, variance = (program.parameters[name] for name in tensors)
    assert_same(
        tw.compile(tw.for_inference(program))(x), F.batch_norm(x, mean, variance, scale, bias)
    )


def test_a_predictor_follows_a_module_that_is_converted_and_trained():
    b, x = tw.NetBuilder(), torch.ones(4, device=DEVICE)
    layer = tw.as_module(b.build(b.create_input("float32", (4,)) * b.parameter(x, "w")))
    predict = tw.compile(tw.for_inference(layer))
    layer.bfloat16()(x.bfloat16()).sum().backward()
    torch.optim.SGD(layer.parameters(), 0.5).step()
    assert_same(predict(x), x * 0.5)
    assert_same(tw.evaluate(tw.for_inference(layer).to(DEVICE), x), x * 0.5)


def test_an_output_that_is_not_there(training):
    with pytest.raises(tw.TriweldError, match="one of 2 positions"):
        tw.for_inference(training[0], 2)
