"""Calling a program, compiled or evaluated, and the options of `compile`."""

import functools
import itertools

import numpy as np
import pytest
import torch

import triweld as tw
from tests.helpers import DEVICE, assert_same, sample

AFFINE = "x: f32[n, 3]; bias: f32[3]; return add(multiply(x, 2), bias)"


@pytest.fixture(params=["compiled", "evaluated"])
def prepare(request):
    """Makes a function of a program or its text."""

    def prepare(program):
        program = tw.parse(program) if isinstance(program, str) else program
        if request.param == "compiled":
            return tw.compile(program)
        return functools.partial(tw.evaluate, program)

    return prepare


def test_inputs_go_by_position_or_by_name(prepare):
    run, x, bias = prepare(AFFINE), sample(4, 3), sample(3)
    for got in (run(x, bias), run(x, bias=bias), run(bias=bias, x=x)):
        assert_same(got, 2 * x + bias)


def test_a_list_of_outputs_gives_a_tuple_and_one_gives_a_tensor(prepare):
    x = sample(3)
    assert isinstance(prepare("x: f32[3]; return exp(x)")(x), torch.Tensor)
    assert isinstance(prepare("x: f32[3]; return [exp(x)]")(x), tuple)


def test_one_compiled_program_runs_at_any_size_without_running_a_pass_again():
    runs = []
    count = tw.graph_pass(lambda program: runs.append(program), name="test_count")
    run, bias = tw.compile(tw.parse(AFFINE), passes=[count]), sample(3)
    for rows in (4, 1, 0, 100):
        x = sample(rows, 3)
        assert_same(run(x, bias), 2 * x + bias)
    assert len(runs) == 1


def test_inputs_of_any_strides_are_read_as_they_are(prepare):
    run, bias = prepare(AFFINE), sample(7)[1::2].requires_grad_()
    for x in (sample(3, 4).T, sample(9, 5)[1::2, 1:4], sample(1, 3).expand(4, 3)):
        assert_same(run(x, bias), 2 * x + bias.detach())


@pytest.mark.parametrize(
    "respell",
    [
        lambda x: x,
        lambda x: x[::-1],
        lambda x: x.astype(">f4"),
        lambda x: np.asfortranarray(x),
        lambda x: np.broadcast_to(x[0], x.shape),
    ],
)
def test_numpy_in_gives_numpy_out(prepare, respell):
    x, bias = respell(np.arange(6, dtype=np.float32).reshape(2, 3)), np.ones(3, np.float32)
    got = prepare(AFFINE)(x, bias)
    assert isinstance(got, np.ndarray) and got.dtype == np.float32
    assert np.array_equal(got, 2 * x + bias)


def test_a_bf16_result_comes_to_numpy_as_fp32(prepare):
    got = prepare("x: f32[1]; return cast(x, dtype=bf16)")(np.array([257], np.float32))
    assert (got.dtype, got.tolist()) == (np.float32, [256])


def test_a_number_will_do_for_an_input_with_no_axes(prepare):
    run = prepare("x: f32[3]; s: f32[()]; k: u8[()]; return add(multiply(x, s), k)")
    x = sample(3)
    assert_same(run(x, 0.5, 255), x * 0.5 + 255)
    assert_same(run(x, 2, torch.tensor(1, dtype=torch.uint8)), x * 2 + 1)
    for wrong in (256, -1, 1.5, 2**70):
        with pytest.raises(tw.DTypeError, match=rf"'k' is u8\[\], but was given {wrong}"):
            run(x, 0.5, wrong)


X, BIAS = torch.zeros(4, 3), torch.zeros(3)


@pytest.mark.parametrize(
    ("args", "kwargs", "kind", "message"),
    [
        ([X], {}, tw.TriweldError, "no value was given for the input 'bias' (f32[3])"),
        ([X], {"bais": BIAS}, tw.TriweldError, "did you mean 'bias'"),
        ([X, BIAS], {"x": X}, tw.TriweldError, "'x' was given both by position and by name"),
        ([X, BIAS, X], {}, tw.TriweldError, "3 inputs were given"),
        ([X.T, BIAS], {}, tw.ShapeError, "but was given the shape [3, 4]"),
        ([X[0], BIAS], {}, tw.ShapeError, "'x' is f32[n, 3], but was given the shape [3]"),
        ([X.half(), BIAS], {}, tw.DTypeError, "but was given torch.float16"),
        ([np.zeros((4, 3)), BIAS], {}, tw.DTypeError, "'x' is f32[n, 3], but was given NumPy's"),
        ([np.array([["a"]]), BIAS], {}, tw.DTypeError, "'x' is f32[n, 3], but was given NumPy's"),
        ([X, [0.0] * 3], {}, tw.TriweldError, "needs a dense tensor or an array, not list"),
        ([X, 0.0], {}, tw.TriweldError, "needs a dense tensor or an array, not float"),
        ([X, np.ma.masked_equal(BIAS.numpy(), 0)], {}, tw.DTypeError, "have masked elements"),
        ([X.to_sparse(), BIAS], {}, tw.TriweldError, "not torch.sparse_coo"),
        ([X.to("meta"), BIAS], {}, tw.TriweldError, "different devices: 'x' on meta, 'bias' on"),
    ],
)
def test_a_wrong_call_is_explained_and_shows_its_line(prepare, args, kwargs, kind, message):
    with pytest.raises(kind) as caught:
        prepare(AFFINE)(*args, **kwargs)
    assert message in str(caught.value)
    assert "prepare(AFFINE)(*args, **kwargs)" in str(caught.value)


