"""SubGraphChecker: the whole compiler beside eager, on the same inputs."""

from __future__ import annotations

import copy
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves, tree_map

from triweld.compiler import CompiledProgram, Options, Pipeline
from triweld.frontend.backend import through_autograd
from triweld.frontend.fx_runner import GraphRunner
from triweld.frontend.fx_steps import Stretch
from triweld.graph.arguments import by_name, find_device, size_name
from triweld.graph.errors import TriweldError, blaming_the_caller
from triweld.graph.evaluate import run_program
from triweld.graph.interface import Interface
from triweld.graph.nodes import Input, Node
from triweld.graph.ops.group import body_of
from triweld.graph.program import Program, extract
from triweld.graph.sizes import symbol
from triweld.graph.types import TensorType, is_integer
from triweld.tools.blame import Evidence, copied, numbered, same_random_numbers
from triweld.tools.comparison import Tolerance
from triweld.tools.sampling import complete_inputs, default_device
from triweld.tools.tracing import compile_afresh

Run = Callable[[], dict[str, Any]]  # one call of one side, and all that it leaves, by name
WARM_UPS = 2


@dataclass(frozen=True)
class CheckResult:
    """True if the two sides agree. Otherwise `culprit` names the first step that goes wrong."""

    difference: str | None = None
    culprit: str | None = None

    def __bool__(self) -> bool:
        return self.difference is None

    def __str__(self) -> str:
        if self:
            return "agrees with eager"
        return f"{self.difference}\nIt first goes wrong in {self.culprit}"


@dataclass(frozen=True)
class Speed:
    """Median seconds for one call."""

    eager: float
    compiled: float


class SubGraphChecker:
    """Checks a program, a group, or a torch function or module.

    A program's inputs are drawn if they are not given; `ops` picks some of its ops, and a second
    program is compiled in its place. With `train`, a function's gradients are compared too.
    """

    @blaming_the_caller
    def __init__(
        self,
        subject: Program | Node | Callable[..., Any],
        /,
        *inputs: Any,
        ops: Iterable[Node] | None = None,
        sizes: Mapping[str, int] | None = None,
        seed: int = 0,
        train: bool = False,
        rtol: float | None = None,
        atol: float | None = None,
        options: Mapping[str, Any] | None = None,
        **named_inputs: Any,
    ) -> None:
        self.tolerance = Tolerance(rtol, atol)
        settings = Options.of(options or {})
        self._sides: _ProgramSides | _FunctionSides
        if not isinstance(subject, Program | Node):
            if ops is not None or sizes is not None:
                raise TriweldError("`ops` and `sizes` are for a program, not for a function")
            self._sides = _FunctionSides(subject, inputs, named_inputs, settings, train)
            return
        if train:
            hint = "add it with builder.grad"
            raise TriweldError("a program's backward is part of it", hint=hint)
        program = _chosen_program(subject, ops)
        second = program
        if inputs and isinstance(inputs[0], Program):
            second, inputs = inputs[0], inputs[1:]
        given = by_name(program.inputs, inputs, named_inputs)
        arguments, known = complete_inputs(program, given, sizes or {}, seed, settings.device)
        self._sides = _ProgramSides(program, second, arguments, known, settings)

    @blaming_the_caller
    def check_result(self, rtol: float | None = None, atol: float | None = None) -> CheckResult:
        """Compare every output's shape, dtype and values, and print where they differ."""
        tolerance = Tolerance(
            self.tolerance.rtol if rtol is None else rtol,
            self.tolerance.atol if atol is None else atol,
        )
        want, got = _observe(self._sides.eager()), _observe(self._sides.compiled())
        difference = tolerance.first_difference(got, want)
        if difference is None:
            return CheckResult()
        result = CheckResult(difference, self._sides.culprit(tolerance))
        print(result)
        return result

    @blaming_the_caller
    def check_speed(self, repeats: int = 10) -> Speed:
        """On a CPU the compiled side is interpreted, so its time says nothing about a GPU."""
        if not is_integer(repeats) or repeats < 1:
            raise TriweldError(f"repeats is a positive integer, not {repeats!r}")
        runs = self._sides.eager(), self._sides.compiled()
        return Speed(*(_median_seconds(run, repeats) for run in runs))


def _observe(run: Run) -> dict[str, Any]:
    with same_random_numbers():
        return run()


def _median_seconds(run: Run, repeats: int) -> float:
    times = []
    for _ in range(WARM_UPS + repeats):
        start = time.perf_counter()
        run()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[WARM_UPS:])


def _chosen_program(subject: Program | Node, ops: Iterable[Node] | None) -> Program:
    if isinstance(subject, Node):
        subject = body_of(subject) or extract(subject.op.name, [subject], subject.results)[0]
    return subject if ops is None else subject.subprogram(ops)


