"""Faults are planted at each stage. The shrinker has to find them, and its script to show them."""

import math
import runpy

import pytest
import torch
import torch.nn.functional as F

import triweld as tw
from tests.helpers import DEVICE, sample
from triweld.frontend.fx import importer
from triweld.testing import Mismatch, assert_matches
from triweld.tools.check.shrinking import fewest


@pytest.fixture(autouse=True)
def _scripts_go_to_the_test(monkeypatch, tmp_path):
    monkeypatch.setenv("TRIWELD_REPRODUCERS", str(tmp_path / "made on demand"))


@pytest.fixture
def plant():
    with pytest.MonkeyPatch.context() as patch:
        yield patch


def mismatch(subject, *inputs, **arguments):
    with pytest.raises(Mismatch) as raised:
        assert_matches(subject, *inputs, **arguments)
    return raised.value


def assert_reproduces_until_fixed(found, plant):
    assert str(found.script) in str(found)
    with pytest.raises(Mismatch):
        runpy.run_path(str(found.script), run_name="__main__")
    plant.undo()
    runpy.run_path(str(found.script), run_name="__main__")


def long_program(middle):
    b = tw.NetBuilder('"""odd\\name')
    x = b.create_input("float32", ("the '''\"\"\" rows", 8), "x")
    w = b.parameter(sample(8, 8) / 3, "w")
    for layer in range(12):
        x = b.sigmoid(x @ w + 0.5) if layer != 9 else middle(b, x)
    return b.build(x)


def op_names(found):
    return [node.op.name for node in tw.parse(found.shrunk)]


def test_a_wrong_kernel_in_a_long_program_is_cut_down_to_its_op(plant):
    plant.setattr(tw.ops.cos, "spellings", {"float": "libdevice.cosh({0})"})
    found = mismatch(long_program(lambda b, x: b.cos(x)))
    assert op_names(found) == ["cos"] and found.culprit.startswith("the kernel")
    assert "1 of 34 ops are enough (test_shrinking.py:" in str(found)
    assert_reproduces_until_fixed(found, plant)


def test_a_fault_that_takes_two_ops_keeps_both_and_its_options():
    rules, x = tw.RuleSet("test_cancelling"), tw.Capture("x")
    rules.rule(tw.Pattern("sqrt", tw.Pattern("square", x)))(lambda x: x)
    program = long_program(lambda b, x: b.sqrt(b.square(x - 0.6)))
    found = mismatch(program, options={"passes": [rules], "target": "sm_80"})
    assert op_names(found) == ["square", "sqrt"]
    assert "the pass 'test_cancelling' here" in found.script.read_text("utf-8")
    with pytest.raises(Mismatch, match="the pass 'test_cancelling'"):
        runpy.run_path(str(found.script))


def test_a_fault_in_a_write_keeps_its_data_and_its_constant(plant):
    plant.setattr(tw.ops.cos, "spellings", {"float": "tl.where({0} > 90, 0.0, libdevice.cos({0}))"})
    text = "x: f32[9]; c: const[f32[9]]; new = write(x, add(exp(x), cos(c))); return ()"
    found = mismatch(tw.parse(text), c=torch.arange(9.0, device=DEVICE) * 12)
    assert op_names(found) == ["cos"] and "const[f32[9]]" in found.shrunk
    assert_reproduces_until_fixed(found, plant)


def model(x, w):
    hidden = F.layer_norm(x @ w, (8,)).add_(1)
    torch._dynamo.graph_break()
    first, second = hidden.split(4, dim=1)
    return torch.sin(first.masked_fill(second > 9, math.inf)).sum()


def test_a_fault_in_a_backward_is_cut_down_to_its_torch_op(plant):
    plant.setattr(tw.ops.cos, "spellings", {"float": "libdevice.cosh({0})"})
    found = mismatch(model, sample(4, 8), sample(8, 8, grad=True))
    assert found.difference.startswith("gradient of input 1")
    assert found.shrunk == "def shrunk(in0):\n    sin = torch.sin(in0)\n    return (sin,)\n"
    assert_reproduces_until_fixed(found, plant)


def test_a_fault_in_the_import_from_aten_is_found_though_no_kernel_is_to_blame(plant):
    def swapped(target, find=importer.find_lowering):
        return find(torch.ops.aten.minimum.default if "maximum" in str(target) else target)

    plant.setattr(importer, "find_lowering", swapped)
    found = mismatch(lambda x: x.T[1:].maximum(x[:-1]).clamp(max=math.inf), sample(5, 5))
    assert found.culprit.startswith("no single pass or kernel") and "1 of 5 ops" in str(found)
    inputs = torch.load(found.script.with_name("inputs.pt"))
    assert "in0.maximum(in1)" in found.shrunk and inputs[0].stride() == (1, 5)
    assert_reproduces_until_fixed(found, plant)


def test_a_fault_inside_a_checkpoint_is_cut_from_the_imported_program(plant):
    def function(x):
        return torch.utils.checkpoint.checkpoint(lambda x: x.exp().cos(), x, use_reentrant=False)

    plant.setattr(tw.ops.cos, "spellings", {"float": "libdevice.cosh({0})"})
    found = mismatch(function, sample(6, 5), dynamic=True)
    assert op_names(found) == ["cos"]
    assert_reproduces_until_fixed(found, plant)


def test_a_crash_keeps_its_type_and_gains_a_reproducer(plant):
    plant.setattr(tw.ops.cos, "spellings", {})
    with pytest.raises(KeyError) as raised:
        assert_matches(long_program(lambda b, x: b.cos(x)))
    (note,) = raised.value.__notes__
    assert note.startswith("1 of 34 ops") and "= cos(" in note and "reproduce.py" in note


def test_a_folder_that_cannot_be_written_does_not_hide_the_mismatch(plant, tmp_path):
    plant.setattr(tw.ops.cos, "spellings", {"float": "libdevice.cosh({0})"})
    (tmp_path / "made on demand").touch()
    found = mismatch(tw.parse("x: f32[4]; return cos(x)"))
    assert found.script is None and "could not be written" in str(found)


def test_the_search_is_logarithmic_and_stops_at_its_deadline():
    tried = []

    def fails(items):
        tried.append(items)
        return {313, 314, 1700} <= set(items)

    assert fewest(range(2000), fails, math.inf) == [313, 314, 1700] and len(tried) < 70
    assert fewest(range(9), fails, 0) == list(range(9))
