"""The option `freezing`: work on weights is done once, and again when they change."""

import copy
import gc
import re
import sys
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import triweld as tw
from tests.helpers import DEVICE, assert_same, compiled, sample
from tests.tools.export.test_export import imported
from triweld.runtime import setup


class Scaled(nn.Module):
    """It has work on a parameter and on a buffer, and none on its bias."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(sample(32, 16)), nn.Parameter(sample(32))
        self.register_buffer("gain", sample(16))

    def forward(self, x):
        return x @ (self.weight * self.gain.exp()).T + self.bias


@pytest.fixture
def setups(monkeypatch, native):
    """For each run of a setup, a weak reference to its first result."""
    runs = []

    class Noted(setup.Kept):
        def __init__(self, tensors, device):
            super().__init__(tensors, device)
            runs.append(weakref.ref(tensors[0]))

    monkeypatch.setattr(setup, "Kept", Noted)
    with torch.no_grad():
        yield runs


def replace_the_data(model):
    for _ in range(2):  # the second may get the first address again
        model.weight.data = model.weight.data + 1


CHANGES = [
    lambda model: model.weight.mul_(2),
    lambda model: model.gain[3:].neg_(),
    lambda model: model.load_state_dict(Scaled().state_dict()),
    lambda model: setattr(model, "weight", nn.Parameter(model.weight.data.mul_(2))),
    lambda model: setattr(model, "gain", sample(16)),
    replace_the_data,
]


def test_a_new_weight_with_other_strides_gets_its_own_plan(setups):
    builder = tw.NetBuilder()
    x, w = (
        builder.create_input("float32", (4, 16)),
        builder.create_input("float32", (16, 16), const=True),
    )
    run, x = tw.compile(builder.build(builder.matmul(x, builder.exp(w)))), sample(4, 16)
    for w in (sample(16, 16), sample(16, 16).T, sample(16, 32)[:, ::2], sample(16, 16)):
        for _ in range(3):  # the later calls pass a guard that leaves the weight out
            assert_same(run(x, w), x @ w.exp())
    model = Scaled()
    run = compiled(model, freezing=True)
    for weight in (model.weight.data, sample(16, 32).T, sample(32, 32)[:, ::2]):
        model.weight.data = weight
        for _ in range(3):
            assert_same(run(x), model(x))


def test_work_on_weights_is_done_once_for_each_change(setups):
    model, x = Scaled(), sample(4, 16)
    run = compiled(model, freezing=True)
    for count, change in enumerate([lambda model: None, *CHANGES], 1):
        change(model)
        for _ in range(2):
            assert_same(run(x), model(x))
            model.bias.data.add_(1)
            model.bias.add_(1)
        assert len(setups) == count
    assert [kept() is not None for kept in setups] == [False] * len(CHANGES) + [True]


def test_weights_in_a_subclass_are_frozen_and_followed(setups):
    model, x = Scaled(), sample(4, 16)
    model.weight = nn.Parameter(TwoTensor(sample(32, 16), sample(32, 16)))
    run = compiled(model, freezing=True)
    for count in (1, 2):
        for _ in range(2):
            assert_same(run(x).b, model(x).b)
        assert len(setups) == count
        model.weight.mul_(2)


def test_weights_that_dynamo_holds_in_its_graph_are_frozen_too(setups):
    model, x = Scaled(), sample(4, 16)
    with torch._inductor.config.patch(freezing=True):
        run = compiled(model, freezing=True)
        for count in (1, 2):
            assert_same([run(x), run(x)], [model(x)] * 2)
            assert len(setups) == count
            model.gain.neg_()


def test_a_cuda_graph_reads_the_work_on_the_current_weights(gpu, setups):
    model, x = nn.Sequential(Scaled(), nn.Softmax(0), nn.Linear(32, 8)), sample(4, 16)
    run = compiled(model, freezing=True, mode="reduce-overhead", gemm="triton")
    for count in (1, 2):
        for _ in range(4):
            assert_same(run(x), model(x))
        assert len(setups) == count
        model[0].gain.neg_()
    assert gpu.replays


def test_work_that_a_users_cuda_graph_reads_outlives_a_change(setups):
    model, x = Scaled(), sample(4, 16)
    (run := compiled(model, freezing=True))(x)
    with mock.patch.object(setup, "is_only_recorded", return_value=True):
        run(x)
    model.gain.neg_()
    assert_same(run(x), model(x))
    assert [kept() is not None for kept in setups] == [True, True]


@pytest.mark.parametrize(
    "draw", [lambda w: w + torch.rand_like(w), lambda w: torch.poisson(w.exp())]
)
def test_draws_from_weights_are_new_in_each_call(setups, draw):
    model = Scaled()
    run = compiled(lambda: draw(model.weight), freezing=True, fallback="allow")
    assert not torch.equal(run(), run())


def test_without_freezing_any_change_is_seen(setups):
    model, x = Scaled(), sample(4, 16)
    (run := compiled(model))(x)
    model.weight.data.mul_(2)
    assert_same(run(x), model(x))
    assert not setups


def test_instances_that_share_a_graph_each_keep_their_work_while_they_live(setups):
    models, x = [Scaled(), Scaled()], sample(4, 16)
    run = compiled(lambda model, x: model(x), freezing=True)
    run(copy.deepcopy(models[0]), x)
    with torch.compiler.set_stance("fail_on_recompile"):
        for k in (0, 1, 0, 1):
            assert_same(run(models[k], x), models[k](x))
    weight = weakref.ref(models.pop().weight)
    gc.collect()
    assert weight() is None
    assert [kept() is not None for kept in setups] == [False, True, False]


def test_graphs_for_other_sizes_share_the_work(setups):
    run = compiled(model := Scaled(), dynamic=None, freezing=True)
    for rows in (4, 9, 70):
        assert_same(run(x := sample(rows, 16)), model(x))
    assert len(setups) == 1


def test_a_graph_with_a_backward_is_not_frozen(setups):
    model, x = Scaled(), sample(4, 16)
    run = compiled(model, freezing=True)
    with torch.enable_grad():
        got, want = (torch.autograd.grad(f(x).square().sum(), model.weight) for f in (run, model))
    assert_same(got, want, atol=1e-3)
    assert not setups


@pytest.mark.parametrize("has_a_break", [False, True])
def test_a_buffer_that_the_model_writes_is_followed(setups, has_a_break):
    class Counting(Scaled):
        def forward(self, x):
            self.gain.add_(0.25)
            if has_a_break:
                torch._dynamo.graph_break()
            return super().forward(x)

    with torch.inference_mode():  # so that no write is counted
        model, x = Counting(), sample(4, 16)
        run, eager = compiled(model, fullgraph=False, freezing=True), copy.deepcopy(model)
        for _ in range(3):
            assert_same(run(x), eager(x))


def test_a_result_that_only_the_weights_decide_is_the_callers_own(setups):
    model = Scaled()
    run = compiled(lambda: model.weight.exp(), freezing=True)
    run().zero_()
    assert_same(run(), model.weight.exp())


def test_weights_are_cast_once_under_autocast():
    model, x = nn.Linear(64, 64, device="meta"), torch.empty(8, 64)
    model.to_empty(device=DEVICE)

    def cast(x):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return model(x)

    plain, frozen = (tw.explain(cast, x.to(DEVICE), freezing=on) for on in (False, True))
    assert frozen.setup and not plain.setup
    assert frozen.bytes < 0.6 * plain.bytes


def test_quantised_weights_stay_narrow():
    codes = nn.Parameter(torch.empty(4096, 2048, dtype=torch.uint8, device="meta"), False)
    scales = nn.Parameter(torch.empty(4096, 1, dtype=torch.bfloat16, device="meta"))

    def linear(x):
        fields = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
        return x @ ((fields.to(x.dtype) - 8) * scales).T

    report = tw.explain(linear, scales.new_empty(16, 4096), freezing=True)
    assert not report.setup
    assert report.bytes < 1.1 * codes.nbytes


def setup_and_run_of(program_text, **options):
    """What a program's setup and each of its runs compute, as text."""
    report = tw.explain(tw.parse(program_text), **options)
    return tuple(map(str, report.programs)) if report.setup else ("", str(*report.programs))


