"""The sides of a comparison: eager, compiled and fp64. Each has its own copy of the state."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from triweld.compiler import CompiledProgram, Options, Pipeline
from triweld.frontend.backend import backend, through_autograd
from triweld.frontend.fx_runner import GraphRunner
from triweld.frontend.fx_steps import Stretch
from triweld.graph.arguments import by_name, find_device, size_name
from triweld.graph.errors import TriweldError
from triweld.graph.evaluate import run_program
from triweld.graph.interface import Interface
from triweld.graph.nodes import Input, Node
from triweld.graph.ops.group import body_of
from triweld.graph.program import Program, extract
from triweld.graph.sizes import symbol
from triweld.graph.types import TensorType
from triweld.internals.of_torch import tree_leaves
from triweld.tools.blame import Evidence, copied, numbered, same_random_numbers
from triweld.tools.comparison import Tolerance
from triweld.tools.precision import InFp64, run_in_fp64, widen_in_place
from triweld.tools.sampling import complete_inputs, default_device
from triweld.tools.state import leaves_of, leaves_only_where, own_copy, state_of
from triweld.tools.tracing import compile_afresh

Run = Callable[[], dict[str, Any]]  # one call of one side, and all that it leaves, by name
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
    if isinstance(subject, CompiledProgram):
        options = vars(subject.pipeline.options) | dict(options or {})
        subject = subject.program
    settings = Options.of(options or {})
    if not isinstance(subject, Program | Node):
        if ops is not None or sizes is not None:
            raise TriweldError("`ops` and `sizes` are for a program, not for a function")
        train = torch.is_grad_enabled() if train is None else train
        return FunctionSides(subject, inputs, named_inputs, settings, train, dynamic)
    if train:
        raise TriweldError("a program's backward is part of it", hint="add it with builder.grad")
    if isinstance(subject, Node):
        subject = body_of(subject) or extract(subject.op.name, [subject], subject.results)[0]
    program = second = subject if ops is None else subject.subprogram(ops)
    if inputs and isinstance(inputs[0], Program):
        second, inputs = inputs[0], inputs[1:]
    given = by_name(program.inputs, inputs, named_inputs)
    arguments, known = complete_inputs(program, given, sizes or {}, seed, settings.device)
    return ProgramSides(program, second, arguments, known, settings)


def observe(run: Run, seed: int = 0) -> dict[str, Any]:
    with same_random_numbers(seed):
        return run()


class Sides:
    options: Options

    def eager(self) -> Run:
        raise NotImplementedError

    def compiled(self) -> Run:
        raise NotImplementedError

    def exact(self) -> Run:
        raise NotImplementedError

    def evidence(self) -> Iterable[Evidence]:
        """Each program that is compiled on the way, with what it is given."""
        raise NotImplementedError

    def culprit(self, tolerance: Tolerance) -> str:
        raise NotImplementedError

    def expected(self, seed: int = 0) -> dict[str, Any]:
        with torch.compiler.set_stance("force_eager"):  # the subject may be compiled already
            return observe(self.eager(), seed)

    def difference(self, want: Mapping[str, Any], tolerance: Tolerance) -> str | None:
        return tolerance.first_difference(observe(self.compiled()), want, self._exactly)

    def _exactly(self) -> dict[str, Any]:
        with torch.compiler.set_stance("force_eager"):
            return observe(self.exact())

    def _first_culprit(self, tolerance: Tolerance, suspects: str) -> str:
        culprits = (item.culprit(tolerance) for item in self.evidence())
        return next(filter(None, culprits), f"no single pass or kernel: {suspects}")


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
        inputs = own_copy(self.inputs)
        return lambda: _left_by(program, function(*inputs), inputs)


def _left_by(program: Program, outputs: Any, inputs: Sequence[Any]) -> dict[str, Any]:
    parameters = {f"parameter {name!r}": x for name, x in program.parameters.items()}
    return numbered("output", tree_leaves(outputs)) | parameters | numbered("input", inputs)


@dataclass
class FunctionSides(Sides):
    """The eager side runs first: it finds the tensors that the function captures and trains."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    options: Options
    train: bool
    dynamic: bool = False
    graphs_compiled: int = field(default=0, init=False)
    _captured: list[torch.Tensor] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if not callable(self.function):
            kind = type(self.function).__name__
            raise TriweldError(f"expected a Program, an op, a function or a module, not {kind}")

    def eager(self) -> Run:
        return self._run(lambda function: function)

    def compiled(self) -> Run:
        def counting(module: GraphModule, inputs: Sequence[Any]) -> Any:
            self.graphs_compiled += 1
            return backend(module, inputs, options=vars(self.options))

        return self.through(counting, self.dynamic)

    def through(self, other_backend: Callable[..., Any], dynamic: bool) -> Run:
        return self._run(lambda function: compile_afresh(function, other_backend, dynamic))

    def exact(self) -> Run:
        return self._run(_in_fp64, widen=True)

    def culprit(self, tolerance: Tolerance) -> str:
        suspects = "the import from ATen, random numbers, or small differences that add up"
        return self._first_culprit(tolerance, suspects)

    def evidence(self) -> list[Evidence]:
        found: list[Evidence] = []

        def compile_graph(graph: GraphModule, name: str) -> GraphRunner:
            runner = GraphRunner(graph, name, Pipeline(self.options, keep_records=True))
            for stretch in runner.stretches:
                stretch.call = functools.partial(_recording, found, stretch)
            return runner

        recording = functools.partial(
            through_autograd, compile_graph=compile_graph, options=self.options
        )
        with contextlib.suppress(TriweldError):  # the call that raised is the last one recorded
            observe(self.through(recording, self.dynamic))
        return found

    def _run(self, prepare: Callable[[Any], Callable[..., Any]], widen: bool = False) -> Run:
        function, args, kwargs = own_copy((self.function, self.args, self.kwargs))
        state = state_of(function, (args, kwargs))
        if widen:
            widen_in_place(state.values())
        leaves = {name: x for name, x in state.items() if torch.is_tensor(x) and x.requires_grad}
        args, kwargs = leaves_only_where((self.args, self.kwargs), (args, kwargs))
        prepared = prepare(function)

        def run() -> dict[str, Any]:
            with torch.set_grad_enabled(self.train):
                outputs = leaves_of(self._call(prepared, args, kwargs, [*leaves.values()]))
                trained = leaves | numbered("captured tensor", self._captured or [])
                found = numbered("output", outputs) | state_of(function, (args, kwargs))
                return found | _gradients(outputs, trained)

        return run

    def _call(self, function: Callable[..., Any], args: Any, kwargs: Any, known: Any) -> Any:
        if self._captured is not None or not self.train:
            return function(*args, **kwargs)
        with _FindingLeaves(known) as finder:
            outputs = function(*args, **kwargs)
        self._captured = finder.found
        return outputs


