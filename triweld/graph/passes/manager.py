"""Passes, and the manager that selects, times, verifies and prints them."""

from __future__ import annotations

import contextlib
import inspect
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TextIO, TypeAlias, TypeVar, overload

from triweld.graph.errors import TriweldError, unknown
from triweld.graph.nodes import Input, Node, Value
from triweld.graph.ops.group import body_of, make_group
from triweld.graph.ops.memory import materialize
from triweld.graph.program import Program
from triweld.graph.progress import with_progress

A = TypeVar("A")
Analysis = Callable[[Program], A]
PassFilter: TypeAlias = "bool | str | Pass | Collection[str | Pass] | Callable[[str], bool]"
PASSES: dict[str, Pass] = {}


class PassError(TriweldError):
    """A pass failed, or left a program that is not well formed."""


class PassContext:
    """What a pass may ask for while it runs on one program."""

    def __init__(self, program: Program, settings: Mapping[str, Any]) -> None:
        self.program, self.settings = program, settings
        self.rules_fired: list[str] = []
        self._analyses: dict[Analysis[Any], Any] = {}
        self._preserves_all = False
        self._promises: dict[Analysis[Any], bool] = {}

    def analysis(self, kind: Analysis[A]) -> A:
        """`kind(program)`, computed only if no earlier result is still valid."""
        if kind not in self._analyses:
            self._analyses[kind] = kind(self.program)
        return self._analyses[kind]

    def preserve(self, *kinds: Analysis[Any]) -> None:
        """Promise that these analyses also hold for the program that this pass gives."""
        self._promises.update(dict.fromkeys(kinds, True))

    def preserve_all(self) -> None:
        self._preserves_all, self._promises = True, {}

    def withdraw(self, *kinds: Analysis[Any]) -> None:
        """Take back the promise to preserve these analyses."""
        self._promises.update(dict.fromkeys(kinds, False))

    def advanced_to(self, program: Program) -> PassContext:
        """The context of the next pass, with the analyses that this one preserved."""
        following = PassContext(program, self.settings)
        following._analyses = {
            kind: result
            for kind, result in self._analyses.items()
            if self._promises.get(kind, self._preserves_all)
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
    preserves: Collection[Analysis[Any]] | Literal["all"] = ()
    on_groups: bool = False
    built_in: bool = False

    def __post_init__(self) -> None:
        # A user's pass may be defined again, so that a notebook cell can run twice.
        if self.name in PASSES and PASSES[self.name].built_in:
            raise TriweldError(f"Triweld has a pass named {self.name!r} already")
        if self.preserves != "all" and not isinstance(self.preserves, list | tuple | set):
            raise TriweldError(f'preserves is a list of analyses or "all", not {self.preserves!r}')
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

    def runs_on(self, program: Program) -> bool:
        return self.on_groups or self.applies(program)

    def _apply(self, program: Program, context: PassContext) -> Program:
        takes_context = _takes_context(self.function)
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
        return None if changed is body else with_body(node, changed).results


def with_body(group: Node, body: Program) -> Node:
    """The group with another sub-program."""
    # A kernel stores each of its results, so one that became an input needs a copy.
    outputs = [materialize(x) if isinstance(x, Input) else x for x in body.outputs]
    return make_group(body.replace(outputs=outputs), list(group.operands))


def _takes_context(function: Callable[..., Any]) -> bool:
    """A second parameter with a default is the pass's own, unless it is called `context`."""
    second = list(inspect.signature(function).parameters.values())[1:2]
    return any(p.name == "context" or p.default is p.empty for p in second)


@overload
def graph_pass(function: Callable[..., Program | None], /, **properties: Any) -> Pass: ...
@overload
def graph_pass(**properties: Any) -> Callable[[Callable[..., Program | None]], Pass]: ...
def graph_pass(function: Callable[..., Program | None] | None = None, /, **properties: Any) -> Any:
    """Register a function as a pass under its own name. See `Pass` for the properties."""
    known = ("name", "level", "applies", "preserves", "on_groups", "built_in")
    for name in properties.keys() - known:
        raise unknown("property of a pass:", name, known)
    if function is None:
        return lambda function: graph_pass(function, **properties)
    return Pass(properties.pop("name", None) or function.__name__, function, **properties)


def find_pass(name: str | Pass) -> Pass:
    if isinstance(name, Pass):
        return name
    if not isinstance(name, str):
        hint = "graph_pass makes a pass of a function"
        raise TriweldError(f"expected a pass or its name, not {name!r}", hint=hint)
    if name not in PASSES:
        raise unknown("pass", name, PASSES)
    return PASSES[name]


def find_passes(passes: str | Pass | Iterable[str | Pass]) -> list[Pass]:
    is_several = isinstance(passes, Iterable) and not isinstance(passes, str)
    several: Any = passes if is_several else [passes]
    return list(map(find_pass, several))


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
        passes: str | Pass | Iterable[str | Pass] = (),
        *,
        level: int = 2,
        verify: bool = True,
        print_before: PassFilter = False,
        print_after: PassFilter = False,
        only_changed: bool = False,
        file: TextIO | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.passes = find_passes(passes)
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
        for current in with_progress(self.passes, "passes", len(self.passes)):
            with _blaming(current):
                is_chosen = current.level <= self.level and current.runs_on(context.program)
            if is_chosen:
                context = context.advanced_to(self._run_one(current, context, trusted))
        return context.program.replace()

    @property
    def timings(self) -> dict[str, float]:
        """Seconds spent in each pass during the latest run."""
        names = dict.fromkeys(record.name for record in self.records)
        return {name: sum(r.seconds for r in self.records if r.name == name) for name in names}

    def report(self) -> str:
        """A line for each pass of the latest run: ops before and after, time, rules fired."""
        return "\n".join(map(str, self.records))

    def _run_one(self, current: Pass, context: PassContext, trusted: set[Node]) -> Program:
        before = context.program
        prints_before = self.print_before(current.name)
        if prints_before and not self.only_changed:
            self._print(f"before {current.name}", before)
        start = time.perf_counter()
        with _blaming(current):
            after = current(before, context)
            seconds = time.perf_counter() - start
            if self.verify and after is not before:
                after.verify(trusted)
                _check_signature(before, after)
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


@contextlib.contextmanager
def _blaming(current: Pass) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        detail = error if isinstance(error, TriweldError) else repr(error)
        raise PassError(f"the pass {current.name!r} failed: {detail}") from error


def _as_test(chosen: PassFilter) -> Callable[[str], bool]:
    if isinstance(chosen, bool):
        return lambda name: chosen
    if callable(chosen) and not isinstance(chosen, Pass):
        return chosen
    names = {found.name for found in find_passes(chosen)}
    return lambda name: name in names


def _check_signature(before: Program, after: Program) -> None:
    for side in ("inputs", "outputs"):
        old, new = ([str(value.type) for value in getattr(p, side)] for p in (before, after))
        if old != new:
            raise TriweldError(f"the {side} were {', '.join(old)} and are now {', '.join(new)}")
