"""Undoing what a function does to Python objects, such as setting an attribute."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch.nn.modules.lazy import LazyModuleMixin

_NOT_THE_USERS = {*sys.stdlib_module_names, "triweld", "triton"} - {"__main__"}


@contextlib.contextmanager
def objects_restored(*roots: Any) -> Iterator[None]:
    """Put back the contents of each object and container that the roots lead to. None is copied."""
    reached = _reachable(roots)
    before = [(x, _contents(x)) for x in reached if isinstance(x, dict | list | deque)]
    plain = [x for x in reached if isinstance(x, torch.Tensor) and not x.requires_grad]
    try:
        yield
    finally:
        for container, old in before:
            new = _contents(container)
            if len(new) != len(old) or any(map(operator.is_not, new, old)):
                container.clear()
                if isinstance(container, dict):
                    container.update(zip(old[::2], old[1::2]))
                else:
                    container.extend(old)
        for x in (x for x in plain if x.grad_fn is not None):
            with contextlib.suppress(RuntimeError):  # a view's history is that of its base
                x.detach_()


def _contents(container: Any) -> list[Any]:
    """A dict's keys and values alternate."""
    if not isinstance(container, dict):
        return list(container)
    return [x for item in list(dict.items(container)) for x in item]  # a subclass may load lazily


def _reachable(roots: Iterable[Any]) -> list[Any]:
    found = {id(x): x for x in roots}
    waiting = list(found.values())
    for item in waiting:
        new = {id(x): x for x in _held_by(item) if id(x) not in found}
        found |= new
        waiting += new.values()
    return waiting


def _held_by(item: Any) -> Iterable[Any]:
    if isinstance(item, dict | list | tuple | deque):
        return _contents(item)
    if isinstance(item, MethodType):
        return [item.__self__]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, FunctionType):
        return _named_by(item)
    # A lazy module changes its class as it takes its sizes, which cannot be undone.
    if isinstance(item, type | torch.Tensor | LazyModuleMixin) or inspect.ismodule(item):
        return []
    is_the_users = _is_the_users(type(item)) or isinstance(item, SimpleNamespace)
    return [vars(item)] if is_the_users and hasattr(item, "__dict__") else []


def _named_by(function: FunctionType) -> Iterator[Any]:
    """Its closure, and the globals that it names other than functions, which lead everywhere."""
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is not assigned yet
            yield cell.cell_contents
    if not function.__globals__.get("__name__", "").startswith("torch."):
        named = map(function.__globals__.get, function.__code__.co_names)
        yield from (x for x in named if not isinstance(x, FunctionType))


def _is_the_users(kind: type) -> bool:
    is_torchs = kind.__module__.startswith("torch.")
    is_state = issubclass(kind, torch.nn.Module | torch.optim.Optimizer)
    return is_state or not (is_torchs or kind.__module__.partition(".")[0] in _NOT_THE_USERS)
