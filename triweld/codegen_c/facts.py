"""What is known about each tile before the kernel runs: how it varies, and between which ends."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

from triweld.codegen_c.ir import Function, Node, limits

Interval = tuple[int, int]
Steps = tuple[int | None, ...]
LINEAR: dict[str, Callable[[int, int], int]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
}
SHORTEST_STRETCH = 8  # from one quotient to the next; a shorter one leaves a vector half empty
_FROM_MEMORY = ("load", "gather", "copy", "carried", "reduce", "scan", "dot")


@dataclass(frozen=True)
class Fact:
    """What is known of a tile. Unless it is linear, steps hold only between two quotients."""

    varies: frozenset[int]  # the axes along which its elements may differ
    steps: Steps  # from one element to the next along each axis, if that is a known number
    is_linear: bool
    bends: frozenset[int]  # the axes along which it is not linear
    interval: Interval | None  # None if it may have wrapped around, or is a float
    first: int | None  # equal for tiles whose first elements are; None if a tile in memory decides
    known_after: int  # the position of the last scalar from memory that `first` needs, or -1
    loops: frozenset[Node]  # the induction variables that it depends on
    has_program: bool  # it depends on the program's number


class Facts(dict[Node, Fact]):
    """Each node's fact. `ranges` holds the ends of each integer parameter, by its position."""

    def __init__(self, function: Function, ranges: Mapping[int, Interval], programs: int) -> None:
        self._ranges, self._programs = ranges, programs
        self._firsts: dict[Hashable, int] = {}
        self.positions = {node: position for position, node in enumerate(function.nodes)}
        for node in self.positions:
            if node.type:
                self[node] = self._derive(node)

    def repeated_offsets(self, offset: Node) -> tuple[Node, int, int] | None:
        """`index`, `every` and `step`, if a row of offsets rises as `index // every * step` does.

        The channels that a convolution's narrow groups read do.
        """
        node, step = offset, 1
        while node.kind in ("addi", "subi", "muli") and self[node].interval:
            varying = [k for k, x in enumerate(node.operands) if self[x].varies]
            if varying != [0] and (varying != [1] or node.kind == "subi"):
                return None
            if node.kind == "muli":
                low, high = self[node.operands[1 - varying[0]]].interval or (0, 1)
                step *= low if low == high else 0
            node = node.operands[varying[0]]
        if node.kind != "divsi":
            return None
        index, divisor = (self[x] for x in node.operands)
        every, most = divisor.interval or (0, 1)
        counts_up = index.is_linear and index.steps[-1] == 1 and (index.interval or (-1,))[0] >= 0
        fits = counts_up and 0 < step <= every == most
        return (node.operands[0], every, step) if fits else None

    def _derive(self, node: Node) -> Fact:
        varies = self._varies(node)
        steps = self._steps(node)
        loops = frozenset([node] if node.kind == "induction" else [])
        known_after = max((self[x].known_after for x in node.operands), default=-1)
        if node.kind == "induction":
            known_after = -1
        elif self._is_a_fixed_scalar(node):
            loops, known_after = node.loops, self.positions[node]
        return Fact(
            varies,
            tuple(step if axis in varies else 0 for axis, step in enumerate(steps)),
            not varies or self._is_linear(node),
            self._bends(node, varies),
            None if node.is_float else self._interval(node),
            self._first(node),
            known_after,
            loops.union(*(self[x].loops for x in node.operands)),
            node.kind == "program_id" or any(self[x].has_program for x in node.operands),
        )

    def _varies(self, node: Node) -> frozenset[int]:
        if node.kind == "view":
            moved = (node.attribute[axis] for axis in self[node.operands[0]].varies)
            return frozenset(axis for axis in moved if axis is not None)
        if node.kind in ("range", "carried", "reduce", "scan", "dot"):
            return frozenset(range(len(node.shape)))
        return frozenset().union(*(self[x].varies for x in node.operands))

    def _steps(self, node: Node) -> Steps:
        given = [self[x].steps for x in node.operands]
        if node.kind == "range":
            return (1,)
        if node.kind == "view":
            moved = dict(zip(node.attribute, given[0]))
            return tuple(map(moved.get, node.axes))
        if node.kind in ("divsi", "remsi"):
            _, divisor = self[node.operands[1]].interval or (0, 0)
            if divisor < SHORTEST_STRETCH:
                return (None,) * len(node.shape)
        if node.kind in ("extsi", "remsi"):
            return given[0]
        if node.kind == "divsi":
            return (0,) * len(node.shape)
        if node.kind == "muli":
            for steps, factor in zip(given, reversed(node.operands)):
                low, high = self[factor].interval or (0, 1)
                if low == high:
                    return tuple(step and step * low for step in steps)
            return tuple(0 if pair == (0, 0) else None for pair in zip(*given))
        if node.kind in LINEAR:
            combine = LINEAR[node.kind]
            return tuple(None if a is None or b is None else combine(a, b) for a, b in zip(*given))
        return (None,) * len(node.shape)

    def _is_linear(self, node: Node) -> bool:
        given = [self[x] for x in node.operands]
        if node.kind == "muli" and all(fact.varies for fact in given):
            return False
        if node.kind == "extsi":
            return given[0].is_linear and given[0].interval is not None
        return node.kind in ("range", "view", *LINEAR) and all(fact.is_linear for fact in given)

    def _bends(self, node: Node, varies: frozenset[int]) -> frozenset[int]:
        given = [self[x] for x in node.operands]
        if node.kind == "view":
            return varies.intersection(node.attribute[axis] for axis in given[0].bends)
        is_exact = node.kind in ("range", *LINEAR) or (node.kind == "extsi" and given[0].interval)
        squared = given[0].varies & given[1].varies if node.kind == "muli" else frozenset()
        return squared.union(*(fact.bends for fact in given)) if is_exact else varies

    def _interval(self, node: Node) -> Interval | None:
        whole = limits(node.type)
        if node.kind == "view":
            return self[node.operands[0]].interval
        if node.kind not in LINEAR:
            given = [self[x].interval or limits(x.type) for x in node.operands]
            low, high = self._unwrapped(node, given) or whole
            return (low, high) if whole[0] <= low <= high <= whole[1] else whole
        left, right = (self[x].interval for x in node.operands)
        if left is None or right is None:
            return None
        ends = [LINEAR[node.kind](a, b) for a in left for b in right]
        return (min(ends), max(ends)) if whole[0] <= min(ends) and max(ends) <= whole[1] else None

    def _unwrapped(self, node: Node, given: list[Interval]) -> Interval | None:
        lows, highs = [low for low, _ in given], [high for _, high in given]
        match node.kind:
            case "constant":
                return node.attribute, node.attribute
            case "range":
                return node.attribute, node.attribute + node.shape[0] - 1
            case "argument":
                return self._ranges.get(node.attribute)
            case "program_id" | "num_programs":
                return 0, self._programs
            case "induction":
                return lows[0], max(lows[0], highs[1])
            case "extsi" | "trunci":
                return given[0]
            case "absi" if lows[0] >= 0:
                return given[0]
            case "reduce" if node.attribute.combiner in ("minsi", "maxsi"):
                return given[0]
            case "select":
                return min(lows[1:]), max(highs[1:])
            case "minsi":
                return min(lows), min(highs)
            case "maxsi":
                return max(lows), max(highs)
            case "divsi" if lows[1] >= 0:  # a divisor of zero counts as one
                least = max(lows[1], 1)
                return min(lows[0] // least, 0), max(highs[0] // least, 0)
            case "divsi":
                largest = max(-lows[0], highs[0])
                return -largest, largest
            case "remsi":
                largest = max(-lows[1], highs[1])
                return max(min(lows[0], 0), -largest), min(max(highs[0], 0), largest)
        return None

    def _is_a_fixed_scalar(self, node: Node) -> bool:
        """Whether it is an integer from memory, such as a group's end, that can be read again."""
        is_addressed = node.kind == "load" and all(self[x].first is not None for x in node.operands)
        return not (node.shape or node.is_float) and (node.kind == "reduce" or is_addressed)

    def _first(self, node: Node) -> int | None:
        given = tuple(self[x].first for x in node.operands)
        if node.kind == "induction" or self._is_a_fixed_scalar(node):
            key: Hashable = node
        elif node.kind in _FROM_MEMORY or None in given or node.is_float:
            return None
        elif node.kind in ("view", "extsi"):
            return given[0]
        else:
            key = node.kind, node.type, node.attribute, given
        return self._firsts.setdefault(key, len(self._firsts))
