"""Programs that were written against a release keep working."""

import pytest

import triweld as tw
from tests.public_api import PIN, breaks, describe

PINNED = PIN.read_text("utf-8").splitlines()


def test_nothing_public_is_gone_or_changed_incompatibly():
    assert breaks(PINNED, describe()) == []


def test_no_name_or_op_is_handed_out_that_is_not_pinned():
    names = {line.partition("(")[0] for line in PINNED}
    ops = [name for name in dir(tw.ops) if "." not in name]
    assert {*(f"tw.{name}" for name in tw.__all__), *(f"op {name}" for name in ops)} <= names


def test_an_internal_op_is_not_handed_out_but_still_parses():
    assert not hasattr(tw.ops, "quick_sigmoid")
    assert len(tw.parse("x: f32[4]; return quick_sigmoid(x)")) == 1


def test_a_lost_method_and_a_changed_function_are_noticed(monkeypatch):
    monkeypatch.delattr(tw.Program, "save")
    monkeypatch.setattr("triweld.api.parse", lambda source, parameters=None: None)
    gone, changed = breaks(PINNED, describe())
    assert gone == "tw.Program.save is gone"
    assert changed.startswith("tw.parse(text, parameters=None) became")


@pytest.mark.parametrize(
    ("was", "now", "is_compatible"),
    [
        ("f(a)", "f(a, b=1, *, c=2, **more)", True),
        ("f(a, /, *, b=1)", "f(a, b=1)", True),
        ("f(a, b)", "f(a, b=1)", True),
        ("f(*, a, b)", "f(*, b, a)", True),
        ("f(a)", "f(a, b)", False),
        ("f(a)", "f(a, *, b)", False),
        ("f(a)", "f(b)", False),
        ("f(a)", "f(a, /)", False),
        ("f(a)", "f(*, a)", False),
        ("f(a, b)", "f(b, a)", False),
        ("f(a=1)", "f(a=2)", False),
        ("f(a=1)", "f(a)", False),
        ("f(a, *rest)", "f(a)", False),
        ("f(*rest)", "f(a=1, *rest)", False),
        ("f(**more)", "f()", False),
        ("f()", "f", False),
        ("f", "f()", False),
        ("triweld opt --save VALUE", "triweld opt --save", False),
    ],
)
def test_what_counts_as_a_break(was, now, is_compatible):
    assert (breaks([was], [now, "an addition"]) == []) == is_compatible
