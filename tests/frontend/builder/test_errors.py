"""A mistake is a TriweldError that names the cause, the user's line and the values seen."""

import numpy as np
import pytest
import torch

import triweld as tw
from tests.helpers import DEVICE, sample

INPUTS = {
    "x": ("float32", (4, 6)),
    "v": ("float32", (5,)),
    "half": ("float16", (6, 4)),
    "ints": ("int64", (4, 6)),
    "mask": ("bool", (4, 6)),
    "scalar": ("float32", ()),
    "empty": ("float32", (0, 6)),
    "batch": ("float32", ("n", 6)),
    "image": ("float32", (2, 4, 5, 5)),
    "w": ("float32", (6, 4, 3, 3)),
}

SHAPE_MISTAKES = """
    x + v                                   | cannot broadcast [4, 6] and [5]
    batch + x                               | axis -2 is n in one and 4 in another
    b.add(x, v, axis=2)                     | cannot line up at axis 2
    x @ x                                   | cannot contract 6 with 4
    x @ scalar                              | needs matrices
    b.reshape(x, (5, 5))                    | 24 elements would become 25
    b.reshape(x, (5, -1))                   | no size fits the -1
    b.reshape(x, (-1, -1))                  | only one size can be -1
    b.reshape(x, (2.0, 12))                 | not 2.0
    b.transpose(x, (0,))                    | all 2 axes
    b.transpose(x, (0, 0))                  | name an axis twice
    b.transpose(x, (0, 2))                  | axis 2 is out of range
    b.broadcast_to(x, (4, 7))               | cannot broadcast
    b.broadcast_to(x, (6,))                 | cannot broadcast f32[4, 6] to [6]
    b.broadcast_to(x, (6, 4), (1, 0))       | rising axes
    b.squeeze(x, 0)                         | only an axis of size 1
    b.expand_dims(x, 3)                     | axis 3 is out of range
    b.concat([x, v])                        | needs the other axes equal
    b.concat([x, empty], 1)                 | needs the other axes equal
    b.concat([])                            | at least one
    b.split(x, 3)                           | cannot split axis 0
    b.split(x, 0)                           | cannot split axis 0
    b.split(x, [5, -1])                     | cannot split axis 0
    b.split(batch, 2)                       | cannot split axis 0
    b.slice(x, [0, 1], [0], [1])            | needs a start, an end and a stride
    x[::0]                                  | other than 0
    x[4]                                    | index 4 is out of range for axis 0
    x[:, -7]                                | index -7 is out of range for axis 1
    x[0, 0, 0]                              | 3 indices are too many
    x[..., 0, ...]                          | only one ...
    x[0.5:]                                 | not 0.5
    b.slice_assign(x, v, [0], [0], [1])     | cannot broadcast
    b.pad(x, (1, 1))                        | pad needs 4 amounts
    b.pad(x, (0, -5, 0, 0))                 | negative size
    b.repeat(x, -1)                         | negative size
    b.reduce_sum(x, 2)                      | axis 2 is out of range
    b.reduce_sum(x, (1, -1))                | name an axis twice
    b.reduce_sum(x, 1.0)                    | an axis is an integer
    b.reduce_sum(x, True)                   | an axis is an integer
    b.reduce_sum(scalar, 1)                 | axis 1 is out of range
    b.reduce_max(empty, 0)                  | of no elements
    b.argmin(empty)                         | of no elements
    b.softmax(x, (0, 1))                    | an axis is an integer
    b.cumsum(x, None)                       | an axis is an integer
    b.top_k(x, 7)                           | cannot take 7
    b.top_k(x, -1)                          | cannot take -1
    b.gather(x[:2], ints, 1)                | does not fit
    b.gather_nd(x, ints)                    | cannot index f32[4, 6]
    b.scatter(x, ints[0], v)                | the updates need the shape [6, 6]
    b.scatter(x, ints, x[:2])               | cannot scatter f32[2, 6]
    b.lookup_table(v, ints)                 | a table has two axes
    b.lookup_table(x, ints, 4)              | index 4 is out of range
    b.layer_norm(x, v)                      | of shape [6]
    b.rms_norm(x, axis=2)                   | axis 2 is out of range
    b.batch_norm(image, v, v, v, v)         | of 4 channels
    b.conv2d(x, w)                          | four axes
    b.conv2d(image, w, groups=2)            | to 4 channels in 2 group(s)
    b.conv2d(image, w, dilations=3)         | larger than the padded
    b.conv2d(image, w, strides=0)           | strides is one or two integers
    b.conv2d(image, w, paddings="same")     | paddings is one or two integers
    b.pool2d(x, "max", 2)                   | four axes
    b.pool2d(image, "max")                  | kernel_size is one or two integers
    b.pool2d(image, "max", 6)               | a window of 6
    b.pool2d(image, "avg", 2, 1, 2)         | exceed half the window
    b.grad(x, x, v)                         | upstream gradient of f32[4, 6] cannot be f32[5]
    b.add_grad(x, x, v)                     | upstream gradient
    b.matmul_grad(x, x.T, x)                | upstream gradient
    b.relu_grad(x, v)                       | cannot broadcast
    b.create_input("float32", (-1, 4))      | give a size that varies a name
    b.create_input("float32", (None, 4))    | give a size that varies a name
    b.create_input("float32", "batch")      | a sequence of sizes
    x * batch.shape[0] ** -0.5              | the size n is known only when the program runs
    x * (0.5 * batch.shape[0])              | fill_constant((), size
    x if batch.shape[0] > 1 else v          | known only when the program runs
    b.arange(0, 5, 0)                       | in steps of 0
    b.arange(float("inf"))                  | arange cannot go
"""
DTYPE_MISTAKES = """
    x & x                                   | takes integers or bools, not f32
    x << 1                                  | only integers can be shifted
    -mask                                   | takes integers or floats, not bool
    mask - mask                             | takes integers or floats, not bool
    ints ** -1                              | no negative powers
    x @ half                                | one float dtype
    x + 2**64                               | does not fit in 64 bits
    x + 1j                                  | a real number, not complex
    x + "1"                                 | a real number, not str
    b.scale(x, v)                           | a real number, not Variable
    b.layer_norm(x, epsilon=None)           | a real number, not NoneType
    b.select(x, x, x)                       | a bool condition
    b.cast(x, "float8")                     | not a supported dtype
    b.cast(x, torch.complex64)              | not a supported dtype
    b.cast(x, None)                         | not a supported dtype
    b.relu(mask)                            | takes integers or floats
    b.softmax(ints)                         | softmax takes floats
    b.reduce_mean(ints)                     | takes floats
    b.dropout(ints)                         | takes floats
    b.top_k(mask, 1)                        | takes integers or floats
    b.gather(x, x)                          | an index is a tensor of int32 or int64
    x[mask]                                 | an index is a tensor of int32 or int64
    b.one_hot(x, 3)                         | an index is a tensor of int32 or int64
    b.scatter(x, ints, ints)                | cannot scatter i64[4, 6]
    b.grad(x, ints)                         | only floats have gradients
    b.grad(x > 0, x)                        | only floats have gradients
    b.add_grad(ints, ints, ints)            | takes floats
    b.create_input((2, 3), "float32")       | not a supported dtype
    b.fill_constant((2,), 300, dtype="i8")  | 300 does not fit in i8
    b.uniform_random((2,), dtype="int32")   | makes floats
    b.randint((2,), 0, 1000, dtype="uint8") | 999 does not fit in u8
    b.parameter(np.zeros(2, np.uint16))     | not a supported dtype
"""
OTHER_MISTAKES = """
    x + foreign                             | belongs to another builder, 'other'
    foreign * x                             | belongs to another builder, 'mine'
    b.concat([x, foreign])                  | belongs to another builder
    b.build([foreign])                      | belongs to another builder
    b.grad(x, foreign)                      | belongs to another builder
    b.create_input("float32", (2,), "x")    | the name 'x' is already taken
    b.parameter(torch.ones(2), "x")         | the name 'x' is already taken
    b.fill_constant((2,), 1, "x")           | the name 'x' is already taken
    b.set_parameter(v, "x")                 | the name 'x' is already taken
    b.create_input("float32", (2,), 3)      | a name is text
    b.get_parameter("w")                    | unknown parameter 'w'
    b.build([])                             | has no outputs
    b.build([x, b.split(x, 2)])             | these are several variables
    b.relu(b.top_k(x, 1))                   | these are several variables
    b.relu(torch.ones(2))                   | create_input, parameter or constant
    x + np.ones(6)                          | create_input, parameter or constant
    np.ones(6) * x                          | create_input, parameter or constant
    torch.ones(6) - x                       | create_input, parameter or constant
    x == torch.ones(6)                      | create_input, parameter or constant
    b.relu(None)                            | not NoneType
    b.gather(x, [0, 1])                     | create_input, parameter or constant
    b.sqrt(batch.shape[0])                  | fill_constant((), n) makes it a variable
    b.matmul(x, x.T, alpha=batch.shape[0])  | a fixed number, not the size n
    b.constant(torch.ones(2).to_sparse())   | expected a dense tensor
    b.constant(torch.ones(2).to("meta"))    | a meta tensor has none
    b.add(1, 2)                             | at least one variable
    b.reduce_sum(x, dim=1)                  | called as reduce_sum(x, axis=None, keepdim=False)
    b.transpose(x, 0, 1)                    | called as transpose(x, axis)
    b.add(x)                                | missing a required argument: 'y'
    b.conv2d_grad(image, w, image, stride=1)| unexpected keyword argument 'stride'
    b.sum(x)                                | reduce_sum sums along axes
    b.clip(x)                               | needs a min, a max or both
    b.gelu(x, "tahn")                       | did you mean 'tanh'
    b.pool2d(image, "mean", 2)              | known: avg, max
    b.conv2d(image, w, data_format="nchw")  | known: NCHW, NHWC
    b.constant([[1], [2, 3]])               | cannot make a tensor of [[1], [2, 3]]
    b.constant("text")                      | cannot make a tensor
    b.parameter(x)                          | cannot make a tensor
    b.apply("relu", x)                      | expected an op
    b.dropout(x, 1.5)                       | lies in [0, 1]
    b.uniform_random((2,), 1, 0)            | cannot draw from [1, 0)
    b.gaussian_random((2,), std=-1)         | cannot be negative
    b.randint((2,), 3, 3)                   | not [3, 3)
    b.randint((2,), 0, 2.5)                 | not [0, 2.5)
    b.uniform_random((2,), 0, 1, "float32") | a seed is an integer
    b.grad([x, x], x, [x])                  | as many upstream gradients
    x[[0, 1]]                               | such as constant([0, 2])
    1 if x > 0 else 0                       | has no truth value
    max(x, x)                               | has no truth value
    list(x)                                 | cannot be unpacked
    x.__setitem__(0, 1)                     | slice_assign
"""


