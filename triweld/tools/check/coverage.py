"""Whether Triweld ran any of what was compared. If not, eager was only compared with itself."""

from __future__ import annotations

from collections.abc import Iterable

from triweld.compiler.pipeline import is_fallback
from triweld.graph.nodes import Node
from triweld.graph.ops.calls import display_name
from triweld.graph.ops.creation import constant
from triweld.graph.ops.group import all_nodes
from triweld.graph.ops.memory import Copy, alias
from triweld.graph.ops.views import is_plain_view
from triweld.graph.program import Program


def only_fallbacks(programs: Iterable[Program], outside: Iterable[str] = ()) -> str | None:
    """A message, if fallbacks do all the computing. `outside` names those in no program."""
    nodes = [node for program in programs for node in all_nodes(program)]
    names = dict.fromkeys([*map(display_name, filter(is_fallback, nodes)), *outside])
    if not names or not all(is_fallback(node) or _only_moves_data(node) for node in nodes):
        return None
    return f"nothing was compiled, since every op falls back to eager: {', '.join(names)}"


def _only_moves_data(node: Node) -> bool:
    """Whether it is a copy, a view or a constant, as around a fallback."""
    return isinstance(node.op, Copy) or node.op in (alias, constant) or is_plain_view(node.result)
