import functools
import io

import pytest
import torch

import triweld as tw
from tests.helpers import assert_same, sample
from triweld.graph.nodes import Input

TEXT = "x: f32[4]; a = exp(x); b = exp(x); unused = sin(x); return add(a, b)"


@pytest.fixture
def program():
    return tw.parse(TEXT)


def a_pass(function, **properties):
    return tw.graph_pass(function, **{"name": "test_pass"} | properties)


def test_a_run_gives_a_new_program_and_leaves_the_old_one(program):
    manager = tw.PassManager(["cse"])
    manager.add_pass("dce")
    smaller = manager.run(program)
    assert (len(smaller), str(program)) == (2, str(tw.parse(TEXT)))
    assert tw.PassManager().run(program).parameters is not program.parameters


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tw.PassManager(["fold_transpose"]), "(?s)unknown pass.*mean 'fold_transposes'"),
        (lambda: tw.PassManager([lambda program: program]), "graph_pass makes a pass"),
        (lambda: tw.PassManager(print_after="cs"), "unknown pass 'cs'"),
        (lambda: tw.PassManager().run(TEXT), "passes run on a Program, not on str"),
        (lambda: a_pass(print, name="cse"), "has a pass named 'cse' already"),
        (lambda: a_pass(print, levle=1), "did you mean 'level'"),
        (lambda: a_pass(print, preserves=len), "preserves is a list of analyses"),
    ],
)
def test_a_mistake_in_setting_up_is_named(make, message):
    with pytest.raises(tw.TriweldError, match=message):
        make()


def test_a_pass_of_ones_own_is_found_by_name(program):
    @tw.graph_pass
    def rename_program(program, name="renamed"):
        return program.replace(name=name)

    a_pass(functools.partial(rename_program.function, name="other"), name="rename_again")
    assert tw.PassManager("rename_program").run(program).name == "renamed"
    assert tw.PassManager("rename_again").run(program).name == "other"


def analyses_computed(program, middle=lambda context, kinds: None, **properties):
    """Which of two analyses are computed again after a pass that calls `middle`."""
    computed = []

    class First:
        def __init__(self, program):
            computed.append(type(self).__name__)

    class Second(First):
        pass

    def ask(program, context):
        assert context.analysis(First) is context.analysis(First)
        context.analysis(Second)

    properties = {name: make(First) for name, make in properties.items()}
    between = a_pass(lambda program, context: middle(context, (First, Second)), **properties)
    tw.PassManager([a_pass(ask, preserves="all"), between, a_pass(ask)]).run(program)
    assert computed[:2] == ["First", "Second"]
    return computed[2:]


def test_a_pass_preserves_no_analysis_by_default(program):
    assert analyses_computed(program) == ["First", "Second"]


def test_a_pass_declares_some_analyses_or_all_preserved(program):
    assert analyses_computed(program, preserves=lambda first: [first]) == ["Second"]
    assert analyses_computed(program, preserves=lambda first: "all") == []


def test_a_pass_decides_what_it_preserves_as_it_runs(program):
    assert analyses_computed(program, lambda context, kinds: context.preserve(kinds[1])) == [
        "First"
    ]
    assert analyses_computed(program, lambda context, kinds: context.preserve_all()) == []


def test_a_pass_withdraws_an_analysis(program):
    def withdraw(context, kinds):
        context.withdraw(kinds[0])

    assert analyses_computed(program, withdraw, preserves=lambda first: "all") == ["First"]
    both = analyses_computed(program, withdraw, preserves=lambda first: [first])
    assert both == ["First", "Second"]


def test_a_recomputed_analysis_sees_the_changed_program(program):
    counts = []
    count = a_pass(lambda program, context: counts.append(context.analysis(len)), preserves="all")
    tw.PassManager([count, "cse", count, "dce", count]).run(program)
    assert counts == [4, 3, 2]


@pytest.mark.parametrize(
    ("level", "ran"), [(0, ["dce"]), (2, ["cse", "dce"]), (3, ["cse", "dce", "test_pass"])]
)
def test_a_pass_runs_from_its_level_up(program, level, ran):
    manager = tw.PassManager(["cse", "dce", a_pass(lambda program: None, level=3)], level=level)
    manager.run(program)
    assert [record.name for record in manager.records] == ran


def test_a_pass_runs_where_it_applies_to_the_program_as_it_is_by_then(program):
    seen = []
    small = a_pass(lambda program: seen.append(len(program)), applies=lambda p: len(p) < 4)
    tw.PassManager([small, "cse", small]).run(program)
    assert seen == [3]


def test_settings_reach_each_pass(program):
    rename = a_pass(lambda program, context: program.replace(name=context.settings["name"]))
    assert tw.PassManager([rename], settings={"name": "set"}).run(program).name == "set"


GROUPS = """
def program(x: f32[4]):
    with group:
        a = add(exp(x), exp(x))
        yield a
    outside = add(sin(a), sin(a))
    with group:
        b = multiply(outside, 1.0)
        yield b
    return b
"""


def test_a_pass_on_groups_changes_each_sub_program_that_it_applies_to():
    seen = []

    def merge(body):
        seen.append(len(body))
        return tw.PassManager(["cse"]).run(body)

    program = tw.parse(GROUPS)
    on_groups = a_pass(merge, on_groups=True, applies=lambda body: len(body) > 1)
    merged = tw.PassManager([on_groups]).run(program)
    assert seen == [3]
    assert (str(merged).count("exp("), str(merged).count("sin(")) == (1, 2)
    assert tw.SubGraphChecker(program, merged).check_result()