@pytest.mark.parametrize(
    ("dtype", "affine"), [(torch.float32, True), (torch.float32, False), (torch.bfloat16, True)]
)
def test_a_batch_norm_is_one_multiply_add(native, dtype, affine):
    norm = nn.BatchNorm2d(16, affine=affine)
    model = nn.Sequential(nn.Conv2d(8, 16, 1, bias=False), norm).to(DEVICE, dtype).eval()
    x = sample(2, 8, 5, 5, dtype=dtype)
    with torch.no_grad():
        for vector in (*norm.parameters(), norm.running_mean, norm.running_var):
            vector.uniform_(0.5, 2)
        assert_same(compiled(model, freezing=True)(x), model(x))
    each_run = str(tw.explain(model, x, train=False, freezing=True).programs[-1])
    assert each_run.count("multiply_add(") == 1
    assert not re.search(r"\b(subtract|multiply|add|r?sqrt)\(", each_run)


def test_the_same_arithmetic_in_ops_of_their_own_keeps_its_roundings(setups):
    mean, scale = (nn.Parameter(torch.full((8,), n, device=DEVICE)) for n in (1e6, 1 / 3))
    x = mean + sample(4, 8)
    assert torch.equal(compiled(lambda: (x - mean) * scale, freezing=True)(), (x - mean) * scale)


@pytest.mark.parametrize("weight", ["f16[768, 50257]", "const[f16[768, 50257]]"])
def test_a_known_operand_is_padded_even_where_a_copy_would_not_pay(weight):
    text = f"def f(x: f16[8, 768], w: {weight}):\n    return matmul(x, w)"
    once, each_run = setup_and_run_of(text, target="sm_90")
    assert ("materialize(w, strides=(" in once) == ("const" in weight)
    assert "materialize(w, strides=(" not in each_run


