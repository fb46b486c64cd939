"""A graph that updates an input is right only while its inputs overlap as they did when traced.

AOTAutograd moves each update to the end, and merges the inputs that share storage at fixed offsets.
Dynamo has no guard on either, so one is added here.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from triweld.support.calling.overlaps import overlapping_pairs, overlaps_itself
from triweld.support.compat import of_eager, of_torch
from triweld.support.errors import TriweldError
from triweld.support.tensors import span_of

INPUTS_ARE_GUARDED = "triweld_inputs_are_guarded"  # in the `meta` of a forward's module


class OverlapGuard:
    """Has Dynamo trace again when what overlaps a written input changes."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any]) -> None:
        self._nodes = module.graph.find_nodes(op="placeholder")
        self._results: Any = module.graph.output_node().args[0]
        self._inputs = inputs
        self._guarded = [k for k, x in enumerate(self._nodes) if of_torch.is_guardable(x)]
        self.written: set[int] = set()
        self.is_merged = False

    def note(self, forward: GraphModule) -> None:
        """Learn from AOTAutograd's graph which inputs are written."""
        self.written, self.is_merged = of_torch.written_arguments(forward.graph)
        forward.meta[INPUTS_ARE_GUARDED] = bool(self.written and self.written <= {*self._guarded})

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Install the guard. It gives `compiled`, unless that is wrong for these very inputs."""
        if self.written.isdisjoint(self._guarded):
            return compiled
        # In the order of their addresses, most of which stay, so that each call sorts few.
        self._guarded.sort(key=lambda k: [x.data_ptr() for x in storing([self._inputs[k]])])
        owners = [k for k in self._guarded for _ in storing([self._inputs[k]])]
        given = [self._inputs[k] for k in self._guarded]
        tensors = list(storing(given))
        written = {n for n, k in enumerate(owners) if k in self.written}
        storages = _storages(tensors)
        if self.is_merged:
            written = {n for n, x in enumerate(storages) if x in {storages[m] for m in written}}
        arrangement = functools.partial(_arrangement, written, self.is_merged)
        traced = arrangement(tensors)
        nodes = [self._nodes[k] for k in self._guarded]
        is_flat = list(map(id, tensors)) == list(map(id, given))
        is_simple = is_flat and not (self.is_merged or traced[0])
        spans = fixed_spans(x.meta["example_value"] for x in nodes) if is_simple else None
        # A symbolic stride that Dynamo does not know to be dense may come to fold an input up.
        is_simple &= bool(spans) or all(tensors[k].is_contiguous() for k in written)

        def holds(*values: torch.Tensor) -> bool:
            if is_simple and lie_apart(values, spans or map(_most_bytes, values)):
                return True
            return arrangement(values if is_flat else list(storing(values))) == traced

        of_torch.guard_inputs(nodes, holds, "inputs overlap an updated one in another way")
        is_handled = all(
            storages[a] == storages[b] if self.is_merged else a != b and tensors[a] is tensors[b]
            for a, b in traced[0]
        )
        if not is_handled:
            return _refuse_unseen_overlap
        return self._returning_its_inputs(compiled) if self.is_merged else compiled

    def _returning_its_inputs(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Where the graph returns an updated input that was merged, torch 2.11 gives its base."""
        positions = {id(x.meta.get("example_value")): k for k, x in enumerate(self._nodes)}
        returned = [positions.get(id(x.meta.get("example_value", x))) for x in self._results]

        def run(*arguments: Any) -> list[Any]:
            results = zip(compiled(*arguments), returned, strict=True)
            return [y if k is None else arguments[k] for y, k in results]

        return run


def refuse_overlaps(arguments: Sequence[Any], written: Collection[int]) -> None:
    """Raise if an argument that is updated overlaps any. This is for where Dynamo has no guard."""
    held = [(k, y) for k, x in enumerate(arguments) if torch.is_tensor(x) for y in storing([x])]
    updated = {n for n, (k, _) in enumerate(held) if k in written}
    if _arrangement(updated, False, [x for _, x in held])[0]:
        _refuse_unseen_overlap()


def storing(values: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """The strided tensors that hold their elements. A subclass such as `DTensor` wraps some."""
    for x in values:
        if hasattr(x, "__tensor_flatten__"):
            inner = (getattr(x, name) for name in x.__tensor_flatten__()[0])
            yield from storing(filter(torch.is_tensor, inner))
        elif x.layout == torch.strided and not (x.is_nested or of_eager.wraps_its_data(x)):
            yield x


def _storages(tensors: Sequence[torch.Tensor]) -> list[int]:
    """For each, the position of the first that has its storage."""
    held = [x.untyped_storage() for x in tensors]
    first: dict[int, int] = {}
    return [first.setdefault(id(storage), k) for k, storage in enumerate(held)]


def _arrangement(
    written: Collection[int], is_merged: bool, tensors: Sequence[torch.Tensor]
) -> tuple[frozenset[tuple[int, int]], Hashable]:
    """All that a traced graph takes for granted: which overlap, and where merged inputs lie."""
    pairs = frozenset(overlapping_pairs(tensors, written))
    if not is_merged:
        pairs |= {(k, k) for k in written if overlaps_itself(tensors[k])}
    if not (pairs or is_merged):
        return pairs, None
    return pairs, (*_storages(tensors), *(_place(tensors[k]) for k in written))


def _place(x: torch.Tensor) -> Hashable:
    base = of_eager.base_of(x)
    of_base = None if base is None else _place(base)
    return x.shape, x.stride(), x.storage_offset(), _most_bytes(x), of_base


def _most_bytes(x: torch.Tensor) -> int:
    return x.untyped_storage().nbytes()


def _refuse_unseen_overlap(*arguments: Any) -> Any:
    raise TriweldError(
        "an input that is updated in place overlaps itself or another, and torch cannot trace that",
        hint="pass a copy, or make two that overlap views of one tensor",
    )


def fixed_spans(traced: Iterable[torch.Tensor]) -> list[int] | None:
    """The bytes that each tensor reaches over, unless a size or a stride is symbolic."""
    tensors = list(traced)
    if not all(isinstance(n, int) for x in tensors for n in (*x.shape, *x.stride())):
        return None
    return [span_of(x.shape, x.stride()) * x.itemsize for x in tensors]


def lie_apart(tensors: Iterable[torch.Tensor], spans: Iterable[int]) -> bool:
    """A quick test for the usual case. `spans` are the bytes that each tensor reaches over."""
    end = 0
    for start, span in sorted(zip(map(torch.Tensor.data_ptr, tensors), spans)):
        if start < end:
            return False
        end = start + span
    return True


def detach_overlaps(arguments: list[Any], written: Collection[int]) -> None:
    """Replace each argument that is read where another is written by a copy.

    Kernels update an input in place, so they must not meet its elements under another name.
    """
    read = {other for _, other in overlapping_pairs(arguments, written)}
    if not read.isdisjoint(written):
        raise TriweldError("two inputs that are updated in place overlap", hint="pass a copy")
    for position in read:
        arguments[position] = arguments[position].clone()
