"""The builder around its ops: inputs, parameters, outputs, and the spellings that people use."""

import itertools

import numpy as np
import pytest
import torch

import triweld as tw
from tests.helpers import DEVICE, assert_same, sample

SAME_PROGRAM = """
    b.reshape(x, (6, 4))        | b.reshape(x, np.array([6, 4])) | b.reshape(x, [np.int32(6), -1])
    b.reshape(x, (24,))         | b.reshape(x, -1) | b.reshape(x, torch.Size([24]))
    b.transpose(x, (1, 0))      | x.T | b.transpose(x, np.array([-1, 0])) | b.transpose(x, axis=[1, 0])
    b.reduce_sum(x, 1)          | b.reduce_sum(x, [np.int64(-1)]) | b.reduce_sum(x, np.array([1]), 0)
    b.reduce_sum(x)             | b.reduce_sum(x, []) | b.reduce_sum(x, range(2)) | b.reduce_sum(x, (1, 0))
    b.softmax(x)                | b.softmax(x, [-1]) | b.softmax(x, np.int8(1))
    b.expand_dims(x, (0, 1))    | x[None, None] | b.expand_dims(x, np.arange(2))
    b.reshape(x[:1], (6,))      | b.squeeze(x[:1]) | b.squeeze(x[:1], []) | x[np.int64(0)] | x[-4]
    x[1:3]                      | b.slice(x, 0, 1, 3) | b.slice(x, *map(np.array, ([0], [1], [3], [1])))
    b.pad(x, [1, 2, 0, 0])      | b.pad(x, ((1, 2), (0, 0))) | b.pad(x, np.array([[1, 2], [0, 0]]))
    b.split(x, 2)               | b.split(x, np.int64(2), axis=-2)
    b.split(x, [1, 3])          | b.split(x, (1, 3)) | b.split(x, np.array([1, 3]))
    b.concat([x, x], 1)         | b.concat((x, x), axis=-1)
    b.cast(x, "float16")        | b.cast(x, np.float16) | b.cast(x, np.dtype("f2")) | b.cast(x, tw.Float(16))
    b.cast(x, torch.int64)      | b.cast(x, int) | b.cast(x, "i64") | b.cast(x, "long") | b.cast(x, tw.Int(64))
    b.cast(x, tw.Bool())        | b.cast(x, bool) | b.cast(x, np.bool_)
    b.multiply(2.0, x)          | np.float32(2) * x | b.multiply(x=2.0, y=x) | b.multiply(2.0, x, axis=-1)
    b.equal(x, 1)               | x == 1 | 1 == x | x == np.int16(1)
    b.not_equal(x, x)           | x != x
    b.abs(x)                    | abs(x) | abs(+x)
    b.top_k(x, 2)               | b.top_k(x, np.int64(2), 1, True)
    b.scale(x, 2.0)             | b.scale(x, np.float32(2))
    b.fill_constant((2,), 1.0)  | b.fill_constant(np.array([2]), np.int8(1), "", "float32")
    b.conv2d(image, image, 2)   | b.conv2d(image, image, [2, 2], [0, 0], np.array([1, 1]), np.int64(1), "NCHW")
    b.pool2d(image, "max", 2)   | b.pool2d(image, "max", [2], (2, 2), [0, 0], 0, 1)
"""  # noqa: E501


@pytest.mark.parametrize("row", SAME_PROGRAM.strip().splitlines(), ids=lambda row: row[:32].strip())
def test_spellings_that_mean_the_same(row):
    def text(code):
        b = tw.NetBuilder()
        x, image = b.create_input("float32", (4, 6), "x"), b.create_input("f32", (1, 1, 4, 4), "i")
        scope = {"b": b, "x": x, "image": image, "np": np, "torch": torch, "tw": tw}
        return str(b.build(eval(code, scope)))

    first, *others = map(text, row.split("|"))
    assert others == [first] * len(others)


def test_variables_are_keys_by_identity():
    b = tw.NetBuilder()
    x, y = b.create_input("float32", (2,)), b.create_input("float32", (2,))
    assert {x: 1, y: 2}[y] == 2
    assert x not in (None, "text")
    assert len(b.build(x)) == 0


def test_variables_describe_themselves():
    b = tw.NetBuilder()
    x = b.create_input(np.float16, ["batch", np.int64(3)], "x")
    assert (x.dtype, x.ndim, x.shape[1], x.name) == (torch.float16, 2, 3, "x")
    assert (repr(x), repr(b.relu(x).T)) == ("x: f16[batch, 3]", "transpose: f16[3, batch]")


def test_inputs_without_names_get_free_ones():
    b = tw.NetBuilder()
    names = [b.create_input("float32", (), name).name for name in ("input_0", None, "")]
    assert names == ["input_0", "input_1", "input_2"]


def test_build_takes_a_variable_or_a_list():
    b = tw.NetBuilder()
    x = b.create_input("float32", (3,), "x")
    y, value = x + 1, sample(3)
    assert_same(tw.compile(b.build(y))(value), value + 1)
    assert_same(tw.compile(b.build([y]))(value), (value + 1,))
    assert_same(tw.compile(b.build((y, x, y)))(x=value), (value + 1, value, value + 1))


def test_build_defaults_to_the_variables_that_nothing_consumes():
    b = tw.NetBuilder()
    x = b.create_input("float32", (4,), "x")
    b.sort(x)
    b.argsort(x)
    b.split(x, 2)[0] * 2
    x = sample(4)
    assert_same(tw.compile(b.build())(x), [x.sort().values, x.argsort(), x[2:], x[:2] * 2])


def test_a_built_program_does_not_change_with_its_builder():
    b = tw.NetBuilder()
    x = b.create_input("float32", (3,), "x")
    program = b.build(b.exp(x))
    text = str(program)
    b.create_input("float32", (3,), "y") + b.parameter(torch.ones(3))
    assert (str(program), program.parameters) == (text, {})