def test_a_named_size_has_one_value_in_a_call(prepare):
    run = prepare("x: f32[2 * n]; y: f32[n]; return concat(x, y, axis=0)")
    assert run(sample(6), sample(3)).shape == (9,)
    with pytest.raises(tw.ShapeError, match=r"'x' is f32\[n \* 2\] where n is 3, but .* \[5\]"):
        run(sample(5), sample(3))
    with pytest.raises(tw.ShapeError, match="no input has the size 'n' as an axis"):
        prepare("x: f32[2 * n]; return exp(x)")(sample(4))


@pytest.mark.parametrize(
    ("result", "least"),
    [
        ("narrow(x, axis=0, start=1, length=3)", 4),
        ("narrow(narrow(x, axis=0, start=1, length=3), axis=0, start=0, length=1)", 4),
        ("reduce_max(x)", 1),
        ("argmax(x, axes=0)", 1),
        ("iota(size=n - 2)", 2),
    ],
)
def test_what_an_op_needs_of_a_named_size_is_checked_at_each_call(prepare, result, least):
    run = prepare(f"x: f32[n]; return {result}")
    assert isinstance(run(sample(least)), torch.Tensor)
    with pytest.raises(tw.ShapeError, match=f">= 0, but n is {least - 1}"):
        run(sample(least - 1))


def test_an_unused_op_asks_nothing_of_a_named_size(prepare):
    assert prepare("x: f32[n]; unused = reduce_max(x); return exp(x)")(sample(0)).shape == (0,)


def test_what_a_composite_needs_of_a_named_size_is_checked_too(prepare):
    tw.composite("test.of_two_or_more", requires=lambda x: [x.shape[0] - 2])(lambda x: x + 1)
    with pytest.raises(tw.ShapeError, match=r"test\.of_two_or_more needs n - 2 >= 0, but n is 1"):
        prepare("x: f32[n]; return test.of_two_or_more(x)")(sample(1))


def counter():
    b = tw.NetBuilder()
    count = b.parameter(torch.zeros(2, dtype=torch.int16, device=DEVICE), "count")
    b.set_parameter(count + 1, "count")
    return b.build([count, b.get_parameter("count")])


def test_a_set_parameter_is_what_the_next_run_reads(prepare):
    program = counter()
    run = prepare(program)
    for step in range(3):
        old, new = run()
        assert (old.tolist(), new.tolist()) == ([step] * 2, [step + 1] * 2)
        old.fill_(-1), new.fill_(-1)
    assert program.parameters["count"].dtype == torch.int16
    program.parameters["count"] = torch.tensor([10, 20], dtype=torch.int16, device=DEVICE)
    assert run()[1].tolist() == [11, 21]


def test_two_parameters_can_swap(prepare):
    b = tw.NetBuilder()
    first, second = (b.parameter(torch.full((2,), k, device=DEVICE), f"p{k}") for k in (0, 1))
    b.set_parameter(second, "p0"), b.set_parameter(first, "p1")
    program = b.build([])
    prepare(program)()
    assert {name: x.tolist() for name, x in program.parameters.items()} == {
        "p0": [1, 1],
        "p1": [0, 0],
    }


def test_a_parameter_that_is_missing_or_misshapen_is_named(prepare):
    program = tw.parse(str(counter()))
    with pytest.raises(tw.TriweldError, match="the parameter 'count' has no value"):
        prepare(program)()
    program.parameters["count"] = torch.zeros(3, dtype=torch.int16)
    with pytest.raises(tw.ShapeError, match=r"parameter 'count' is i16\[2\]"):
        prepare(program)()


