"""What a program asks of its arguments, as the plain data that `support.calling` checks."""

from __future__ import annotations

from typing import Any

from triweld.graph.nodes import Input, Node
from triweld.graph.ops.composite import decomposed
from triweld.graph.ops.group import all_nodes
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import Atom, Expr, Size, as_atom, at_most
from triweld.support.calling.specs import Formula, InputSpec, SizeConditions


def input_spec(x: Input, label: str | None = None) -> InputSpec:
    label = label or f"the input {x.name!r}"
    return InputSpec(x.name, label, str(x.type), x.dtype, size_spec(x.shape), x.weak)


def size_spec(size: Any) -> Any:
    """A size as a `SizeSpec`, or each of a tuple of sizes."""
    if isinstance(size, tuple):
        return tuple(map(size_spec, size))
    if isinstance(size, Atom):
        return size.name if size.kind == "symbol" else Formula(size.kind, size_spec(size.args))
    if not isinstance(size, Expr):
        return size
    if (atom := as_atom(size)) is not None:
        return size_spec(atom)
    terms = (Formula("*", (count, *size_spec(atoms))) for atoms, count in size.terms.items())
    return Formula("+", tuple(terms))


def size_name(size: Size) -> str | None:
    """The name of a size that is just one symbol."""
    atom = None if isinstance(size, int) else as_atom(size)
    return atom.name if atom is not None and atom.kind == "symbol" else None


def size_conditions(program: Program) -> SizeConditions:
    """Those that cannot be proved, each with the first live op that has it."""
    if not program.symbols:
        return SizeConditions((), ())
    live, needs = program.keeping(program.live_nodes()), dict[Size, Node]()
    for node in dict.fromkeys([*all_nodes(live), *all_nodes(decomposed(live))]):
        required = node.op.requires(*node.operands, **node.attrs) if node.op.requires else ()
        for size in (*required, *(size for value in node.results for size in value.shape)):
            if not at_most(0, size):
                needs.setdefault(size, node)
    worded = [(size_spec(size), _wording(size, node)) for size, node in needs.items()]
    return SizeConditions(sorted(program.symbols), worded)


def _wording(size: Size, node: Node) -> str:
    where = f" at {node.line}" if node.line else ""
    return f"{node.origin.op if node.origin else node.op.name}{where} needs {size} >= 0"
