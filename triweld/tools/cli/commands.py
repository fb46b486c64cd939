"""The commands, but for `doctor`. Each takes the parsed flags and gives the exit status."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from argparse import Namespace
from typing import Any

import torch

from triweld.compiler import Options, Pipeline
from triweld.compiler.engines import Interpreter
from triweld.fusion.targets import calibration
from triweld.graph.eager.interface import Interface
from triweld.graph.passes.manager import PassManager
from triweld.graph.program import Program
from triweld.support import cache as disk_cache
from triweld.support.errors import TriweldError
from triweld.support.formatting import counted
from triweld.support.tensors import as_device
from triweld.tools.arguments import check_size_names, fastest_device
from triweld.tools.calibration import measure_rates
from triweld.tools.check.checker import SubGraphChecker
from triweld.tools.cli.subjects import Model, file_of, read_subject
from triweld.tools.explain.planning import explain as explain_subject
from triweld.tools.export.module import TENSORS_SUFFIX
from triweld.tools.export.module import export as export_program
from triweld.tools.tracing import trace


def explain(given: Namespace) -> int:
    device = as_device("cpu") if given.measure and given.target == "cpu" else fastest_device()
    subject = _subject(given, device, given.html)
    settings = _options(given) | {"train": given.train, "measure": given.measure}
    if isinstance(subject, Program):
        report = explain_subject(subject, sizes=dict(given.size), **settings)
    else:
        report = explain_subject(subject.function, *subject.args, kwargs=subject.kwargs, **settings)
    if given.html is not None:
        report.save(given.html)
    print(report)
    if given.source:
        print("", *filter(None, [report.source, report.c_source]), sep="\n", end="")
    return 0


def check(given: Namespace) -> int:
    checker, device = _checker(given)
    if not (result := checker.check_result()):  # it has printed where they differ
        return 1
    print(f"{result} on {device}")
    return 0


def bench(given: Namespace) -> int:
    checker, device = _checker(given)
    if not checker.check_result():
        return 1
    speed = checker.check_speed(given.repeats)
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    print(f"Median of {counted(given.repeats, 'call')} on {where}")
    print(f"  eager    {speed.eager * 1e3:10.3f} ms\n  triweld  {speed.compiled * 1e3:10.3f} ms")
    if isinstance(Pipeline(Options.of(_options(given))).engine_for(device), Interpreter):
        print("The kernels were interpreted, which is for checking and not for speed.")
    else:
        print(f"  speedup  {speed.eager / speed.compiled:10.2f} x")
    return 0


def opt(given: Namespace) -> int:
    subject = _subject(given, device := fastest_device(), given.save)
    options = Options.of(_options(given))
    if isinstance(subject, Model) and given.save is None:
        programs = _imported(subject, options, given)
    else:
        programs = [_as_program(subject, given)]
    settings = {
        "target": options.target_for(device),
        "hints": dict(given.size),
        "fuse": options.fuse,
    }
    manager = PassManager(
        [*options.passes, *given.passes],
        level=options.level,
        print_after=options.debug,
        file=sys.stderr,
        settings=settings,
    )
    results = list(map(manager.run, programs))
    if given.save is None:
        print(*results, sep="\n", end="")
    else:
        results[0].save(given.save)
    return 0


def export(given: Namespace) -> int:
    beside = os.path.splitext(given.module)[0] + TENSORS_SUFFIX
    program = _as_program(_subject(given, as_device("cpu"), given.module, beside), given)
    export_program(program, given.module, sizes=dict(given.size), cpus=given.cpu, **_options(given))
    return 0


def cache(given: Namespace) -> int:
    folder = disk_cache.directory()
    if given.action == "clear":
        print(f"Freed {disk_cache.clear() / 1e6:,.2f} MB in {folder}")
        return 0
    sizes = [status.st_size for status in disk_cache.statuses().values()]
    print(f"{folder}: {sum(sizes) / 1e6:,.2f} MB in {counted(len(sizes), 'file')}")
    return 0


def calibrate(given: Namespace) -> int:
    target, rates = measure_rates(as_device(given.device) if given.device else fastest_device())
    print(f"{target.chip}, {target.multiprocessors} {target.units}")
    for name, rate in rates.items():
        print(f"  {name:18}{_figures(rate):>14}, was {_figures(getattr(target, name))}")
    if not calibration.record(target, rates):
        hint = "set TRIWELD_CACHE_DIR to a folder that can be written"
        raise TriweldError(f"the rates cannot be kept in {disk_cache.directory()}", hint=hint)
    print("Later plans for this chip use these, until `triweld cache clear`.")
    return 0


def _figures(rate: float | tuple[float, ...]) -> str:
    return " and ".join(f"{x:.3g}" for x in (rate if isinstance(rate, tuple) else (rate,)))


def _subject(given: Namespace, device: torch.device, *outputs: str | None) -> Program | Model:
    _import_modules(given.modules)
    for output in filter(None, outputs):
        _refuse_to_overwrite_an_input(given, output)
    if isinstance(subject := read_subject(given, device), Model):
        return subject
    if given.train:
        raise TriweldError(
            "--train is for an archive or a function; a program's backward is part of it"
        )
    check_size_names(dict(given.size), subject.symbols)
    return subject


def _as_program(subject: Program | Model, given: Namespace) -> Program:
    if given.train:
        raise TriweldError("only a model's forward can be saved or exported, so leave out --train")
    return subject if isinstance(subject, Program) else subject.capture()


def _refuse_to_overwrite_an_input(given: Namespace, output: str) -> None:
    modules = (getattr(sys.modules[name], "__file__", None) for name in given.modules)
    for source in filter(
        None, ["/dev/stdin" if given.file == "-" else file_of(given.file), *modules]
    ):
        with contextlib.suppress(OSError, ValueError):  # reading or writing will say what is wrong
            if os.path.isfile(source) and os.path.samefile(source, output):
                hint = "name another file to write"
                raise TriweldError(f"writing {output} would replace an input, {source}", hint=hint)


def _import_modules(names: list[str]) -> None:
    if names:
        sys.path.append("")  # the working folder, which a console script's path lacks
    for name in names:
        try:
            importlib.import_module(name)
        except (ImportError, TypeError, ValueError) as error:
            hint = "name a module as an import statement would, such as my_package.ops"
            raise TriweldError(f"cannot import {name!r}: {error}", hint=hint) from None


def _options(given: Namespace) -> dict[str, Any]:
    options = dict(given.option) | ({"target": given.target} if given.target else {})
    Options.of(options)  # here, a name that is no option cannot be taken for an input's
    return options


def _checker(given: Namespace) -> tuple[SubGraphChecker, torch.device]:
    asked = given.device or dict(given.option).get("device")
    subject = _subject(given, device := as_device(asked) if asked else fastest_device())
    options = _options(given) | {"device": device}
    settings = {"seed": given.seed, "rtol": given.rtol, "atol": given.atol, "options": options}
    if isinstance(subject, Model):
        function, args, kwargs, _ = subject
        return SubGraphChecker(function, *args, train=given.train, **settings, **kwargs), device
    interface = Interface(subject)
    if interface.read.keys() - subject.parameters.keys():
        subject = interface.core  # its parameters are inputs, and so they are drawn
    return SubGraphChecker(subject, sizes=dict(given.size), **settings), device


def _imported(model: Model, options: Options, given: Namespace) -> list[Program]:
    """Each subgraph of the model's graphs, before any pass has run on it."""
    pipeline = Pipeline(options, keep_records=True)
    traced = trace(model.function, model.args, model.kwargs, pipeline, given.train, False)
    return [
        subgraph.records[0].before for runner in traced.runners for subgraph in runner.subgraphs
    ]
