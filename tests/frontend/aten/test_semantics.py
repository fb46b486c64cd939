"""Programs of the kinds that fusing compilers get wrong. Eager is the reference, strides too."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import triweld as tw
from tests.helpers import DEVICE, FLOATS, INTEGERS, assert_same, compiled, sample

CASES = {}


def case(*makers):
    """Register a function with makers of its arguments. Each maker runs once for each side."""

    def register(function):
        CASES[function.__name__] = function, makers
        return function

    return register


def of(*shape, dtype=torch.float32):
    return lambda: sample(*shape, dtype=dtype)


def values(items, dtype=None):
    return lambda: torch.tensor(items, dtype=dtype, device=DEVICE)


SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.5, -2.5, 1e-40, 3e38]


@case(of(33, 70))
def update_reads_its_own_neighbours(x):
    x[1:] += x[:-1].flip(1)
    x.mul_(x.roll(5, 1))
    return x.sum(0)


@case(of(40, 40))
def update_by_its_own_transpose(x):
    x.copy_(x + x.t())


@case(of(6, 50), of(6, 50))
def inputs_trade_places(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


@case(of(5, 9000), of(5))
def long_rows_are_normalised_in_place(x, running):
    mean = x.mean(1)
    x.sub_((mean + running)[:, None])
    running.lerp_(mean, 0.1)


@case(of(20, 20), of(20, 20))
def product_overwrites_a_factor(a, b):
    a.copy_(a @ b)
    return b * 2


@case(of(7, 12), of(12))
def old_value_is_read_after_the_update(state, step):
    before = state * 1
    state.add_(step)
    return before, (before @ state.t()).relu()


@case(lambda: sample(9, 30)[2:7, 3::4], lambda: sample(7, 5).t())
def strided_inputs_are_updated(window, turned):
    window.add_(turned)
    turned.neg_()
    return window * turned


@case(lambda: sample(4, 1, 6).expand(4, 11, 6), lambda: sample().expand(3, 5))
def expanded_inputs_count_in_full(cube, plane):
    return (
        cube.sum(1),
        cube.var((0, 1)),
        cube.argmax(2),
        plane.sum(),
        plane.cumsum(1),
        cube @ cube.mT,
    )


@case(lambda: sample(2, 5, 6, 7).contiguous(memory_format=torch.channels_last), of(5, 1, 1))
def channels_last_is_kept(x, gain):
    return x * gain, F.max_pool2d(x, 2), F.relu(x).contiguous(), x.double()


@case(of(6, 8))
def outputs_are_views(x):
    y = x + 1
    return (
        y,
        y.t(),
        y[2:, ::3],
        y.unsqueeze(0).expand(3, 6, 8),
        x.t()[1],
        x.diagonal(1),
        y.as_strided((3, 3), (2, 1), 4),
    )


@case(values(SPECIAL), values([[v] for v in SPECIAL]))
def special_values_pass_through(x, y):
    both = x + y
    return (
        *(op(x, y) for op in (torch.maximum, torch.minimum, torch.fmax, torch.copysign, torch.lt)),
        *(
            both.amax(0),
            both.min(1).values,
            both.argmin(1),
            both.argmax(0),
            x.relu(),
            x.clamp(-1, 1),
        ),
        *(x * 0, 1 / -x, 1 / (x + 0.0), 1 / (x - 0.0), x.floor(), x.sign(), x.nan_to_num()),
    )


@case(of(3, 9001), values([[0], [9000], [9001]]))
def masked_rows_normalise_as_in_eager(scores, hidden):
    scores = scores.masked_fill(
        torch.arange(scores.size(1), device=scores.device) < hidden, -math.inf
    )
    return scores.softmax(1), scores.log_softmax(1), scores.logsumexp(1)


@case(values([[-17], [-8], [0], [5], [16]]), values([-5, -1, 2, 8]))
def division_follows_torch(a, b):
    ramp = torch.arange(-9, a.size(0), device=a.device)
    floats = a / 4, b * 0.75
    return (
        a // b,
        a % b,
        a.fmod(b),
        a.div(b, rounding_mode="trunc"),
        ramp // 4,
        ramp % -3,
        floats[0] // floats[1],
        floats[0] % floats[1],
    )


@case(values([1e20] * 64), values([1e-30] * 64))
def a_quotient_that_overflows_is_infinite(a, b):
    return a // b


@case(*(of(64, dtype=dtype) for dtype in INTEGERS))
def every_integer_width_wraps(*xs):
    return [
        ((x * x * 77 - 100).long(), (x << 5) > 0, (-x).sum(), x.cumsum(0), x * 0.5, x + xs[-1])
        for x in xs
    ]


@case(of(4, 300, dtype=torch.bool), of(300, dtype=torch.bool))
def bools_saturate(p, q):
    return (p + q).int() * 5, p * q, (p ^ q).sum(1), p.cumsum(1), p.amax(0), ~p | q, p + 1, p + True


@case(of(200))
def named_values_are_rounded(x):
    x = x * 1000
    half, brain = x.half(), x.bfloat16()
    return (
        x - half.float(),
        x - brain.float(),
        (brain * brain + brain).float() - x,
        (half * half).isinf(),
    )


@case(*(of(3, 33, dtype=dtype) for dtype in FLOATS))
def every_float_width_normalises(*xs):
    return [(x.softmax(1), F.layer_norm(x, (33,)), F.gelu(x), x @ x.t(), x * 0.1) for x in xs]


@case(lambda: sample(4, 64).round() + 30000)
def variance_survives_a_large_mean(x):
    return x.var(1), x.std(), torch.var_mean(x, 1, correction=0)


@case(of(0, 5), of(3, 5))
def empty_tensors_are_ordinary(none, some):
    return (
        none.sum(0),
        none.prod(),
        none.mean(0),
        none.exp(),
        torch.cat([none, some]) * 2,
        none.t() @ none,
        none.softmax(1),
        (none > 0).all(0),
    )


@case(values([-1e4, -95.0, -20.0, 0.0, 20.0, 95.0, 1e4]))
def activations_saturate(x):
    activations = (
        F.silu,
        F.mish,
        F.softplus,
        F.logsigmoid,
        F.elu,
        F.gelu,
        torch.tanh,
        torch.sigmoid,
    )
    return [f(x) for f in activations], F.gelu(x, approximate="tanh")


@case(lambda: sample(900, 2).round(), lambda: torch.randint(-3, 3, (900,), device=DEVICE))
def repeated_indices_all_land_before_they_are_read(v, index):
    totals = v.new_zeros(3, 2).index_put((index,), v, accumulate=True)
    counts = torch.zeros_like(index[:3]).scatter_add(0, index % 3, torch.ones_like(index))
    return totals[index] - v, counts


@case(of(11, 23))
def slices_are_written_exactly(x):
    y = x.sin()
    y[1::3, 2:20:4] = 7.0
    y[-1] = x[0]
    y[:, ::5] *= y[:, 1::5]
    y.diagonal().zero_()
    return F.pad(y, (3, -2, -1, 2), value=-1.0)


@case(of(17, 9), of(13, 9), of(17, 1))
def product_is_returned_and_fused(x, w, shift):
    raw = x @ w.t()
    return raw, (raw + shift).tanh().t().contiguous(), raw.amax(0), raw[::2] * 2


@case(of(5, 6), lambda: torch.tensor(0.25, dtype=torch.float64), lambda: torch.tensor(3))
def cpu_scalars_mix_in(x, rate, count):
    return x * rate, x.half() + rate * count, x.double() / (rate + 1e-12)


@case(of(6, 10))
def sizes_are_used_as_numbers(x):
    rows, columns = x.shape
    return (
        x.double() / math.sqrt(columns),
        x + rows * columns,
        x[:, columns // 2 :] * (rows / 7),
        x[rows - 9 :],
        rows + 1,
    )


def _arguments(makers):
    torch.manual_seed(1)
    return [make() for make in makers]


def _aliases(tensors):
    storages = [x.untyped_storage().data_ptr() for x in tensors if torch.is_tensor(x) and x.numel()]
    return [storages.index(storage) for storage in storages]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(52)
def test_agrees_with_eager(name, dynamic, engine):
    function, makers = CASES[name]
    mine, eagers = _arguments(makers), _arguments(makers)
    got = tree_leaves([compiled(function, dynamic, gpu_tiles=True)(*mine), mine])
    want = tree_leaves([function(*eagers), eagers])
    assert_same(got, want)
    for one, other in zip(got, want):
        if torch.is_tensor(other) and other.numel():
            assert [s for s, n in zip(one.stride(), one.shape) if n > 1] == [
                s for s, n in zip(other.stride(), other.shape) if n > 1
            ]
    assert _aliases(got) == _aliases(want)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(8)
def test_compiles_for_an_h100(name):
    function, makers = CASES[name]
    kernels = tw.explain(function, *_arguments(makers), target="sm_90").kernels
    assert kernels
    for kernel in kernels[:6]:
        assert ".entry" in kernel.compile().ptx


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_overlapping_inputs_see_each_others_writes(dynamic):
    def function(a, b):
        a.mul_(2)
        return a[1:] + b[:-1], b.add_(1)

    results = []
    for run in (compiled(function, dynamic), function):
        (base,) = _arguments([of(20)])
        results.append([*run(base[:12], base[5:17]), base])
    assert_same(*results)


def test_a_new_storage_offset_needs_no_new_graph():
    def function(x):
        return x.unfold(0, 3, 2).sum(1), torch.sort(x[1:]).values

    run, base = compiled(function), sample(40)
    for start in (0, 3, 17):
        assert_same(run(base[start : start + 11]), function(base[start : start + 11]))


def test_overwritten_elements_get_no_gradient():
    def function(base, patch):
        canvas = base * 2
        canvas[1:, 2:8:2] = patch
        return canvas.square().sum(0)

    inputs = sample(4, 9, grad=True), sample(3, 1, grad=True)
    got, want = (
        torch.autograd.grad(run(*inputs).sum(), inputs) for run in (compiled(function), function)
    )
    assert_same(got, want)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a failed device assertion ends the CUDA context")
@pytest.mark.parametrize("bad", [5, -6, 2**40])
def test_an_index_out_of_range_is_an_error(bad):
    with pytest.raises(
        tw.TriweldError, match=r"out of range for axis 0, of size 5 \(test_semantics"
    ):
        compiled(lambda x, index: x[index] + 1)(sample(5, 3), torch.tensor([0, bad]))


@pytest.mark.parametrize("read", [lambda x: x.sum(0), lambda x: x.T.clone(), lambda x: x.sort()[0]])
def test_an_input_is_read_after_a_scatter_into_it(read):
    def function(x, index, new):
        return read(x.index_add_(0, index, new))

    x, index, new = sample(6, 4), torch.tensor([4, 1, 4], device=DEVICE), sample(3, 4)
    ours = x.clone()
    assert_same(compiled(function)(ours, index, new), function(x, index, new))
    assert_same(ours, x)
