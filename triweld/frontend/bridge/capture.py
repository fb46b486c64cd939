"""`capture`: a torch function or module as a Program."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from triweld.compiler import CompiledProgram
from triweld.frontend.aten.table import aten
from triweld.frontend.bridge.exporting import NamedAxes, exported, functional
from triweld.frontend.bridge.named_sizes import NamedSizes
from triweld.frontend.fx import queries as fx
from triweld.frontend.fx.importer import Importer
from triweld.graph.nodes import Input, Value
from triweld.graph.ops.creation import constant, fill_constant
from triweld.graph.ops.memory import get_parameter, set_parameter, write
from triweld.graph.ops.pointwise import converted, maximum, minimum, sqrt
from triweld.graph.ops.sorting import sort, top_k
from triweld.graph.ops.statistics import stop_gradient
from triweld.graph.ops.views import assume
from triweld.graph.passes.cleanup import dce
from triweld.graph.passes.simplification import remove_identity
from triweld.graph.program import Program
from triweld.graph.types import TensorType
from triweld.support.compat.of_torch import OpOverload, makes_new_sizes, schema_of
from triweld.support.errors import TriweldError, blaming_the_caller
from triweld.support.names import Namer
from triweld.support.tensors import per_tensor

_ARITHMETIC: dict[str, Callable[..., Value]] = {
    name: getattr(operator, name) for name in "add sub mul truediv pow neg".split()
} | {
    "sym_float": lambda x: x,
    "sym_sqrt": sqrt,
    "_sym_sqrt": sqrt,
    "sym_max": maximum,
    "sym_min": minimum,
}


@blaming_the_caller
def capture(
    subject: Callable[..., Any] | ExportedProgram,
    /,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    sizes: NamedAxes | None = None,
) -> Program:
    """The program that `subject` is for inputs like these, with a copy of its parameters.

    `sizes` names the axes that may vary, by argument, as in `{"x": {0: "batch"}}`. The tensors
    among the inputs become the program's, and all else is fixed.
    """
    sizes = sizes or {}
    is_formed = isinstance(sizes, Mapping) and all(isinstance(x, Mapping) for x in sizes.values())
    if not (is_formed and all(isinstance(n, str) for x in sizes.values() for n in x.values())):
        raise TriweldError(f'name sizes as in {{"x": {{0: "batch"}}}}, not as {sizes!r}')
    if isinstance(subject, Program | CompiledProgram):
        raise TriweldError("this is a program already")
    if isinstance(subject, ExportedProgram):
        graph, name = subject, "program"
    else:
        graph = exported(subject, inputs, kwargs or {}, sizes)
        name = Namer().like(getattr(subject, "__name__", type(subject).__name__))
    return _Capture(functional(graph), NamedSizes(sizes)).captured(name)


class _Capture(Importer):
    def __init__(self, graph: ExportedProgram, sizes: NamedSizes) -> None:
        super().__init__(sizes, torch.device("cpu"), lambda node: node.op == "placeholder")
        self.graph, self.sizes = graph, sizes
        self.user_inputs: dict[str, Input] = {}
        self.parameters: dict[str, torch.Tensor] = {}
        self._updated = {spec.target for spec in graph.graph_signature.output_specs}

    def captured(self, name: str) -> Program:
        nodes, signature = list(self.graph.graph.nodes), self.graph.graph_signature
        for node, spec in zip(nodes, signature.input_specs):
            self._declare(node, spec)
        margins = self.sizes.margins(self.graph)
        for node in nodes[len(signature.input_specs) : -1]:
            self._take(node)
        results, effects = [], []
        for node, spec in zip(nodes[-1].args[0], signature.output_specs, strict=True):
            if spec.kind is OutputKind.USER_INPUT_MUTATION:
                effects.append(write.apply(self.user_inputs[spec.target], self._value(node)))
            elif spec.kind is not OutputKind.USER_OUTPUT:
                effects.append(set_parameter.apply(self._value(node), name=spec.target))
            elif isinstance(node, Node) and isinstance(fx.example(node), torch.Tensor):
                results.append(self._value(node))
            elif node is not None:
                raise TriweldError(f"a program gives tensors, and output {len(results)} is none")
        results[:1] = [assume(x, margins=margins) if margins else x for x in results[:1]]
        program = Program(
            name,
            self.user_inputs.values(),
            results,
            [*self._nodes, *effects],
            single=self.graph.call_spec.out_spec.is_leaf(),
        )
        program = remove_identity(dce(program))
        return program.replace(parameters=per_tensor(_copied, self.parameters))

    def _declare(self, node: Node, spec: Any) -> None:
        if spec.kind is InputKind.TOKEN or not isinstance(traced := fx.example(node), torch.Tensor):
            return
        self._check_tensors(node, f"the tensor {spec.target or node.name!r}")
        self.sizes.declare(node.name, traced)
        type = TensorType(traced.dtype, self.sizes.shape(traced.shape))
        held = {**self.graph.state_dict, **self.graph.constants}
        if spec.kind is InputKind.USER_INPUT:
            self.values[node] = self.user_inputs[node.name] = Input(node.name, type)
        elif spec.target not in self.graph.state_dict and spec.target not in self._updated:
            self.values[node] = constant(value=_copied(held[spec.target]).cpu())
        else:
            self.parameters[spec.target] = held[spec.target]
            value = get_parameter(name=spec.target, shape=type.shape, dtype=type.dtype)
            is_a_buffer = spec.kind is InputKind.BUFFER and type.dtype.is_floating_point
            self.values[node] = stop_gradient(value) if is_a_buffer else value

    def _take(self, node: Node) -> None:
        is_a_number = isinstance(fx.example(node), fx.SCALARS) and not makes_new_sizes(node)
        is_a_check = fx.is_checked_by_tracing(node) or fx.is_bookkeeping(node)
        if (
            node.op == "get_attr"
            or is_a_number
            or (is_a_check and node.target is not operator.getitem)
        ):
            return
        what = fx.name_of(node)
        if what == "with_effects":
            raise _refusal(str(node.args[1]), node, "it has an effect")
        if makes_new_sizes(node):
            raise _refusal(what, node, "its size or its number depends on a tensor's values")
        if not (isinstance(node.target, OpOverload) or node.target is operator.getitem):
            raise _refusal(what, node, "a program has no control flow, and no code in Python")
        if node.target is not operator.getitem and schema_of(node.target).is_mutable:
            raise _refusal(what, node, "it has an effect")
        if node.target is not aten._assert_async.msg:
            self._check_tensors(node, what)
            self.add(node)

    def _check_tensors(self, node: Node, what: str) -> None:
        for x in fx.tensors_in(fx.example(node)):
            if not fx.is_plain(x):
                kind = x.dtype if x.layout == torch.strided else x.layout
                raise _refusal(what, node, f"a program has no tensors of {kind}")

    def _operand(self, node: Node) -> Any:
        """A float that is made of named sizes becomes a tensor, as wide as its readers need."""
        if not isinstance(fx.example(node), torch.SymFloat | torch.SymBool):
            return super()._operand(node)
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
            raise _refusal(name, item, "a program cannot do this to a named size; use a tensor")
        return rule(*map(self._number, item.args))

    def _lowered(self, node: Node) -> Any:
        """These two have gradients, which calls of torch would not."""
        if (
            node.target not in (aten.sort.default, aten.topk.default)
            or not fx.example(node)[0].ndim
        ):
            return super()._lowered(node)
        x, *rest = (self._operand(y) if isinstance(y, Node) else y for y in node.args)
        if node.target is aten.sort.default:
            return sort.apply(x, **dict(zip(("axis", "descending"), rest))).results
        return top_k.apply(x, **dict(zip(("k", "axis", "largest"), rest))).results


def _copied(x: torch.Tensor) -> torch.Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)


def _refusal(what: str, node: Node, cause: str) -> TriweldError:
    error = TriweldError(f"{what} cannot be captured: {cause}", hint="torch.compile can run it")
    error.line = fx.origin_of(node).line
    return error
