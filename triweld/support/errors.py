"""Every mistake that Triweld reports is a TriweldError, and says whose line made it."""

from __future__ import annotations

import difflib
import functools
import inspect
import linecache
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
PACKAGE_FOLDER = f"{Path(__file__).parent.parent}{os.sep}"
AS_PAIRS = (
    "a program holds complex numbers as the pairs of torch.view_as_real; to compute with them, "
    "capture a function that goes from torch.view_as_complex to torch.view_as_real"
)


class SourceLine(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        shell = running_shell()
        cell = shell and shell.compile.format_code_name(self.file)  # ("Cell", "In[3]") or None
        return f"{cell[1] if cell else Path(self.file).name}:{self.number}"

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.number).strip()


def running_shell() -> Any:
    """The IPython shell that this process runs in, if any. IPython is never imported for it."""
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def calling_line() -> SourceLine | None:
    """The innermost line on the stack that is neither Triweld's own nor torch's."""
    frame = inspect.currentframe()
    while frame is not None and _is_ours(frame):
        frame = frame.f_back
    return None if frame is None else SourceLine(frame.f_code.co_filename, frame.f_lineno)


def _is_ours(frame: FrameType) -> bool:
    is_torchs = str(frame.f_globals.get("__name__")).partition(".")[0] == "torch"
    return is_torchs or frame.f_code.co_filename.startswith(PACKAGE_FOLDER)


class TriweldError(Exception):
    """The rule that was broken, then the line, the values seen and a way out where known."""

    def __init__(self, message: str, *, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.line: SourceLine | None = None
        self.seen: list[str] = []

    def __str__(self) -> str:
        parts = [self.message]
        if self.line is not None:
            parts.append(f"  {self.line}   {self.line.code}".rstrip())
        parts += [f"    {seen}" for seen in self.seen]
        if self.hint is not None:
            parts.append(f"  hint: {self.hint}")
        return "\n".join(parts)


class ShapeError(TriweldError):
    """Sizes or axes that do not fit."""


class DTypeError(TriweldError):
    """An element type that an op does not take."""


class ParseError(TriweldError):
    """Text that is not a program."""


class LimitError(TriweldError):
    """A program that is larger than Triweld takes."""


def blaming_the_caller(function: Callable[P, R]) -> Callable[P, R]:
    """Add the line that called Triweld to the errors of a public function."""

    @functools.wraps(function)
    def public(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except TriweldError as error:
            error.line = error.line or calling_line()
            raise

    return public


def first_line(error: BaseException) -> str:
    """The gist of another library's error, which may run to pages."""
    return str(error).strip().partition("\n")[0]


def unknown(kind: str, name: object, known: Iterable[str]) -> TriweldError:
    """An error for a misspelt name, with the names that exist."""
    names = sorted(known)
    close = difflib.get_close_matches(str(name)[:200], names, 1)
    listing = f"; known: {', '.join(names) or 'none'}" if len(names) <= 40 else ""
    hint = f"did you mean {close[0]!r}?" if close else None
    return TriweldError(f"unknown {kind} {name!r}{listing}", hint=hint)