@pytest.fixture
def doublings():
    """Defines the op `test.doubled`, and lists its runs."""
    runs = []
    tw.Op("test.doubled", infer=lambda x: x.type, reference=lambda x: runs.append(x) or 2 * x)
    return runs


WITH_CONSTANT = "x: f32[n, 3]; w: const[f32[3]]; d = test.doubled(w); return add(x, d), d, w"


def test_work_on_a_constant_input_runs_once_for_each_value(doublings):
    run, w = tw.compile(tw.parse(WITH_CONSTANT)), sample(3)
    for x, given in ((sample(2, 3), [w]), (sample(40, 3), []), (sample(2, 3), [w])):
        assert_same(run(x, *given), (x + 2 * w, 2 * w, w))
    assert len(doublings) == 1
    run.bind(w=-w)
    for _ in range(2):
        assert_same(run(x), (x - 2 * w, -2 * w, -w))
    assert len(doublings) == 2


def test_work_on_a_constant_input_is_not_kept_from_tf32_for_full_precision(doublings):
    run, x, w = tw.compile(tw.parse(WITH_CONSTANT)), sample(2, 3), sample(3)
    try:
        torch.set_float32_matmul_precision("high")
        run(x, w)
    finally:
        torch.set_float32_matmul_precision("highest")
    for _ in range(2):
        run(x, w)
    assert len(doublings) == 2


@pytest.mark.parametrize("is_bound_first", [False, True])
def test_a_constant_input_is_copied_in_and_cached_values_are_copied_out(doublings, is_bound_first):
    run, x, w = tw.compile(tw.parse(WITH_CONSTANT)), sample(2, 3), sample(3)
    want = x + 2 * w, 2 * w, w.clone()
    if is_bound_first:
        run.bind(w=w)
    for output in (*run(x, w), w):
        output.zero_()
    assert_same(run(x), want)


def updated_by_a_fused_optimizer(w):
    w.grad = torch.ones_like(w)
    torch.optim.SGD([w], lr=1, fused=True).step()


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: sample(3), lambda w: w.add_(1)),
        (lambda: sample(3), lambda w: w[1:].add_(1)),
        (lambda: sample(3), lambda w: w.data.add_(1)),
        (lambda: sample(3), lambda w: setattr(w, "data", w + 1)),
        (
            lambda: sample(3),
            lambda w: tw.compile(tw.parse("w: f32[3]; write(w, exp(w)); return []"))(w),
        ),
        (lambda: torch.zeros(3), lambda w: w.numpy().fill(2)),
        (lambda: np.zeros(3, np.float32), lambda w: w.fill(-0.0)),
        (lambda: sample(3, grad=True), updated_by_a_fused_optimizer),
        (torch.inference_mode()(lambda: sample(3)), torch.inference_mode()(lambda w: w.add_(1))),
    ],
)
def test_a_constant_input_that_has_changed_is_used(make, change):
    run, w = tw.compile(tw.parse("w: const[f32[3]]; return reciprocal(w)")), make()
    run(w), run(w)
    change(w)
    want = torch.as_tensor(w).detach().reciprocal()
    assert_same([torch.as_tensor(y).detach() for y in (run(w), run())], [want, want])


def test_work_on_a_constant_input_is_repeated_only_for_other_bits(doublings):
    run, x, w = tw.compile(tw.parse(WITH_CONSTANT)), sample(2, 3), sample(3)
    w[0] = torch.nan
    for given, count in ((w, 1), (w.clone(), 1), (w + 1, 2), (w + 1, 2), (w, 3)):
        assert_same(run(x, given)[1], 2 * given)
        assert len(doublings) == count


def test_a_scatter_leaves_the_cached_value_that_it_starts_from():
    text = "w: const[f32[4]]; i: i64[1]; u: f32[1]; return scatter(exp(w), i, u, add=True)"
    program = tw.parse(text)
    run, inputs = tw.compile(program), (sample(4), torch.tensor([2], device=DEVICE), sample(1))
    for _ in range(2):
        assert_same(run(*inputs), tw.evaluate(program, *inputs))


def test_a_constant_input_changes_its_size_only_through_bind():
    run = tw.compile(tw.parse("x: f32[n]; w: const[f32[n]]; return add(x, cumsum(w, axis=0))"))
    run(sample(3), sample(3))
    x, w = sample(5), sample(5)
    with pytest.raises(tw.TriweldError, match=r"(?s)had the shape \[3\].*bind"):
        run(x, w)
    run.bind(w=w)
    assert_same(run(x), x + w.cumsum(0))