def test_a_group_whose_ops_all_go_still_prints_and_compiles():
    program = tw.parse(GROUPS)
    emptied = tw.PassManager([a_pass(tw.PassManager("remove_identity").run, on_groups=True)])
    result = tw.parse(str(emptied.run(program)))
    assert "multiply" not in str(result)
    assert tw.SubGraphChecker(program, result).check_result()


def test_a_pass_on_groups_that_is_given_to_compile_sees_the_final_groups(program):
    rules = tw.RuleSet("test_squash", on_groups=True)
    rules.rule(tw.Pattern("exp", tw.Capture("x")))(lambda x: tw.ops.relu(x))
    x = sample(4)
    assert_same(tw.compile(program, passes=[rules])(x), 2 * x.relu())


def headings(program, **options):
    log = io.StringIO()
    tw.PassManager(["simplify", "cse", "dce"], file=log, **options).run(program)
    lines = log.getvalue().splitlines()
    return [line[2:].split(":")[0] for line in lines if line.startswith("# ")]


@pytest.mark.parametrize(
    ("options", "printed"),
    [
        ({}, []),
        ({"print_after": True}, ["after simplify", "after cse", "after dce"]),
        ({"print_before": "dce", "print_after": ["cse"]}, ["after cse", "before dce"]),
        ({"print_before": lambda name: "s" in name}, ["before simplify", "before cse"]),
        ({"print_after": True, "only_changed": True}, ["after cse", "after dce"]),
        (
            {"print_before": ["simplify", "cse"], "print_after": "cse", "only_changed": True},
            ["before cse", "after cse"],
        ),
    ],
)
def test_the_program_is_printed_around_the_passes_that_a_filter_picks(program, options, printed):
    assert headings(program, **options) == printed


def test_what_is_printed_is_a_program(program, capsys):
    merged = tw.PassManager(["cse"], print_after=True).run(program)
    assert str(tw.parse(capsys.readouterr().out)) == str(merged)


def test_time_and_rules_are_reported_for_each_pass():
    manager = tw.PassManager(["simplify", "dce", "simplify"])
    manager.run(tw.parse("x: f32[4]; return negative(negative(x))"))
    first, _, again = manager.records
    assert list(manager.timings) == ["simplify", "dce"]
    assert manager.timings["simplify"] == first.seconds + again.seconds > 0
    assert manager.report().splitlines()[0].startswith("simplify: 2 -> 0 ops in ")
    assert (first.rules_fired, again.rules_fired) == (("cancel_negations",), ())


def with_foreign_value(program):
    return program.replace(outputs=tw.parse("y: f32[4]; return exp(y)").outputs)


def with_ill_typed_node(program):
    node = tw.Node(tw.ops.reduce_sum, program.inputs, {"axes": (0,)}, [program.inputs[0].type])
    return program.replace(outputs=node.results)


def with_cycle(program):
    inner = tw.ops.exp(program.inputs[0])
    outer = tw.ops.sin(inner)
    inner.node.operands = (outer,)
    return program.replace(outputs=[outer])


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (with_foreign_value, "belongs to another program"),
        (with_ill_typed_node, "the type differs"),
        (with_cycle, "a cycle: sin needs exp needs sin"),
        (lambda program: program.replace(outputs=[]), r"the outputs were f32\[4\] and are now"),
        (lambda program: program.replace(inputs=program.inputs * 2), "two inputs are named 'x'"),
        (lambda program: program.rebuild(lambda node: 0), "replaced by values, not by 0"),
        (lambda program: str(program), "gives a Program or None, not str"),
        (lambda program: {}["key"], "KeyError"),
    ],
)
def test_a_pass_that_breaks_the_program_is_named(program, function, cause):
    manager = tw.PassManager(["cse", a_pass(function, name="breaker"), "dce"])
    with pytest.raises(tw.PassError, match=f"the pass 'breaker' failed: .*{cause}"):
        manager.run(program)


def test_a_failing_test_of_applicability_is_named(program):
    with pytest.raises(tw.PassError, match=r"'test_pass' failed: ZeroDivisionError"):
        tw.PassManager([a_pass(print, applies=lambda program: 1 / 0)]).run(program)


def test_verification_reaches_into_groups_and_can_be_turned_off():
    breaker = a_pass(with_foreign_value, on_groups=True)
    with pytest.raises(tw.PassError, match=r"'test_pass' failed: .*another program"):
        tw.PassManager([breaker]).run(tw.parse(GROUPS))
    assert "undefined" in str(tw.PassManager([breaker], verify=False).run(tw.parse(GROUPS)))


def test_a_chain_of_20000_ops_needs_no_recursion():
    x = value = Input("x", tw.TensorType(torch.int32, (2, 2)))
    for _ in range(4000):
        negated = -(value + 1)
        value = tw.ops.transpose(-negated * 1, order=(1, 0))
    program = tw.parse(str(tw.Program("chain", [x], [value], single=True)))
    assert len(program) == 20_000

    every_pass = """
        decompose remove_identity simplify fold_constants cse dce fold_transposes
        make_broadcasts_explicit fuse_gemm_epilogues cluster
    """.split()
    grouped = tw.PassManager(every_pass).run(program)
    given = sample(2, 2, dtype=torch.int32)
    assert_same(tw.evaluate(grouped, given), given + 4000)
    assert tw.explain(grouped).kernels
