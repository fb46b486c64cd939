"""The methods that a user of torch or NumPy expects of a variable. Each calls the builder."""

from __future__ import annotations

import difflib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from triweld.graph.symbolic.expressions import product
from triweld.graph.types import as_axis

_REDUCTIONS = {name: f"reduce_{name}" for name in "sum prod mean var max min all any".split()}
_REDUCTIONS |= {"amax": "reduce_max", "amin": "reduce_min"}
_OTHER_NAMES = _REDUCTIONS | {"to": "cast", "astype": "cast", "clamp": "clip", "neg": "negative"}
_OTHER_NAMES |= {"unsqueeze": "expand_dims", "detach": "stop_gradient", "clone": "identity"}
_OTHER_KEYWORDS = {"dim": "axis", "keepdims": "keepdim"}
_ELSEWHERE = {
    "backward": "builder.grad gives gradients, and tw.as_module gives them to torch",
    "item": "it has no value until the program runs",
    "numpy": "it has no value until the program runs",
    "size": "use its shape",
    "where": "use builder.select(condition, x, y)",
    "masked_fill": "use builder.select(mask, value, x)",
}


def _listed(sizes: tuple[Any, ...]) -> Any:
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], list | tuple) else sizes


def _transposed(x: Any, *axes: Any) -> Any:
    """`x.transpose`: two integers are swapped, as in torch, and else it is NumPy's new order."""
    order = list(range(x.ndim))
    if len(axes) != 2:
        return x.builder.transpose(x, _listed(axes) or order[::-1])
    a, b = (as_axis(axis, x.ndim) for axis in axes)
    order[a], order[b] = b, a
    return x.builder.transpose(x, order)


def _flattened(x: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    shape = x.shape or (1,)
    start, end = as_axis(start_dim, len(shape)), as_axis(end_dim, len(shape)) + 1
    return x.builder.reshape(x, (*shape[:start], product(shape[start:end]), *shape[end:]))


_OWN: dict[str, Callable[..., Any]] = {
    "reshape": lambda x, *shape: x.builder.reshape(x, _listed(shape)),
    "view": lambda x, *shape: x.builder.reshape(x, _listed(shape)),
    "permute": lambda x, *order: x.builder.transpose(x, _listed(order)),
    "transpose": _transposed,
    "flatten": _flattened,
    "float": lambda x: x.builder.cast(x, "float32"),
}
# Those of torch that have these names do something else.
_NOT_METHODS = ("gather", "scatter", "scatter_add", "repeat", "split", "select", "pad", "sort")


def method_of(x: Any, name: str) -> Callable[..., Any]:
    """The builder's method bound to `x`, so that `x.relu()` is `builder.relu(x)`."""
    if name in _OWN:
        return functools.partial(_OWN[name], x)
    method = getattr(x.builder, _OTHER_NAMES.get(name, name), None)
    parameters = list(inspect.signature(method).parameters) if callable(method) else []
    if method is None or parameters[:1] != ["x"] or name in _NOT_METHODS:
        raise AttributeError(f"a variable has no attribute {name!r}{_suggestion(x, name)}")

    def call(*args: Any, **kwargs: Any) -> Any:
        return method(x, *args, **{_OTHER_KEYWORDS.get(k, k): item for k, item in kwargs.items()})

    return call


def _suggestion(x: Any, name: str) -> str:
    if name in _ELSEWHERE:
        return f"; {_ELSEWHERE[name]}"
    known = [each for each in dir(type(x.builder)) if not each.startswith("_")]
    close = difflib.get_close_matches(name, known, 1)
    return f"; try builder.{close[0]}(...)" if close else ""