class _FindingLeaves(TorchFunctionMode):
    """Tensors that want a gradient, and are neither `known` nor made by the code that runs."""

    def __init__(self, known: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.seen, self.found = set(known), list[torch.Tensor]()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def new_leaves(tree: Any) -> list[torch.Tensor]:
            tensors = dict.fromkeys(filter(torch.is_tensor, tree_leaves(tree)))
            new = [x for x in tensors if x.requires_grad and x.is_leaf and x not in self.seen]
            self.seen.update(new)
            return new

        self.found += new_leaves((args, kwargs))
        result = function(*args, **(kwargs or {}))
        new_leaves(result)
        return result


def _in_fp64(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with InFp64():
            return function(*args, **kwargs)

    return call


def _recording(
    evidence: list[Evidence], stretch: Stretch, arguments: list[Any], *where: Any
) -> list[torch.Tensor]:
    kept = [copied(x.detach()) if torch.is_tensor(x) else x for x in arguments]
    evidence.append(Evidence(stretch.records, stretch.executable, kept, *where))
    return stretch.executable(arguments, *where)


def _gradients(outputs: Sequence[Any], leaves: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    ends = [y for y in outputs if isinstance(y, torch.Tensor) and y.requires_grad]
    if not (ends and leaves and torch.is_grad_enabled()):
        return {}
    # Ones would hide the errors in any gradient whose true value then cancels, as a softmax's does.
    # These are the same in every dtype, and a scalar loss gets 1.
    upstream = [
        torch.arange(y.numel(), device=y.device).cos().bfloat16().reshape(y.shape).to(y.dtype)
        for y in ends
    ]
    found = torch.autograd.grad(ends, list(leaves.values()), upstream, materialize_grads=True)
    return {f"gradient of {name}": gradient for name, gradient in zip(leaves, found)}
