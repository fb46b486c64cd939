"""A call of a program keeps torch's rules for an op: those of writes, autograd and tracing."""

import functools
import itertools
import sys

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import triweld as tw
from tests.helpers import DEVICE, assert_same, sample
from tests.tools.export.test_export import exported_to
from triweld.support.calling.overlaps import overlaps_itself

SQUARE = "x: f32[n]; return multiply(x, x)"
DOUBLE = "x: f32[m, n]; y = add(x, 1); write(x, multiply(x, 2)); return y"
LAYER = "x: f32[n, 3]; w: f32[3, 2]; return tanh(matmul(x, w))"


def prepared(way, program):
    program = tw.parse(program) if isinstance(program, str) else program
    return tw.compile(program) if way == "compiled" else functools.partial(tw.evaluate, program)


@pytest.fixture(params=["compiled", "evaluated"])
def prepare(request):
    return functools.partial(prepared, request.param)


@pytest.fixture(params=["compiled", "evaluated", "exported"])
def any_way(request, tmp_path, monkeypatch):
    def imported(program):
        module = exported_to(tmp_path, program)
        monkeypatch.setitem(sys.modules, module.__name__, module)
        return module.forward

    return imported if request.param == "exported" else functools.partial(prepared, request.param)


def refusal(cause):
    """An exported module has a `TriweldError` of its own."""
    return pytest.raises(Exception, match=cause, check=lambda x: type(x).__name__ == "TriweldError")


def test_reads_see_the_old_contents_of_a_written_input_that_they_overlap(any_way):
    run = any_way("x: f32[40, 40]; y: f32[40, 40]; e = exp(y); write(x, add(x, y)); return e")
    flat = sample(41 * 40)
    x = flat[:1600].view(40, 40)
    for y in (x, x.T, flat[40:].view(40, 40), x[0].expand(40, 40)):
        want = y.exp(), x + y
        assert_same((run(x, y), x), want)


def test_a_written_input_may_overlap_a_parameter(prepare):
    w = "get_parameter(name='w', shape=(9, 9), dtype=f32)"
    program, x = tw.parse(f"x: f32[9, 9]; write(x, add(x, {w})); return []"), sample(9, 9)
    program.parameters["w"], want = x.T, x + x.T
    prepare(program)(x)
    assert_same(x, want)


@pytest.mark.parametrize(
    "writes", ["write(x, exp(y), apart=True)", "e = exp(x); write(x, exp(y)); write(y, e)"]
)
def test_an_overlap_whose_order_is_unknown_is_refused(any_way, writes):
    run, flat = any_way(f"x: f32[4]; y: f32[4]; {writes}; return []"), sample(8)
    before = flat.clone()
    with refusal("is written, and shares memory with the input"):
        run(flat[:4], flat[3:7])
    assert torch.equal(flat, before)
    run(flat[::2], flat[1::2])
    assert_same(flat[::2], before[1::2].exp())


def test_a_view_of_a_written_input_has_its_old_contents(any_way):
    run = any_way("x: f32[2, 3]; t = transpose(x, order=(1, 0)); write(x, exp(x)); return t")
    x = sample(2, 3)
    want = x.T.clone()
    assert_same(run(x), want)


def test_two_inputs_can_swap(any_way):
    run = any_way("x: f32[3]; y: f32[3]; write(x, y); write(y, x); return x")
    x, y = sample(3), sample(3)
    want = x.clone(), y.clone(), x.clone()
    assert_same((run(x, y), x, y), want)


def test_elements_that_share_memory_are_found():
    flat = torch.zeros(64)
    for strides in itertools.product(range(5), repeat=2):
        for shape in ((3, 2), (1, 4), (4, 3), (0, 2)):
            places = torch.arange(64).as_strided(shape, strides)
            x, is_shared = flat.as_strided(shape, strides), len(places.unique()) < places.numel()
            assert overlaps_itself(x) == overlaps_itself(x.numpy()[::-1]) == is_shared


