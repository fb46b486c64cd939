"""The index algebra against Python's integers, and the view chains that it has to simplify."""

import itertools
import math
import operator
import random

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from triweld.graph.nodes import Input
from triweld.graph.ops import views
from triweld.graph.symbolic import expressions
from triweld.graph.symbolic.expressions import (
    at_most,
    divide,
    evaluate,
    larger,
    smaller,
    symbol,
    variable,
)
from triweld.graph.symbolic.indexing import (
    broadcast_shapes,
    dense_strides,
    flatten,
    offset_of,
    reshape_index,
    unflatten,
)
from triweld.graph.types import TensorType
from triweld.support.errors import ShapeError

quick = settings(
    max_examples=200,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

A, B = symbol("a"), symbol("b")
EXTENTS = {"i": 12, "j": 4, "p": A, "q": A * B, "r": B * 3}
LEAVES = {"a": A, "b": B} | {name: variable(name, extent) for name, extent in EXTENTS.items()}
P, Q = LEAVES["p"], LEAVES["q"]


def _points():
    """Values of all the leaves, with the ends of each range well represented."""
    rng = random.Random(0)
    for a, b, _ in itertools.product((1, 2, 5), (1, 3, 4), range(3)):
        ends = {"i": 12, "j": 4, "p": a, "q": a * b, "r": b * 3}
        picks = {name: rng.choice([0, n - 1, rng.randrange(n)]) for name, n in ends.items()}
        yield {"a": a, "b": b} | picks


POINTS = list(_points())
ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul}
ARITHMETIC |= {"//": operator.floordiv, "%": operator.mod}
DIVISORS = [2, 3, 4, 6, 12, "a", "b", ("*", "a", "b"), ("*", "b", 3), ("+", "a", 1)]


def trees(leaves, operations, divisors=DIVISORS):
    """Expressions as nested (operation, left, right)."""

    def grown(smaller_trees):
        return st.one_of(
            st.tuples(st.sampled_from(operations), smaller_trees, smaller_trees),
            st.tuples(st.just("*"), smaller_trees, st.sampled_from(DIVISORS)),
            st.tuples(st.sampled_from(["//", "%"]), smaller_trees, st.sampled_from(divisors)),
        )

    return st.recursive(st.sampled_from([*leaves, 0, 1, 2, 5]), grown, max_leaves=6)


any_tree = trees(LEAVES, ["+", "-", "*", "min", "max"], [*DIVISORS, -2])
index_tree = trees(LEAVES, ["+"])
size_tree = trees("ab", ["+", "-", "*", "min", "max"])


def folded(tree, leaves, operations):
    if not isinstance(tree, tuple):
        return leaves.get(tree, tree)
    return operations[tree[0]](*(folded(side, leaves, operations) for side in tree[1:]))


def simplified(tree):
    return folded(tree, LEAVES, ARITHMETIC | {"min": smaller, "max": larger})


def exactly(tree, point):
    return folded(tree, point, ARITHMETIC | {"min": min, "max": max})


def as_python(size):
    """Its printed form as a function of a point, which shares no code with the simplifier."""
    code = compile(expressions.render(size), "size", "eval")
    return lambda point: eval(code, dict(point))


def divisions(size):
    for atom in expressions.atoms_of(size):
        if atom.kind in ("//", "%"):
            yield atom
        for argument in atom.args:
            yield from divisions(argument)


@quick
@given(any_tree)
def test_simplifying_keeps_the_value(tree):
    size = simplified(tree)
    want = [exactly(tree, point) for point in POINTS]
    assert list(map(as_python(size), POINTS)) == want
    assert list(map(as_python(expressions.recombine(size)), POINTS)) == want
    assert [evaluate(size, point) for point in POINTS[::5]] == want[::5]


@quick
@given(size_tree)
def test_sizes_keep_their_value_at_zero(tree):
    size = simplified(tree)
    for point in ({"a": a, "b": b} for a, b in [(0, 0), (0, 3), (2, 0), (7, 2)]):
        try:
            want = exactly(tree, point)
        except ZeroDivisionError:
            continue
        assert evaluate(size, point) == want


