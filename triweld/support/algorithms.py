"""Graph algorithms on plain keys. A graph is a mapping from each key to the keys that it needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import networkx as nx

T = TypeVar("T", bound=Hashable)


def topological_order(needs: Mapping[T, Iterable[T]], priority: Callable[[T], Any]) -> list[T]:
    """Each key after those it needs, and otherwise by rising priority."""
    graph: nx.DiGraph[T] = nx.DiGraph()
    graph.add_nodes_from(needs)
    graph.add_edges_from((need, key) for key, needed in needs.items() for need in needed)
    return list(nx.lexicographical_topological_sort(graph, key=priority))


def dead_after(steps: Sequence[Iterable[T]], kept: Container[T] = ()) -> list[list[T]]:
    """Liveness in straight-line code: for each step, the keys that it is the last to touch."""
    last = {key: position for position, keys in enumerate(steps) for key in keys}
    return [
        [key for key in dict.fromkeys(keys) if last[key] == position and key not in kept]
        for position, keys in enumerate(steps)
    ]


def find_cycle(needs: Mapping[T, Iterable[T]]) -> list[T]:
    """Keys that need each other in a ring, or nothing."""
    graph: nx.DiGraph[T] = nx.DiGraph([(key, need) for key in needs for need in needs[key]])
    return next(iter(nx.simple_cycles(graph)), [])


def beyond_minimum_cut(
    needs: Mapping[T, Iterable[T] | None], costs: Mapping[T, float], wanted: Iterable[T]
) -> list[T]:
    """The keys to recompute, so that saving the rest of what `wanted` needs costs least.

    A key that needs None cannot be recomputed.
    """
    number = {key: 2 * position for position, key in enumerate(needs)}  # +1 once it is at hand
    source, sink = -1, -2
    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from([source, sink])
    for key, needed in needs.items():
        graph.add_edge(number[key], number[key] + 1, capacity=costs[key])
        starts = [source] if needed is None else [number[need] + 1 for need in needed]
        graph.add_edges_from((start, number[key], {"capacity": math.inf}) for start in starts)
    graph.add_edges_from((number[key] + 1, sink, {"capacity": math.inf}) for key in wanted)
    _, (_, beyond) = nx.minimum_cut(graph, source, sink)
    return [key for key in needs if number[key] in beyond]
