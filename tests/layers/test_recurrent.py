"""LSTMs, GRUs and plain RNNs, as one GEMM and one recurrence for each layer and direction."""

import copy

import pytest
import torch
from torch import nn

import triweld as tw
from tests.helpers import (
    DEVICE,
    assert_fits_the_gpu,
    assert_round_trips,
    assert_same,
    compiled,
    sample,
)
from triweld.support.compat.of_torch import tree_leaves

VARYING = {"input": {0: "length", 1: "batch"}}
OPTIONS = {"fallback": "error", "tuning": False}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def with_gradients(model, *inputs):
    results = tree_leaves(model(*inputs))
    loss = sum((y * torch.linspace(-1, 2, y.numel()).to(y).view(y.shape)).sum() for y in results)
    return [*results, *torch.autograd.grad(loss, [*inputs, *model.parameters()])]


def recurrences(report):
    return [kernel for kernel in report.kernels if kernel.kind == "recurrence"]


class FromAState(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers.to(DEVICE)

    def forward(self, x, h, c=None):
        return self.layers(x, h if c is None else (h, c))


@pytest.mark.sampled(2)
def test_an_lstm_trains_on_every_engine(every_engine):
    model = nn.LSTM(5, 20).to(DEVICE)
    module = tw.as_module(tw.capture(model, sample(4, 2, 5), sizes=VARYING), **OPTIONS)
    x = sample(3, 18, 5, grad=True)
    assert_same(with_gradients(module, x), with_gradients(model, x), **CLOSE)


@pytest.mark.parametrize(
    ("layers", "widths"),
    [
        (lambda: nn.GRU(5, 7, bidirectional=True, batch_first=True), [7]),
        (lambda: nn.LSTM(5, 7, bidirectional=True, batch_first=True, proj_size=3), [3, 7]),
        (lambda: nn.GRU(5, 7, num_layers=2, bias=False, batch_first=True), [7]),
        (lambda: nn.RNN(5, 7, num_layers=2, batch_first=True).double(), [7]),
        (lambda: nn.RNN(5, 7, 2, nonlinearity="relu", bias=False, batch_first=True), [7]),
    ],
    ids=["gru", "projected", "no bias", "tanh", "relu"],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.sampled(3)
def test_the_options_of_a_layer(layers, widths, monkeypatch):
    monkeypatch.setenv("TRIWELD_CHECKED", "1")
    model = FromAState(layers())

    def inputs(batch, length):
        shapes = [(batch, length, 5), *((2, batch, width) for width in widths)]
        return [sample(*x, dtype=model.layers.weight_hh_l0.dtype, grad=True) for x in shapes]

    sizes = {"x": {0: "batch", 1: "length"}} | {name: {1: "batch"} for name in "hc"[: len(widths)]}
    module = tw.as_module(tw.capture(model, *inputs(4, 6), sizes=sizes), **OPTIONS)
    given = inputs(3, 2)
    assert_same(with_gradients(module, *given), with_gradients(model, *given), **CLOSE)


def test_a_saved_program_takes_any_sizes_and_values(native, tmp_path):
    model = nn.LSTM(5, 72).to(DEVICE)
    program = tw.capture(model, sample(4, 2, 5), sizes=VARYING)
    assert_round_trips(program)
    program.save(tmp_path / "lstm.tw")
    run = tw.compile(tw.load(tmp_path / "lstm.tw"), **OPTIONS)
    for length, batch in (9, 131), (1, 1), (300, 3), (2, 0):
        x = sample(length, batch, 5)
        x[0, :1, 0], x[-1, 1:2, 0] = torch.inf, torch.nan
        assert_same(run(x), tree_leaves(model(x)), **CLOSE)


@pytest.mark.parametrize("is_checked", [False, True])
def test_a_wide_layer_divides_its_units_among_threads(native, is_checked):
    model = nn.LSTM(5, 200)
    program = tw.capture(model, torch.randn(4, 2, 5), sizes=VARYING)
    assert "for step in range(length + 1):" in tw.explain(program, target="cpu").source
    module = tw.as_module(program, target="cpu", gpu_tiles=is_checked, **OPTIONS)
    with tw.checked(is_checked):
        for shape in [(2, 3)] if is_checked else [(40, 1), (1, 9), (3, 70), (2, 131)]:
            x = torch.randn(*shape, 5, requires_grad=True)
            assert_same(with_gradients(module, x), with_gradients(model, x), **CLOSE)


def test_the_directions_of_a_small_batch_share_a_launch(native):
    model, x = nn.GRU(5, 7, bidirectional=True), torch.randn(6, 1, 5)
    program = tw.capture(model, torch.randn(4, 2, 5), sizes=VARYING)
    assert not recurrences(tw.explain(program, x, target="cpu"))
    assert len(recurrences(tw.explain(program, torch.randn(6, 2, 5), target="cpu"))) == 2
    run = tw.compile(program, **OPTIONS)
    for given in x, torch.randn(2, 67, 5):
        assert_same(run(given), model(given), **CLOSE)


def test_the_length_changes_no_op_and_a_step_has_two_recurrences():
    short, long = (tw.capture(nn.LSTM(8, 128), torch.empty(n, 32, 8)) for n in (3, 5000))
    assert len(short) == len(long)
    b = tw.NetBuilder("step")
    x = b.create_input("float32", (5000, 32, 8), "x")
    loss = b.call(long, x)[0].sum()
    b.sgd(b.gradients(loss), lr=0.1)
    report = tw.explain(b.build(loss), target="sm_90")
    assert len(recurrences(report)) == 2 and not report.fallbacks
    assert_fits_the_gpu(report)


@pytest.mark.filterwarnings("ignore:.*_flat_weights")
def test_an_exported_layer_is_one_recurrence():
    model, x = nn.LSTM(4, 4).to(DEVICE), sample(3, 2, 4)
    program = tw.capture(torch.export.export(model, (x,)))
    assert str(program).count("= recurrence(") == 1
    assert_same(tw.evaluate(program, x), tree_leaves(model(x)))


def test_a_second_derivative():
    model, x = nn.GRU(3, 4).to(DEVICE), sample(3, 2, 3, grad=True)
    b = tw.NetBuilder("penalty")
    v = b.create_input("float32", x.shape, "x")
    slope = b.grad(b.call(tw.capture(model, x), v)[0].sum(), v)
    program = b.build(b.grad((slope * slope).sum(), v))
    with torch.backends.cudnn.flags(enabled=False):
        (slope,) = torch.autograd.grad(model(x)[0].sum(), x, create_graph=True)
    (want,) = torch.autograd.grad(slope.square().sum(), x)
    assert_same(tw.evaluate(program, x.detach()), want)
    assert_same(tw.compile(program, **OPTIONS)(x.detach()), want)


def test_dropout_between_layers_follows_the_mode():
    model, x = nn.GRU(4, 4, num_layers=2, dropout=0.5).to(DEVICE), sample(3, 6, 4)
    module = tw.as_module(tw.capture(model, x), **OPTIONS)
    with torch.no_grad():
        (y, h), dropped = model.eval()(x), module(x)
        assert_same(dropped[1][0], h[0])
        assert not torch.allclose(dropped[0], y) and dropped[0].all()
        assert_same(module.eval()(x), (y, h))


def test_16_bits_are_rounded_once():
    model, x = nn.GRU(4, 8).to(DEVICE, torch.bfloat16), sample(9, 2, 4, dtype=torch.bfloat16)
    want = [y.bfloat16() for y in copy.deepcopy(model).float()(x.float())]
    assert_same(tw.compile(tw.capture(model, x), **OPTIONS)(x), want, rtol=2**-7, atol=0)


def test_under_torch_compile():
    model, x = nn.LSTM(4, 8, bidirectional=True).to(DEVICE), sample(3, 2, 4, grad=True)
    with torch._dynamo.config.patch(allow_rnn=True):
        assert_same(with_gradients(compiled(model), x), with_gradients(model, x), **CLOSE)
        assert len(recurrences(tw.explain(model, x, train=True))) == 4


def test_a_compiled_layers_output_may_be_changed_in_place():
    model, x = nn.GRU(4, 8).to(DEVICE), sample(3, 2, 4, grad=True)
    (want,) = torch.autograd.grad((2 * model(x)[0]).sum(), x)
    with torch._dynamo.config.patch(allow_rnn=True):
        assert_same(torch.autograd.grad(compiled(model)(x)[0].mul_(2).sum(), x), [want], **CLOSE)


def test_packed_sequences_and_autocast_are_refused():
    def packed(x, lengths):
        return model(nn.utils.rnn.pack_padded_sequence(x, lengths))[1]

    model = nn.GRU(4, 4)
    with pytest.raises(tw.TriweldError, match="a packed sequence has sizes that depend"):
        tw.capture(packed, torch.zeros(3, 2, 4), torch.tensor([3, 2]))
    with pytest.raises(tw.TriweldError, match="under autocast, the dtypes of an RNN"):
        tw.capture(torch.autocast("cpu")(lambda x: model(x)), torch.zeros(3, 2, 4))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("units=4", "units=3", "a recurrence of 3 units cannot take"),
        ("extras=(4,)", "extras=(3,)", "has to take 10 scalars and give 5"),
    ],
)
def test_a_malformed_recurrence_is_refused(old, new, message):
    text = str(tw.capture(nn.LSTM(4, 4).eval(), torch.zeros(3, 2, 4)))
    with pytest.raises(tw.TriweldError, match=message):
        tw.parse(text.replace(old, new))