@quick
@given(any_tree, any_tree)
def test_what_is_proved_is_true(left, right):
    for low, high in [(left, right), (0, left), (left, 11), (left, ("-", ("*", "a", "b"), 1))]:
        is_true = all(exactly(low, point) <= exactly(high, point) for point in POINTS)
        assert is_true or not at_most(simplified(low), simplified(high))


@quick
@given(any_tree)
def test_an_interval_holds_every_value(tree):
    low, high = expressions.interval(simplified(tree), {"a": (1, 5), "b": (1, 4)})
    assert all(low <= exactly(tree, point) <= high for point in POINTS)


@quick
@given(index_tree)
def test_no_numerator_becomes_negative(tree):
    """Generated code divides by truncating."""
    numerators = [atom.args[0] for atom in divisions(expressions.recombine(simplified(tree)))]
    assert min((min(map(as_python(n), POINTS)) for n in numerators), default=0) >= 0


@quick
@given(index_tree, st.sampled_from(DIVISORS), st.sampled_from(DIVISORS))
def test_recombining_digits_keeps_the_value(tree, base, weight):
    split = ("+", ("*", ("//", tree, base), base), ("%", tree, base))
    whole = ("+", ("*", split, weight), ("%", "i", base))
    joined = as_python(expressions.recombine(simplified(whole)))
    assert list(map(joined, POINTS)) == [exactly(whole, point) for point in POINTS]


@quick
@given(size_tree, size_tree)
def test_a_product_divides_exactly(left, right):
    left, right = simplified(left), simplified(right)
    assert expressions.exact_quotient(left * right, right) == (None if right == 0 else left)


def test_equal_sizes_are_equal_however_written():
    assert (A + 1) * (B - 2) == A * B - 2 * A + B - 2
    assert hash(A * B + 1) == hash(1 + B * A)
    assert A - A == 0 and type(A - A) is int
    assert larger(A, B) == larger(B, A) != smaller(A, B)


