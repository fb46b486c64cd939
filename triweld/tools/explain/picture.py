"""A program as a Graphviz graph, with each fusion group as a coloured cluster.

The DOT's identifiers are counters. A user's text reaches it only through `_escaped`.
"""

from __future__ import annotations

import html
import itertools
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from triweld.graph.nodes import Literal, Node, Value
from triweld.graph.ops.calls import display_name
from triweld.graph.ops.group import all_nodes, body_of
from triweld.graph.ops.memory import get_parameter, set_parameter
from triweld.graph.program import PRESENTERS, Program
from triweld.graph.types import is_integer
from triweld.support.errors import TriweldError
from triweld.support.formatting import counted, printable, shortened

if TYPE_CHECKING:
    from graphviz import Digraph

MOST_BOXES = 150
LONGEST_LABEL = 48
FAR = 12  # boxes
# Each reads on a light page and on a dark one.
COLOURS = {
    "blue": "#3b82f6",
    "green": "#10a37f",
    "orange": "#e08a1e",
    "purple": "#9b6bf2",
    "pink": "#e0559b",
    "cyan": "#0ea5c4",
    "red": "#e5484d",
}
GREY = "#868e9b"
_FONT = {"fontname": "Arial", "fontsize": "10.5"}
# With no `nslimit`, dot spends minutes on straightening a few dozen long edges.
_LAYOUT = {"nslimit": "3", "bgcolor": "transparent", "ranksep": "0.24", "nodesep": "0.2"}
_OP = {"shape": "box", "style": "rounded,filled", "fillcolor": "white", "color": GREY}
_END = {"style": "filled", "fillcolor": "#e9ecf1", "penwidth": "0", "class": "end"}
_ELSEWHERE = {"style": "rounded,dashed,filled"}


class Caption(NamedTuple):
    title: str
    colour: str


def draw(
    program: Program,
    start: int = 0,
    stop: int | None = None,
    most_boxes: int = MOST_BOXES,
    captions: Mapping[Node, Caption] | None = None,
) -> Digraph:
    """The ops from `start` up to `stop`. `captions` name and colour the groups.

    If they need more than `most_boxes`, each group is one box, and then the last are left out.
    """
    try:
        from graphviz import Digraph  # noqa: PLC0415  (it is optional)
    except ImportError:
        hint = "pip install graphviz"
        raise TriweldError("a picture needs the graphviz package", hint=hint) from None
    if not all(map(is_integer, (start, stop or 0, most_boxes))) or most_boxes < 1:
        given = f"start={start!r}, stop={stop!r}, most_boxes={most_boxes!r}"
        raise TriweldError(f"draw takes positions of ops and a positive count, not {given}")
    graph = Digraph(
        "program",
        graph_attr=_FONT | _LAYOUT,
        node_attr={**_FONT, **_OP, "margin": "0.11,0.04", "height": "0.3", "width": "0.6"},
        edge_attr={"color": GREY, "arrowsize": "0.6", "tooltip": " "},
    )
    positions = range(len(program))[start:stop]
    opens_groups = count_ops(program.nodes[start:stop]).total() <= most_boxes
    _Painter(program, graph, captions or {}, opens_groups).paint(positions[:most_boxes])
    return graph


def as_svg(graph: Digraph) -> str:
    """An `<svg>` element."""
    import graphviz  # noqa: PLC0415

    try:
        document = graph.pipe(format="svg", encoding="utf-8", quiet=True)
    except graphviz.ExecutableNotFound:
        hint = "apt install graphviz, or conda install graphviz"
        raise TriweldError("a picture needs Graphviz's dot program", hint=hint) from None
    except graphviz.CalledProcessError as error:
        raise TriweldError(f"Graphviz could not lay this out: {error.stderr.strip()}") from None
    return document[document.index("<svg") :]


def count_ops(nodes: Iterable[Node]) -> Counter[str]:
    """By name, with the ops inside groups in place of the groups."""
    return Counter(map(display_name, all_nodes(nodes)))


