import math

import pytest
import torch

import triweld as tw
from tests.helpers import DEVICE, FLOATS, INTEGERS, sample
from triweld.graph.types import DTYPE_NAMES
from triweld.tools.check.comparison import Tolerance
from triweld.tools.check.sampling import complete_inputs

LAYERS = """
def layers(x: f32[n, 8], w: f32[8, 8], bias: const[f32[8]]):
    hidden = tanh(add(matmul(x, w), exp(bias)))
    flat = reshape(cos(matmul(hidden, w)), shape=(-1,))
    return hidden, divide(softmax(flat, axis=0), size(n))
"""


@pytest.fixture
def program():
    return tw.parse(LAYERS)


def drawn(text, seed=0, **sizes):
    return complete_inputs(tw.parse(text), {}, sizes, seed, "cpu")[0]


def test_a_program_agrees_on_drawn_given_or_partly_given_inputs(program, capsys):
    x, w, bias = sample(3, 8), sample(8, 8), sample(8)
    for checker in (
        tw.SubGraphChecker(program),
        tw.SubGraphChecker(program, sizes={"n": 1}, seed=3),
        tw.SubGraphChecker(program, x, w, bias),
        tw.SubGraphChecker(program, x=x.cpu().numpy()),
    ):
        result = checker.check_result()
        assert result and str(result) == "agrees with eager"
    assert capsys.readouterr().out == ""


def test_each_op_and_each_group_can_be_checked_alone(program):
    for node in (*program, *tw.PassManager(["cluster"]).run(program)):
        assert tw.SubGraphChecker(node).check_result(), node


def test_the_free_values_of_a_subset_become_its_inputs(program):
    chosen = [node for node in program if node.op.name in ("tanh", "softmax", "divide")]
    part = program.subprogram(chosen)
    assert [str(x.type) for x in part.inputs] == ["f32[n, 8]", "f32[n * 8]"]
    assert len(part.outputs) == 2
    assert tw.SubGraphChecker(program, ops=chosen).check_result()
    # Here `n` is no input's axis.
    assert tw.SubGraphChecker(program, ops=chosen[1:], sizes={"n": 2}).check_result()


def test_a_check_changes_no_parameter_input_or_generator():
    text = """
        x: f32[4]
        noise = random(seed(), shape=(4,), stream=0)
        set_parameter(add(get_parameter(name='p', shape=(4,), dtype=f32), noise), name='p')
        y = exp(x)
        written = write(x, add(x, 1))
        return y
    """
    program = tw.parse(text, {"p": torch.zeros(4, device=DEVICE)})
    x, state = torch.zeros(4, device=DEVICE), torch.get_rng_state()
    assert tw.SubGraphChecker(program, x).check_result()
    assert not program.parameters["p"].any() and not x.any()
    assert torch.get_rng_state().equal(state)


def second_program_result(first, second, *inputs, **tolerances):
    programs = (tw.parse(f"x: f32[2, 3]; {text}") for text in (first, second))
    return tw.SubGraphChecker(*programs, *inputs).check_result(**tolerances)


def test_a_failure_gives_the_output_the_position_and_both_values(capsys):
    x = torch.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, -6.0]], device=DEVICE)
    result = second_program_result("return exp(x), x", "return exp(x), abs(x)", x)
    assert not result
    assert result.difference == (
        "output 1: at [1, 2] got 6.0, but eager gives -6.0 (1 of 6 elements differ)"
    )
    assert result.culprit.startswith("the second program")
    assert capsys.readouterr().out == f"{result}\n"


@pytest.mark.parametrize(
    ("first", "second", "difference"),
    [
        ("return x", "return cast(x, dtype=f64)", "got torch.float64 [2, 3]"),
        ("return x", "return reshape(x, shape=(1, 2, 3))", "got torch.float32 [1, 2, 3]"),
        ("return x", "return x, x", "'output 1'"),
        ("return x", "return multiply(x, nan)", "got nan"),
        ("return multiply(x, nan)", "return x", "eager gives nan"),
        ("return add(x, inf)", "return add(x, -inf)", "got -inf, but eager gives inf"),
        (
            "set_parameter(x, name='p'); return ()",
            "set_parameter(abs(x), name='p'); return ()",
            "parameter 'p': at",
        ),
    ],
)
def test_every_kind_of_difference_fails(first, second, difference):
    assert difference in second_program_result(first, second).difference


def test_nans_and_infinities_in_the_same_places_agree():
    assert tw.SubGraphChecker(tw.parse("x: f32[16]; return log(x), divide(x, 0)")).check_result()


