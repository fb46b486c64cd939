"""The text form: it reads back at every stage, and bad text gets a place and a cause."""

import ast

import pytest
import torch
import torch.nn.functional as F

import triweld as tw
from tests.helpers import DEVICE, assert_round_trips, assert_same, sample
from triweld.graph.eager.evaluate import concrete


def training_step():
    b = tw.NetBuilder("step")
    x = b.create_input("float32", ("batch", 8), "x")
    scale = b.create_input("float32", (6,), "scale", const=True)
    w = b.parameter(sample(8, 6), "w")
    y = b.log_softmax(b.layer_norm(b.gelu(x @ w), b.exp(scale)))
    b.set_parameter(w - 0.1 * b.grad(y[:, 1], w), "w")
    return b.build(y)


def lookups():
    b = tw.NetBuilder("lookups")
    x = b.create_input("float32", ("n", 4), "x")
    ids = b.constant([2, 0, 2])
    rows = b.gather(x, ids)
    zeros = b.fill_constant((3, 4), 0.0)
    return b.build([b.scatter_add(zeros, rows, ids), *b.top_k(x, 2), b.argmax(b.cumsum(x, 0), 1)])


def views_and_numbers():
    b = tw.NetBuilder("views")
    x = b.create_input("float16", ("n", 6), "x")
    n = x.shape[0]
    halves = b.concat([x[1::2], b.flip(x, 0)[: n // 2]], 0)
    special = b.constant([[float("nan"), float("-inf"), -0.0]], dtype="bfloat16")
    scaled = b.reshape(b.clip(x, -float("inf"), 0.5) / n, (-1,))
    return b.build([halves, scaled, b.dropout(x, 0.25), special, b.arange(n) > 1, x.T])


def convolution():
    b = tw.NetBuilder("convolution")
    x, w = b.create_input("float32", (1, 2, 6, 6)), b.create_input("float32", (3, 2, 3, 3))
    y = b.pool2d(b.relu(b.conv2d(x, w, paddings=1)), "max", 2)
    return b.build([y, *b.grad(y, [x, w])])


PROGRAMS = [training_step, lookups, views_and_numbers, convolution]


def inputs_for(program):
    sizes = dict.fromkeys(program.symbols, 5)
    return [sample(*concrete(x.shape, sizes), dtype=x.dtype) for x in program.inputs]


def outcome(program, inputs, compiled=False):
    """The outputs and the parameters after a run."""
    own = program.to(DEVICE)
    torch.manual_seed(1)
    results = tw.compile(own)(*inputs) if compiled else tw.evaluate(own, *inputs)
    return [results, list(own.parameters.values())]


@pytest.mark.parametrize("build", PROGRAMS)
def test_every_stage_of_a_program_reads_back(build):
    records = tw.explain(build()).passes
    assert "with kernel(" in str(records[-1].after)
    for program in (build(), *(record.after for record in records)):
        assert_round_trips(program)


@pytest.mark.parametrize("build", PROGRAMS)
@pytest.mark.parametrize("passes", [[], ["fuse_gemm_epilogues"], ["cluster"]], ids=str)
def test_what_is_read_back_gives_the_same_values(build, passes):
    program = build()
    parsed = tw.parse(str(tw.PassManager(passes).run(program)), program.parameters)
    inputs = inputs_for(program)
    want = outcome(program, inputs)
    assert_same(outcome(parsed, inputs), want)
    assert_same(outcome(parsed, inputs, compiled=True), want)


def test_a_grouped_scatter_starts_afresh_in_each_run():
    run = tw.compile(tw.PassManager(["cluster"]).run(lookups()))
    x = sample(5, 4)
    for _ in range(2):
        assert_same(run(x), tw.evaluate(lookups(), x))


def torch_function(x, w, total):
    y = F.conv2d(x * 2, w, padding=1).relu()
    attended = F.scaled_dot_product_attention(y, y, y)
    total.add_(y.detach().sum((0, 2, 3)))
    dropped = F.dropout(attended.transpose(1, 2), 0.5)
    return dropped.flatten(1)[:, ::2], y.detach().sort().indices, y.permute(0, 2, 3, 1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_every_stage_of_a_torch_function_reads_back(dynamic):
    inputs = sample(2, 3, 8, 8, grad=True), sample(4, 3, 3, 3, grad=True), sample(4)
    records = tw.explain(torch_function, *inputs, train=True, dynamic=dynamic).passes
    texts = {str(program) for record in records for program in (record.before, record.after)}
    for spelling in ("library_call", "alias(", "write(", "random(", "with kernel("):
        assert any(spelling in text for text in texts), spelling
    for text in texts:
        assert str(tw.parse(text)) == text


def test_an_op_that_is_both_in_a_group_and_outside_it_reads_back():
    text = "x: f32[4, 4]; i = iota(size=4); return add(matmul(x, x), i), multiply(x, i)"
    fused = tw.PassManager(["fuse_gemm_epilogues"]).run(tw.parse(text))
    assert str(fused).count("iota") == 2
    assert_round_trips(fused)


def test_the_printed_form_is_typed_and_leaves_out_defaults():
    program = tw.parse("""
        # Comments, nested calls and a missing header are all fine.
        x: f16[n, 4]; k: const[i64[()]]; s: number[f64[()]]
        values, places = sort(multiply(x, s), axis=0, descending=False)
        return (add(places, size(n // 2)),)
    """)
    assert str(program) == (
        "def program(x: f16[n, 4], k: const[i64[()]], s: number[f64[()]]):\n"
        "    t0: f16[n, 4] = multiply(x, s)\n"
        "    t1, t2 = sort(t0, axis=0)  # f16[n, 4], i64[n, 4]\n"
        "    t3: i64[n, 4] = add(t2, size(n // 2))\n"
        "    return (t3,)\n"
    )


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("    ", "\t"),
        lambda text: text.replace("\n    t1", "\n\tt1"),
        lambda text: text.replace("\n", "  \n\n").rstrip(),
        lambda text: "\n" + "".join(f"  {line}" for line in text.splitlines(keepends=True)),
    ],
)
def test_how_an_editor_saves_the_text_makes_no_difference(respell):
    text = str(tw.PassManager(["cluster"]).run(training_step()))
    assert str(tw.parse(respell(text))) == text


ODD_NAMES = [
    *("two words", "class", "None", 'it\'s "so"', "a\nraise SystemExit", "back\\", "größe", "ﬁ"),
    *("\u2028\x00", "1st", "f32", "nan", "t0", "size", "min", "tl", "torch", "device", "self"),
]


@pytest.mark.parametrize("name", ODD_NAMES, ids=ascii)
def test_an_odd_name_stays_text(name):
    b = tw.NetBuilder(name)
    x = b.create_input("float32", (name, f"{name}!"), name)
    twin = b.create_input("float32", (name, 1), f"{name}?")
    scale = b.parameter(sample(1), f"{name}#")
    program = b.build([b.reduce_sum(x * scale + twin, 1) / x.shape[0], *b.top_k(x[::2], 1)])

    parsed = tw.parse(str(program), program.parameters)
    assert str(parsed) == str(program)
    assert (parsed.name, parsed.symbols) == (name, {name, f"{name}!"})
    inputs = {name: sample(3, 5), f"{name}?": sample(3, 1)}
    assert_same(tw.compile(parsed)(**inputs), tw.evaluate(program, **inputs))
    generated = ast.walk(ast.parse(tw.explain(parsed).source))
    assert not any(isinstance(syntax, ast.Raise) for syntax in generated)


def test_a_size_that_no_input_has_is_quoted():
    program = tw.parse("return iota(size=size('n') + 1)")
    assert "i64[size('n') + 1] = iota(size=size('n') + 1)" in str(program)
    assert_round_trips(program)


@pytest.mark.parametrize(
    ("body", "place", "cause"),
    [
        ("y = exp(x\nreturn y", "2, column 8", "was never closed"),
        ("y = exq(x)\nreturn y", "2, column 5", "unknown op 'exq'"),
        ("y = exp(z)\nreturn y", "2, column 9", "z is not defined"),
        ("y = exp(z)\nz = exp(x)\nreturn y", "2, column 9", "z is not defined yet"),
        ("y = exp(y)\nreturn y", "2, column 9", "a cycle: y needs y"),
        ("a = exp(b)\nb = sin(a)\nreturn b", "2, column 9", "a cycle: "),
        ("y = exp(x)\ny = sin(x)\nreturn y", "3, column 1", "the name y is already taken"),
        ("x: f32[3]\nreturn x", "2, column 1", "the name x is already taken"),
        ("y: named[f32[3], 'x']\nreturn y", "2, column 1", "two inputs are named 'x'"),
        ("y: f32\nreturn y", "2, column 1", "needs a type such as f32[2, 3]"),
        ("y: f31[2]\nreturn y", "2, column 1", "'f31' is not a supported dtype"),
        ("y: f32[-1]\nreturn y", "2, column 1", "negative size"),
        ("y: f32[2.5]\nreturn y", "2, column 1", "a size is an integer or a name"),
        ("y: number[f32[2]]\nreturn x", "2, column 1", "a number has no axes"),
        ("y: f16[2, 2] = exp(x)\nreturn y", "2, column 1", "this is f32[2, 2], not f16[2, 2]"),
        ("y = sort(x)\nreturn y", "2, column 1", "sort needs 2 name(s)"),
        ("return exp(sort(x))", "2, column 12", "sort has 2 results"),
        ("return add(x)", "2, column 8", "add takes 2 operands, not 1"),
        ("return reshape(x, shape=(3,))", "2, column 8", "4 elements would become 3"),
        ("return cumsum(x, axes=0)", "2, column 8", "cumsum: "),
        ("return cumsum(x, axis=0, axis=1)", "2, column 26", "give each attribute once"),
        ("return matmul(x, x, transpose_x=false)", "2, column 33", "did you mean 'False'"),
        ("return gelu(x, approximate=tanh)", "2, column 28", "text goes in quotes"),
        ("return cumsum(x, axis=open('f'))", "2, column 23", "expected a number, size, type"),
        ("return add(x, 'one')", "2, column 15", "expected a real number"),
        ("return x + x", "2, column 8", "write arithmetic as ops"),
        ("return 1.0", "2, column 8", "an output is a tensor"),
        ("import os\nreturn x", "2, column 1", "expected an input"),
        ("y = exp(x)", "2, column 1", "a program ends with `return`"),
        ("return x\nreturn x", "2, column 1", "`return` comes last"),
        ("with group:\n  y = exp(x)\nreturn y", "2, column 1", "a group ends with `yield`"),
        ("with group:\n  y: f32[2]\n  yield y\nreturn y", "3, column 3", "cannot declare an input"),
        ("with group:\n  yield x\nreturn x", "2, column 1", "yields names that it defines"),
        ("with group:\n y = exp(x)\n z = sin(y)\n yield z\nreturn y", "6, column 8", "a group"),
        ("größe = add(x, z)\nreturn größe", "2, column 16", "z is not defined"),
    ],
)
def test_bad_text_gets_a_line_a_column_and_a_cause(body, place, cause):
    with pytest.raises(tw.ParseError) as caught:
        tw.parse(f"x: f32[2, 2]\n{body}")
    assert str(caught.value).startswith(f"line {place}: ")
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no program"),
        (b"return ()", "takes text, not bytes"),
        ("return ()\x00", "null bytes"),
        ("def f(x): return x", "x needs a type"),
        ("def f(x: f32[2] = 0): return x", "just a name and a type"),
        ("def f(*, x: f32[2]): return x", "just a name and a type"),
        ("@jit\ndef f(x: f32[2]): return x", "the only decorator"),
        ("def f(): return ()\ndef g(): return ()", "line 2.*goes on after"),
        ("x: f32[2]; return " + "exp(" * 500 + "x" + ")" * 500, "too many nested"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_text_that_is_not_one_program_is_refused(text, cause):
    with pytest.raises(tw.ParseError, match=cause):
        tw.parse(text)


def test_an_error_points_into_the_text_as_it_was_indented():
    with pytest.raises(tw.ParseError) as caught:
        tw.parse("\n  hidden: f32[2]\n  return exp(hiden)\n")
    assert str(caught.value) == (
        "line 3, column 14: hiden is not defined\n"
        "      return exp(hiden)\n"
        "                 ^\n"
        "  hint: did you mean 'hidden'?"
    )


def chained_products(count):
    return tw.parse(f"""
        x: f32[4, 4]
        with group:
            y = {"matmul(" * count}x{", x)" * count}
            yield y
        return y
    """)


def test_a_group_of_two_chained_products_is_one_kernel_like_attention():
    program, x = chained_products(2), sample(4, 4)
    assert [step.kind for step in tw.explain(program).steps] == ["attention"]
    assert_same(tw.compile(program)(x), x @ x @ x)


def test_a_group_that_cannot_be_one_kernel_evaluates_but_does_not_compile():
    program, x = chained_products(3), sample(4, 4)
    assert_same(tw.evaluate(program, x), x @ x @ x @ x)
    with pytest.raises(tw.TriweldError, match="this group cannot be one kernel"):
        tw.compile(program)(x)


def test_nothing_may_read_after_a_write():
    with pytest.raises(tw.ParseError, match="exp follows a write"):
        tw.parse("x: f32[2]; y: f32[2]; done = write(x, y); return exp(x)")
