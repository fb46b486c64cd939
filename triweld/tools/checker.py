"""SubGraphChecker: the whole compiler beside eager, on the same inputs."""

from __future__ import annotations

import copy
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves, tree_map

from triweld.compiler import CompiledProgram, Options, Pipeline
from triweld.frontend.backend import through_autograd
from triweld.frontend.fx_runner import GraphRunner
from triweld.graph.arguments import as_argument, by_name, find_device, find_sizes
from triweld.graph.errors import TriweldError, blaming_the_caller
from triweld.graph.interface import evaluate
from triweld.graph.nodes import Node
from triweld.graph.ops.group import body_of
from triweld.graph.program import Program, extract
from triweld.tools.blame import Evidence, copied, same_random_numbers
from triweld.tools.comparison import Tolerance
from triweld.tools.sampling import draw_inputs
from triweld.tools.tracing import compile_afresh

FIRST_DRAWN_SIZE = 33  # named sizes get 33, 35, ...: ragged, and unlike each other


@dataclass(frozen=True)
class CheckResult:
    """True if the two sides agree. Otherwise `culprit` names the first step that goes wrong."""

    difference: str | None = None
    culprit: str | None = None

    def __bool__(self) -> bool:
        return self.difference is None

    def __str__(self) -> str:
        return (
            "agrees with eager"
            if self
            else f"{self.difference}\nIt first goes wrong in {self.culprit}"
        )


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
        if isinstance(subject, Node):
            subject = body_of(subject) or extract(subject.op.name, [subject], subject.results)[0]
        self._sides: _ProgramSides | _FunctionSides
        if not isinstance(subject, Program):
            self._sides = _FunctionSides(subject, inputs, named_inputs, settings, train)
            return
        program = subject if ops is None else subject.subprogram(ops)
        second = inputs[0] if inputs and isinstance(inputs[0], Program) else None
        given = by_name(program.inputs, inputs[second is not None :], named_inputs)
        self._sides = _ProgramSides(
            program, second, _completed(program, given, sizes or {}, seed, settings), settings
        )

    @blaming_the_caller
    def check_result(self, rtol: float | None = None, atol: float | None = None) -> CheckResult:
        """Compare every output's shape, dtype and values, and print where they differ."""
        given = {
            name: value for name, value in (("rtol", rtol), ("atol", atol)) if value is not None
        }
        tolerance = dataclasses.replace(self.tolerance, **given)
        want, got = self._sides.observe(compiled=False), self._sides.observe(compiled=True)
        difference = tolerance.first_difference(got, want)
        if difference is None:
            return CheckResult()
        result = CheckResult(difference, self._sides.culprit(tolerance))
        print(result)
        return result

    @blaming_the_caller
    def check_speed(self, repeats: int = 10) -> Speed:
        """On a CPU the compiled side is interpreted, so its time says nothing about a GPU."""
        return Speed(
            *(_median_seconds(self._sides.runner(compiled), repeats) for compiled in (False, True))
        )