def test_tolerances_can_be_given():
    sides = "return x", "return add(x, 0.001)", torch.ones(2, 3, device=DEVICE)
    assert not second_program_result(*sides)
    assert second_program_result(*sides, atol=2e-3, rtol=0)
    assert second_program_result(*sides, atol=0, rtol=2e-3)
    assert not second_program_result(*sides, atol=4e-4, rtol=4e-4)


def test_the_default_tolerance_follows_the_size_of_the_results_that_are_not_zero():
    want = torch.tensor([0.0, 0.0, 0.0, 0.0, 100.0, 200.0])
    assert Tolerance().first_difference({"y": want + 1e-4}, {"y": want}) is None
    assert Tolerance().first_difference({"y": want + 1e-1}, {"y": want})


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, torch.bool], ids=str)
def test_every_dtype_is_drawn_and_compared(dtype):
    inputs = "x: {0}[5, 7]; y: {0}[7]; ".format(DTYPE_NAMES[dtype])
    right = tw.parse(inputs + "return add(multiply(x, y), x)")
    wrong = tw.parse(inputs + "return add(multiply(x, y), y)")
    assert tw.SubGraphChecker(right).check_result()
    assert not tw.SubGraphChecker(right, wrong).check_result()


def test_integers_have_to_be_equal_however_large():
    first, second = (tw.parse(f"x: i64[4]; return add(x, {k})") for k in (0, 1))
    assert not tw.SubGraphChecker(first, second).check_result(rtol=1.0)


def test_inputs_are_drawn_over_their_range_by_seed():
    text = "x: f32[n]; i: i8[n]; b: bool[n]; return x"
    x, i, b = drawn(text, n=4000)
    assert -0.2 <= x.min() < -0.19 and 0.19 < x.max() <= 0.2
    assert (i.min(), i.max()) == (-128, 127) and 0.4 < b.float().mean() < 0.6
    assert drawn(text, n=4000)[0].equal(x) and not drawn(text, seed=1, n=4000)[0].equal(x)


@pytest.mark.parametrize(
    ("result", "limit"),
    [
        ("lookup_table(x, i)", 5),
        ("gather(x, reshape(i, shape=(4, 50)), axis=1)", 7),
        ("one_hot(cast(i, dtype=i64), depth=3)", 3),
        ("lookup_table(x, i), one_hot(i, depth=4)", 4),
        ("put(x, cast(i, dtype=f32), i, i, add=True)", 5),
    ],
)
def test_drawn_indices_cover_their_axis_and_stay_in_it(result, limit):
    text = f"i: i32[200]; x: f32[5, 7]; return {result}"
    for stage in (text, str(tw.PassManager(["cluster"]).run(tw.parse(text)))):
        assert drawn(stage)[0].unique().tolist() == list(range(limit))
    assert tw.SubGraphChecker(tw.parse(text)).check_result()


def test_a_scatter_is_given_no_place_twice():
    text = "i: i64[3, 6]; x: f32[3, 6]; u: f32[3, 6]; return scatter(x, i, u, axis=1)"
    assert drawn(text)[0].sort().values.tolist() == [list(range(6))] * 3
    assert tw.SubGraphChecker(tw.parse(text)).check_result()


def test_a_drawn_divisor_is_never_zero():
    text = "x: u8[2000]; y: u8[2000]; return floor_divide(x, y), remainder(x, y)"
    assert [bool(x.all()) for x in drawn(text)] == [False, True]


def network():
    layers = torch.nn.Linear(8, 6), torch.nn.BatchNorm1d(6), torch.nn.Tanh()
    return torch.nn.Sequential(*layers).to(DEVICE)


def layers_in_torch(x, w):
    return torch.cos(torch.tanh(x @ w) @ w)


def test_a_function_is_checked_with_what_it_writes():
    def step(x, *, total):
        total.add_(x.sum(0))
        return {"doubled": 2 * x, "rows": x.shape[0], "nothing": None}

    total = torch.zeros(8, device=DEVICE)
    assert tw.SubGraphChecker(step, sample(4, 8), total=total).check_result()
    assert not total.any()


def test_a_module_is_checked_with_its_gradients_and_left_as_it_was():
    module = network()
    assert tw.SubGraphChecker(module, sample(16, 8, grad=True), train=True).check_result()
    assert module[1].num_batches_tracked == 0 and module[0].weight.grad is None


