"""One entry in one mode: compile its samples, run them, and give a verdict."""

import contextlib
import functools
import re
import time
import warnings
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_flatten, tree_leaves

import triweld as tw
from tests.opinfo.comparison import Run, wrong_layout, wrong_result
from tests.opinfo.exceptions import RANDOM, UNDEFINED, WITH_STABLE_TIES, WRITTEN_OUT
from tests.opinfo.samples import GRADIENTS, MODES, entries, shuffled_samples, tensors_in
from triweld.compiler import Pipeline
from triweld.frontend.backend import backend
from triweld.frontend.fx.queries import is_library_call, name_of
from triweld.frontend.fx.runner import GraphRunner
from triweld.graph.ops.calls import display_name

# From best to worst. An entry has the status of its worst sample.
STATUSES = ("kernels", "library", "fallback", "eager", "no samples", "torch", "wrong", "crash")
FAILURES = ("wrong", "crash")
BATCH = 8
_SORTS = re.compile(r"\b(sort|top_?k)\b")


@dataclass(frozen=True)
class Settings:
    samples: int = 6
    seed: int = 0
    inputs: str = "plain"
    dynamic: bool = False
    target: str | None = None  # also compile every kernel for this GPU
    convolution: str = "auto"
    captured: bool = False  # through tw.capture, and not torch.compile


@dataclass
class Verdict:
    mode: str
    name: str
    status: str = "kernels"
    detail: str = ""
    samples: int = 0
    fallbacks: list[str] = field(default_factory=list)
    library_calls: list[str] = field(default_factory=list)
    seconds: float = 0.0

    def note(self, status, detail=""):
        if STATUSES.index(status) > STATUSES.index(self.status):
            self.status, self.detail = status, detail


@dataclass
class Seen:
    """What the backend was handed while one function was compiled."""

    graphs: int = 0
    graph_breaks: int = 0
    fallbacks: set[str] = field(default_factory=set)
    library_calls: set[str] = field(default_factory=set)


@contextlib.contextmanager
def watching():
    seen, plan = Seen(), GraphRunner.__init__

    def planning(runner, module, *args, **kwargs):
        seen.graphs += 1
        calls = (node for node in module.graph.nodes if node.op == "call_function")
        plan(runner, module, *args, **kwargs)
        names = map(name_of, filter(is_library_call, calls))
        steps = (x for each in runner.subgraphs for x in each.executable.program)
        called = [display_name(x) for x in steps if x.op.library]
        convolves = any("conv" in x for x in called)
        names = (x for x in names if not _SORTS.search(x))  # the plan says which of those it calls
        seen.library_calls.update(x for x in names if convolves or "convolution" not in x)
        seen.library_calls.update(filter(_SORTS.search, called))

    def falling_back(pipeline, name, *rest):
        seen.fallbacks.add(name)

    counters.clear()
    with (
        torch._functorch.config.patch(enable_autograd_cache=False),  # a cached one is not planned
        mock.patch.object(GraphRunner, "__init__", planning),
        mock.patch.object(Pipeline, "allow_fallback", falling_back),
    ):
        yield seen
    seen.graph_breaks = len(counters["graph_break"]) + len(counters["unimplemented"])


class Case:
    """A sample, with what eager makes of it."""

    def __init__(self, check, sample):
        self.check, self.sample = check, sample
        torch.manual_seed(0)
        before = _generator_states()
        (self.eager,) = check.run(check.function, [sample.fresh()])
        draws = not all(map(torch.equal, before, _generator_states()))
        name = check.verdict.name
        self.has_values = name not in UNDEFINED and not (draws and name in RANDOM)

    @functools.cached_property
    def exact(self):
        return self.in_fp64(self.check.function)

    def in_fp64(self, function):
        try:
            call = self.sample.fresh(widen=MODES[self.check.verdict.mode])
            return self.check.run(function, [call])[0].parts()
        except Exception:
            return {}  # eager has no fp64 version, so only its own result counts

    def wrong_result(self, run):
        problem = wrong_result(run, self.eager, lambda: self.exact, self.has_values)
        if problem and (other := (WITH_STABLE_TIES | WRITTEN_OUT).get(self.check.verdict.name)):
            function = lambda calls: [other(*calls[0][0], **calls[0][1])]  # noqa: E731
            exact = self.in_fp64(function) if other in WRITTEN_OUT.values() else {}
            return wrong_result(run, self.check.run(function, [self.sample.fresh()])[0], exact.copy)
        return problem


