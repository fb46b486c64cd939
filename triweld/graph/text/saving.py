"""A program and its tensors in one safetensors file. docs/saving.md describes the format."""

from __future__ import annotations

import json
import zlib
from collections.abc import Collection, Mapping, Set
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from triweld.graph.program import PRESENTERS, Program
from triweld.graph.text.parser import read_text
from triweld.graph.text.printer import format_program
from triweld.graph.text.validation import check_operators
from triweld.graph.types import as_dtype, as_list, is_integer
from triweld.support.errors import TriweldError, blaming_the_caller
from triweld.support.files import PathLike, accessing, replacing
from triweld.support.tensors import as_device, bytes_of, per_tensor
from triweld.support.version import VERSION

FORMAT_VERSION = 3
_KEY = "triweld"


def save(program: Program, path: PathLike) -> None:
    tensors: dict[str, torch.Tensor] = {}
    text = format_program(program, stored=tensors)
    try:
        read_text(text, stored=tensors)
    except TriweldError as error:
        message = f"this program cannot be saved, since it would not load: {error}"
        raise TriweldError(message) from None
    keys: dict[torch.Tensor, str] = {}
    parameters = {
        name: keys.setdefault(tensor, f"parameter/{name}")
        for name, tensor in parameters_on_the_cpu(program).items()
    }
    tensors |= {key: tensor for tensor, key in keys.items()}
    manifest = {
        "version": FORMAT_VERSION,
        "written_by": VERSION,
        "program": text,
        "parameters": parameters,
        "checksum": checksum_of(text, parameters, tensors),
    }
    with replacing(path) as temporary:
        try:
            safetensors.torch.save_file(tensors, temporary, {_KEY: json.dumps(manifest)})
        except (SafetensorError, UnicodeError) as error:
            raise TriweldError(f"cannot write {path}: {error}") from None


@blaming_the_caller
def load(
    path: PathLike, *, device: torch.device | str = "cpu", allow: Collection[str] = ()
) -> Program:
    """The program that `Program.save` wrote, with its parameters on `device`. No code is run.

    It may call ATen's tensor operators, and those of the namespaces in `allow`.
    """
    device, trusted = as_device(device), allow if isinstance(allow, Set) else as_list(allow)
    with accessing(path, "read") as file:
        text, parameters, tensors = _contents(file)
    try:
        program = read_text(text, stored=tensors)
        check_operators(program, trusted)
    except TriweldError as error:
        error.message = f"cannot load {file}: {error.message}"
        raise
    return program.replace(parameters={k: tensors[key] for k, key in parameters.items()}).to(device)


def is_safetensors(file: Path) -> bool:
    """Whether the file opens with a header's length in 64 bits, which no text does."""
    with file.open("rb") as stream:
        return stream.read(8)[4:] == bytes(4)


def parameters_on_the_cpu(program: Program) -> dict[str, torch.Tensor]:
    """The parameters as contiguous tensors that share no memory. Tied ones are one object."""
    for name, value in program.parameters.items():
        if not isinstance(name, str):
            raise TriweldError(f"a parameter's name is text, not {name!r}")
        if not isinstance(value, torch.Tensor | np.ndarray):
            raise TriweldError(f"the parameter {name!r} is {type(value).__name__}, not a tensor")
        as_dtype(value.dtype)
        if isinstance(value, torch.Tensor) and (value.is_meta or value.layout != torch.strided):
            raise TriweldError(f"the parameter {name!r} has no dense values to save")
    seen: set[int] = set()

    def own(value: torch.Tensor | np.ndarray) -> torch.Tensor:
        tensor = torch.tensor(value.copy()) if isinstance(value, np.ndarray) else value.detach()
        tensor = tensor.resolve_neg().cpu().contiguous()
        storage = tensor.untyped_storage()
        is_shared = storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes
        seen.add(storage.data_ptr())
        return tensor.clone() if is_shared else tensor

    return per_tensor(own, program.parameters)


def _contents(file: Path) -> tuple[str, dict[str, str], dict[str, torch.Tensor]]:
    if not is_safetensors(file):
        hint = "tw.parse reads a program's text" if file.stat().st_size else "the file is empty"
        raise TriweldError(f"{file} is not a saved program", hint=hint)
    try:
        with safe_open(file, "pt") as opened:
            manifest = _manifest(file, opened.metadata() or {})
            # Copies, since the file is mapped into memory and may change under the program.
            tensors = {key: opened.get_tensor(key).clone() for key in opened.keys()}  # noqa: SIM118
        text, parameters = manifest["program"], manifest["parameters"]
        if manifest["checksum"] != checksum_of(text, parameters, tensors, manifest["version"]):
            raise ValueError("its contents do not match their checksum")
        if not isinstance(text, str) or not set(parameters.values()) <= tensors.keys():
            raise ValueError("its description does not match its tensors")
    except (TriweldError, OSError):
        raise
    except Exception as error:  # from safetensors, torch or json, or a field of the wrong kind
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise TriweldError(f"{file} is damaged or incomplete: {cause}") from None
    return text, parameters, tensors


def _manifest(file: Path, metadata: Mapping[str, str]) -> dict[str, Any]:
    if _KEY not in metadata:
        raise TriweldError(f"{file} is a safetensors file, but holds no Triweld program")
    manifest = json.loads(metadata[_KEY])
    version = manifest["version"]
    if not is_integer(version) or version < 1:
        raise ValueError(f"{version!r} is not a format version")
    if version > FORMAT_VERSION:
        raise TriweldError(
            f"{file} is in format {version}, but Triweld {VERSION} reads formats up to "
            f"{FORMAT_VERSION}",
            hint=f"upgrade Triweld; the file was written by {manifest.get('written_by')}",
        )
    return manifest


def checksum_of(
    text: str,
    parameters: Mapping[str, str],
    tensors: Mapping[str, torch.Tensor],
    version: int = FORMAT_VERSION,
) -> int:
    keys = sorted(tensors)
    types = [[key, str(tensors[key].dtype), list(tensors[key].shape)] for key in keys]
    checksum = zlib.crc32(
        json.dumps([text, parameters, types]).encode(), version if version > 2 else 0
    )
    for tensor in map(tensors.__getitem__, keys):
        checksum = zlib.crc32(bytes_of(tensor.contiguous()), checksum)
    return checksum


PRESENTERS["file"] = save
