"""The system's C compiler, and the shared libraries that it builds."""

from __future__ import annotations

import base64
import ctypes
import functools
import importlib.resources
import os
import shlex
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from triweld.support import cache
from triweld.support.errors import TriweldError

INCLUDE = Path(str(importlib.resources.files("triweld.codegen_c") / "include"))
HOW_TO_INSTALL = "install gcc or clang, as with `apt install gcc`, or name a compiler in CC"
# A fused multiply-add would skip one of eager's roundings, and integers wrap as in torch.
FLAGS = """
    -O2 -shared -fPIC -fvisibility=hidden -fwrapv -fno-strict-aliasing -ffp-contract=off
    -fno-math-errno -fno-trapping-math -w -Wno-psabi
""".split()
_LOADED: weakref.WeakValueDictionary[str, ctypes.CDLL] = weakref.WeakValueDictionary()
_dlclose = ctypes.CDLL(None).dlclose


@dataclass(frozen=True)
class Toolchain:
    """`macros` are those that the compiler defines: they name it, and each feature of the CPU."""

    command: tuple[str, ...]
    macros: str

    @property
    def version(self) -> str:
        return self.macros.partition('__VERSION__ "')[2].partition('"')[0]

    def library(self, source: str, flags: Sequence[str] = ()) -> ctypes.CDLL:
        """Built or read from the disk cache. It stays loaded for as long as it is referred to."""
        key = cache.key_of("library", source, flags, self.command, self.macros, shared_sources())
        if (library := _LOADED.get(key)) is None:
            with tempfile.TemporaryDirectory(prefix="triweld-") as folder:
                file = Path(folder, f"{key}.so")
                if (entry := cache.read(key)) is None:
                    self._build(source, flags, file)
                    cache.write(key, base64.b64encode(file.read_bytes()).decode())
                else:
                    file.write_bytes(base64.b64decode(entry))
                library = _LOADED[key] = _load(file)
        return library

    def _build(self, source: str, flags: Sequence[str], file: Path) -> None:
        wide = ["-mprefer-vector-width=512"] * ("__AVX512F__" in self.macros)
        paths = ["-I", str(INCLUDE), "-o", str(file), "-xc", "-", "-lm"]
        _run([*self.command, *FLAGS, *wide, *flags, *paths], source)


def find_toolchain() -> Toolchain | None:
    """None if there is no compiler. One that is there and does not work is an error."""
    return _toolchain(os.environ.get("CC", ""), os.environ.get("PATH"))


@functools.cache
def _toolchain(named: str, path: str | None) -> Toolchain | None:
    for name, *flags in [shlex.split(named)] if named.strip() else [["cc"], ["gcc"], ["clang"]]:
        if program := shutil.which(name, path=path):
            is_aimed = any(flag.startswith(("-march=", "-mcpu=")) for flag in flags)
            command = (program, *flags, *["-march=native"] * (not is_aimed))
            macros = _run([*command, "-dM", "-E", "-xc", "-"], "")
            return Toolchain(command, "\n".join(sorted(macros.splitlines())))
    return None


@functools.cache
def shared_sources() -> str:
    """A digest of the lowering and its C, so that no cache entry outlives a change to them."""
    files = sorted([*INCLUDE.glob("*.[ch]"), *INCLUDE.parent.glob("*.py")])
    return cache.key_of(FLAGS, *(file.read_bytes() for file in files))


def _run(command: list[str], source: str) -> str:
    done = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
    if done.returncode:
        hint = f'{HOW_TO_INSTALL}; options={{"engine": "interpreter"}} needs none'
        raise TriweldError(f"the C compiler {command[0]} failed:\n{done.stderr[-2000:]}", hint=hint)
    return done.stdout


def _load(file: Path) -> ctypes.CDLL:
    """Linux lets a process map only about 13,000 libraries, so unused ones have to go."""
    try:
        library = ctypes.CDLL(str(file))
    except OSError as error:
        hint = "if that folder is mounted noexec, name another in TMPDIR"
        raise TriweldError(f"a compiled kernel cannot be loaded: {error}", hint=hint) from None
    weakref.finalize(library, _dlclose, ctypes.c_void_p(library._handle)).atexit = False
    return library
