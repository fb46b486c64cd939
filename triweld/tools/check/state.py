"""What a call is given, may change, and gives back: tensors, wherever held, and random state."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from inspect import ismodule
from typing import Any

import torch

from triweld.support.compat.of_eager import base_of
from triweld.support.compat.of_torch import tree_leaves, tree_map


@contextmanager
def same_random_numbers(seed: int = 0) -> Iterator[None]:
    """Draw as every other such block does, and leave the user's generators as they were."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield


def numbered(stem: str, values: Sequence[Any]) -> dict[str, Any]:
    return {f"{stem} {position}": value for position, value in enumerate(values)}


def leaves_of(tree: Any) -> list[Any]:
    """The leaves of a pytree. An object that holds tensors, such as a cache, gives those."""
    return [item for leaf in tree_leaves(tree) for item in _tensors_within(leaf) or [leaf]]


def state_of(function: Callable[..., Any], arguments: Any) -> dict[str, Any]:
    state = numbered("input", leaves_of(arguments))
    if isinstance(owner := _owner(function), torch.nn.Module):
        state.update([*owner.named_parameters(), *owner.named_buffers()])
    return state | {f".grad of {name}": x.grad for name, x in state.items() if _has_grad(x)}


def own_copy(tree: Any) -> Any:
    """A copy of all in `tree` that holds tensors. Strides and shared storage stay as they are."""
    held = {id(leaf): _tensors_within(_owner(leaf)) for leaf in tree_leaves(tree)}
    memo: dict[int, Any] = {}
    for x in itertools.chain(*held.values()):
        if x.grad_fn is not None and id(x) not in memo:  # torch copies only leaves
            memo[id(x)] = copy.deepcopy(x.detach(), memo).requires_grad_()
        elif _has_grad(x):  # and leaves a parameter's gradient behind
            copy.deepcopy(x, memo).grad = copy.deepcopy(x.grad, memo)
        elif _is_plain_view(x):  # and forgets the base, which torch.compile needs to update it
            base: Any = copy.deepcopy(base_of(x), memo)
            memo.setdefault(id(x), base.as_strided(x.shape, x.stride(), x.storage_offset()))
    return tree_map(lambda leaf: copy.deepcopy(leaf, memo) if held[id(leaf)] else leaf, tree)


def leaves_only_where(original: Any, copies: Any) -> Any:
    """`copies`, made non-leaves where `original` has them, so that they can be updated in place."""
    pairs = zip(tree_leaves(original), tree_leaves(copies), strict=True)
    with torch.enable_grad():
        inner = {
            id(new): new.new_empty_strided(new.shape, new.stride()).copy_(new)
            for old, new in pairs
            if torch.is_tensor(old) and old.grad_fn and 0 not in old.stride()
        }
    return tree_map(lambda x: inner.get(id(x), x), copies)


def _owner(item: Any) -> Any:
    """A module for its method, and otherwise `item` itself."""
    owner = getattr(item, "__self__", None)
    return owner if isinstance(owner, torch.nn.Module) else item


def _has_grad(x: Any) -> bool:
    return torch.is_tensor(x) and x.is_leaf and x.grad is not None


def _is_plain_view(x: torch.Tensor) -> bool:
    base = base_of(x)
    if type(base) is not torch.Tensor or x.requires_grad or base.requires_grad:
        return False
    return base.dtype == x.dtype and not (x.is_conj() or x.is_neg())


def _tensors_within(holder: Any) -> list[torch.Tensor]:
    tensors, waiting, seen = [], [holder], set()
    for item in waiting:
        is_code = (callable(item) or ismodule(item)) and not isinstance(item, torch.nn.Module)
        if torch.is_tensor(item):
            tensors.append(item)
        elif not is_code and id(item) not in seen:
            seen.add(id(item))
            waiting += tree_leaves(getattr(item, "__dict__", {}))
    return tensors