def _generator_states():
    return [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]


class Check:
    def __init__(self, mode, name, settings):
        self.verdict, self.settings, op = Verdict(mode, name), settings, entries()[name].op

        def function(calls):
            if len(calls) == 1:  # Dynamo can resume after a graph break, but not inside a loop
                return [op(*calls[0][0], **calls[0][1])]
            return [op(*args, **kwargs) for args, kwargs in calls]

        self.function = function

    def cases(self):
        found, verdict, settings = [], self.verdict, self.settings
        for sample in shuffled_samples(verdict.name, verdict.mode, settings.seed, settings.inputs):
            with contextlib.suppress(Exception):  # eager rejects a few of its own samples
                case = Case(self, sample)
                found += [case] if verdict.mode not in GRADIENTS or case.eager.gradients else []
            if len(found) == settings.samples:
                break
        return found

    def run(self, function, calls):
        torch.manual_seed(0)
        runs = [
            Run(out, tensors_in(call)) for out, call in zip(function(calls), calls, strict=True)
        ]
        if self.verdict.mode in GRADIENTS:
            _differentiate(runs)
        return runs

    def run_compiled(self, cases, backend):
        torch.compiler.reset()
        how = {"backend": backend, "dynamic": self.settings.dynamic}
        how |= (
            {}
            if backend == "aot_eager"
            else {"options": {"convolution": self.settings.convolution}}
        )
        function = torch.compile(self.function, **how)
        return self.run(function, [case.sample.fresh() for case in cases])

    def judge(self, cases):
        """Tracing takes most of the time, so samples share a graph until something is amiss."""
        try:
            with watching() as seen:
                runs = self.run_compiled(cases, backend)
        except Exception as error:
            if len(cases) == 1:
                self.blame(cases[0], "crash", _describe(error))
            return self.judge_apart(cases)
        if seen.graph_breaks and len(cases) > 1:
            return self.judge_apart(cases)
        self.record(seen)
        for case, run in zip(cases, runs):
            if problem := case.wrong_result(run):
                self.blame(case, "wrong", problem)
            elif problem := wrong_layout(run, case.eager):
                self.blame(case, "wrong", problem, is_layout=True)
        if self.settings.target and not seen.graph_breaks:
            self.compile_kernels(cases)

    def judge_apart(self, cases):
        for case in cases if len(cases) > 1 else ():
            self.judge([case])

    def record(self, seen):
        verdict = self.verdict
        verdict.fallbacks = sorted({*verdict.fallbacks, *seen.fallbacks})
        verdict.library_calls = sorted({*verdict.library_calls, *seen.library_calls})
        if seen.graph_breaks or not seen.graphs:
            verdict.note("eager")
        elif seen.fallbacks or seen.library_calls:
            verdict.note("fallback" if seen.fallbacks else "library")

    def blame(self, case, status, problem, is_layout=False):
        """A fault is Triweld's unless `aot_eager`, which shares only the tracing, has one too."""
        try:
            (run,) = self.run_compiled([case], "aot_eager")
            theirs = case.wrong_result(run)
        except Exception as error:
            theirs = _describe(error)
        if theirs:
            self.verdict.note("torch", f"{case.sample}: {problem}; aot_eager: {theirs}")
        elif not (is_layout and wrong_layout(run, case.eager)):
            self.verdict.note(status, f"{case.sample}: {problem}")

    def compile_kernels(self, cases):
        """The interpreter accepts code that Triton's compiler rejects."""
        calls, settings = [case.sample.fresh() for case in cases], self.settings
        options = {
            "target": settings.target,
            "dynamic": settings.dynamic,
            "convolution": settings.convolution,
        }
        try:
            report = tw.explain(
                self.function, calls, train=self.verdict.mode in GRADIENTS, **options
            )
            for kernel in report.kernels:
                kernel.compile()
        except Exception as error:
            self.verdict.note("crash", f"for {settings.target}: {_describe(error)}")


