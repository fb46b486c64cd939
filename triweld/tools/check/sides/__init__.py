"""The sides of a comparison: eager, compiled and fp64. Each has its own copy of the state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from triweld.compiler import CompiledProgram, Options
from triweld.graph.nodes import Node
from triweld.graph.ops.group import body_of
from triweld.graph.program import Program, extract
from triweld.support.calling.arguments import by_name
from triweld.support.errors import TriweldError
from triweld.tools.arguments import refuse_training_a_program, uncompiled
from triweld.tools.check.sampling import complete_inputs
from triweld.tools.check.sides.base import Run, Sides
from triweld.tools.check.sides.of_functions import FunctionSides
from triweld.tools.check.sides.of_programs import ProgramSides

__all__ = ["FunctionSides", "ProgramSides", "Run", "Sides", "Subject", "sides_of"]

Subject = Program | CompiledProgram | Node | Callable[..., Any]


def sides_of(
    subject: Subject,
    inputs: Sequence[Any],
    named_inputs: Mapping[str, Any],
    *,
    options: Mapping[str, Any] | None,
    train: bool | None = False,
    dynamic: bool = False,
    ops: Iterable[Node] | None = None,
    sizes: Mapping[str, int] | None = None,
    seed: int = 0,
) -> Sides:
    """A `train` of None leaves it to the caller's grad mode."""
    subject, options = uncompiled(subject, options or {})
    settings = Options.of(options)
    if not isinstance(subject, Program | Node):
        if ops is not None or sizes is not None:
            raise TriweldError("`ops` and `sizes` are for a program, not for a function")
        train = torch.is_grad_enabled() if train is None else train
        return FunctionSides(subject, inputs, named_inputs, settings, train, dynamic)
    refuse_training_a_program(train)
    if isinstance(subject, Node):
        subject = body_of(subject) or extract(subject.op.name, [subject], subject.results)[0]
    program = second = subject if ops is None else subject.subprogram(ops)
    if inputs and isinstance(inputs[0], Program):
        second, inputs = inputs[0], inputs[1:]
    given = by_name([x.name for x in program.inputs], inputs, named_inputs)
    arguments, known = complete_inputs(program, given, sizes or {}, seed, settings.device)
    return ProgramSides(program, second, arguments, known, settings)
