"""`tw.compile`, and the callable that it gives."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from triweld.compiler.executable import Executable
from triweld.compiler.options import Options
from triweld.compiler.pipeline import Pipeline
from triweld.graph.eager.arguments import input_spec
from triweld.graph.eager.interface import Interface
from triweld.graph.nodes import Value
from triweld.graph.parameters import SharedParameters
from triweld.graph.program import Program
from triweld.runtime.constants import Constant, Constants
from triweld.runtime.setup import Work, may_be_trained, work_on
from triweld.runtime.streams import is_only_recorded
from triweld.support.calling.arguments import Call, as_argument, find_device, find_sizes, sent_to
from triweld.support.calling.as_an_op import Backward
from triweld.support.compat.of_operators import breaking_the_graph
from triweld.support.errors import TriweldError, blaming_the_caller, unknown
from triweld.support.tensors import as_device


class CompiledProgram:
    """Call it with the program's inputs, by position or by name."""

    def __init__(self, program: Program, pipeline: Pipeline) -> None:
        self.program, self.pipeline = program, pipeline
        if (freezing := pipeline.options.freezing) is None:
            freezing = _is_a_predictor_to_freeze(program)
        self.interface = Interface(program, pipeline.options.device, freezing)
        self._simplified = pipeline.simplify(self.interface.core)
        self._has_constants = any(value.const for value in program.inputs)
        self._executable: Executable | None = None
        self._constants = Constants({})
        self._backward: Backward | None = None

    @breaking_the_graph
    @blaming_the_caller
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        constants = self._constants  # another thread may replace them
        run = functools.partial(self._run, constants)
        return self.interface.run(args, kwargs, constants.copies, run, self._compiled_backward)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has its own parameters, and compiles again."""
        state = {"_constants": self._constants}
        return CompiledProgram, (self.program, Pipeline(self.pipeline.options)), state

    def _run(self, constants: Constants, call: Call) -> list[torch.Tensor]:
        executable = self.executable(call.sizes, call.device, call.arguments)
        if self._has_constants:
            constants = self._as_given(constants, call)
        work: Work | None = constants.work
        if frozen := self.interface.frozen:
            work = work_on(call.given, () if self.pipeline.options.freezing else frozen)
        return executable(list(call.arguments), call.sizes, call.device, work)

    def _as_given(self, constants: Constants, call: Call) -> Constants:
        """The constants with a copy of each new value. The copies become the call's arguments."""
        for k, value in enumerate(self.program.inputs):
            if not value.const:
                continue
            given, tensor = call.given[k], call.arguments[k]
            kept = constants.values.get(value.name)
            if kept is not None and kept.copy.shape != tensor.shape:
                raise TriweldError(
                    f"the constant input {value.name!r} had the shape {list(kept.copy.shape)}, "
                    f"and is now given {list(tensor.shape)}",
                    hint="replace it with the compiled program's bind method",
                )
            if kept is None or not kept.equals(given, tensor):
                kept = Constant(given, tensor)
                constants = Constants(constants.values | {value.name: kept})
                if not is_only_recorded(call.device):
                    self._constants = constants
            call.arguments[k] = sent_to(call.device, kept.copy)
        return constants

    def _compiled_backward(self) -> Backward:
        if self._backward is None:
            pipeline = Pipeline(self.pipeline.options)
            self._backward = self.interface.backward(lambda x: CompiledProgram(x, pipeline))
        return self._backward

    @blaming_the_caller
    def bind(self, /, **values: Any) -> None:
        """Replace constant inputs. The work that depends on them is repeated at the next call."""
        inputs = {x.name: input_spec(x) for x in self.program.inputs if x.const}
        for name in values.keys() - inputs.keys():
            raise unknown("constant input", name, inputs)
        new = {name: Constant(x, as_argument(inputs[name], x)) for name, x in values.items()}
        bound = Constants(self._constants.values | new)
        for check in (find_sizes, find_device):
            check([inputs[name] for name in bound.copies], list(bound.copies.values()))
        self._constants = bound

    @blaming_the_caller
    def prepare(self, /, **sizes: int | range) -> None:
        """Compile ahead for these values of the named sizes, with a plan for each power of two."""
        for name in sizes.keys() - self._simplified.symbols:
            raise unknown("size", name, self._simplified.symbols)
        if missing := self._simplified.symbols - sizes.keys():
            raise TriweldError(f"prepare needs a value or a range for the size {min(missing)!r}")
        ranges: Any = {
            name: range(n, n + 1) if isinstance(n, int) else n for name, n in sizes.items()
        }
        for name, n in ranges.items():
            if not (isinstance(n, range) and n and 0 <= n[0] <= n[-1] < 2**63):
                raise TriweldError(
                    f"give the size {name!r} a value or a rising range, not {sizes[name]!r}"
                )
        held = [x.device for x in self.program.parameters.values()]
        device = as_device(
            self.pipeline.options.device or next(iter(held), torch.get_default_device())
        )
        largest = {name: allowed[-1] for name, allowed in ranges.items()}
        self.executable(largest, device).prepare(ranges, device)

    def executable(
        self, sizes: Mapping[str, int], device: torch.device, arguments: Sequence[Any] = ()
    ) -> Executable:
        """What runs the program's core. The first call guides its grouping."""
        if self._executable is None:
            given = zip(self.interface.core.inputs, arguments)
            strides: dict[Value, Any] = {v: x.stride() for v, x in given if not (v.weak or v.const)}
            self._executable = self.pipeline.group(
                self._simplified, sizes, device, strides, has_setup=True
            )
        return self._executable


def _is_a_predictor_to_freeze(program: Program) -> bool:
    """Whether it is from `for_inference`, and only a program's steps train its parameters."""
    shared = getattr(program, "parameters", None)
    return isinstance(shared, SharedParameters) and not any(map(may_be_trained, shared.values()))


@blaming_the_caller
def compile(program: Program, **options: Any) -> CompiledProgram:
    """Compile a program to Triton kernels. The options are those of `Options`."""
    return CompiledProgram(program, Pipeline(Options.of(options)))
