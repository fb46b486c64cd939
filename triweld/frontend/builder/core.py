"""What every builder method stands on: recording ops, and `build`."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from triweld.frontend.builder.cells import Cells
from triweld.frontend.builder.mistakes import explaining, how_to_make_a_variable
from triweld.frontend.builder.variable import Variable
from triweld.graph.nodes import Input, Literal, Node, Op, Origin, Value, as_number
from triweld.graph.ops.memory import get_parameter, set_parameter
from triweld.graph.ops.views import reshaped, with_an_axis
from triweld.graph.passes.cleanup import dce
from triweld.graph.program import Program, collect, inputs_read_by, producers
from triweld.graph.symbolic.expressions import Expr
from triweld.graph.types import TensorType, as_list
from triweld.support.errors import TriweldError, calling_line
from triweld.support.tensors import per_tensor

Operand: TypeAlias = "Variable | bool | int | float | Expr"
SizeLike: TypeAlias = int | str | Expr
DTypeLike: TypeAlias = torch.dtype | str | np.dtype[Any] | type[np.generic]
AxesLike: TypeAlias = int | Sequence[int] | None


def _kind(source: Value) -> tuple[TensorType, bool | None]:
    return source.type, source.const if isinstance(source, Input) else None


def _sources(program: Program) -> dict[Value, str]:
    """The inputs and parameters that a program reads, with their names."""
    parameters = {node.result: node.attrs["name"] for node in program if node.op is get_parameter}
    return parameters | {x: x.name for x in inputs_read_by(program)}


class BuilderCore:
    def __init_subclass__(cls) -> None:
        for name, method in list(vars(cls).items()):
            if inspect.isfunction(method) and not name.startswith("_"):
                setattr(cls, name, explaining(method))

    def __init__(self, name: str = "program") -> None:
        self.name = str(name)
        self._cells = Cells()
        self._nodes: dict[Node, None] = {}  # with those of cells that have run again since
        self._declared: dict[str, Variable] = {}  # the latest input or parameter of each name
        self._handed_out: set[Value] = set()
        self._parameters: dict[str, torch.Tensor] = {}
        self._parameter_values: dict[str, Variable] = {}
        self._called: dict[str, torch.Tensor] = {}  # the tensors that `call` has copied, by name
        self._ties: dict[str, list[str]] = {}  # for such a name, all that are one tensor with it
        self._seed: Value | None = None
        self._streams = 0

    @explaining
    def build(self, outputs: Variable | Sequence[Variable] | None = None) -> Program:
        """The program so far. When it runs, a list of outputs gives a tuple, and one a tensor.

        With no argument, the outputs are the values that nothing consumes.
        """
        nodes = list(dict.fromkeys(self._cells.nodes))
        if outputs is None:
            ends = self._handed_out - {value for node in nodes for value in node.operands}
            values = [value for node in nodes for value in node.results if value in ends]
            single = len(values) == 1
        else:
            single = not isinstance(outputs, Sequence)
            values = self._tensors(outputs)
        if not values and not any(node.op.effect for node in nodes):
            raise TriweldError(f"the program {self.name!r} has no outputs")
        program = self._up_to_date(
            Program(self.name, self._cells.inputs, values, nodes, {}, single)
        )
        read = {node.attrs["name"] for node in program if node.op is get_parameter}
        read |= {tied for name in read for tied in self._ties.get(name, ())}
        owned = {name: x for name, x in self._parameters.items() if name in read}
        return program.replace(parameters=per_tensor(torch.clone, owned))

    @explaining
    def apply(self, op: Op, *operands: Operand, **attrs: Any) -> Any:
        """Use any op, such as one of your own. Several results come as a tuple."""
        if not isinstance(op, Op):
            raise TriweldError(f"expected an op, not {op!r}")
        results = self._record_all(op.apply(*map(self._operand, operands), **attrs))
        return results[0] if len(results) == 1 else results

    def __repr__(self) -> str:
        sources = [x for name, x in self._declared.items() if self._cells.owner_of(name)]
        return f"<NetBuilder {self.name!r}: {', '.join(map(repr, sources)) or 'no inputs'}>"

    def _follow_the_notebook(self) -> None:
        """When a cell begins, put the parameters back as the cells before it left them."""
        if self._cells.follow_the_shell():
            self._parameter_values = {name: self._declared[name] for name in self._parameters} | {
                node.attrs["name"]: Variable(self, node.operands[0])
                for node in self._cells.earlier_nodes
                if node.op is set_parameter
            }

    def _declare(self, name: str, value: Value) -> Variable:
        """Record an input or a parameter. If its type is unchanged, it stays the same value."""
        if name not in self._declared or _kind(self._declared[name].value) != _kind(value):
            self._declared[name] = Variable(self, value, name)
        variable = self._declared[name]
        if isinstance(variable.value, Input):
            self._cells.current.inputs.append(variable.value)
        else:
            self._record(variable.value)
        return variable

    def _up_to_date(self, program: Program) -> Program:
        """Drop the inputs and parameters that no cell declares now, unless they are needed."""
        standing = {*program.inputs, *(x for node in self._cells.nodes for x in node.results)}
        if _sources(program).keys() <= standing:
            return program
        program = dce(program)
        outdated = {x: name for x, name in _sources(program).items() if x not in standing}
        for value, name in outdated.items():
            if (latest := self._declared.get(name)) is not None and latest.value is not value:
                raise TriweldError(
                    f"the outputs were computed from {name!r} as {value.type}, "
                    f"and it has since been declared again, as {latest.type}",
                    hint="run the cells that use it again",
                )
        inputs = [value for value in outdated if isinstance(value, Input)]
        return program.replace(inputs=[*inputs, *program.inputs])

    def _operand(self, x: Any) -> Value:
        is_scalar = np.isscalar(x) or isinstance(x, Expr)
        return Literal(as_number(x)) if is_scalar else self._tensor(x)

    def _tensor(self, x: Any) -> Value:
        if not isinstance(x, Variable):
            message = f"expected a builder's variable, not {type(x).__name__}"
            raise TriweldError(message, hint=how_to_make_a_variable(x))
        if x.builder is not self:
            raise TriweldError(
                f"{x!r} belongs to another builder, {x.builder.name!r}, not to {self.name!r}"
            )
        return x.value

    def _tensors(self, xs: Any) -> list[Value]:
        return list(map(self._tensor, xs if isinstance(xs, list | tuple) else [xs]))

    def _op(self, op: Op, *xs: Any, **attrs: Any) -> Variable:
        return self._record(op(*map(self._tensor, xs), **attrs))

    def _along(self, op: Op, x: Any, axis: Any, result: int = 0, **attrs: Any) -> Variable:
        """Record an op along one axis that keeps the shape."""
        value, axes = self._tensor(x), as_list(axis)
        axis = axes[0] if len(axes) == 1 else axis  # CINN gives it in a list
        node = op.apply(with_an_axis(value), axis=axis, **attrs)
        return self._record(reshaped(node.results[result], value.shape))

    def _elementwise(self, op: Op, *operands: Value, **attrs: Any) -> Variable:
        if all(value.weak for value in operands):
            raise TriweldError(f"{op.name} needs at least one variable, not only numbers")
        return self._record(op(*operands, **attrs))

    def _record(self, value: Value, name: str | None = None) -> Variable:
        self._take(producers([value]))
        self._handed_out.add(value)
        return Variable(self, value, name)

    def _record_all(self, node: Node) -> tuple[Variable, ...]:
        self._take([node])
        return tuple(map(self._record, node.results))

    def _take(self, roots: Sequence[Node]) -> None:
        line = calling_line()
        for node in collect(roots, self._nodes):
            node.origin = Origin(node.op.name, line)
            self._cells.current.nodes.append(node)
        self._cells.current.nodes += roots  # an earlier run may have made them

    def _claim(self, name: Any) -> str:
        if not isinstance(name, str) or not name:
            raise TriweldError(f"a name is text, not {name!r}")
        if (cell := self._cells.owner_of(name)) is not None:
            hint = f"it was given at {cell.names[name]}"
            raise TriweldError(f"the name {name!r} is already taken in {self.name!r}", hint=hint)
        self._cells.current.names[name] = calling_line()
        for table in (self._parameters, self._parameter_values, self._called, self._ties):
            table.pop(name, None)
        return name
