"""A retraced graph as a Program, with a rule for each backward in it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from triweld.frontend.aten.table import aten, fitted
from triweld.frontend.bridge import markers
from triweld.frontend.bridge.exporting import NamedAxes, refusal
from triweld.frontend.bridge.modes import with_outputs
from triweld.frontend.bridge.named_sizes import NamedSizes
from triweld.frontend.bridge.retracing import OWN_PRECISION, retraced
from triweld.frontend.bridge.rules import Rules, without_idle_marks
from triweld.frontend.fx import queries as fx
from triweld.frontend.fx.importer import Importer
from triweld.graph import nodes as ir
from triweld.graph.nodes import Input, Value
from triweld.graph.ops.assertions import assertion
from triweld.graph.ops.creation import constant, fill_constant, filled_like
from triweld.graph.ops.custom_gradients import undifferentiable, weight
from triweld.graph.ops.memory import get_parameter, materialize, set_parameter, write
from triweld.graph.ops.modes import full_precision
from triweld.graph.ops.pointwise import converted, maximum, minimum, sqrt
from triweld.graph.ops.statistics import stop_gradient
from triweld.graph.ops.views import assume, view_base
from triweld.graph.passes.cleanup import cse, dce
from triweld.graph.passes.simplification import remove_identity
from triweld.graph.program import Program, inputs_read_by, producers
from triweld.support.compat.of_torch import OpOverload, makes_new_sizes, schema_of
from triweld.support.errors import AS_PAIRS, TriweldError
from triweld.support.torch_calls import as_pairs

_ARITHMETIC: dict[str, Callable[..., Value]] = {
    name: getattr(operator, name) for name in "add sub mul truediv pow neg".split()
} | {
    "sym_float": lambda x: x,
    "sym_sqrt": sqrt,
    "_sym_sqrt": sqrt,
    "sym_max": maximum,
    "sym_min": minimum,
}
_PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.addbmm, aten.convolution)


def imported(
    name: str, exported: ExportedProgram, axes: NamedAxes, rules: Rules, switches: bool
) -> Program:
    """The program, with the exported tensors as its parameters. `switches` is as in `retraced`."""
    return _Import(exported, NamedSizes(axes), rules).program_of(name, switches)


class RuleImporter(Importer):
    """Imports the nodes of a retraced graph. Its subclasses declare the inputs."""

    def __init__(self, sizes: NamedSizes, rules: Rules) -> None:
        super().__init__(sizes, torch.device("cpu"), lambda node: node.op == "placeholder")
        self.sizes, self.rules = sizes, rules
        self._is_in_full_precision = False

    def _take_all(self, nodes: Iterator[Any]) -> None:
        for node in nodes:
            if node.target is not markers.upstream:
                self._take(node)
                continue
            ends = (x for pick in node.users for x in pick.users if _ends_a_backward(x, pick))
            if (end := next(ends, None)) is None:  # nothing reads its results
                self.values[node] = [filled_like(self._value(x), 0) for x in node.args[0]]
            else:
                self._take_backward(node, list(iter(nodes.__next__, end)), end)

    def _take_backward(self, start: Node, backward: Sequence[Node], end: Any) -> None:
        """Import a backward as a rule. One that no program can hold raises only when wanted."""
        values, sources = ([self._value(x) for x in end.args[k]] for k in (0, 2))
        name, known = str(end.args[4]), len(self._nodes)
        upstream = self.values[start] = [Input(f"dy{k}", y.type) for k, y in enumerate(values)]
        try:
            self._take_all(iter(backward))
            found = [fitted(self._value(dx), x.shape) for dx, x in zip(end.args[3], sources)]
        except TriweldError as error:
            reason = markers.failure_of(name, fx.origin_of(end).line, error)
            sources = [undifferentiable(x, reason=reason) for x in sources]
            found = [filled_like(x, 0) for x in sources]
            self._keep(producers(found), end)
        inner = [self._nodes.popitem()[0] for _ in range(len(self._nodes) - known)][::-1]
        self.values[end] = self.rules.attached(name, values, upstream, sources, found, inner)
        self._keep(producers(self.values[end]), end)

    def _take(self, node: Node) -> None:
        is_a_number = isinstance(fx.example(node), fx.SCALARS) and not makes_new_sizes(node)
        is_a_check = fx.is_checked_by_tracing(node) or fx.is_bookkeeping(node)
        is_a_token = node.op == "placeholder"  # the effect that reads it is refused
        if is_a_number or is_a_token or (is_a_check and node.target is not operator.getitem):
            return
        what = fx.name_of(node)
        if node.op == "get_attr":
            held = getattr(node.graph.owning_module, what)
            self.values[node] = constant(value=own_copy(held).cpu()) if held.numel() else None
            return
        if what == "with_effects":
            raise refusal(str(node.args[1]), node, "it has an effect")
        if makes_new_sizes(node):
            raise refusal(what, node, "its size or its number depends on a tensor's values")
        if not (isinstance(node.target, OpOverload) or node.target is operator.getitem):
            raise refusal(what, node, "a program has no control flow, and no code in Python")
        if node.target is not operator.getitem and schema_of(node.target).is_mutable:
            raise refusal(what, node, "it has an effect")
        if fx.packet_of(node) is aten._assert_async:
            message = node.args[1] if node.args[1:] else "an assertion has failed"
            where = f" (at {line})" if (line := fx.origin_of(node).line) else ""
            condition = self._value(node.args[0])
            self._keep([assertion.apply(condition, message=f"{message}{where}")], node)
            return
        self._check_tensors(node, what)
        is_in_autocast = node.meta.get("custom", {}).get(OWN_PRECISION, False)
        self._is_in_full_precision = is_in_autocast and fx.packet_of(node) in _PRODUCTS
        self.add(node)

    def _check_tensors(self, node: Node, what: str) -> None:
        for x in fx.tensors_in(fx.example(node)):
            if not fx.is_storable(x):
                kind = x.dtype if x.layout == torch.strided else x.layout
                raise refusal(what, node, f"a program has no tensors of {kind}")

    def _operand(self, node: Node) -> Any:
        """An argument's value. A float made of named sizes is a tensor, as wide as is needed."""
        if not isinstance(fx.example(node), torch.SymFloat | torch.SymBool):
            operand = super()._operand(node)
            is_marked = self._is_in_full_precision and isinstance(operand, Value)
            return full_precision(operand) if is_marked else operand
        is_wide = any(
            x.dtype == torch.float64 for x in fx.tensors_in([*map(fx.example, node.users)])
        )
        return converted(self._number(node), torch.float64 if is_wide else torch.float32)

    def _number(self, item: Any) -> Value:
        if not isinstance(item, Node) or not isinstance(
            fx.example(item), torch.SymFloat | torch.SymBool
        ):
            known = super()._operand(item) if isinstance(item, Node) else item
            return fill_constant(shape=(), value=known, dtype=torch.float64)
        if (rule := _ARITHMETIC.get(name := fx.name_of(item))) is None:
            raise refusal(name, item, "a program cannot do this to a named size; use a tensor")
        return rule(*map(self._number, item.args))