def test_what_torch_would_not_update_in_place_is_refused(any_way):
    run, leaf = any_way(DOUBLE), sample(3, 2, grad=True)
    with torch.inference_mode():
        made_in_inference = sample(3, 2)
    for x, cause in [
        (sample(1, 2).expand(3, 2), "some of its elements share memory"),
        (sample(5).unfold(0, 3, 1), "some of its elements share memory"),
        (leaf, "it is a leaf that requires a gradient"),
        (leaf.T, "it is a leaf that requires a gradient"),
        (made_in_inference, "it is an inference tensor"),
    ]:
        before = x.detach().clone()
        with refusal(f"the input 'x' is written, but {cause}"):
            run(x)
        assert torch.equal(x, before)
    for x, mode in ((leaf, torch.no_grad), (made_in_inference, torch.inference_mode)):
        want = 2 * x.detach()
        with mode():
            run(x)
        assert_same(x.detach(), want)


def test_a_backward_notices_that_what_it_saved_was_written(any_way):
    hidden = sample(3, 2, grad=True) * 1
    loss = hidden.sin().sum()
    with torch.no_grad():
        any_way(DOUBLE)(hidden[1:])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_written_tensor_loses_its_history_and_keeps_no_false_one(any_way):
    run = any_way("x: f32[3]; y: f32[3]; e = exp(y); write(x, multiply(x, y)); return e")
    leaf, cache = sample(3, grad=True), sample(2, 3)
    hidden = leaf * 1
    assert not run(hidden, sample(3)).requires_grad
    for result in (hidden, run(cache[0], leaf), cache):
        with refusal("it writes to an input"):
            result.sum().backward()


def test_a_set_parameter_leaves_its_old_tensor_as_it_was(prepare):
    b = tw.NetBuilder()
    x, w = b.create_input("float32", (3,)), b.parameter(sample(3), "w")
    b.set_parameter(w + x, "w")
    program, x = b.build(w * x), sample(3, grad=True)
    old = program.parameters["w"]
    before, loss = old.clone(), (old * x).sum() + prepare(program)(x).sum()
    assert_same(torch.autograd.grad(loss, x)[0], 2 * before)
    assert_same(program.parameters["w"], before + x.detach())
    assert not program.parameters["w"].requires_grad


def misaligned(x):
    return np.frombuffer(bytearray(1) + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "respell",
    [
        lambda x: x,
        lambda x: x[::-1],
        lambda x: x[:, ::2],
        lambda x: x.astype(">f4"),
        np.asfortranarray,
        misaligned,
        lambda x: torch.from_numpy(x).to(DEVICE)._neg_view(),
    ],
)
def test_a_write_reaches_an_input_that_had_to_be_copied(prepare, respell):
    x = respell(np.arange(12, dtype=np.float32).reshape(3, 4))
    doubled, result = (x * 2).tolist(), (x + 1).tolist()
    assert (prepare(DOUBLE)(x).tolist(), x.tolist()) == (result, doubled)


def test_a_scalar_on_the_cpu_gets_its_write_and_its_gradient(prepare):
    x, scalar = sample(3), torch.tensor(2.0)
    prepare("x: f32[3]; s: f32[()]; write(s, add(s, reduce_sum(x))); return []")(x, scalar)
    assert_same(scalar, 2 + x.sum().cpu())
    run = prepare("x: f32[3]; s: f32[()]; return multiply(x, s)")
    run(x, scalar.requires_grad_()).sum().backward()
    assert_same(scalar.grad, x.sum().cpu())


def test_what_cannot_take_a_write_is_refused(prepare):
    run = prepare("x: f32[()]; write(x, exp(x)); return []")
    for x in (1.0, np.float32(1), np.broadcast_to(np.float32(1), ())):
        with refusal("'x' is written, but the given (number cannot change|array is read-only)"):
            run(x)
    with refusal("'w' is constant, so it cannot be written"):
        prepare("w: const[f32[2]]; write(w, exp(w)); return []")(sample(2))


def test_a_grouped_programs_write_is_known(prepare):
    (grouped,) = tw.explain(tw.parse(DOUBLE)).programs
    x = np.ones((3, 4), np.float32)
    prepare(grouped)(x.T)
    assert (x == 2).all()


