"""A linear layer whose logits are only reduced, or picked from, does not store them."""

import pytest
import torch
import torch.nn.functional as F

import triweld as tw
from tests.helpers import DEVICE, assert_same, compiled, sample

READERS = {
    "cross_entropy": lambda y, labels: F.cross_entropy(y, labels, reduction="none"),
    "smoothed": lambda y, labels: F.cross_entropy(y.float(), labels, label_smoothing=0.1),
    "logsumexp": lambda y, labels: y.logsumexp(-1),
    "argmax": lambda y, labels: (y.argmax(-1), y.min(-1).indices),
    "in batches": lambda y, labels: (
        y.view(2, -1, y.size(1)).log_softmax(-1).gather(-1, labels.abs().view(2, -1, 1))
    ),
    "from the end": lambda y, labels: (
        y[torch.arange(len(y), device=y.device), labels] - (30 * (y / 30).tanh()).logsumexp(1)
    ),
}


def after_a_linear_layer(read):
    return lambda x, weight, bias, labels: read(F.linear(x, weight, bias), labels)


def loss_and_predictions(x, weight, labels):
    logits = F.linear(x, weight)
    return F.cross_entropy(logits, labels), logits.argmax(-1)


def inputs(rows=38, width=24, classes=300):
    labels = torch.randint(classes, (rows,), device=DEVICE)
    labels[:3] = torch.tensor([0, classes - 1, -100])
    return [sample(rows, width), sample(classes, width) / 4, sample(classes), labels]


@pytest.mark.parametrize("name", READERS)
def test_the_logits_are_not_stored(name, engine):
    layer = after_a_linear_layer(READERS[name])
    assert_same(compiled(layer)(*(given := inputs())), layer(*given))
    large = [torch.empty_like(x, device="meta") for x in inputs(4096, 8, 32000)]
    assert tw.explain(layer, *large).peak_bytes < 4096 * 32000 * 4 / 20


def test_ties_and_nans_go_to_the_first_position(every_engine):
    x, weight, _, labels = inputs()
    x, weight = x.round(), (weight * 2).round()
    x[5], x[6], x[7, 0], weight[[131, 290], 0] = 0, torch.nan, torch.inf, 0
    run, given = compiled(loss_and_predictions), (x, weight, labels)
    assert_same(run(*given), loss_and_predictions(*given))
    x[6:8] = 1
    assert_same(run(*given), loss_and_predictions(*given))


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a failed assert ends a GPU's context")
def test_a_label_out_of_range_is_still_an_error(engine):
    given = inputs()
    given[-1][4] = 300
    with pytest.raises(tw.TriweldError, match="out of range"):
        compiled(after_a_linear_layer(READERS["cross_entropy"]))(*given)
