"""Costly ops as functions of their own, for a loop that has too many to inline them all.

A C compiler's time grows with the square of a loop's length, and one such op is dozens of lines.
"""

from __future__ import annotations

from triweld.codegen_c.ir import Node
from triweld.codegen_c.templates import expression, register

MOST_INLINED = 12  # in one nest
_COSTLY = "libdevice exp exp2 log log2 sin cos erf remf sqrt precise_sqrt rsqrt".split()
_DIVISIONS = ("divsi", "divui", "remsi", "remui")


def is_costly(node: Node) -> bool:
    return node.kind in _COSTLY or (node.kind in _DIVISIONS and node.operands[1].kind != "constant")


class Routines:
    """One kernel's routines. Equal ops share one."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}

    def name_of(self, node: Node) -> str:
        """The routine for an op, which takes and gives vectors."""
        names = [f"x{k}" for k in range(len(node.operands))]
        parameters = ", ".join(f"{register(x.type)}v {n}" for x, n in zip(node.operands, names))
        rest = f"({parameters}) {{ return {expression(node, names, as_vectors=True)}; }}"
        return self._names.setdefault((register(node.type), rest), f"routine{len(self._names)}")

    def definitions(self) -> list[str]:
        return [f"OUT_OF_LINE {type}v {name}{rest}" for (type, rest), name in self._names.items()]