class CapturedCheck(Check):
    """A sample's gradients through `tw.capture`, by `as_module` and by `b.grad`.

    What is refused with a clear error has the status "eager", since it is left to torch.
    """

    def judge(self, cases):
        for case in cases:
            try:
                problem = self.wrong_gradients(case)
            except tw.TriweldError as error:
                is_refused = any(words in error.message for words in _REFUSALS)
                self.verdict.note("eager" if is_refused else "crash", _describe(error))
            except Exception as error:
                self.verdict.note("crash", f"{case.sample}: {_describe(error)}")
            else:
                self.verdict.note("wrong" if problem else "kernels", f"{case.sample}: {problem}")

    def wrong_gradients(self, case):
        is_size = lambda x: isinstance(x, torch.Size)  # noqa: E731
        leaves, tree = tree_flatten(case.sample.fresh(), is_leaf=is_size)
        _, structure = tree_flatten(case.eager.outputs)

        def function(*tensors):
            given = iter(tensors)
            call = tree.unflatten([next(given) if torch.is_tensor(x) else x for x in leaves])
            return tree_leaves(self.function([call]))

        program = tw.capture(function, *tensors_in(leaves))
        layer = tw.as_module(program)
        as_a_module = lambda calls: [structure.unflatten(layer(*tensors_in(calls)))]  # noqa: E731
        (run,) = self.run(as_a_module, [case.sample.fresh()])
        if problem := case.wrong_result(run):
            return f"as a module, {problem}"
        builder, tensors = tw.NetBuilder(), tensors_in(leaves)
        inputs = [builder.create_input(x.dtype, x.shape) for x in tensors]
        pairs = zip(builder.call(program, *inputs), tensors_in(case.eager.outputs), strict=True)
        ends = [
            (y, builder.constant(_upstream(eager))) for y, eager in pairs if eager.requires_grad
        ]
        wrt = [x for x, tensor in zip(inputs, tensors) if tensor.requires_grad]
        step = builder.build(builder.grad([y for y, _ in ends], wrt, [dy for _, dy in ends]))
        with torch.no_grad():
            run.gradients = list(tw.compile(step)(*tensors))
        return (problem := case.wrong_result(run)) and f"by b.grad, {problem}"


_REFUSALS = ("cannot be captured", "cannot capture", "cannot write to its input", "is complex")


def _differentiate(runs):
    """One backward for all the runs. An output's upstream gradient depends only on its shape."""
    outputs = [y for run in runs for y in tensors_in(run.outputs) if y.requires_grad]
    leaves = [[x for x in run.inputs if x.requires_grad] for run in runs]
    if not outputs:
        return
    upstream = [_upstream(y) for y in outputs]
    flat = [x for own in leaves for x in own]
    found = iter(torch.autograd.grad(outputs, flat, upstream, allow_unused=True))
    for run, own in zip(runs, leaves):
        gradients = [next(found) for _ in own]
        run.gradients = [torch.zeros_like(x) if g is None else g for x, g in zip(own, gradients)]


def _upstream(y):
    dtype = torch.complex64 if y.is_complex() else torch.float32
    values = torch.randn(y.shape, dtype=dtype, generator=torch.Generator().manual_seed(y.numel()))
    values = values.to(y.device, y.dtype)
    return values if y.layout == torch.strided else values.sparse_mask(y.detach())


def _describe(error):
    error = getattr(error, "inner_exception", error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def check(mode, name, settings):
    start = time.perf_counter()
    checker = (CapturedCheck if settings.captured else Check)(mode, name, settings)
    with warnings.catch_warnings(action="ignore"):
        cases = checker.cases()
        for first in range(0, len(cases), BATCH):
            checker.judge(cases[first : first + BATCH])
    verdict = checker.verdict
    verdict.note("kernels" if cases else "no samples")
    verdict.samples, verdict.seconds = len(cases), round(time.perf_counter() - start, 2)
    return verdict