@pytest.mark.parametrize("method", ["parameter", "constant"])
@pytest.mark.parametrize("convert", [torch.clone, lambda x: x.numpy().copy()[::-1][::-1]])
def test_data_is_copied(method, convert):
    b = tw.NetBuilder()
    original = torch.arange(6, dtype=torch.int16).reshape(2, 3).T
    data = convert(original)
    program = b.build(getattr(b, method)(data) * 2)
    data[0] = 100
    assert_same(tw.compile(program)(), original * 2)


def test_equal_constants_merge_whatever_their_strides():
    data = torch.zeros(3, 2)
    constants = [tw.ops.constant(value=data[:1, 0]), tw.ops.constant(value=torch.zeros(1))]
    data += 1
    assert len(tw.PassManager(["cse"]).run(tw.Program("constants", [], constants))) == 1


def test_views_and_reductions_take_a_number():
    outputs = [tw.ops.reduce_sum(1.5), tw.ops.broadcast_to(2.5, shape=(2,))]
    program = tw.Program("numbers", [], outputs)
    for results in (tw.evaluate(program), tw.compile(program)()):
        assert [y.tolist() for y in results] == [1.5, [2.5, 2.5]]


def test_a_parameter_is_read_as_it_was_last_set():
    b = tw.NetBuilder()
    before = b.parameter(torch.ones(2, device=DEVICE), "w")
    b.set_parameter(before * 3, "w")
    program = b.build([before + 0, b.get_parameter("w") + 0])
    run = tw.compile(program)
    assert [[y[0].item() for y in run()] for _ in range(2)] == [[1, 3], [3, 9]]
    assert program.parameters["w"].tolist() == [9, 9]


def test_sizes_are_named_or_taken_from_shapes():
    b = tw.NetBuilder()
    x = b.create_input("float32", ("batch", "time", 4), "x")
    batch, time, _ = x.shape
    outputs = [
        b.reshape(x, (batch * time, 4)),
        b.reshape(x, ("batch", -1)),
        b.fill_constant(("time", 2), 1.0),
        b.arange("time"),
        b.reduce_sum(x, 1) / time,
        x[:, time // 2],
    ]
    run = tw.compile(b.build(outputs))
    for shape in [(2, 3, 4), (1, 1, 4), (0, 5, 4)]:
        x, time = sample(*shape), shape[1]
        want = [x.flatten(0, 1), x.flatten(1), x.new_ones(time, 2), torch.arange(time).to(DEVICE)]
        assert_same(run(x), [*want, x.mean(1), x[:, time // 2]])


def test_apply_takes_any_op():
    @tw.composite("usage.sum_and_difference")
    def sum_and_difference(x, y, *, weight=1.0):
        return [x + y * weight, x - y * weight]

    b = tw.NetBuilder()
    x = b.create_input("float32", (3,), "x")
    outputs = [*b.apply(sum_and_difference, x, x * x, weight=2), b.apply(tw.ops.lgamma, x)]
    x = sample(3)
    assert_same(tw.compile(b.build(outputs))(x), [x + 2 * x * x, x - 2 * x * x, x.lgamma()])


def test_a_scatter_of_one_place_in_each_row_fuses():
    b = tw.NetBuilder()
    x, labels = b.create_input("float32", ("n", 9)), b.create_input("int64", ("n", 1))
    assert tw.explain(b.build(b.scatter(b.exp(x), labels, -1, 1, add=True) * 2)).launches == 1


def test_a_number_is_not_rounded_to_16_bits_before_it_is_added():
    b = tw.NetBuilder()
    x = b.create_input("float16", (2,), "x")
    program = b.build([x + 70000, 70000 - -x])
    x = torch.tensor([-65504, -torch.inf], dtype=torch.float16, device=DEVICE)
    for results in (tw.evaluate(program, x), tw.compile(program)(x)):
        assert [y.tolist() for y in results] == [[4496, -torch.inf]] * 2


def test_slices_of_a_named_size_are_those_of_python():
    bounds = [None, -3, 0, 2]
    keys = [slice(*key) for key in itertools.product(bounds, bounds, [1, 2, -1, -3])]
    b = tw.NetBuilder()
    x = b.create_input("int64", ("n",), "x")
    run = tw.compile(b.build(b.concat([x[key] for key in keys])))
    for n in (6, 0, 1, 3):
        want = [item for key in keys for item in range(n)[key]]
        assert run(torch.arange(n, device=DEVICE)).tolist() == want


def test_statistics_of_values_far_from_zero_stay_accurate():
    b = tw.NetBuilder()
    x = b.create_input("float32", (3, 100), "x")
    program = b.build([b.var(x, 1), b.layer_norm(x), b.softmax(x)])
    x = sample(3, 100) + 1000
    exact = [x.double().var(1), torch.layer_norm(x.double(), (100,)), x.double().softmax(1)]
    assert_same(tw.compile(program)(x), [y.float() for y in exact], rtol=1e-3, atol=1e-3)


def test_each_build_gives_a_program_with_parameters_of_its_own():
    b = tw.NetBuilder()
    w = b.parameter(torch.ones(2, device=DEVICE), "w")
    b.set_parameter(w * 2, "w")
    y = w + 1
    first, second = b.build(y), b.build(y)
    assert str(first) == str(second)
    first.parameters["w"] += 1
    assert [tw.compile(first)().tolist(), tw.compile(second)().tolist()] == [[3, 3], [2, 2]]
    longer = b.build([y, y * 5])
    assert [x.tolist() for x in tw.compile(longer)()] == [[2, 2], [10, 10]]
    assert len(longer) == len(first) + 1
