"""The driver of declarative rules."""

import pytest

import triweld as tw
from tests.graph.passes.rewrites import assert_rewrites, assert_unchanged
from triweld import Capture, Pattern, ops
from triweld.graph.nodes import Input

X, Y, AXIS = Capture("x"), Capture("y"), Capture("axis")
INPUTS = "a: i32[4, 4]; b: i32[4, 4]; f: f32[4, 4]; "


def rules_of(*rules):
    """A pass of (pattern, result) or (pattern, result, constraint)."""
    made = tw.RuleSet("test_rules")
    for pattern, result, *where in rules:
        made.rule(pattern, **dict(zip(["where"], where)))(result)
    return made


def assert_becomes(rules, given, expect):
    assert_rewrites(rules, f"{INPUTS}return {given}", f"{INPUTS}return {expect}")


def test_what_one_rule_makes_the_next_one_rewrites():
    rules = rules_of(
        (Pattern("subtract", X, Y), lambda x, y: x + -y),
        (Pattern("negative", Pattern("negative", X)), lambda x: x),
    )
    assert_becomes(rules, "subtract(a, negative(b))", "add(a, b)")


def test_the_earlier_rule_wins_unless_it_declines():
    rules = rules_of(
        (Pattern("add", X, X), lambda x: None if x.dtype.is_floating_point else x << 1),
        (Pattern("add", X, X), lambda x: x * 2),
    )
    assert_becomes(rules, "add(a, a), add(f, f)", "left_shift(a, 1), multiply(f, 2)")


def test_a_capture_that_appears_twice_matches_one_value_or_attribute():
    twice = Pattern("flip", Pattern("flip", X, axes=AXIS), axes=AXIS)
    rules = rules_of((twice, lambda x: x), (Pattern("maximum", X, X), lambda x: x))
    assert_becomes(rules, "flip(flip(maximum(a, a), axes=-1), axes=1)", "a")
    assert_unchanged(rules, INPUTS + "return flip(flip(maximum(a, b), axes=0), axes=1)")


def test_a_constraint_sees_the_captures_and_the_root():
    def is_exact(root, x):
        return root.type == x.type and not x.dtype.is_floating_point

    rules = rules_of((Pattern("subtract", Pattern("add", X, Y), Y), lambda x: x, is_exact))
    assert_becomes(rules, "subtract(add(a, b), b)", "a")
    assert_unchanged(rules, INPUTS + "return subtract(add(f, b), b), subtract(add(a, f), f)")


def test_a_commutative_op_matches_in_either_order_and_others_do_not():
    rules = rules_of(
        (Pattern("add", X, Pattern("negative", Y)), lambda x, y: x - y),
        (Pattern("subtract", X, Pattern("negative", Y)), lambda x, y: x + y),
    )
    assert_becomes(rules, "add(negative(a), b)", "subtract(b, a)")
    assert_unchanged(rules, INPUTS + "return subtract(negative(a), b)")


def test_the_other_order_is_tried_when_the_first_fails_further_on():
    rules = rules_of((Pattern("subtract", Pattern("add", X, Y), Y), lambda x: x))
    assert_becomes(rules, "subtract(add(a, b), a)", "b")


def test_a_number_in_a_pattern_matches_only_its_own_type_and_bits():
    rules = rules_of((Pattern("multiply", X, 2), lambda x: x + x))
    assert_becomes(rules, "multiply(2, a)", "add(a, a)")
    assert_unchanged(rules, INPUTS + "return multiply(a, 2.0), multiply(a, 3), multiply(a, b)")


def only_use_rules():
    lone = Pattern("negative", X, only_use=True)
    return rules_of(
        (Pattern("add", Y, lone), lambda x, y: y - x), (Pattern("identity", X), lambda x: x)
    )


