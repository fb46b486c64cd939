"""A group's spec: it is printed, read back, verified, and derived only once."""

import copy
import dataclasses
import pickle
from unittest import mock

import pytest
import torch

import triweld as tw
from tests.helpers import assert_round_trips, assert_same, sample
from triweld.fusion.loops import spec
from triweld.graph.ops.group import spec_of

LAYER = """
def layer(x: f32[n, 8], w: f32[8, 4]):
    with kernel('matmul', b=1, m=n, n=4, k=8, anchors=[t0], lines=['model.py:3']):
        t0: f32[n, 4] = matmul(x, w)
        t1: f32[n, 4] = exp(t0)
        yield t1
    return t1
""".lstrip()


def test_a_kernel_is_printed_with_its_kind_loops_anchors_and_lines():
    b = tw.NetBuilder()
    x = b.create_input("float32", ("rows", 30), "x")
    grouped = tw.PassManager(["cluster"]).run(b.build(total := b.reduce_sum(b.exp(x), 1)))
    line = total.value.node.line
    assert f"with kernel('reduction', x=rows, r=30, anchors=[t1], lines=['{line}']):" in str(
        grouped
    )
    assert_round_trips(grouped)


def test_a_spec_is_read_back_copied_and_compiled():
    program, inputs = tw.parse(LAYER), (sample(5, 8), sample(8, 4))
    for each in (program, copy.deepcopy(program), pickle.loads(pickle.dumps(program))):
        assert str(each) == LAYER
        assert_same(tw.compile(each)(*inputs), (inputs[0] @ inputs[1]).exp())


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("k=8", "k=9", r"declared as matmul\(b=1, m=n, n=4, k=9\).* make it matmul.*k=8"),
        ("[t0]", "[t1]", r"anchors at \[1\], but .* anchors at \[0\]"),
        ("[t0]", "[x]", "anchors of a kernel are ops inside it"),
        ("'matmul'", "'reduction'", "declared as reduction.* make it matmul"),
        ("'matmul'", "'attention'", "declared as attention"),
        ("'matmul'", "'bundle'", "nothing but single kernels"),
        ("'matmul'", "'matmull'", "kind of kernel.*matmull"),
        ("'matmul', ", "", "a kernel opens like"),
        ("'model.py:3'", "3", "a kernel opens like"),
        ("exp(t0)", "cumsum(t0, axis=1)", "cannot be one kernel"),
    ],
)
def test_a_spec_that_does_not_fit_its_ops_is_refused(old, new, cause):
    with pytest.raises(tw.ParseError, match=cause):
        tw.parse(LAYER.replace(old, new))


def test_the_verifier_blames_a_pass_that_leaves_a_wrong_spec():
    @tw.graph_pass
    def relabel(program):
        (node,) = program
        wrong = dataclasses.replace(spec_of(node), kind="pointwise")
        relabelled = tw.Node(
            node.op, node.operands, node.attrs | {"spec": wrong}, [node.result.type]
        )
        return program.replace(nodes=(), outputs=relabelled.results)

    with pytest.raises(tw.PassError, match=r"'relabel' failed: .*declared as pointwise"):
        tw.PassManager([relabel]).run(tw.parse(LAYER))


def test_a_group_without_a_spec_gets_one():
    bare = tw.parse(LAYER.replace(LAYER.splitlines()[1], "    with group:"))
    assert "with group:" in str(bare)
    specified = tw.PassManager(["specify_kernels"]).run(bare)
    assert str(specified) == LAYER.replace(", lines=['model.py:3']", "")


def test_each_attention_kernel_is_derived_once():
    heads = [torch.empty(2, 256, 64, device="meta", requires_grad=True) for _ in range(3)]
    derive = mock.Mock(wraps=spec._DERIVATIONS["attention"])
    with mock.patch.dict(spec._DERIVATIONS, attention=derive):
        report = tw.explain(
            lambda q, k, v: (q @ k.mT).softmax(-1) @ v, *heads, train=True, attention="kernel"
        )
    assert derive.call_count == [kernel.kind for kernel in report.kernels].count("attention") == 3