def test_a_library_gets_its_weights_with_channels_last_once(setups):
    model = nn.Conv2d(8, 16, 3, device=DEVICE)
    x = sample(2, 8, 9, 9).contiguous(memory_format=torch.channels_last)
    assert_same(compiled(model, freezing=True, convolution="library")(x), model(x))
    assert setups[0]().stride() == (72, 1, 24, 8)


def test_ways_are_timed_without_their_work_on_weights(setups, any_region_counts, empty_cache):
    model, x = nn.Conv2d(16, 16, 3, device=DEVICE).double(), sample(1, 16, 12, 12).double()
    assert_same(compiled(model, freezing=True)(x), model(x))
    assert 1 < len(setups) <= 3  # for each of the two ways at most, and then for the plan


def scaled(x, parameters):
    return x @ (parameters["w"] * parameters["gain"].exp())


def training_step():
    """`scaled`, with a step that trains one of its two parameters."""
    b = tw.NetBuilder()
    x, w = b.create_input("float32", ("n", 16), "x"), b.parameter(sample(16, 32), "w")
    y = x @ (w * b.exp(b.parameter(sample(32), "gain")))
    b.set_parameter(w * 0.5, "w")
    return b.build(y)


def train_unseen(parameters):
    for x in parameters:
        x.grad = torch.ones_like(x)
    torch.optim.SGD(parameters, 0.5, fused=True).step()


def test_a_predictor_is_frozen_and_follows_its_step(setups):
    program, x = training_step(), sample(4, 16)
    predict, step = tw.compile(tw.for_inference(program)), tw.compile(program)
    changes = [lambda: None, lambda: step(x), lambda: program.parameters["gain"].neg_()]
    for count, change in enumerate(changes, 1):
        change()
        for given in (x, x.cpu().numpy(), x) if DEVICE.type == "cpu" else (x, x):
            assert_same(torch.as_tensor(predict(given)), scaled(x, program.parameters))
        assert len(setups) == count


@pytest.mark.parametrize("kind", ["of the module", "before the module", "with gradients"])
def test_a_predictor_follows_an_optimizer_that_torch_does_not_count(setups, kind):
    program, x = tw.for_inference(training_step()).to(DEVICE), sample(4, 16)
    source = tw.as_module(program) if kind == "of the module" else program
    (predict := tw.compile(tw.for_inference(source)))(x)
    for _ in range(2):
        if kind == "with gradients":
            train_unseen([w.requires_grad_() for w in program.parameters.values()])
        else:
            train_unseen([*tw.as_module(program).parameters()])
        assert_same(predict(x), scaled(x, program.parameters))


def test_a_modules_predictor_is_frozen_on_request(setups):
    module, x = tw.as_module(tw.for_inference(training_step())), sample(4, 16)
    predict = tw.compile(tw.for_inference(module), freezing=True)
    for count in (1, 2):
        with torch.inference_mode():
            assert_same([predict(x), predict(x)], [scaled(x, module.state_dict())] * 2)
        assert len(setups) == count
        module.w.mul_(2)


def test_a_predictor_without_freezing_sees_any_change(setups):
    program, x = training_step(), sample(4, 16)
    (predict := tw.compile(tw.for_inference(program), freezing=False))(x)
    program.parameters["w"].data.neg_()
    assert_same(predict(x), scaled(x, program.parameters))


def test_an_export_is_frozen_and_follows_its_parameters(tmp_path, monkeypatch):
    b = tw.NetBuilder()
    x, bias = b.create_input("float32", (4, 16)), b.create_input("float32", (32,), const=True)
    gain = b.exp(b.parameter(torch.randn(32), "gain") + b.constant(torch.zeros(32)))
    program = b.build(x @ (b.parameter(torch.randn(16, 32), "w") * gain) + b.exp(bias))
    tw.export(program, file := tmp_path / "layer.py", target="cpu")
    with torch.inference_mode():
        layer = imported(file)
    own_setup = sys.modules[type(layer._program).__module__.split(".")[0] + ".runtime.setup"]
    monkeypatch.setattr(own_setup, "Kept", kept := mock.Mock(wraps=own_setup.Kept))
    parameters, x, bias = layer.parameters, torch.randn(4, 16), torch.randn(32)
    changes = [
        lambda: None,
        lambda: parameters["gain"].neg_(),
        lambda: parameters.update(w=torch.randn(16, 32)),
    ]
    for count, change in enumerate(changes, 1):
        change()
        for _ in range(2):
            assert_same(layer.forward(x, bias), scaled(x, parameters) + bias.exp())
            bias.data.neg_()
        assert kept.call_count == count
    train_unseen([parameters["w"].requires_grad_()])
    assert_same(layer.forward(x, bias), scaled(x, parameters) + bias.exp())
