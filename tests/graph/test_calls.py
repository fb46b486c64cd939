import pytest

import triweld as tw
from triweld.graph.nodes import OPS


@pytest.mark.parametrize("target", ["load_library", "aten", "aten.nothing", "aten.add.overloads"])
def test_a_call_names_an_operator_and_nothing_else(target):
    with pytest.raises(tw.TriweldError, match="torch has no operator"):
        OPS["fallback"].apply(target=target, args=(), kwargs={}, results=())


CONV = {"strides": (1, 1), "paddings": (0, 0), "dilations": (1, 1), "groups": 1}


@pytest.mark.parametrize(
    ("op", "operands", "attrs", "message"),
    [
        ("alias", 1, {"shape": (4,), "strides": (1, 1), "offset": 0, "of": ()}, "each axis"),
        ("conv2d_input_grad", 2, {"shape": (2, 2, 3, 3), "mode": 1, **CONV}, "argument 'mode'"),
        ("conv2d_input_grad", 2, {"shape": (2, 2, 3, 3), "data_format": "x", **CONV}, "format"),
        ("conv2d_weight_grad", 2, {"shape": (2, 2, 2, 2), **CONV}, "upstream gradient of"),
    ],
)
def test_attributes_that_torch_would_choke_on_are_refused(op, operands, attrs, message):
    b = tw.NetBuilder()
    x = b.create_input("float32", (2, 2, 2, 2))
    with pytest.raises(tw.TriweldError, match=message):
        b.apply(OPS[op], *[x] * operands, **attrs)
