"""The system's C compiler, and the shared libraries that it builds."""

from __future__ import annotations

import base64
import ctypes
import functools
import os
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triweld.runtime.compilation import stored
from triweld.runtime.cpu.building import FLAGS, build_library, find_compiler, load_library
from triweld.runtime.cpu.lowering import HEADERS
from triweld.support import cache

_SHARED = cache.key_of(FLAGS, HEADERS)  # what every library is built with
_LOADED: weakref.WeakValueDictionary[str, ctypes.CDLL] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Toolchain:
    """`macros` are those that the compiler defines: they name it, and each feature of the CPU."""

    command: tuple[str, ...]
    macros: str

    @property
    def version(self) -> str:
        return self.macros.partition('__VERSION__ "')[2].partition('"')[0]

    def library(
        self, source: str, flags: Sequence[str] = (), binaries: dict[str, Any] | None = None
    ) -> ctypes.CDLL:
        """Build and load C. It stays loaded for as long as it is referred to."""
        key = cache.key_of("library", source, flags, self.command, self.macros, _SHARED)
        binaries = {} if binaries is None else binaries
        if (library := _LOADED.get(key)) is None:
            with tempfile.TemporaryDirectory(prefix="triweld-") as folder:
                file = Path(folder, f"{key}.so")

                def build() -> str:
                    for name, text in HEADERS.items():
                        Path(folder, name).write_text(text, "utf-8")
                    build_library(self.command, self.macros, source, flags, Path(folder), file)
                    return base64.b64encode(file.read_bytes()).decode()

                file.write_bytes(base64.b64decode(code := stored(key, build, binaries)))
                vars(library := load_library(file))["code"] = code
                _LOADED[key] = library
        binaries[key] = vars(library)["code"]
        cache.note_use(key)
        return library


def find_toolchain() -> Toolchain | None:
    """None if there is no compiler. One that is there and does not work is an error."""
    return _toolchain(os.environ.get("CC", ""), os.environ.get("PATH"))


@functools.cache
def _toolchain(named: str, path: str | None) -> Toolchain | None:
    return None if (found := find_compiler(named, path)) is None else Toolchain(*found)
