"""The private parts of torch that programs need, less Dynamo, whose import takes seconds."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, ParamSpec, TypeVar, cast

import torch

from triweld.support.compat.versions import having, needing

with needing(torch):
    from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
    from torch._ops import HigherOrderOperator, OpOverload
    from torch.utils._python_dispatch import _disable_current_modes
    from torch.utils._pytree import tree_leaves, tree_map_only

    having(
        torch, "_C._dispatch_has_kernel _C._len_torch_dispatch_stack ops.aten.add.Tensor._schema"
    )

__all__ = ["HigherOrderOperator", "OpOverload", "tree_leaves", "tree_map_only"]
P = ParamSpec("P")
R = TypeVar("R")
without_modes = _disable_current_modes  # hides ops from the user's dispatch modes
count_of_modes = torch._C._len_torch_dispatch_stack


def schema_of(operator: Any) -> torch.FunctionSchema:
    return operator._schema


def has_kernel(operator: Any) -> bool:
    return bool(torch._C._dispatch_has_kernel(operator.name()))


def breaking_the_graph(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable` for a function that runs a program, with no import of Dynamo."""

    @functools.wraps(function)
    def untraced(*args: P.args, **kwargs: P.kwargs) -> R:
        return function(*args, **kwargs)

    # The attributes end a trace that reaches it. The strategy keeps Dynamo out of the call itself.
    reason = "tw.as_module makes a program that torch.compile can take whole"
    vars(untraced).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=reason)
    skip = _FrameAction.SKIP
    set_code_exec_strategy(cast(FunctionType, untraced).__code__, _FrameExecStrategy(skip, skip))
    return untraced
