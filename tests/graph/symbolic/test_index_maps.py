"""Bounds, divisors and the index maps of views, each against every value that it speaks of."""

import itertools
import math

import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.graph.symbolic import test_sizes
from tests.graph.symbolic.test_sizes import (
    POINTS,
    A,
    any_tree,
    as_python,
    exactly,
    factor_lists,
    index_tree,
    loop_index,
    random_view,
    regrouped,
    simplified,
    size_tree,
)
from triweld.fusion.schedule.specialisation import Specialisation
from triweld.fusion.targets.gpu import DEFAULT_TARGET
from triweld.graph.eager.evaluate import concrete
from triweld.graph.nodes import Input
from triweld.graph.ops import views
from triweld.graph.symbolic import expressions
from triweld.graph.symbolic.indexing import flatten, unflatten
from triweld.graph.types import TensorType

quick = settings(test_sizes.quick, max_examples=80)
SIZES = [{"a": a, "b": b} for a, b in itertools.product(range(7), repeat=2)]


def defined_values(tree, points):
    """Where nothing divides by zero."""
    for point in points:
        try:
            yield point, exactly(tree, point)
        except ZeroDivisionError:
            continue


@quick
@given(any_tree)
def test_symbolic_bounds_hold_every_value(tree):
    size, values = simplified(tree), [exactly(tree, point) for point in POINTS]
    for upper, holds in ((False, int.__le__), (True, int.__ge__)):
        if (end := expressions.bound(size, upper)) is not None:
            assert not expressions.variables_of([end])
            assert all(map(holds, map(as_python(end), POINTS), values))


@quick
@given(size_tree, size_tree)
def test_proofs_and_intervals_hold_for_empty_sizes_too(left, right):
    gap = ("-", right, left)
    values = [value for _, value in defined_values(gap, SIZES)]
    low, high = expressions.interval(simplified(gap), {"a": (0, 6), "b": (0, 6)})
    assert all(low <= value <= high for value in values)
    assert min(values) >= 0 or not expressions.at_most(simplified(left), simplified(right))


@quick
@given(size_tree)
def test_a_claimed_divisor_divides(tree):
    """Kernels are compiled to rely on it."""
    divisor = Specialisation(DEFAULT_TARGET, {"a": (33, 64), "b": (0, 15)}).divisor(
        simplified(tree)
    )
    points = [{"a": a, "b": b} for a in (48, 64) for b in range(16)]
    assert all(value % divisor == 0 for _, value in defined_values(tree, points))


@quick
@given(index_tree, index_tree)
def test_substituting_composes(outer, inner):
    inner = ("%", inner, 12)
    composed = as_python(expressions.substitute(simplified(outer), {"i": simplified(inner)}))
    for point in POINTS:
        assert composed(point) == exactly(outer, point | {"i": exactly(inner, point)})


@quick
@given(st.data(), factor_lists, st.sampled_from(POINTS))
def test_unflattening_counts_through_a_shape_in_order(data, factors, point):
    shape = data.draw(regrouped(factors))
    assume(shape != (1,) * len(shape))
    flat, lengths = expressions.variable("flat", expressions.product(shape)), concrete(shape, point)
    at = list(map(as_python, unflatten(flat, shape)))
    found = [tuple(i(point | {"flat": k}) for i in at) for k in range(math.prod(lengths))]
    assert found == list(itertools.product(*map(range, lengths)))
    assert flatten(unflatten(flat, shape), shape) == flat


def numbered(x, point, first=0):
    shape = concrete(x.shape, point)
    return torch.arange(first, first + math.prod(shape)).reshape(shape)


def each_element(value, point):
    for at in itertools.product(*map(range, concrete(value.shape, point))):
        yield at, point | {f"i{k}": i for k, i in enumerate(at)}


@quick
@given(st.data(), factor_lists, st.sampled_from(POINTS))
def test_a_destination_is_where_torch_puts_the_element(data, factors, point):
    x = Input("x", TensorType(torch.int64, data.draw(regrouped(factors))))
    y, moved = random_view(data.draw, x, tensor := numbered(x, point), point)
    assume(y.node.op.destination)
    goes_to = list(map(as_python, y.node.op.destination(loop_index(x.shape), x, **y.node.attrs)))
    for at, named in itertools.islice(each_element(x, point), 0, None, tensor.numel() // 40 + 1):
        assert moved[tuple(i(named) for i in goes_to)] == tensor[at]


@quick
@given(st.data(), st.integers(0, 4))
def test_concats_overlays_and_windows_read_what_torch_reads(data, a):
    def part(length):
        x = Input(f"x{len(tensors)}", TensorType(torch.int64, (length,)))
        tensors[x] = numbered(x, point, 100 * len(tensors))
        return x

    point, tensors, lengths = {"a": a}, {}, st.sampled_from([0, 1, 2, 5, A, A + 1, 2 * A])
    kind = data.draw(st.sampled_from(["concat", "overlay", "windows"]))
    start, step, spare = data.draw(st.tuples(lengths, st.integers(1, 3), lengths))
    if kind == "concat":
        y = views.concat(*map(part, data.draw(st.lists(lengths, min_size=1, max_size=4))), axis=0)
    elif kind == "overlay":
        length = data.draw(lengths)
        y = views.overlay(
            part(start + length * step + spare), part(length), axis=0, start=start, step=step
        )
    else:
        y = views.windows(part(start + 5), axis=0, size=3, step=step, dilation=1 + a % 2)
    node = y.node
    want = node.op.reference(*map(tensors.get, node.operands), **concrete(node.attrs, point))
    reads = node.op.reads(node, loop_index(y.shape))
    for at, named in each_element(y, point):
        read = next(r for r in reads if all(as_python(c)(named) >= 0 for c in r.conditions))
        (position,) = (as_python(i)(named) for i in read.at)
        assert position >= 0 and tensors[read.value][position] == want[at]