def test_a_bind_that_is_refused_changes_nothing(doublings):
    run, x, w = tw.compile(tw.parse(WITH_CONSTANT)), sample(2, 3), sample(3)
    with pytest.raises(tw.TriweldError, match="no value was given for the input 'w'"):
        run(x)
    run.bind(w=w)
    with pytest.raises(tw.TriweldError, match="unknown constant input 'x'; known: w"):
        run.bind(x=x)
    with pytest.raises(tw.ShapeError, match=r"'w' is f32\[3\]"):
        run.bind(w=sample(4))
    assert_same(run(x)[2], w)


def storage(tensor):
    return tensor.untyped_storage().data_ptr()


def test_outputs_that_are_equal_do_not_share_storage(prepare):
    run = prepare("""
        x: f32[2, 3]
        first, places = sort(x)
        again, same_places = sort(x)
        c = constant(value=tensor(f32[1], [1.0]))
        return exp(x), exp(x), x, identity(x), multiply(x, 1), first, again, c, identity(c)
    """)
    x = sample(2, 3)
    for one, other in itertools.combinations([x, *run(x), *run(x)], 2):
        assert storage(one) != storage(other)


def test_an_output_that_is_a_view_is_a_view_as_in_eager(prepare):
    run = prepare("""
        x: f32[2, 3]
        y = exp(x)
        return y, transpose(y, order=(1, 0)), narrow(x, axis=1, start=1, length=2)
    """)
    x = sample(2, 3)
    y, transposed, sliced = run(x)
    assert_same((y, transposed, sliced), (x.exp(), x.exp().T, x[:, 1:]))
    assert (storage(transposed), transposed.stride()) == (storage(y), (1, 3))
    assert storage(sliced) == storage(x)


def test_a_view_of_a_constant_input_is_not_a_view_of_the_kept_copy():
    run, w = tw.compile(tw.parse("w: const[f32[4]]; return reshape(w, shape=(2, 2))")), sample(4)
    run(w).zero_()
    assert_same(run(), w.view(2, 2))


def test_without_fusion_each_computing_op_is_a_kernel():
    program = tw.parse("x: f32[8, 8]; return reduce_sum(exp(add(matmul(x, x), 1)), axes=1)")
    assert [len(kernel.ops) for kernel in tw.explain(program, fuse=False).kernels] == [1] * 4
    assert tw.explain(program).launches < 4
    x = sample(8, 8) / 4
    assert_same(tw.compile(program, fuse=False)(x), tw.evaluate(program, x))


def test_level_0_runs_only_the_passes_that_compiling_needs():
    program = tw.parse("x: f32[4]; return add(relu(x), relu(negative(negative(x))))")
    assert "cse" not in [record.name for record in tw.explain(program, level=0).passes]
    x = sample(4)
    assert_same(tw.compile(program, level=0)(x), 2 * x.relu())


def test_a_fallback_can_be_made_an_error(doublings):
    with pytest.raises(tw.TriweldError, match=r"no kernel for test\.doubled"):
        tw.compile(tw.parse(WITH_CONSTANT), fallback="error")


def test_the_device_option_places_a_program_with_no_inputs():
    got = tw.compile(tw.parse("return iota(size=3)"), device=DEVICE)()
    assert_same(got, torch.arange(3, device=DEVICE))


def test_debug_prints_each_pass_with_its_rules(capsys):
    program = tw.parse("x: f32[4]; return exp(negative(negative(x)))")
    tw.compile(program)(sample(4))
    assert "# after" not in capsys.readouterr().err
    tw.compile(program, debug=True)(sample(4))
    printed = capsys.readouterr().err
    for part in ("# after simplify: 4 -> 2 ops", "rules: cancel_negations", "with kernel("):
        assert part in printed
    assert printed.count("# after cluster") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fuze": False}, "did you mean 'fuse'"),
        ({"fuse": "no"}, "unknown value for fuse: 'no'"),
        ({"fallback": "raise"}, "known: allow, error"),
        ({"level": 4}, "unknown value for level: 4"),
        ({"passes": ["cse", "nothing"]}, "unknown pass 'nothing'"),
        ({"passes": None}, "expected a pass or its name, not None"),
        ({"target": "sm_1"}, "unknown target 'sm_1'"),
        ({"device": "gpu"}, "a device is named like"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(tw.TriweldError, match=message):
        tw.compile(tw.parse(AFFINE), **options)


@pytest.mark.parametrize("subject", [AFFINE, tw.NetBuilder(), torch.nn.ReLU()], ids=type)
def test_only_a_program_compiles(subject):
    with pytest.raises(tw.TriweldError, match=r"(?s)expected a Program.*builder\.build"):
        tw.compile(subject)
