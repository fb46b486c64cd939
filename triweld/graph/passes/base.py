"""What a pass is, what it may ask for, and the table of passes by name."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, overload

from triweld.graph.nodes import Node, Origin, Value
from triweld.graph.ops.group import body_of, with_body
from triweld.graph.program import Program
from triweld.support.errors import TriweldError, unknown

A = TypeVar("A")
Analysis = Callable[[Program], A]
Remarks = dict[Origin | None, str]  # for the user's op: why it was not optimised, or which way
PASSES: dict[str, Pass] = {}


class PassContext:
    """What a pass may ask for while it runs on one program."""

    def __init__(self, program: Program, settings: Mapping[str, Any]) -> None:
        self.program, self.settings = program, settings
        self.rules_fired: list[str] = []
        self.remarks: Remarks = {}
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
    """A named pass. `function(program[, context])` gives a program, or None for no change.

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

    def __deepcopy__(self, memo: Any) -> Pass:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return find_pass, (self.name,)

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


def _takes_context(function: Callable[..., Any]) -> bool:
    """Whether a pass wants the context: its second parameter is so named, or has no default."""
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
