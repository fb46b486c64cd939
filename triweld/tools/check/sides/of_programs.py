"""The sides of a comparison for a `Program`."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from triweld.compiler import CompiledProgram, Options, Pipeline
from triweld.graph.eager.arguments import input_spec, size_name
from triweld.graph.eager.evaluate import run_program
from triweld.graph.eager.interface import Interface
from triweld.graph.nodes import Input
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import symbol
from triweld.graph.types import TensorType
from triweld.support.calling.arguments import find_device
from triweld.support.compat.of_torch import tree_leaves
from triweld.support.errors import TriweldError
from triweld.tools.check.blame import Evidence
from triweld.tools.check.comparison import Tolerance
from triweld.tools.check.coverage import only_fallbacks
from triweld.tools.check.precision import run_in_fp64
from triweld.tools.check.sampling import default_device
from triweld.tools.check.sides.base import Run, Sides, observe
from triweld.tools.check.state import numbered, own_copy


class ProgramSides(Sides):
    """`second` is compiled, and `first` is evaluated. They are usually the same program."""

    def __init__(
        self,
        first: Program,
        second: Program,
        inputs: list[Any],
        sizes: Mapping[str, int],
        options: Options,
    ) -> None:
        if [x.type for x in first.inputs] != [x.type for x in second.inputs]:
            raise TriweldError(
                f"the programs take different inputs: {first.inputs} and {second.inputs}"
            )
        # Part of a program may use a size that none of its inputs has as an axis. An empty
        # tensor carries each such size in.
        axes = {size_name(size) for value in first.inputs for size in value.shape}
        hidden = sorted(first.symbols - axes)
        carriers = [
            Input(f"<size {name}>", TensorType(torch.bool, (symbol(name), 0))) for name in hidden
        ]
        specs = list(map(input_spec, first.inputs))
        device = find_device(specs, inputs) or default_device(first, options.device)
        empty = [torch.empty(sizes[name], 0, dtype=torch.bool, device=device) for name in hidden]
        self.first, self.second = (
            p.replace(inputs=[*p.inputs, *carriers]) for p in (first, second)
        )
        self.inputs = [*inputs, *empty]
        self.device, self.options = device, dataclasses.replace(options, device=device)

    def eager(self, program: Program | None = None) -> Run:
        own = (self.first if program is None else program).to(self.device)
        return self._run(own, Interface(own, self.device).evaluate)

    def compiled(self) -> Run:
        own = self.second.to(self.device)
        pipeline = Pipeline(self.options, keep_records=True)
        compiled = CompiledProgram(own, pipeline)
        self._simplified = pipeline.records[-1].after
        return self._run(own, compiled)

    def left_to_eager(self) -> str | None:
        return only_fallbacks([self._simplified])

    def exact(self) -> Run:
        own = self.first.to(self.device)
        interface = Interface(own, self.device)

        def run() -> dict[str, Any]:
            call = interface.bind(self.inputs, {}, {})
            call = call._replace(arguments=own_copy(call.arguments))
            outputs = interface.finish(run_in_fp64(interface.core, *call[:3]), call)
            return _left_by(own, outputs, call.arguments[: len(self.inputs)])

        return run

    def culprit(self, tolerance: Tolerance) -> str:
        got, want = observe(self.eager(self.second)), observe(self.eager())
        if difference := tolerance.first_difference(got, want, self._exactly):
            return f"the second program, which differs from the first in eager too: {difference}"
        return self._first_culprit(tolerance, "small differences add up")

    def evidence(self) -> Iterator[Evidence]:
        """The simplified program, then the work that runs once, then that of each run."""
        pipeline = Pipeline(self.options, keep_records=True)
        compiled = CompiledProgram(self.second.to(self.device), pipeline)
        arguments, sizes, device, *_ = compiled.interface.bind(self.inputs, {}, {})
        yield Evidence(list(pipeline.records), None, arguments, sizes, device)

        pipeline.records.clear()
        executable = compiled.executable(sizes, device)
        constants = [x for value, x in zip(executable.source.inputs, arguments) if value.const]
        given = {executable.source.inputs: arguments}
        stage = operator.attrgetter("before.name", "before.inputs")
        for (name, inputs), group in itertools.groupby(list(pipeline.records), stage):
            records = list(group)
            if name != executable.source.name:  # the work on constants
                cached = run_program(records[0].before, constants, sizes, device)
                given |= {executable.program.inputs: [*arguments, *cached]}
                yield Evidence(records, None, constants, sizes, device)
            else:
                yield Evidence(records, None, given[inputs], sizes, device)
        yield Evidence([], executable, arguments, sizes, device)

    def _run(self, program: Program, function: Callable[..., Any]) -> Run:
        """Each side has its own inputs and parameters, since a program may change either."""
        inputs = own_copy(self.inputs)
        return lambda: _left_by(program, function(*inputs), inputs)


def _left_by(program: Program, outputs: Any, inputs: Sequence[Any]) -> dict[str, Any]:
    parameters = {f"parameter {name!r}": x for name, x in program.parameters.items()}
    return numbered("output", tree_leaves(outputs)) | parameters | numbered("input", inputs)