def rows(text, kind):
    pairs = [line.split("|") for line in text.strip().splitlines()]
    return [
        pytest.param(code.strip(), kind, cause.strip(), id=code.strip()) for code, cause in pairs
    ]


@pytest.mark.parametrize(
    ("code", "kind", "cause"),
    rows(SHAPE_MISTAKES, tw.ShapeError)
    + rows(DTYPE_MISTAKES, tw.DTypeError)
    + rows(OTHER_MISTAKES, tw.TriweldError),
)
def test_a_mistake_names_its_cause_and_line(code, kind, cause):
    b = tw.NetBuilder("mine")
    scope = {name: b.create_input(*type, name) for name, type in INPUTS.items()}
    foreign = tw.NetBuilder("other").create_input("float32", (4, 6), "z")
    scope |= {"b": b, "foreign": foreign, "np": np, "torch": torch}
    with pytest.raises(kind) as caught:
        eval(compile(f"\n\n{code}", "model.py", "eval"), scope)
    assert cause in str(caught.value)
    assert "model.py:3" in str(caught.value)


def test_the_whole_message():
    b = tw.NetBuilder()
    hidden = b.create_input("float16", ("B", 768), "hidden")
    w_up = b.create_input("float16", (3072, 768), "w_up")
    with pytest.raises(tw.ShapeError) as caught:
        b.matmul(hidden, w_up)
    assert str(caught.value).splitlines() == [
        "matmul cannot contract 768 with 3072",
        f"  test_errors.py:{caught.tb.tb_lineno}   b.matmul(hidden, w_up)",
        "    hidden: f16[B, 768]",
        "    w_up: f16[3072, 768]",
        "  hint: the second operand fits with transpose_y=True",
    ]