class _Import(RuleImporter):
    def __init__(self, exported: ExportedProgram, sizes: NamedSizes, rules: Rules) -> None:
        super().__init__(sizes, rules)
        self.exported = exported
        self.user_inputs: dict[str, Input] = {}
        self.parameters: dict[str, torch.Tensor] = {}
        self._held = {**exported.state_dict, **exported.constants}

    def program_of(self, name: str, switches: bool) -> Program:
        for node in self.exported.graph.nodes:  # autograd would crash on some of these
            self._check_tensors(
                node, f"the tensor {node.name!r}" if node.op == "placeholder" else fx.name_of(node)
            )
        graph, conditions = retraced(self.exported.graph_module, switches)
        signature = self.exported.graph_signature
        returned: Any = graph.output_node().args[0]
        declared = zip(self.exported.graph.find_nodes(op="placeholder"), signature.input_specs)
        specs = [spec for node, spec in declared if isinstance(fx.example(node), torch.Tensor)]
        nodes = list(graph.nodes)[:-1]
        placeholders = nodes[: len(specs)]
        outputs = list(zip(signature.output_specs, returned))
        updates = {x.target: new for x, new in outputs if x.kind is not OutputKind.USER_OUTPUT}
        for spec, old, new in zip(specs, placeholders, returned[len(outputs) :], strict=True):
            updates |= {} if new is old else {spec.target or spec.arg.name: new}
            self._declare(old, spec, is_updated=spec.target in updates)
        margins = self.sizes.margins(self.exported, conditions)
        self._take_all(iter(nodes[len(specs) :]))
        ends = self._tensors_among(
            [x for spec, x in outputs if spec.kind is OutputKind.USER_OUTPUT]
        )
        results = list(map(self._value, ends))
        results[:1] = [assume(x, margins=margins) if margins else x for x in results[:1]]
        effects = [self._update(target, self._value(new)) for target, new in updates.items()]
        program = Program(
            name,
            self.user_inputs.values(),
            results,
            [*self._nodes, *producers(results), *effects],
            self.parameters,
            single=self.exported.call_spec.out_spec.is_leaf(),
        )
        program = cse(remove_identity(without_idle_marks(dce(program))))
        if not inputs_read_by(program).keys() <= set(program.inputs):
            hint = "torch.compile can run it"
            raise TriweldError("a backward that writes to the model cannot be captured", hint=hint)
        return with_outputs(program, self._kept_apart(program.outputs, ends))

    def _declare(self, node: Node, spec: Any, is_updated: bool) -> None:
        traced, name = fx.example(node), spec.target or spec.arg.name
        self.sizes.declare(name, traced)
        type = self._type(traced)
        if spec.kind is InputKind.USER_INPUT:
            require_real(traced, f"the input {name!r}")
            self.values[node] = self.user_inputs[name] = Input(name, type)
        elif name not in self.exported.state_dict and not is_updated:
            self.values[node] = constant(value=own_copy(self._held[name]).cpu())
        else:
            self.parameters[name] = held = as_pairs(self._held[name])
            value = get_parameter(name=name, shape=type.shape, dtype=type.dtype)
            if spec.kind is InputKind.PARAMETER and (is_updated or not held.requires_grad):
                value = weight(value, requires_grad=held.requires_grad)
            elif spec.kind is not InputKind.PARAMETER and type.dtype.is_floating_point:
                value = stop_gradient(value)
            self.values[node] = value

    def _kept_apart(self, outputs: Sequence[Value], ends: Sequence[Any]) -> list[Value]:
        """Copy the outputs that would share memory with an input or each other, unlike in eager."""
        owners = {x: node for node, x in self.values.items() if node.op == "placeholder"}
        results = []
        for y, root in zip(outputs, ends):
            while fx.is_view(root):
                root = root.args[0]
            is_shared = owners.setdefault(view_base(y), root) is not root
            results.append(materialize(y) if is_shared else y)
        return results

    def _tensors_among(self, outputs: Sequence[Any]) -> list[Node]:
        results: list[Node] = []
        for node in outputs:
            if isinstance(node, Node) and isinstance(fx.example(node), torch.Tensor):
                require_real(fx.example(node), f"output {len(results)}")
                results.append(node)
            elif node is not None:
                raise TriweldError(f"a program gives tensors, and output {len(results)} is none")
        return results

    def _update(self, name: str, new: Value) -> ir.Node:
        if name in self.parameters:
            return set_parameter.apply(new, name=name)
        return write.apply(self.user_inputs[name], new, apart=True)


def own_copy(x: torch.Tensor) -> torch.Tensor:
    return as_pairs(x.detach()).clone(memory_format=torch.contiguous_format)


def require_real(x: torch.Tensor, what: str) -> None:
    if x.is_complex():
        raise TriweldError(f"{what} is complex, and a program takes and gives reals", hint=AS_PAIRS)


def _ends_a_backward(node: Any, upstream: Node) -> bool:
    return node.target is markers.with_gradient and upstream in node.args[1]
