"""Declarative rewrites: a pattern, constraints and a result, applied to a fixed point."""

from __future__ import annotations

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from triweld.graph.nodes import Literal, Node, Op, Value, exact_key, find_op
from triweld.graph.passes.base import Pass, PassContext
from triweld.graph.program import Program, check_replacement, collect, producers
from triweld.support.errors import TriweldError, unknown

Captures = dict[str, Any]
SPARE_REWRITES = 1000  # of one node, beyond taking in each other node
MOST_SWEEPS = 100


@dataclass(frozen=True)
class Capture:
    """Matches any operand or attribute and names it. Used twice, it must match the same one."""

    name: str


class Pattern:
    """Matches a value made by `op`. Operands are patterns, captures or exact numbers.

    Attributes that are left out match anything. With `only_use`, the value must have no other
    reader. `name` captures the matched value. A commutative op matches in either order. Of an op
    with several results, only the first matches.
    """

    def __init__(
        self, op: Op | str, *operands: Any, only_use: bool = False, name: str = "", **attrs: Any
    ) -> None:
        self.op = find_op(op) if isinstance(op, str) else op
        self.operands, self.attrs, self.only_use, self.name = operands, attrs, only_use, name
        parameters = self.op.signature.parameters.values()
        known = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            for attr in attrs.keys() - known:
                raise unknown(f"attribute of {self.op.name}:", attr, known)

    def matches(self, value: Value, found: Captures, uses: Counter[Value]) -> Iterator[Captures]:
        node = value.made_by(self.op)
        if node is None or value is not node.result or len(node.operands) != len(self.operands):
            return
        if self.only_use and uses[value] > 1:
            return
        wanted = [*self.operands, *self.attrs.values()]
        attrs = [node.attrs.get(name) for name in self.attrs]
        found = found | {self.name: value} if self.name else found
        orders = [node.operands, node.operands[::-1]] if self.op.commutative else [node.operands]
        for operands in orders:
            yield from _match_all(wanted, [*operands, *attrs], found, uses)


def _match_all(
    wanted: Sequence[Any], given: Sequence[Any], found: Captures, uses: Counter[Value]
) -> Iterator[Captures]:
    if not wanted:
        yield found
        return
    want, item = wanted[0], given[0]
    if isinstance(want, Pattern):
        options = list(want.matches(item, found, uses))
    elif isinstance(want, Capture):
        is_same = want.name not in found or exact_key(found[want.name]) == exact_key(item)
        options = [found | {want.name: item}] if is_same else []
    else:
        options = [found] if exact_key(want) == exact_key(item) else []
    for option in options:
        yield from _match_all(wanted[1:], given[1:], option, uses)


@dataclass(frozen=True)
class Rule:
    """A pattern, its condition and its replacement. Both take the captures that they name."""

    name: str
    pattern: Pattern
    where: Callable[[Captures], Any]
    result: Callable[[Captures], Any]


def _by_capture_names(function: Callable[..., Any]) -> Callable[[Captures], Any]:
    parameters = inspect.signature(function).parameters
    required = [name for name, each in parameters.items() if each.default is each.empty]

    def call(found: Captures) -> Any:
        if missing := [name for name in required if name not in found]:
            raise TriweldError(f"its pattern captures no {missing[0]!r}")
        return function(**{name: found[name] for name in parameters if name in found})

    return call


class RuleSet(Pass):
    """A pass made of rules. Earlier rules are tried first."""

    def __init__(self, name: str, level: int = 1, **properties: Any) -> None:
        self.rules: dict[Op, list[Rule]] = defaultdict(list)
        super().__init__(name, self._to_fixed_point, level, **properties)

    def rule(
        self, *patterns: Pattern, where: Callable[..., Any] = lambda: True
    ) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """Register the decorated function as the result. It declines by returning None."""
        if not patterns or not all(isinstance(pattern, Pattern) for pattern in patterns):
            raise TriweldError(f"a rule takes one or more Patterns, not {patterns!r}")

        def register(result: Callable[..., Any]) -> Callable[..., Any]:
            name, test, build = result.__name__, _by_capture_names(where), _by_capture_names(result)
            if name != "<lambda>":  # defined again, as when a notebook cell runs twice
                for op in {pattern.op for pattern in patterns}:
                    self.rules[op] = [rule for rule in self.rules[op] if rule.name != name]
            for pattern in patterns:
                self.rules[pattern.op].append(Rule(name, pattern, test, build))
            return result

        return register

    def _to_fixed_point(self, program: Program, context: PassContext) -> Program:
        for _ in range(MOST_SWEEPS):
            if not any(node.op in self.rules for node in program):
                return program
            rewritten = _Sweep(self, program, context.rules_fired).run()
            if rewritten is program:
                return program
            program = rewritten
        raise _endless(context.rules_fired)


def _endless(fired: list[str]) -> TriweldError:
    return TriweldError(f"these rules never settle: {', '.join(sorted(set(fired[-20:])))}")


class _Sweep:
    """One walk over a program. What a rule makes goes on the worklist before the walk goes on."""

    def __init__(self, rules: RuleSet, program: Program, fired: list[str]) -> None:
        self.rules, self.program, self.fired = rules.rules, program, fired
        # An upper bound: a count may include readers that a rewrite has since removed.
        self.uses = Counter([*program.outputs, *(x for node in program for x in node.operands)])
        self.settled: dict[Node, None] = {}
        self.replaced: dict[Value, Value] = {}

    def run(self) -> Program:
        return self.program.rebuild_with_originals(self._settle)

    def _settle(self, root: Node, original: Node) -> list[Value] | None:
        self._inherit_uses(original.results, root.results)
        self.settled[root] = None
        worklist, rewrites = [root], 0
        while worklist:
            waiting = worklist.pop()
            node = waiting.with_operands([self._latest(value) for value in waiting.operands])
            self.settled[node] = None
            self._replace(waiting.results, node.results)
            if (values := self._first_result(node)) is not None:
                fresh = collect(producers(values), self.settled, root.origin)
                self.uses.update(value for made in fresh for value in made.operands)
                self._replace(node.results, values)
                worklist += reversed(fresh)
                if (rewrites := rewrites + 1) > len(self.program) + SPARE_REWRITES:
                    raise _endless(self.fired)
        return [self._latest(value) for value in root.results] if rewrites else None

    def _first_result(self, node: Node) -> Sequence[Value] | None:
        for rule in self.rules.get(node.op, ()) if node.results else ():
            for found in rule.pattern.matches(node.result, {"root": node.result}, self.uses):
                try:
                    result = rule.result(found) if rule.where(found) else None
                    if result is None or result is node.result:
                        continue
                    values = check_replacement(node, result)
                except Exception as error:
                    detail = error if isinstance(error, TriweldError) else repr(error)
                    raise TriweldError(f"in the rule {rule.name!r}: {detail}") from error
                self.fired.append(rule.name)
                return values
        return None

    def _replace(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        self._inherit_uses(old, new)
        self.replaced.update((a, b) for a, b in zip(old, new, strict=True) if a is not b)

    def _inherit_uses(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        for a, b in zip(old, new, strict=True):
            if a is not b:
                self.uses[b] += self.uses[a]

    def _latest(self, value: Value) -> Value:
        while value in self.replaced:
            value = self.replaced[value]
        return value


def is_number(value: Value, *numbers: float) -> bool:
    """Whether `value` is written as one of `numbers`. The sign of a zero counts."""
    if not isinstance(value, Literal) or not isinstance(value.number, int | float):
        return False
    return any(exact_key(float(value.number)) == exact_key(float(number)) for number in numbers)
