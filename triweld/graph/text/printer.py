"""The text form of a program: deterministic, typed, and read back by `parse`."""

from __future__ import annotations

import hashlib
import keyword
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from triweld.graph.nodes import Input, Literal, Node, Value, exact_key
from triweld.graph.ops.custom_gradients import rules_of
from triweld.graph.ops.group import body_of, spec_of
from triweld.graph.program import PRESENTERS, Program
from triweld.graph.symbolic.expressions import Atom, Expr, render, symbols_of
from triweld.graph.types import DTYPE_NAMES, TensorType
from triweld.support.names import Namer
from triweld.support.tensors import bytes_of

# What these names mean in the text, so no value may take one.
WORDS = {"inf": math.inf, "nan": math.nan} | {name: dtype for dtype, name in DTYPE_NAMES.items()}
INDENT = "    "


def format_program(program: Program, stored: dict[str, torch.Tensor] | None = None) -> str:
    """The program's text. With `stored`, constants go there, and the text has only their keys."""
    return "\n".join(_Printer(program, stored).lines()) + "\n"


def fingerprint(program: Program) -> str:
    """A digest of the program's text and of its constants' bytes."""
    stored: dict[str, torch.Tensor] = {}
    digest = hashlib.sha256(ascii(format_program(program, stored)).encode())
    for tensor in stored.values():
        digest.update(bytes_of(tensor))
    return digest.hexdigest()


def _is_plain(name: str) -> bool:
    is_identifier = name.isascii() and name.isidentifier()
    return is_identifier and not keyword.iskeyword(name) and name not in WORDS


class _Printer:
    def __init__(self, program: Program, stored: dict[str, torch.Tensor] | None) -> None:
        self.program, self.stored = program, stored
        self.namer = Namer(WORDS)
        self.names: dict[Value, str] = {}
        self.rules: dict[Program, str] = {}
        # Any other size is quoted, so that the parser never takes a misspelt word for one.
        declared = symbols_of(size for value in program.inputs for size in value.shape)
        self.bare_sizes = set(filter(_is_plain, declared))

    def lines(self, title: str | None = None) -> Iterator[str]:
        program = self.program
        if title is None and (title := Namer().like(program.name)) != program.name:
            yield f"@named({program.name!r})"
        yield f"def {title}({', '.join(map(self._declaration, program.inputs))}):"
        for rule in rules_of(program):
            name = self.rules[rule] = self.namer.like(rule.name)
            yield from (INDENT + line for line in _Printer(rule, self.stored).lines(name))
        for node in program:
            yield from self._statement(node, INDENT)
        returned = self._operands(program.outputs)
        is_lone = len(program.outputs) == 1 and not program.single
        yield f"{INDENT}return {f'({returned},)' if is_lone else returned or '()'}"

    def _declaration(self, value: Input) -> str:
        name = self.names[value] = self.namer.like(value.name)
        type = self._type(value.type)
        type = f"const[{type}]" if value.const else f"number[{type}]" if value.weak else type
        return f"{name}: {type if name == value.name else f'named[{type}, {value.name!r}]'}"

    def _statement(self, node: Node, indent: str) -> Iterator[str]:
        if (body := body_of(node)) is not None:
            yield from self._group(node, body, indent)
            return
        defaults = node.op.defaults
        arguments = list(map(self._operand, node.operands)) + [
            f"{name}={self._attr(attr)}"
            for name, attr in sorted(node.attrs.items())
            if name not in defaults or exact_key(attr) != exact_key(defaults[name])
        ]
        call = f"{node.op.name}({', '.join(arguments)})"
        self.names.update((value, self.namer.numbered("t")) for value in node.results)
        targets = self._operands(node.results)
        types = ", ".join(self._type(value.type) for value in node.results)
        if len(node.results) == 1:
            yield f"{indent}{targets}: {types} = {call}"
        else:
            yield f"{indent}{targets} = {call}  # {types}" if targets else indent + call

    def _group(self, node: Node, body: Program, indent: str) -> Iterator[str]:
        # A node with no tensor operand may be both in the group and outside it, under two names.
        outer = self.names
        self.names = dict(zip(body.inputs, map(self._operand, node.operands)))
        statements = [line for inner in body for line in self._statement(inner, indent + INDENT)]
        yield f"{indent}with {self._kernel(node, body)}:"
        yield from statements
        outer.update(zip(node.results, map(self._operand, body.outputs)))
        self.names = outer
        yield f"{indent}{INDENT}yield {self._operands(node.results) or '()'}"

    def _kernel(self, node: Node, body: Program) -> str:
        if (spec := spec_of(node)) is None:
            return "group"
        parts = [repr(spec.kind), *(f"{name}={self._attr(size)}" for name, size in spec.loops)]
        if spec.anchors:
            parts.append(f"anchors=[{self._operands(body.nodes[k].result for k in spec.anchors)}]")
        if spec.lines:
            parts.append(f"lines={list(spec.lines)!a}")
        return f"kernel({', '.join(parts)})"

    def _operands(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self._operand, values))

    def _operand(self, value: Value) -> str:
        if not isinstance(value, Literal):
            return self.names.get(value, "undefined")
        text = self._attr(value.number)
        return f"size({text})" if isinstance(value.number, Expr) else text

    def _type(self, type: TensorType) -> str:
        return f"{DTYPE_NAMES[type.dtype]}[{', '.join(map(self._attr, type.shape)) or '()'}]"

    def _attr(self, attr: Any) -> str:
        match attr:
            case Expr():
                return render(attr, self._quoted_size)
            case Program() if attr in self.rules:
                return self.rules[attr]
            case tuple():
                return f"({', '.join(map(self._attr, attr))}{',' * (len(attr) == 1)})"
            case list():
                return f"[{', '.join(map(self._attr, attr))}]"
            case dict():
                items = (f"{key!r}: {self._attr(item)}" for key, item in attr.items())
                return f"{{{', '.join(items)}}}"
            case torch.Tensor() if self.stored is not None:
                key = f"constant/{len(self.stored)}"
                self.stored[key] = attr.detach().cpu().clone(memory_format=torch.contiguous_format)
                return f"stored({key!r})"
            case torch.Tensor():
                type = self._type(TensorType(attr.dtype, tuple(attr.shape)))
                return f"tensor({type}, {attr.flatten().tolist()})"
            case complex():
                return f"complex({attr.real!r}, {attr.imag!r})"
            case torch.device():
                return f"device({str(attr)!r})"
            case torch.dtype() if attr in DTYPE_NAMES:
                return DTYPE_NAMES[attr]
        return repr(attr)

    def _quoted_size(self, atom: Atom) -> str | None:
        needs_quotes = atom.kind == "symbol" and atom.name not in self.bare_sizes
        return f"size({atom.name!r})" if needs_quotes else None


PRESENTERS["text"] = format_program
