"""A fusion group: an op that holds the sub-program of one kernel, and that kernel's spec."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from triweld.graph.nodes import Input, Node, Op, Value
from triweld.graph.ops.memory import materialize
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import Size
from triweld.graph.types import TensorType
from triweld.support.errors import TriweldError, unknown


@dataclass(frozen=True)
class KernelSpec:
    """Which kernel a group is. An *anchor* is an op that dictates loops, such as a GEMM."""

    kind: str
    loops: tuple[tuple[str, Size], ...]  # each name, with its extent
    anchors: tuple[int, ...]  # by their positions in the body
    lines: tuple[str, ...] = field(default=(), compare=False)  # of the user's source

    @property
    def has_parts(self) -> bool:
        """Whether its body holds other kernels, which share its launch."""
        return self.kind in ("bundle", "chain")

    def __str__(self) -> str:
        loops = ", ".join(f"{name}={extent}" for name, extent in self.loops)
        return f"{self.kind}({loops}) with the anchors at {list(self.anchors)}"


# For each kind of kernel, what derives the spec of a body. `fusion` fills it in.
SPEC_RULES: dict[str, Callable[[Program], KernelSpec]] = {}


def _group_type(
    *operands: Value,
    body: Program,
    spec: KernelSpec | None = None,
    reasons: Mapping[str, str] | None = None,
) -> list[TensorType]:
    """Verify a group. `reasons` says for each input why its producer is not in the group."""
    given, expected = ([str(value.type) for value in side] for side in (operands, body.inputs))
    if given != expected:
        raise TriweldError(f"a group takes {', '.join(expected)} but is given {', '.join(given)}")
    body.verify()
    if spec is not None and spec.kind not in SPEC_RULES:
        raise unknown("kind of kernel", spec.kind, SPEC_RULES)
    if spec is not None and (derived := SPEC_RULES[spec.kind](body)) != spec:
        raise TriweldError(f"this kernel is declared as {spec}, but its ops make it {derived}")
    return [value.type for value in body.outputs]


def _evaluated_in_place(*operands: object, **attrs: object) -> None:
    raise TriweldError("a group is evaluated through `evaluate`")


group = Op("group", infer=_group_type, reference=_evaluated_in_place)
# A group that writes to an input has to be kept, and kept in order.
writing_group = Op("writing_group", infer=_group_type, reference=_evaluated_in_place, effect=True)


def make_group(
    body: Program,
    operands: list[Value],
    spec: KernelSpec | None = None,
    reasons: Mapping[str, str] | None = None,
) -> Node:
    """A group node for `body`. With no spec, it gets one from the pass `specify_kernels`."""
    op = writing_group if any(node.op.effect for node in body) else group
    attrs = {"body": body, "spec": spec, "reasons": reasons}
    return Node(op, operands, attrs, (value.type for value in body.outputs))


def with_body(node: Node, body: Program) -> Node:
    """The group with another sub-program, whose spec has to be derived again."""
    # A kernel stores each of its results, so one that became an input needs a copy.
    outputs = [materialize(x) if isinstance(x, Input) else x for x in body.outputs]
    body = body.replace(outputs=outputs)
    return make_group(body, list(node.operands), reasons=node.attrs["reasons"])


def body_of(node: Node) -> Program | None:
    return node.attrs["body"] if node.op in (group, writing_group) else None


def spec_of(node: Node) -> KernelSpec | None:
    return node.attrs["spec"] if node.op in (group, writing_group) else None


def all_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, with each group replaced by the ops inside it."""
    for node in nodes:
        yield from all_nodes(body) if (body := body_of(node)) is not None else [node]


def inside_its_group(value: Value) -> Value | None:
    """For a result of a group, the output of the sub-program that it stands for."""
    node = value.made_by(group, writing_group)
    return None if node is None else node.attrs["body"].outputs[node.results.index(value)]
