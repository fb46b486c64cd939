"""The text form of a program: deterministic, typed, and read back by `parse`."""

from __future__ import annotations

import keyword
from collections.abc import Iterator
from typing import Any

import torch

from triweld.graph.names import Namer
from triweld.graph.nodes import Input, Literal, Node, Value, exact_key
from triweld.graph.ops.group import body_of
from triweld.graph.program import Program
from triweld.graph.sizes import Atom, Expr, render
from triweld.graph.types import DTYPE_NAMES, TensorType

RESERVED_WORDS = frozenset({"inf", "nan", *DTYPE_NAMES.values()})


def format_program(program: Program) -> str:
    return "\n".join(_Printer().lines(program)) + "\n"


def format_attr(attr: Any) -> str:
    if isinstance(attr, Expr):
        return render(attr, _spell_symbol)
    if isinstance(attr, tuple):
        return f"({', '.join(map(format_attr, attr))}{',' * (len(attr) == 1)})"
    if isinstance(attr, list):
        return f"[{', '.join(map(format_attr, attr))}]"
    if isinstance(attr, dict):
        return f"{{{', '.join(f'{key!r}: {format_attr(item)}' for key, item in attr.items())}}}"
    if isinstance(attr, torch.Tensor):
        type = format_type(TensorType(attr.dtype, tuple(attr.shape)))
        return f"tensor({type}, {attr.flatten().tolist()})"
    if isinstance(attr, torch.device):
        return f"device({str(attr)!r})"
    return DTYPE_NAMES.get(attr, repr(attr)) if isinstance(attr, torch.dtype) else repr(attr)


def format_type(type: TensorType) -> str:
    return f"{DTYPE_NAMES[type.dtype]}[{', '.join(map(format_attr, type.shape)) or '()'}]"


def _spell_symbol(atom: Atom) -> str | None:
    is_plain = atom.name.isascii() and atom.name.isidentifier() and not keyword.iskeyword(atom.name)
    needs_quotes = atom.kind == "symbol" and (not is_plain or atom.name in RESERVED_WORDS)
    return f"size({atom.name!r})" if needs_quotes else None


class _Printer:
    def __init__(self) -> None:
        self.namer = Namer(RESERVED_WORDS)
        self.names: dict[Value, str] = {}

    def lines(self, program: Program) -> Iterator[str]:
        title = Namer().like(program.name)
        if title != program.name:
            yield f"@named({program.name!r})"
        yield f"def {title}({', '.join(map(self._declaration, program.inputs))}):"
        for node in program:
            yield from self._statement(node, "    ")
        returned = ", ".join(map(self._operand, program.outputs))
        is_lone = len(program.outputs) == 1 and not program.single
        yield f"    return {f'({returned},)' if is_lone else returned or '()'}"

    def _declaration(self, value: Input) -> str:
        name = self.names[value] = self.namer.like(value.name)
        type = format_type(value.type)
        type = f"const[{type}]" if value.const else f"number[{type}]" if value.weak else type
        return f"{name}: {type if name == value.name else f'named[{type}, {value.name!r}]'}"

    def _statement(self, node: Node, indent: str) -> Iterator[str]:
        if (body := body_of(node)) is not None:
            yield f"{indent}with group:"
            self.names.update(zip(body.inputs, map(self._operand, node.operands)))
            for inner in body:
                yield from self._statement(inner, indent + "    ")
            self.names.update(zip(node.results, map(self._operand, body.outputs)))
            yield f"{indent}    yield {', '.join(map(self._operand, node.results))}"
            return
        defaults = node.op.defaults
        arguments = list(map(self._operand, node.operands)) + [
            f"{name}={format_attr(attr)}"
            for name, attr in sorted(node.attrs.items())
            if name not in defaults or exact_key(attr) != exact_key(defaults[name])
        ]
        call = f"{node.op.name}({', '.join(arguments)})"
        self.names.update((value, self.namer.numbered("t")) for value in node.results)
        targets = ", ".join(map(self._operand, node.results))
        types = ", ".join(format_type(value.type) for value in node.results)
        if len(node.results) == 1:
            yield f"{indent}{targets}: {types} = {call}"
        else:
            yield f"{indent}{targets} = {call}  # {types}" if targets else indent + call

    def _operand(self, value: Value) -> str:
        if not isinstance(value, Literal):
            return self.names.get(value, "undefined")
        text = format_attr(value.number)
        return f"size({text})" if isinstance(value.number, Expr) else text