def test_gradients_flow_through_a_call(prepare):
    run, x, w = prepare(LAYER), sample(5, 3, grad=True), torch.nn.Parameter(sample(3, 2))
    for function in (run, functools.partial(checkpoint, run, use_reentrant=False)):
        got, want = (y * x[:, :2] for y in (function(x, w), (x @ w).tanh()))
        assert_same(torch.autograd.grad(got.sum(), [x, w]), torch.autograd.grad(want.sum(), [x, w]))
    with torch.no_grad():
        assert not run(x, w).requires_grad


def test_a_gradient_can_be_differentiated_again(prepare):
    x = sample(3, grad=True)
    (slope,) = torch.autograd.grad(
        prepare("x: f32[3]; return sin(x)")(x).sum(), x, create_graph=True
    )
    assert_same(torch.autograd.grad(slope.sum(), x)[0], -x.detach().sin())


def test_only_the_outputs_that_are_used_give_gradients(prepare):
    run = prepare("""
        x: f32[2]; y: const[f32[2]]; z: f32[2]; k: number[f64[()]]
        return multiply(x, k), sqrt(add(x, y)), exp(z), stop_gradient(x), argmax(x, axes=0)
    """)
    x, y = (torch.zeros(2, device=DEVICE, requires_grad=True) for _ in "xy")
    results = run(x, y, sample(2), 3.0)
    assert [each.requires_grad for each in results] == [True, True, False, False, False]
    results[0].mul_(2).sum().backward()
    assert (x.grad.tolist(), y.grad) == ([6, 6], None)
    run(x, y + 4, sample(2), 3.0)[1].sum().backward()
    assert y.grad.tolist() == [0.25, 0.25]


def test_a_view_of_an_input_or_of_a_result_has_its_gradient(prepare):
    run = prepare("x: f32[2, 3]; return transpose(x, order=(1, 0)), reshape(exp(x), shape=(6,))")
    x = sample(2, 3, grad=True)
    sum(y.sum() for y in run(x)).backward()
    assert_same(x.grad, 1 + x.detach().exp())


def test_a_parameter_that_requires_a_gradient_gets_it(prepare):
    b = tw.NetBuilder()
    program = b.build(b.create_input("float32", (3,)) * b.parameter(sample(3), "w"))
    w, x = program.parameters["w"].requires_grad_(), sample(3)
    prepare(program)(x).sum().backward()
    assert_same(w.grad, x)


def test_a_backward_that_cannot_be_had_raises_and_the_forward_does_not(prepare, tmp_path):
    b, x = tw.NetBuilder(), sample(3, grad=True)
    tw.Op("test.opaque", infer=lambda x: x.type, reference=torch.neg)
    with torch.inference_mode():
        made_in_inference = sample(3)
    for result, cause in [
        (prepare(b.build(b.dropout(b.create_input("float32", (3,)), 0.5)))(x), "random numbers"),
        (prepare("x: f32[3]; return test.opaque(x)")(x), "test.opaque has no gradient rule"),
        (prepare("k: number[f32[()]]; return add(iota(size=2), k)")(x[0]), "'k' is a number"),
        (prepare("x: f32[3]; y: f32[3]; return add(x, y)")(x, made_in_inference), "inference"),
        (exported_to(tmp_path, SQUARE).forward(x), "an exported module has no backward"),
    ]:
        with refusal(rf"(?s)no gradient can flow .*{cause}.*tw\.as_module"):
            result.sum().backward()


class Calling(torch.nn.Module):
    def __init__(self, run):
        super().__init__()
        self.forward = lambda x: run(x) + 1


def with_a_tangent(run, x):
    with forward_ad.dual_level():
        return run(forward_ad.make_dual(x, x))


