"""Passes, and the manager that selects, times, verifies and prints them."""

from __future__ import annotations

import inspect
import sys
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TextIO, TypeVar, overload

from triweld.graph.errors import TriweldError, unknown
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.group import body_of, make_group
from triweld.graph.program import Program

A = TypeVar("A")
PassFilter = bool | str | Collection[str] | Callable[[str], bool]
PASSES: dict[str, Pass] = {}


class PassError(TriweldError):
    """A pass failed, or left a program that is not well formed."""


class PassContext:
    """What a pass may ask for while it runs on one program."""

    def __init__(self, program: Program, settings: Mapping[str, Any]) -> None:
        self.program, self.settings = program, settings
        self.rules_fired: list[str] = []
        self._analyses: dict[type, Any] = {}
        self._preserved: dict[type | None, bool] = {}

    def analysis(self, kind: Callable[[Program], A]) -> A:
        """`kind(program)`, computed only if no earlier result is still valid."""
        key: Any = kind
        if key not in self._analyses:
            self._analyses[key] = kind(self.program)
        return self._analyses[key]

    def preserve(self, *kinds: type) -> None:
        self._preserved.update(dict.fromkeys(kinds, True))

    def preserve_all(self) -> None:
        self._preserved = {None: True}

    def withdraw(self, *kinds: type) -> None:
        """Take back the promise to preserve these analyses."""
        self._preserved.update(dict.fromkeys(kinds, False))

    def advanced_to(self, program: Program) -> PassContext:
        following = PassContext(program, self.settings)
        by_default = self._preserved.get(None, False)
        following._analyses = {
            kind: result
            for kind, result in self._analyses.items()
            if self._preserved.get(kind, by_default)
        }
        return following


@dataclass(eq=False)
class Pass:
    """`function(program)` or `function(program, context)` gives a program, or None for no change.

    It runs if the manager's level is at least `level` and `applies(program)`. With `on_groups`
    it runs on the sub-program of each group instead.
    """

    name: str
    function: Callable[..., Program | None]
    level: int = 0
    applies: Callable[[Program], bool] = lambda program: True
    preserves: Collection[type] | Literal["all"] = ()
    on_groups: bool = False
    built_in: bool = False

    def __post_init__(self) -> None:
        # A user's pass may be defined again, so that a notebook cell can run twice.
        if self.name in PASSES and PASSES[self.name].built_in:
            raise TriweldError(f"Triweld has a pass named {self.name!r} already")
        PASSES[self.name] = self

    def __call__(self, program: Program, context: PassContext | None = None) -> Program:
        context = context or PassContext(program, {})
        if self.preserves == "all":
            context.preserve_all()
        else:
            context.preserve(*self.preserves)
        if self.on_groups:
            return program.rebuild(lambda node: self._on_group(node, context))
        return self._apply(program, context)

    def _apply(self, program: Program, context: PassContext) -> Program:
        takes_context = len(inspect.signature(self.function).parameters) > 1
        result = self.function(program, context) if takes_context else self.function(program)
        if result is not None and not isinstance(result, Program):
            raise TriweldError(f"a pass gives a Program or None, not {type(result).__name__}")
        return program if result is None else result

    def _on_group(self, node: Node, context: PassContext) -> tuple[Value, ...] | None:
        body = body_of(node)
        if body is None or not self.applies(body):
            return None
        inner = PassContext(body, context.settings)
        changed = self._apply(body, inner)
        context.rules_fired += inner.rules_fired
        return None if changed is body else make_group(changed, list(node.operands)).results


@overload
def graph_pass(function: Callable[..., Program | None], /) -> Pass: ...
@overload
def graph_pass(**properties: Any) -> Callable[[Callable[..., Program | None]], Pass]: ...
def graph_pass(function: Callable[..., Program | None] | None = None, /, **properties: Any) -> Any:
    """Register a function as a pass under its own name. See `Pass` for the properties."""
    if function is None:
        return lambda function: Pass(**{"name": function.__name__, **properties}, function=function)
    return Pass(function.__name__, function)