@pytest.fixture
def broken_pass():
    rules = tw.RuleSet("test_broken")

    @rules.rule(tw.Pattern("tanh", tw.Capture("x")))
    def tanh_is_sin(x):
        return tw.ops.sin(x)

    return rules


def test_a_broken_pass_is_named_with_its_rule(program, broken_pass):
    options = {"passes": ["cse", broken_pass, "dce"]}
    inputs = sample(4, 8), sample(8, 8)
    for checker in (
        tw.SubGraphChecker(program, options=options),
        tw.SubGraphChecker(layers_in_torch, *inputs, options=options),
    ):
        result = checker.check_result()
        assert not result
        assert result.culprit.startswith("the pass 'test_broken' (rules fired: tanh_is_sin)")


def test_a_composite_that_is_not_its_reference_is_blamed_on_decompose():
    tw.composite("test.cube", reference=lambda x: x**3)(lambda x: x * x)
    result = tw.SubGraphChecker(tw.parse("x: f32[8]; return test.cube(x)")).check_result()
    assert result.culprit.startswith("the pass 'decompose'")


@pytest.fixture
def broken_cosine(monkeypatch):
    monkeypatch.setattr(tw.ops.cos, "spellings", {"float": "libdevice.cosh({0})"})


def test_a_broken_kernel_is_named_with_its_ops(program, broken_cosine):
    inputs = sample(4, 8), sample(8, 8)
    for subject, given in ((program, ()), (layers_in_torch, inputs)):
        result = tw.SubGraphChecker(subject, *given).check_result()
        (kernel,) = (k for k in tw.explain(subject, *given).kernels if "cos" in k.ops)
        assert not result
        assert result.culprit.startswith(f"the kernel {kernel.name!r}")
        assert "= cos(" in result.culprit and "= tanh(" not in result.culprit


def test_a_broken_kernel_is_found_in_the_work_that_runs_once(broken_cosine):
    program = tw.parse("x: f32[8]; w: const[f32[8]]; return add(x, cos(w))")
    (kernel,) = tw.explain(program).setup
    culprit = tw.SubGraphChecker(program).check_result().culprit
    assert culprit.startswith(f"the kernel {kernel.name!r}") and "= add(" not in culprit


def test_a_kernel_that_is_broken_only_in_the_backward_is_found_with_train(broken_cosine):
    x = sample(8, grad=True)
    assert tw.SubGraphChecker(torch.sin, x).check_result()
    result = tw.SubGraphChecker(torch.sin, x, train=True).check_result()
    assert result.difference.startswith("gradient of input 0")
    assert result.culprit.startswith("the kernel 'cos")


def test_the_speed_check_warms_up_and_times_both_sides():
    calls = []
    tw.Op("test.noted", infer=lambda x: x.type, reference=lambda x: calls.append(x) or x + 1)
    checkers = [
        tw.SubGraphChecker(tw.parse("x: f32[4]; return exp(test.noted(x))")),
        tw.SubGraphChecker(torch.exp, sample(4)),
    ]
    for speed in (checker.check_speed(repeats=3) for checker in checkers):
        assert 0 < speed.eager < math.inf and 0 < speed.compiled < math.inf
    assert len(calls) == 2 * (2 + 3)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda p: tw.SubGraphChecker(LAYERS), "a function or a module, not str"),
        (lambda p: tw.SubGraphChecker(p, y=sample(8)), "unknown input 'y'"),
        (lambda p: tw.SubGraphChecker(p, w=sample(8, 7)), r"'w' is f32\[8, 8\]"),
        (lambda p: tw.SubGraphChecker(p, sizes={"m": 2}), "unknown size 'm'"),
        (lambda p: tw.SubGraphChecker(p, sizes={"n": -2}), "negative size"),
        (lambda p: tw.SubGraphChecker(p, ops=[]), "none of the ops"),
        (lambda p: tw.SubGraphChecker(p, ops=tw.parse(LAYERS)), "not in the program"),
        (lambda p: tw.SubGraphChecker(p, tw.parse("return ()")), "take different inputs"),
        (lambda p: tw.SubGraphChecker(p, train=True), "builder.grad"),
        (lambda p: tw.SubGraphChecker(torch.exp, ops=p), "are for a program"),
        (lambda p: tw.SubGraphChecker(p, rtol=-1), "rtol is a number"),
        (lambda p: tw.SubGraphChecker(p).check_speed(0), "repeats is a positive integer"),
    ],
)
def test_misuse_is_explained(program, misuse, message):
    with pytest.raises(tw.TriweldError, match=message):
        misuse(program)
