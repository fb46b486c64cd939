"""Reading and writing users' files. A write replaces the whole file, or leaves it as it was."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from triweld.support.errors import TriweldError

PathLike: TypeAlias = str | os.PathLike[str]


@contextlib.contextmanager
def accessing(path: PathLike, verb: str) -> Iterator[Path]:
    """Give the path, and turn an `OSError` in the block into "cannot {verb} {path}: ..."."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise TriweldError(f"expected the path of a file, not {path!r}")
    file = Path(path)
    try:
        if file.exists() and not file.is_file():
            raise OSError("it is a folder" if file.is_dir() else "it is not a regular file")
        yield file
    except OSError as error:
        raise TriweldError(f"cannot {verb} {file}: {error.strerror or error}") from None


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A temporary file to write, which replaces `path` if the block ends without an error."""
    with accessing(path, "write") as file:
        file = Path(os.path.realpath(file))  # a link stays a link
        with tempfile.TemporaryDirectory(prefix=".triweld-", dir=file.parent) as folder:
            temporary = Path(folder, file.name)
            temporary.touch()
            mode = (file if file.exists() else temporary).stat().st_mode  # a writer may set its own
            yield temporary
            with temporary.open("rb") as written:
                os.fsync(written.fileno())
            temporary.chmod(mode)
            temporary.replace(file)
