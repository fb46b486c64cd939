"""`capture`: a torch function or module as a Program."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from triweld.compiler import CompiledProgram
from triweld.frontend.bridge.exporting import Export, NamedAxes, exported
from triweld.frontend.bridge.importing import imported, own_copy
from triweld.frontend.bridge.modes import with_both_modes, with_outputs
from triweld.frontend.bridge.rules import Rules
from triweld.graph.nodes import Node
from triweld.graph.ops.custom_gradients import undifferentiable, weight
from triweld.graph.ops.memory import get_parameter
from triweld.graph.ops.modes import training_only
from triweld.graph.ops.statistics import stop_gradient
from triweld.graph.program import Program
from triweld.support.errors import SourceLine, TriweldError, blaming_the_caller
from triweld.support.names import Namer
from triweld.support.tensors import per_tensor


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
    is_exported, rules = isinstance(subject, ExportedProgram), Rules()
    name = "program" if is_exported else getattr(subject, "__name__", type(subject).__name__)

    def export() -> Export:
        if isinstance(subject, ExportedProgram):
            return Export(subject)
        return exported(subject, inputs, kwargs or {}, sizes)

    def program_of(each: Export, switches: bool) -> Program:
        return imported(Namer().like(name), each.graph, sizes, rules, switches)

    first = export()
    training = [module for module in first.modules if module.training]
    program = inference = program_of(first, switches=bool(training) or not first.modules)
    try:
        if training:  # Python code may depend on the mode too, which only a second trace shows
            with _in_eval_mode(training):
                second = export()
            inference = program_of(second, switches=False)
        program = with_both_modes(program, inference) if first.modules else program
    except TriweldError as error:
        where = f" at {error.line}" if error.line else ""
        reason = f"in eval() mode, {error.message}{where}"
        program = with_outputs(program, [training_only(y, reason=reason) for y in program.outputs])
    program = _without_gradients(program, first.hooks[0]) if first.hooks else program
    weights = first.graph.graph_signature.parameters
    return program.replace(
        nodes=[*_unread(program, weights), *program.nodes],
        parameters=per_tensor(own_copy, program.parameters),
    )


@contextlib.contextmanager
def _in_eval_mode(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Switch modules by their flags alone, since their own `train` may change weights."""
    try:
        for module in modules:
            module.training = False
        yield
    finally:
        for module in modules:
            module.training = True


def _without_gradients(program: Program, hook: Any) -> Program:
    code = getattr(inspect.unwrap(hook), "__code__", None)
    where = f"at {SourceLine(code.co_filename, code.co_firstlineno)}" if code else repr(hook)
    reason = f"the backward hook {where} cannot be captured"
    return with_outputs(program, [undifferentiable(y, reason=reason) for y in program.outputs])


def _unread(program: Program, weights: Sequence[str]) -> list[Node]:
    """A read of each weight that is unused or only detached, so that it is no buffer."""
    used = (x for node in program if node.op is not stop_gradient for x in node.operands)
    reads = filter(None, (x.made_by(get_parameter) for x in (*used, *program.outputs)))
    read = {node.attrs["name"] for node in reads}
    unread = {name: program.parameters[name] for name in weights if name not in read}
    return [
        weight.apply(
            get_parameter(name=name, shape=x.shape, dtype=x.dtype), requires_grad=x.requires_grad
        )
        for name, x in unread.items()
    ]