def _median_seconds(run: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(2 + repeats):
        start = time.perf_counter()
        run()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def _completed(
    program: Program,
    given: Mapping[str, Any],
    sizes: Mapping[str, int],
    seed: int,
    options: Options,
) -> list[torch.Tensor]:
    """All of a program's inputs: those given, and drawn ones that fit them."""
    values = [value for value in program.inputs if value.name in given]
    tensors = [as_argument(value, given[value.name]) for value in values]
    drawn_sizes = {name: FIRST_DRAWN_SIZE + 2 * k for k, name in enumerate(sorted(program.symbols))}
    drawn = draw_inputs(program, drawn_sizes | dict(sizes) | find_sizes(values, tensors), seed)
    parameters = (x.device for x in program.parameters.values())
    fastest = "cuda" if torch.cuda.is_available() else "cpu"
    device = find_device(values, tensors) or options.device or next(parameters, fastest)
    known = {value.name: x for value, x in zip(values, tensors)}
    return [known[name] if name in known else x.to(device) for name, x in drawn.items()]


class _ProgramSides:
    def __init__(
        self, program: Program, second: Program | None, inputs: list[Any], options: Options
    ) -> None:
        self.program, self.inputs, self.options = program, inputs, options
        self.to_compile = program if second is None else second
        if [x.type for x in self.to_compile.inputs] != [x.type for x in program.inputs]:
            raise TriweldError(
                f"the programs take different inputs: {program.inputs} and {self.to_compile.inputs}"
            )

    def runner(
        self, compiled: bool, program: Program | None = None
    ) -> Callable[[], dict[str, Any]]:
        own = (program or (self.to_compile if compiled else self.program)).replace()
        run = (
            CompiledProgram(own, Pipeline(self.options))
            if compiled
            else functools.partial(evaluate, own)
        )

        def observed() -> dict[str, Any]:
            outputs = {f"output {k}": x for k, x in enumerate(tree_leaves(run(*self.inputs)))}
            return outputs | {f"parameter {name!r}": x for name, x in own.parameters.items()}

        return observed

    def observe(self, compiled: bool, program: Program | None = None) -> dict[str, Any]:
        with same_random_numbers():
            return self.runner(compiled, program)()

    def culprit(self, tolerance: Tolerance) -> str:
        if difference := tolerance.first_difference(
            self.observe(False, self.to_compile), self.observe(False)
        ):
            return f"the second program, which differs from the first in eager too: {difference}"
        pipeline = Pipeline(self.options, keep_records=True)
        interface = CompiledProgram(self.to_compile, pipeline).interface
        call = interface.bind(self.inputs, {}, {})
        executable = pipeline.group(pipeline.records[-1].after, call.sizes, call.device)
        evidence = Evidence(pipeline.records, executable, call.arguments, call.sizes, call.device)
        return evidence.culprit(tolerance) or "no single pass or kernel: small differences add up"


class _FunctionSides:
    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        options: Options,
        train: bool,
    ) -> None:
        self.function, self.inputs, self.options, self.train = (
            function,
            (args, kwargs),
            options,
            train,
        )

    def runner(
        self, compiled: bool, evidence: list[Evidence] | None = None
    ) -> Callable[[], dict[str, Any]]:
        """Each runner has its own copy of the inputs and of a module's state."""
        is_module = isinstance(self.function, torch.nn.Module)
        function: Any = copy.deepcopy(self.function) if is_module else self.function
        args, kwargs = tree_map(copied, self.inputs)
        state = {f"input {k}": x for k, x in enumerate(tree_leaves((args, kwargs)))}
        state |= function.state_dict(keep_vars=True) if is_module else {}
        run = (
            compile_afresh(function, functools.partial(self._backend, evidence))
            if compiled
            else function
        )

        def observed() -> dict[str, Any]:
            with torch.set_grad_enabled(self.train):
                outputs = tree_leaves(run(*args, **kwargs))
                return (
                    {f"output {k}": x for k, x in enumerate(outputs)}
                    | state
                    | _gradients(outputs, state)
                )

        return observed

    def observe(self, compiled: bool, evidence: list[Evidence] | None = None) -> dict[str, Any]:
        with same_random_numbers():
            return self.runner(compiled, evidence)()

    def culprit(self, tolerance: Tolerance) -> str:
        evidence: list[Evidence] = []
        self.observe(True, evidence)
        culprits = (item.culprit(tolerance) for item in evidence)
        suspects = "the import from ATen, random numbers, or small differences that add up"
        return next(filter(None, culprits), f"no single pass or kernel: {suspects}")

    def _backend(
        self, evidence: list[Evidence] | None, module: GraphModule, inputs: Sequence[Any]
    ) -> Any:
        def compile_graph(graph: GraphModule, name: str) -> GraphRunner:
            runner = GraphRunner(
                graph, name, Pipeline(self.options, keep_records=evidence is not None)
            )
            for stretch in runner.stretches if evidence is not None else ():
                stretch.call = functools.partial(
                    _recording, evidence, stretch.records, stretch.executable
                )
            return runner

        return through_autograd(module, inputs, compile_graph)


def _recording(
    evidence: Any, records: Any, executable: Any, arguments: list[Any], *where: Any
) -> Any:
    evidence.append(Evidence(records, executable, list(map(copied, arguments)), *where))
    return executable(arguments, *where)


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