class _ProgramSides:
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
        device = find_device(first.inputs, inputs) or default_device(first, options.device)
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
        return self._run(own, CompiledProgram(own, Pipeline(self.options)))

    def culprit(self, tolerance: Tolerance) -> str:
        got, want = _observe(self.eager(self.second)), _observe(self.eager())
        if difference := tolerance.first_difference(got, want):
            return f"the second program, which differs from the first in eager too: {difference}"
        culprits = (item.culprit(tolerance) for item in self._evidence())
        return next(filter(None, culprits), "no single pass or kernel: small differences add up")

    def _evidence(self) -> Iterator[Evidence]:
        """The simplified program, then the work that runs once, then that of each run."""
        pipeline = Pipeline(self.options, keep_records=True)
        compiled = CompiledProgram(self.second.to(self.device), pipeline)
        arguments, sizes, device, _ = compiled.interface.bind(self.inputs, {}, {})
        yield Evidence(list(pipeline.records), None, arguments, sizes, device)

        pipeline.records.clear()
        once, each_run = compiled.executables(sizes, device)
        constants = [x for value, x in zip(self.second.inputs, arguments) if value.const]
        cached = run_program(once.program, constants, sizes, device)
        for executable, given in ((once, constants), (each_run, [*arguments, *cached])):
            records = [r for r in pipeline.records if r.before.name == executable.program.name]
            if records:
                yield Evidence(records, executable, given, sizes, device)

    def _run(self, program: Program, function: Callable[..., Any]) -> Run:
        """Each side has its own inputs and parameters, since a program may change either."""
        inputs = list(map(copied, self.inputs))

        def run() -> dict[str, Any]:
            outputs = numbered("output", tree_leaves(function(*inputs)))
            parameters = {f"parameter {name!r}": x for name, x in program.parameters.items()}
            return outputs | parameters | numbered("input", inputs)

        return run


@dataclass
class _FunctionSides:
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    options: Options
    train: bool

    def __post_init__(self) -> None:
        if not callable(self.function):
            kind = type(self.function).__name__
            raise TriweldError(f"expected a Program, an op, a function or a module, not {kind}")

    def eager(self) -> Run:
        return self._run(lambda function: function)

    def compiled(self, evidence: list[Evidence] | None = None) -> Run:
        backend = functools.partial(self._backend, evidence)
        return self._run(lambda function: compile_afresh(function, backend))

    def culprit(self, tolerance: Tolerance) -> str:
        evidence: list[Evidence] = []
        _observe(self.compiled(evidence))
        culprits = (item.culprit(tolerance) for item in evidence)
        suspects = "the import from ATen, random numbers, or small differences that add up"
        return next(filter(None, culprits), f"no single pass or kernel: {suspects}")

    def _run(self, prepare: Callable[[Any], Callable[..., Any]]) -> Run:
        """Each side has its own copy of the inputs and of a module's state."""
        args, kwargs = tree_map(copied, (self.args, self.kwargs))
        state = numbered("input", tree_leaves((args, kwargs)))
        function = self.function
        if isinstance(function, torch.nn.Module):
            function = copy.deepcopy(function)
            state |= function.state_dict(keep_vars=True)
        prepared = prepare(function)

        def run() -> dict[str, Any]:
            with torch.set_grad_enabled(self.train):
                outputs = tree_leaves(prepared(*args, **kwargs))
                return numbered("output", outputs) | state | _gradients(outputs, state)

        return run

    def _backend(
        self, evidence: list[Evidence] | None, module: GraphModule, inputs: Sequence[Any]
    ) -> Any:
        def compile_graph(graph: GraphModule, name: str) -> GraphRunner:
            pipeline = Pipeline(self.options, keep_records=evidence is not None)
            runner = GraphRunner(graph, name, pipeline)
            if evidence is not None:
                for stretch in runner.stretches:
                    stretch.call = functools.partial(_recording, evidence, stretch)
            return runner

        return through_autograd(module, inputs, compile_graph)


def _recording(
    evidence: list[Evidence], stretch: Stretch, arguments: list[Any], *where: Any
) -> list[torch.Tensor]:
    kept = list(map(copied, arguments))
    evidence.append(Evidence(stretch.records, stretch.executable, kept, *where))
    return stretch.executable(arguments, *where)


def _gradients(outputs: Sequence[Any], state: Mapping[str, Any]) -> dict[str, Any]:
    ends = [y for y in outputs if isinstance(y, torch.Tensor) and y.requires_grad]
    leaves = {
        name: x for name, x in state.items() if isinstance(x, torch.Tensor) and x.requires_grad
    }
    if not (ends and leaves and torch.is_grad_enabled()):
        return {}
    # Ones would hide the errors in any gradient whose true value then cancels, as a softmax's does.
    upstream = [
        torch.arange(y.numel(), device=y.device).sin().reshape(y.shape).to(y.dtype) for y in ends
    ]
    found = torch.autograd.grad(ends, list(leaves.values()), upstream, materialize_grads=True)
    return {f"gradient of {name}": gradient for name, gradient in zip(leaves, found)}