def find_pass(name: str | Pass) -> Pass:
    if not isinstance(name, Pass) and name not in list(PASSES):
        raise unknown("pass", name, PASSES)
    return name if isinstance(name, Pass) else PASSES[name]


@dataclass(frozen=True)
class PassRecord:
    """One run of one pass."""

    name: str
    seconds: float
    before: Program = field(repr=False)
    after: Program = field(repr=False)
    rules_fired: tuple[str, ...]

    def __str__(self) -> str:
        rules = f"; rules: {', '.join(dict.fromkeys(self.rules_fired))}" if self.rules_fired else ""
        counts = f"{len(self.before)} -> {len(self.after)} ops"
        return f"{self.name}: {counts} in {self.seconds * 1e3:.1f} ms{rules}"


class PassManager:
    """Runs passes in order. `records` describes the latest run; `settings` reach each pass."""

    def __init__(
        self,
        passes: Iterable[str | Pass] = (),
        *,
        level: int = 2,
        verify: bool = True,
        print_before: PassFilter = False,
        print_after: PassFilter = False,
        only_changed: bool = False,
        file: TextIO | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.passes = [find_pass(p) for p in ([passes] if isinstance(passes, str) else passes)]
        self.level, self.verify, self.settings = level, verify, dict(settings or {})
        self.print_before, self.print_after = _as_test(print_before), _as_test(print_after)
        self.only_changed, self.file = only_changed, file
        self.records: list[PassRecord] = []

    def add_pass(self, added: str | Pass) -> None:
        self.passes.append(find_pass(added))

    def run(self, program: Program) -> Program:
        """A new program; the one given is left as it was."""
        if not isinstance(program, Program):
            raise TriweldError(f"passes run on a Program, not on {type(program).__name__}")
        self.records = []
        trusted = set(program.nodes)
        if self.verify:
            program.verify(trusted)
        context = PassContext(program, self.settings)
        for current in self.passes:
            if current.level <= self.level and (
                current.on_groups or current.applies(context.program)
            ):
                context = context.advanced_to(self._run_one(current, context, trusted))
        return context.program.replace()

    @property
    def timings(self) -> dict[str, float]:
        """Seconds spent in each pass during the latest run."""
        names = dict.fromkeys(record.name for record in self.records)
        return {name: sum(r.seconds for r in self.records if r.name == name) for name in names}

    def report(self) -> str:
        return "\n".join(map(str, self.records))

    def _run_one(self, current: Pass, context: PassContext, trusted: set[Node]) -> Program:
        before = context.program
        prints_before = self.print_before(current.name)
        if prints_before and not self.only_changed:
            self._print(f"before {current.name}", before)
        start = time.perf_counter()
        try:
            after = current(before, context)
            seconds = time.perf_counter() - start
            if self.verify and after is not before:
                after.verify(trusted)
                _check_signature(before, after)
        except Exception as error:
            detail = error if isinstance(error, TriweldError) else repr(error)
            raise PassError(f"the pass {current.name!r} failed: {detail}") from error
        record = PassRecord(current.name, seconds, before, after, tuple(context.rules_fired))
        self.records.append(record)
        prints_after = self.print_after(current.name)
        if self.only_changed and (prints_before or prints_after) and str(after) == str(before):
            return after
        if prints_before and self.only_changed:
            self._print(f"before {current.name}", before)
        if prints_after:
            self._print(f"after {record}", after)
        return after

    def _print(self, title: str, program: Program) -> None:
        print(f"# {title}\n{program}", file=self.file or sys.stdout)


def _as_test(chosen: PassFilter) -> Callable[[str], bool]:
    if callable(chosen):
        return chosen
    if isinstance(chosen, bool):
        return lambda name: chosen
    return {
        find_pass(name).name for name in ([chosen] if isinstance(chosen, str) else chosen)
    }.__contains__


def _check_signature(before: Program, after: Program) -> None:
    for side in ("inputs", "outputs"):
        old, new = ([str(value.type) for value in getattr(p, side)] for p in (before, after))
        if old != new:
            raise TriweldError(f"the {side} were {', '.join(old)} and are now {', '.join(new)}")