class _Painter:
    """`sources` maps each value to the box that makes it."""

    def __init__(
        self, program: Program, graph: Digraph, captions: Mapping[Node, Caption], opens_groups: bool
    ) -> None:
        self.graph, self.captions, self.opens_groups = graph, captions, opens_groups
        self.program, self.inputs, self.boxes = program, set(program.inputs), 0
        self.clusters = itertools.count()
        self.colours = itertools.cycle(COLOURS.values())

    def paint(self, shown: range) -> None:
        program = self.program
        sources: dict[Value, str] = {}
        earlier, later = program.nodes[: shown.start], program.nodes[shown.start + len(shown) :]
        if earlier:
            box = self._box(self.graph, counted(len(earlier), "earlier op"), **_ELSEWHERE)
            sources |= {value: box for node in earlier for value in node.results}
        for position in shown:
            self._node(self.graph, program.nodes[position], sources, f"group {position}")
        if later:
            way = f"draw(start={len(program) - len(later)}) goes on"
            box = self._box(self.graph, counted(len(later), "more op"), way, **_ELSEWHERE)
            read = (x for node in later for x in node.operands if x.node and x in sources)
            self._connect(map(sources.get, read), box)
        for position, value in enumerate(program.outputs):
            if value in sources or not later:
                title = "output" if program.single else f"output {position}"
                box = self._box(self.graph, title, value.type, **_END)
                self._connect(self._sources_of([value], sources), box)
        if not earlier and not later:
            self._sources_of([x for x in program.inputs if x not in sources], sources)  # unused

    def _node(self, graph: Digraph, node: Node, sources: dict[Value, str], title: str) -> None:
        given, body = self._sources_of(node.operands, sources), body_of(node)
        types = ", ".join(str(value.type) for value in node.results)
        if body is None:
            style = _END if node.op in (get_parameter, set_parameter) else {}
            box = self._box(graph, _title(node), types, _details(node), **style)
        else:
            title, colour = self.captions.get(node) or (title, next(self.colours))
            if self.opens_groups:
                inner: dict[Value, str] = {x: box for x, box in zip(body.inputs, given) if box}
                self._cluster(graph, body, inner, Caption(title, colour))
                made = zip(node.results, body.outputs)
                sources |= {value: inner[x] for value, x in made if x in inner}
                return
            counts = count_ops(body)
            ops = f"{counted(counts.total(), 'op')}: {', '.join(counts)}"
            style = {"color": colour, "fillcolor": f"{colour}40", "class": "group"}
            box = self._box(graph, title, ops, [ops, types], **style)
        self._connect(given, box)
        sources |= dict.fromkeys(node.results, box)

    def _cluster(
        self, graph: Digraph, body: Program, sources: dict[Value, str], caption: Caption
    ) -> None:
        title, colour = caption
        with graph.subgraph(name=f"cluster_{next(self.clusters)}") as cluster:
            cluster.attr(label=f"<<b>{_label(title)}</b>>", labeljust="l", tooltip=" ")
            cluster.attr(style="rounded,filled", color=colour, fillcolor=f"{colour}24")
            cluster.attr(fontcolor=colour)
            for position, node in enumerate(body):
                self._node(cluster, node, sources, f"part {position}")

    def _sources_of(self, values: Sequence[Any], sources: dict[Value, str]) -> list[str | None]:
        """An input gets a box when it is first read, and another for a reader far from that."""
        for x in values:
            is_near = x in sources and self.boxes - int(sources[x]) <= FAR
            if x in self.inputs and not is_near:
                sources[x] = self._box(self.graph, x.name, x.type, [x.name], **_END)
        return [sources.get(x) for x in values]

    def _box(
        self, graph: Digraph, title: str, under: object = "", tip: Iterable[str] = (), **style: str
    ) -> str:
        small = (
            f'<br/><font point-size="8.5" color="#5b6472">{_label(under)}</font>' if under else ""
        )
        # A tooltip's escapes are read twice.
        tooltip = "&#10;".join(map(_escaped, tip)).replace("\\", "\\\\") or " "
        box, self.boxes = str(self.boxes), self.boxes + 1
        graph.node(box, f"<{_label(title)}{small}>", tooltip=tooltip, **style)
        return box

    def _connect(self, sources: Iterable[str | None], box: str) -> None:
        self.graph.edges((source, box) for source in dict.fromkeys(sources) if source)


def _title(node: Node) -> str:
    if node.op in (get_parameter, set_parameter):
        return "set " * (node.op is set_parameter) + node.attrs["name"]
    operands = [repr(x) if isinstance(x, Literal) else "·" for x in node.operands]
    return display_name(node) + (f"({', '.join(operands)})" if set(operands) - {"·"} else "")


def _details(node: Node) -> Iterator[str]:
    yield display_name(node)
    yield from (f"{name} = {reprlib.repr(attr)}" for name, attr in node.attrs.items())
    if line := node.line:
        yield f"{line}  {line.code}"


def _label(text: object) -> str:
    return _escaped(shortened(printable(text), LONGEST_LABEL))


def _escaped(text: str) -> str:
    """Graphviz reads entities, and also escapes such as \\N, in labels and in tooltips."""
    return html.escape(printable(text)).replace("\\", "\\\\")


PRESENTERS["picture"] = draw