def test_a_mistake_leaves_the_builder_as_it_was():
    b = tw.NetBuilder()
    x = b.create_input("float32", (4, 6), "x")
    for mistake in (
        lambda: x[1:, 9],
        lambda: b.fill_constant((-1,), 0, "name"),
        lambda: b.dropout(x, 2),
        lambda: b.parameter("text", "name"),
    ):
        with pytest.raises(tw.TriweldError):
            mistake()
    b.fill_constant((2,), 0, "name")
    assert len(b.build()) == 1


def test_a_parameter_keeps_its_type():
    b = tw.NetBuilder()
    w = b.parameter(torch.ones(3), "w")
    with pytest.raises(tw.TriweldError, match=r"'w' is f32\[3\], and cannot become f32\[2\]"):
        b.set_parameter(w[1:], "w")


def runners(program):
    return [tw.compile(program), lambda *inputs: tw.evaluate(program, *inputs)]


@pytest.mark.parametrize(
    ("build", "op"),
    [
        (lambda b, x: x[2] * 2, "narrow"),
        (lambda b, x: x[-3], "narrow"),
        (lambda b, x: b.reduce_max(x[2:]), "reduce_max"),
        (lambda b, x: b.argmax(x[2:]), "argmax"),
        (lambda b, x: b.top_k(x, 3)[0], "top_k"),
        (lambda b, x: b.split(x, [3, -1])[1], "split"),
        (lambda b, x: b.pad(x, [0, -3]), "pad"),
        (lambda b, x: b.pool2d(x[None, None, None], "avg", (1, 3)), "pool2d"),
        (lambda b, x: b.conv2d(x[None, None, None], b.fill_constant((1, 1, 1, 3), 1)), "conv2d"),
    ],
)
def test_a_named_size_that_does_not_fit_is_an_error_of_the_run(build, op):
    b = tw.NetBuilder()
    for run in runners(b.build(build(b, b.create_input("float32", ("n",), "x")))):
        with pytest.raises(tw.ShapeError, match=rf"{op} at test_errors.py:\d+ .*n is 2"):
            run(sample(2))


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a failed assertion ends the CUDA context")
@pytest.mark.parametrize("outside", [4, -5])
@pytest.mark.parametrize(
    "build",
    [
        lambda b, x, ids: b.gather(x, ids),
        lambda b, x, ids: x[ids],
        lambda b, x, ids: b.one_hot(ids, 4),
        lambda b, x, ids: b.scatter(x, ids, 1),
        lambda b, x, ids: b.scatter(x, ids[1:], 1),
        lambda b, x, ids: b.scatter_add(x, 1, ids),
    ],
)
def test_an_index_out_of_range_is_an_error_of_the_run(build, outside):
    b = tw.NetBuilder()
    program = b.build(build(b, b.create_input("float32", (4,)), b.create_input("int64", (2,))))
    for run in runners(program):
        with pytest.raises(tw.TriweldError, match="out of range"):
            run(sample(4), torch.tensor([0, outside]))


@pytest.mark.parametrize("step", [1, -1])
def test_a_symbolic_bound_gives_pythons_slice_or_is_refused(step):
    b = tw.NetBuilder()
    x = b.create_input("float32", ("n",))
    program = b.build(x[x.shape[0] - 3 :: step])
    for size in (0, 1, 3, 5):
        data = torch.arange(float(size))
        assert tw.evaluate(program, data).tolist() == data.tolist()[size - 3 :: step]
    with pytest.raises(tw.ShapeError, match="n is 2"):
        tw.evaluate(program, torch.ones(2))
