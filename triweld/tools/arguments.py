"""What the tools make of the arguments that they have in common."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

import torch

from triweld.compiler import CompiledProgram
from triweld.graph.program import Program
from triweld.support.errors import TriweldError, unknown

T = TypeVar("T")


def uncompiled(
    subject: CompiledProgram | T, options: Mapping[str, Any]
) -> tuple[Program | T, dict[str, Any]]:
    """A compiled program's program and options, of which `options` override some."""
    if isinstance(subject, CompiledProgram):
        return subject.program, {**vars(subject.pipeline.options), **options}
    return subject, dict(options)


def check_size_names(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise unknown("size", name, known)


def refuse_training_a_program(train: bool | None) -> None:
    if train:
        raise TriweldError("a program's backward is part of it", hint="add it with builder.grad")


def fastest_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