def with_fake_tensors(run, x):
    with FakeTensorMode(allow_non_fake_inputs=True):
        return run(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_a_tracer_or_a_transform_that_would_miss_the_kernels_is_refused(any_way):
    run, x = any_way(SQUARE), sample(4)
    run(x)
    for attempt, cause in [
        (lambda: make_fx(lambda x: run(x))(x), "make_fx"),
        (lambda: make_fx(lambda x: run(x), pre_dispatch=True)(x), "make_fx"),
        (lambda: torch.export.export(Calling(run), (x,)), r"torch\.export"),
        (lambda: with_fake_tensors(run, x), "fake tensors"),
        (lambda: torch.jit.trace(lambda x: run(x), x), r"torch\.jit\.trace"),
        (lambda: torch.vmap(run)(x[None]), "vmap"),
        (lambda: torch.inference_mode()(torch.vmap(run))(x[None]), "vmap"),
        (lambda: torch.func.jvp(run, (x,), (x,)), r"torch\.func"),
        (lambda: torch.func.grad(lambda x: run(x).sum())(x), r"torch\.func"),
        (lambda: torch.func.functionalize(run)(x), r"torch\.func"),
        (lambda: with_a_tangent(run, x), "forward-mode"),
        (lambda: run(FakeTensorMode().from_tensor(x)), "cannot read a FakeTensor"),
        (lambda: run(TwoTensor(x, x + 1)), "cannot read a TwoTensor"),
    ]:
        with refusal(cause):
            attempt()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_call_that_is_almost_like_the_last_is_still_checked(any_way):
    run, x, y = any_way("x: f32[3]; y: f32[3]; z: f32[2]; return add(x, y)"), sample(3), sample(3)
    for _ in range(2):
        assert_same(run(x, x, y[:2]), x + x)
    assert_same(run(x, y._neg_view(), y[:2]), x - y)
    for wrong in ((x, x, y), (x, y[:2], y[:2]), (x, x.double(), y[:2])):
        with pytest.raises(Exception, match="but was given"):
            run(*wrong)
    for wrong in (x.to_sparse(), torch.nested.nested_tensor(list(x[None])), None):
        run(x, y, y[:2])
        with pytest.raises(Exception, match="needs a dense tensor"):
            run(x, wrong, y[:2])


def test_a_call_like_the_last_has_a_history_only_in_grad_mode(any_way):
    run = any_way("x: f32[2, 3]; return exp(x), transpose(x, order=(1, 0))")
    x = torch.nn.Parameter(sample(2, 3))
    for is_on in (False, False, True, True, False):
        with torch.set_grad_enabled(is_on):
            assert [y.requires_grad for y in run(x)] == [is_on, is_on]


def test_batched_gradients_are_refused(prepare):
    with refusal("vmap"):
        torch.autograd.functional.jacobian(prepare(SQUARE), sample(4), vectorize=True)


def test_a_call_works_under_what_only_watches_it(any_way):
    class Labelled(torch.Tensor):
        pass

    run, x = any_way(SQUARE), sample(4)
    for mode in (FlopCounterMode(display=False), forward_ad.dual_level(), torch.inference_mode()):
        with mode:
            assert_same(run(x), x * x)
    result = run(x.as_subclass(Labelled))
    assert type(result) is Labelled and torch.equal(result, x * x)
    torch.compiler.reset()
    broken = torch.compile(lambda x: run(x + 1) * 2, backend="aot_eager")
    for x in (sample(4), sample(4)):
        assert_same(broken(x), 2 * (x + 1) ** 2)


@pytest.mark.parametrize("way", [tw.compile, lambda x: functools.partial(tw.evaluate, x)])
def test_dynamo_stops_at_a_program_and_traces_nothing_inside_it(way):
    run, graphs = way(tw.parse("def f(x: f32[n]): return multiply(x, x)")), []
    torch.compiler.reset()
    broken = torch.compile(lambda x: run(x + 1) * 2, backend=lambda g, _: graphs.append(g) or g)
    x = sample(4)
    assert_same(broken(x), 2 * (x + 1) ** 2)
    assert len(graphs) == 2
    with pytest.raises(RuntimeError, match=r"tw\.as_module"):
        torch.compile(lambda x: run(x), backend="eager", fullgraph=True)(x)
