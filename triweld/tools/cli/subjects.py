"""Reading what a command works on: a saved program, a text program or a torch.export archive."""

from __future__ import annotations

import io
import sys
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch.export.passes import move_to_device_pass

from triweld.graph import limits
from triweld.graph.program import Program
from triweld.graph.text.parser import read_text
from triweld.graph.text.saving import is_safetensors, load
from triweld.graph.text.validation import check_operators
from triweld.support.compat.of_torch import tree_map_only
from triweld.support.errors import TriweldError
from triweld.support.files import accessing

ARCHIVE_SUFFIX = ".pt2"


class Archive(NamedTuple):
    """An exported model, and the inputs that it was exported with."""

    module: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def read_subject(path: str, device: torch.device, allow: Collection[str]) -> Program | Archive:
    """Torch unpickles parts of an archive, so only a file that is named as one is read as one."""
    if path == "-":
        return _read_text_program(sys.stdin.buffer, None, allow)
    with accessing(path, "read") as file, file.open("rb") as stream:
        if file.suffix.lower() == ARCHIVE_SUFFIX:
            return _read_archive(file, stream, device)
        if is_safetensors(file):
            return load(file, device=device, allow=allow)
        return _read_text_program(stream, path, allow)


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


def _read_archive(file: Path, stream: IO[bytes], device: torch.device) -> Archive:
    try:
        zipfile.ZipFile(stream)  # torch would log a traceback before it says the same
        stream.seek(0)
        exported = move_to_device_pass(torch.export.load(stream), device)
    except Exception as error:
        raise TriweldError(f"torch cannot load {file} as an exported model: {error}") from None
    if exported.example_inputs is None:
        hint = "save it with its example_inputs, as torch.export.export leaves them"
        raise TriweldError(f"{file} holds no example inputs", hint=hint)
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(device), exported.example_inputs)
    return Archive(exported.module(), args, kwargs)