@pytest.mark.parametrize(
    "ending", ["add(b, n), n", "add(b, n), abs(n)", "abs(n), add(b, n)", "add(n, n)"]
)
def test_only_use_counts_other_readers_and_outputs(ending):
    assert_unchanged(only_use_rules(), f"{INPUTS}n = negative(a); return {ending}")


def test_only_use_counts_readers_that_a_rewrite_hands_over():
    assert_rewrites(
        only_use_rules(),
        given=INPUTS + "n = identity(negative(a)); return add(b, n), abs(n)",
        expect=INPUTS + "n = negative(a); return add(b, n), abs(n)",
    )


def test_only_use_holds_once_the_other_reader_is_gone():
    assert_becomes(only_use_rules(), "add(b, identity(negative(a)))", "subtract(b, a)")


def test_a_pattern_does_not_take_a_second_result_for_the_first():
    smallest = Pattern("reduce_min", Pattern("sort", X), name="least")
    rules = rules_of((smallest, lambda x, least: ops.reduce_min(x, **least.node.attrs)))
    start = INPUTS + "values, places = sort(cast(a, dtype=i64)); "
    assert_unchanged(rules, start + "return reduce_min(places)")
    assert_rewrites(
        rules, start + "return reduce_min(values)", INPUTS + "return reduce_min(cast(a, dtype=i64))"
    )


def test_a_rule_that_is_defined_again_replaces_itself():
    rules = tw.RuleSet("test_rules")
    for factor in (3, 2):

        @rules.rule(Pattern("add", X, X))
        def double(x, factor=factor):
            return x * factor

    assert_becomes(rules, "add(a, a)", "multiply(a, 2)")


def failure_of(rules):
    with pytest.raises(tw.PassError) as caught:
        tw.PassManager([rules]).run(tw.parse(INPUTS + "return add(a, b)"))
    assert "the pass 'test_rules' failed" in str(caught.value)
    return str(caught.value)


def test_rules_that_undo_each_other_are_named():
    def to_difference(x, y):
        return x - -y

    def to_sum(x, y):
        return x + y

    rules = rules_of(
        (Pattern("add", X, Y), to_difference),
        (Pattern("subtract", X, Pattern("negative", Y)), to_sum),
    )
    assert "never settle: to_difference, to_sum" in failure_of(rules)


def test_one_node_may_take_in_a_chain_of_any_length():
    x = value = Input("x", tw.TensorType(tw.Float(32), (2, 2)))
    for _ in range(1500):
        value = ops.transpose(value, order=(1, 0))
    program = tw.Program("chain", [x], [ops.matmul(value, x)])
    assert len(tw.PassManager(["fold_transposes"]).run(program)) == 1


def test_a_rule_that_keeps_its_own_root_is_named():
    def wrap(root):
        return abs(root)

    assert "never settle: wrap" in failure_of(rules_of((Pattern("add", X, Y), wrap)))


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (lambda x: x * 1.0, "cannot become <multiply: f32[4, 4]>: the type differs"),
        (lambda x: ops.reshape(x, shape=(16,)), "cannot become <reshape: i32[16]>"),
        (lambda x: 0, "can be replaced by values, not by 0"),
        (lambda z: z, "its pattern captures no 'z'"),
        (lambda x: x.missing, "AttributeError"),
    ],
)
def test_a_rule_with_a_wrong_result_is_named(result, cause):
    result.__name__ = "mistaken"
    message = failure_of(rules_of((Pattern("add", X, Y), result)))
    assert "in the rule 'mistaken'" in message and cause in message


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Pattern("ad", X, Y), "unknown op 'ad'"),
        (
            lambda: Pattern("transpose", X, axis=AXIS),
            "attribute of transpose: 'axis'; known: order",
        ),
        (lambda: tw.RuleSet("test_rules").rule(ops.add), "one or more Patterns"),
    ],
)
def test_a_pattern_that_could_never_match_is_refused(make, message):
    with pytest.raises(tw.TriweldError, match=message):
        make()
