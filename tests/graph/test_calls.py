import pytest

import triweld as tw


@pytest.mark.parametrize("target", ["load_library", "aten", "aten.nothing", "aten.add.overloads"])
def test_a_call_names_an_operator_and_nothing_else(target):
    with pytest.raises(tw.TriweldError, match="torch has no operator"):
        tw.ops.fallback.apply(target=target, args=(), kwargs={}, results=())