def test_what_simplifies():
    i, j = LEAVES["i"], LEAVES["j"]
    assert divide(i * 4 + j, 4) == (i, j)
    assert divide(i * A + P, A) == (i, P)
    assert divide(i * 4 + j, 8) == (i // 2, i % 2 * 4 + j)
    assert divide(j, 4) == (0, j)
    assert i // 2 // 3 == i // 6
    assert i % 6 % 3 == i % 3
    assert Q // A % B == Q // A
    assert (A * B * 4 + 8) // 4 == A * B + 2
    assert (smaller(A, A + 1), larger(A * B, 0)) == (A, A * B)


def test_what_cannot_be_proved_stays():
    assert not at_most(1, A) and not at_most(A, A * B)
    assert expressions.exact_quotient(A + 1, 2) is None
    assert repr((A + 1) // 2) == "(a + 1) // 2"


def test_dividing_by_an_empty_axis_is_no_error():
    assert divide(A, 0) == (0, 0)
    assert unflatten(0, (1, 0, 3)) == unflatten(A, (2, 3, 0)) == (0, 0, 0)


def test_broadcasting_follows_torch():
    shapes = [(), (1,), (0,), (3,), (2, 1), (1, 0), (2, 3)]
    for left, right in itertools.product(shapes, shapes):
        try:
            want = torch.broadcast_shapes(left, right)
        except RuntimeError:
            with pytest.raises(ShapeError):
                broadcast_shapes(left, right)
        else:
            assert broadcast_shapes(left, right) == want


def loop_index(shape):
    return tuple(0 if size == 1 else variable(f"i{k}", size) for k, size in enumerate(shape))


@st.composite
def regrouped(draw, factors):
    """A shape whose sizes are products of the factors, in any order."""
    factors = draw(st.permutations(factors))
    cuts = [0, *sorted(draw(st.lists(st.integers(0, len(factors)), max_size=3))), len(factors)]
    return tuple(expressions.product(factors[start:end]) for start, end in itertools.pairwise(cuts))


factor_lists = st.lists(st.sampled_from([2, 2, 3, 5, A, B]), min_size=1, max_size=4)


@quick
@given(st.data(), factor_lists)
def test_a_reshape_there_and_back_is_the_identity(data, factors):
    shape, other = data.draw(regrouped(factors)), data.draw(regrouped(factors))
    at = loop_index(shape)
    assert reshape_index(reshape_index(at, shape, other), other, shape) == at


@quick
@given(st.data(), factor_lists)
def test_reshapes_of_a_dense_tensor_leave_its_offset_flat(data, factors):
    shape = (expressions.product(factors),)
    at = flat = loop_index(shape)
    for _ in range(3):
        other = data.draw(regrouped(factors))
        at, shape = reshape_index(at, shape, other), other
    assert offset_of(at, dense_strides(shape)) == flat[0]


def test_splitting_and_merging_attention_heads_leaves_no_division():
    x = Input("x", TensorType(torch.float32, (A, B, 768)))
    heads = views.transpose(views.reshape(x, shape=(A, B, 12, 64)), order=(0, 2, 1, 3))
    batched = views.reshape(views.reshape(heads, shape=(A * 12, B, 64)), shape=heads.shape)
    merged = views.reshape(views.transpose(batched, order=(0, 2, 1, 3)), shape=x.shape)
    assert views.look_through_views(merged, loop_index(x.shape)) == (x, loop_index(x.shape))


def factors_of(size):
    """Its symbols and primes, if it is a product."""
    for factor in (A, B, 2, 3, 5):
        if size != 0 and (rest := expressions.exact_quotient(size, factor)) is not None:
            return [factor, *factors_of(rest)]
    return [size]


def random_view(draw, x, tensor, point):
    """The same view of an IR value and of a tensor."""
    axis = draw(st.integers(0, x.rank - 1))
    kind = draw(st.sampled_from(["reshape", "reshape", "transpose", "flip", "narrow", "expand"]))
    if kind == "reshape":
        y = views.reshape(x, shape=draw(regrouped([f for n in x.shape for f in factors_of(n)])))
        return y, tensor.reshape([evaluate(size, point) for size in y.shape])
    if kind == "transpose":
        order = draw(st.permutations(range(x.rank)))
        return views.transpose(x, order=order), tensor.permute(order)
    if kind == "flip":
        return views.flip(x, axes=axis), tensor.flip(axis)
    if kind == "expand":
        return views.broadcast_to(x, shape=(2, *x.shape)), tensor.expand(2, *tensor.shape)
    start, step = draw(st.integers(0, int(tensor.shape[axis] > 1))), draw(st.integers(1, 3))
    length = expressions.ceil_divide(x.shape[axis] - start, step)
    sliced = tensor[(slice(None),) * axis + (slice(start, None, step),)]
    return views.narrow(x, axis=axis, start=start, length=length, step=step), sliced


@quick
@given(st.data(), factor_lists, st.sampled_from(POINTS))
def test_a_chain_of_views_reads_what_torch_reads(data, factors, point):
    x = y = Input("x", TensorType(torch.int64, data.draw(regrouped(factors))))
    shape = [evaluate(size, point) for size in x.shape]
    tensor = torch.arange(math.prod(shape)).reshape(shape)
    for _ in range(data.draw(st.integers(1, 6))):
        y, tensor = random_view(data.draw, y, tensor, point)
    offset = flatten(views.look_through_views(y, loop_index(y.shape))[1], x.shape)
    grid = torch.meshgrid(*map(torch.arange, tensor.shape), indexing="ij")
    point = point | {f"i{k}": places for k, places in enumerate(grid)}
    assert torch.equal(torch.as_tensor(as_python(offset)(point)).expand(tensor.shape), tensor)
    numerators = [as_python(atom.args[0])(point) for atom in divisions(offset) if atom.variables]
    assert all(torch.as_tensor(numerator).min() >= 0 for numerator in numerators)
