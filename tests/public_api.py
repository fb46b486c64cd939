"""The public API as lines of text, and what breaks between two such lists.

The pin, public_api.txt, holds only what the manual shows. `python -m tests.public_api NAME` prints
the lines that have that name in them, to copy into the pin when the manual gains it.
"""

import argparse
import ast
import dataclasses
import dis
import enum
import inspect
import itertools
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

import triweld as tw
from triweld import pytest_plugin
from triweld.__main__ import build_parser
from triweld.compiler import CompiledProgram, Options
from triweld.compiler.options import CHOICES
from triweld.frontend.bridge.module import ProgramModule
from triweld.frontend.builder import Variable
from triweld.fusion.targets.gpu import GPUS
from triweld.graph.passes.base import PASSES
from triweld.graph.passes.manager import PassRecord
from triweld.runtime.cuda.binary import Binary
from triweld.tools.check.checker import CheckResult, Speed
from triweld.tools.explain.records import KernelReport, LaunchReport
from triweld.tools.explain.report import Report

PIN = Path(__file__).with_suffix(".txt")
# Users get these, or give their fields as options, but never name them.
HANDED_OUT = (Binary, CheckResult, CompiledProgram, KernelReport, LaunchReport, Options, PassRecord)
HANDED_OUT += (ProgramModule, Report, Speed, Variable)
PROTOCOLS = {"__init__", "__new__", "__call__", "__len__", "__iter__", "__getitem__", "__bool__"}


def describe():
    lines = [line for name in tw.__all__ for line in _lines(f"tw.{name}", getattr(tw, name))]
    for kind in HANDED_OUT:
        lines += _lines(kind.__name__, kind)
    lines += [f"pass {name}" for name, found in PASSES.items() if found.built_in]
    ops = (getattr(tw.ops, name) for name in dir(tw.ops) if "." not in name)
    lines += [f"op {op.name}{_signature(op.infer, has_operands=True)}" for op in ops]
    choices = CHOICES | {"target": GPUS}
    lines += [f"option {name}={value!r}" for name in choices for value in choices[name]]
    group = SimpleNamespace(addoption=lambda flag, **_: lines.append(f"pytest {flag}"))
    pytest_plugin.pytest_addoption(SimpleNamespace(getgroup=lambda name: group))
    return sorted({*lines, *_flags("triweld", build_parser())})


def breaks(pinned, current):
    """What a program that was written against `pinned` could trip over."""
    old, new = (dict(line.partition("(")[::2] for line in side) for side in (pinned, current))
    found = [f"{name} is gone" for name in old if name not in new]
    for name, was in old.items():
        now = new.get(name, was)
        if now != was and not (was and now and _takes_every_call(now, was)):
            found.append(f"{name}({was} became {name}({now}")
    return found


def _is_ours(thing):
    return thing.__module__.startswith("triweld.")


def _lines(name, thing):
    if inspect.ismodule(thing):
        yield name
        for member in getattr(thing, "__all__", ()):
            yield from _lines(f"{name}.{member}", getattr(thing, member))
    elif inspect.isclass(thing):
        yield name
        for base in filter(_is_ours, reversed(thing.__mro__)):
            if base is not thing and (base.__name__ in tw.__all__ or base in HANDED_OUT):
                yield f"{name} is a {base.__name__}"
            for member in _members(base):
                if not member.startswith("_") or member in PROTOCOLS:
                    value = getattr(thing, member, None)
                    is_method = inspect.isfunction(value) and _is_ours(value)
                    yield f"{name}.{member}{_signature(value) if is_method else ''}"
    else:
        yield name + (_signature(thing) if callable(thing) else "")


def _members(kind):
    if issubclass(kind, enum.Enum):
        return list(kind.__members__)
    fields = (
        [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    initializer = vars(kind).get("__init__")
    steps = dis.get_instructions(inspect.unwrap(initializer)) if initializer else ()
    return [*vars(kind), *fields, *(step.argval for step in steps if step.opname == "STORE_ATTR")]


def _signature(function, has_operands=False):
    """With no annotations, and `...` for a default that has no lasting spelling.

    An op's operands are given by position, so their names do not count.
    """

    def plain(position, parameter):
        if has_operands and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            parameter = parameter.replace(name=f"x{position}", kind=parameter.POSITIONAL_ONLY)
        default = parameter.default
        is_spelt = isinstance(default, int | float | str | tuple | torch.dtype | None)
        kept = default if is_spelt or default is parameter.empty else ...
        return parameter.replace(annotation=parameter.empty, default=kept)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature(itertools.starmap(plain, enumerate(parameters))))


def _flags(command, parser):
    yield command
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from _flags(f"{command} {name}", inner)
        elif action.option_strings:
            value = "" if action.nargs == 0 else " VALUE"
            yield from (f"{command} {flag}{value}" for flag in action.option_strings)
    required = [a for a in parser._actions if a.required]
    yield f"{command} needs {len(required)} arguments"


def _parameters(signature):
    """Names by position, names by keyword, defaults by name, and whether there are * and **."""
    given = ast.parse(f"def f({signature}: ...").body[0].args
    ordered, named = given.posonlyargs + given.args, given.args + given.kwonlyargs
    defaults = [None] * (len(ordered) - len(given.defaults)) + given.defaults + given.kw_defaults
    spelt = {x.arg: d and ast.unparse(d) for x, d in zip(ordered + given.kwonlyargs, defaults)}
    return [x.arg for x in ordered], {x.arg for x in named}, spelt, given.vararg, given.kwarg


def _takes_every_call(now, was):
    old_order, old_named, old_defaults, old_rest, old_keywords = _parameters(was)
    order, named, defaults, rest, keywords = _parameters(now)
    return (
        (order if old_rest else order[: len(old_order)]) == old_order
        and old_named <= named
        and bool(rest or not old_rest)
        and bool(keywords or not old_keywords)
        and all(defaults[name] == default for name, default in old_defaults.items() if default)
        and all(default for name, default in defaults.items() if name not in old_defaults)
    )


if __name__ == "__main__":
    print(*(line for line in describe() if sys.argv[1] in line), sep="\n")
