"""Reading what a command works on: a program, a torch.export archive or a name in Python."""

from __future__ import annotations

import inspect
import io
import sys
import zipfile
from argparse import Namespace
from collections.abc import Callable, Collection
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch.export.passes import move_to_device_pass

from triweld.frontend.bridge.capture import capture
from triweld.graph import limits
from triweld.graph.eager.arguments import size_name
from triweld.graph.program import Program
from triweld.graph.text.parser import read_text
from triweld.graph.text.saving import is_safetensors, load
from triweld.graph.text.validation import check_operators
from triweld.support.compat.of_torch import tree_map_only
from triweld.support.errors import TriweldError
from triweld.support.files import accessing
from triweld.tools.arguments import uncompiled
from triweld.tools.cli import python_files

ARCHIVE_SUFFIX = ".pt2"


class Model(NamedTuple):
    """A function or a module, inputs for it, and a way to make it a program."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    capture: Callable[[], Program]


def file_of(subject: str) -> str:
    """`file.py:name` is in `file.py`."""
    path, colon, _ = subject.rpartition(":")
    return path if colon and path.endswith(".py") else subject


def read_subject(given: Namespace, device: torch.device) -> Program | Model:
    """What the command's FILE holds. An archive unpickles, so it goes by its suffix alone."""
    if (path := file_of(given.file)) != given.file:
        return _read_python(path, given.file[len(path) + 1 :], given, device)
    if given.input:
        raise TriweldError("--input is for a function or a module, named as in file.py:name")
    allow = given.allow
    if path == "-":
        return _read_text_program(sys.stdin.buffer, None, allow)
    with accessing(path, "read") as file, file.open("rb") as stream:
        if file.suffix.lower() == ARCHIVE_SUFFIX:
            if given.size and "module" not in given:
                raise TriweldError("--size is for a program; an archive has its example's sizes")
            return _read_archive(file, stream, device)
        if is_safetensors(file):
            return load(file, device=device, allow=allow)
        return _read_text_program(stream, path, allow)


def _read_python(path: str, name: str, given: Namespace, device: torch.device) -> Program | Model:
    subject, examples = python_files.run_file(path, name)
    if isinstance(subject := uncompiled(subject, {})[0], Program):
        if given.input:
            raise TriweldError(f"--input is not for {name}, a program that declares its inputs")
        return subject
    if not callable(subject):
        raise TriweldError(
            f"{name} is no function, module or program, but {type(subject).__name__}"
        )
    if examples is None and not given.input:
        hint = f"give each as in --input f32[8,16], or define {python_files.EXAMPLES} in {path}"
        raise TriweldError(f"{name} has no inputs", hint=hint)
    types = list(map(python_files.parse_type, given.input))
    drawn = python_files.drawn(types, dict(given.size), getattr(given, "seed", 0))
    args, kwargs = _moved(python_files.as_call(drawn or examples), device)
    subject = subject.to(device) if isinstance(subject, torch.nn.Module) else subject
    try:
        names = (
            inspect.signature(getattr(subject, "forward", subject)).bind(*args, **kwargs).arguments
        )
    except TypeError as error:
        raise TriweldError(f"these inputs do not fit {name}: {error}") from None
    sizes = {
        name: axes
        for name, x in zip(names, types)
        if (axes := {k: label for k, n in enumerate(x.shape) if (label := size_name(n))})
    }
    return Model(subject, args, kwargs, lambda: capture(subject, *args, kwargs=kwargs, sizes=sizes))


def _moved(inputs: Any, device: torch.device) -> Any:
    return tree_map_only(torch.Tensor, lambda x: x.to(device), inputs)


def _read_text_program(stream: IO[bytes], path: str | None, allow: Collection[str]) -> Program:
    name = path or "standard input"
    try:
        with io.TextIOWrapper(stream, "utf-8") as decoded:
            program = read_text(decoded.read(limits.TEXT.most + 1), file=path)
        check_operators(program, allow)
    except UnicodeDecodeError:
        hint = f"save text as UTF-8; the name of a torch.export archive ends in {ARCHIVE_SUFFIX}"
        raise TriweldError(f"{name} is neither a saved program nor UTF-8 text", hint=hint) from None
    except TriweldError as error:
        error.message = f"{name}: {error.message}"
        raise
    return program


def _read_archive(file: Path, stream: IO[bytes], device: torch.device) -> Model:
    try:
        zipfile.ZipFile(stream)  # torch would log a traceback before it says the same
        stream.seek(0)
        exported = move_to_device_pass(torch.export.load(stream), device)
    except Exception as error:
        raise TriweldError(f"torch cannot load {file} as an exported model: {error}") from None
    if exported.example_inputs is None:
        hint = "save it with its example_inputs, as torch.export.export leaves them"
        raise TriweldError(f"{file} holds no example inputs", hint=hint)
    args, kwargs = _moved(exported.example_inputs, device)
    return Model(exported.module(), args, kwargs, lambda: capture(exported))
