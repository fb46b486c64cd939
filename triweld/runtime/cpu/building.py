"""Running the system's C compiler. An exported module holds a copy of this file."""

import ctypes
import shlex
import shutil
import subprocess
import weakref
from collections.abc import Sequence
from pathlib import Path

from triweld.support.errors import TriweldError

HOW_TO_INSTALL = "install gcc or clang, as with `apt install gcc`, or name a compiler in CC"
# A fused multiply-add would skip one of eager's roundings, and integers wrap as in torch.
FLAGS = """
    -O2 -shared -fPIC -fvisibility=hidden -fwrapv -fno-strict-aliasing -ffp-contract=off
    -fno-math-errno -fno-trapping-math -w -Wno-psabi
""".split()
_dlclose = ctypes.CDLL(None).dlclose


def find_compiler(named: str, path: str | None) -> tuple[tuple[str, ...], str] | None:
    """Its command and the macros that it defines. `named` is the value of CC."""
    for name, *flags in [shlex.split(named)] if named.strip() else [["cc"], ["gcc"], ["clang"]]:
        if program := shutil.which(name, path=path):
            is_aimed = any(flag.startswith(("-march=", "-mcpu=")) for flag in flags)
            command = (program, *flags, *["-march=native"] * (not is_aimed))
            macros = _run_compiler([*command, "-dM", "-E", "-xc", "-"], "")
            return command, "\n".join(sorted(macros.splitlines()))
    return None


def build_library(
    command: Sequence[str],
    macros: str,
    source: str,
    flags: Sequence[str],
    headers: Path,
    file: Path,
) -> None:
    wide = ["-mprefer-vector-width=512"] * ("__AVX512F__" in macros)
    paths = ["-I", str(headers), "-o", str(file), "-xc", "-", "-lm"]
    _run_compiler([*command, *FLAGS, *wide, *flags, *paths], source)


def load_library(file: Path) -> ctypes.CDLL:
    """Linux lets a process map only about 13,000 libraries, so unused ones have to go."""
    try:
        library = ctypes.CDLL(str(file))
    except OSError as error:
        hint = "if that folder is mounted noexec, name another in TMPDIR"
        raise TriweldError(f"a compiled kernel cannot be loaded: {error}", hint=hint) from None
    weakref.finalize(library, _dlclose, ctypes.c_void_p(library._handle)).atexit = False
    return library


def _run_compiler(command: list[str], source: str) -> str:
    done = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
    if done.returncode:
        hint = f'{HOW_TO_INSTALL}; options={{"engine": "interpreter"}} needs none'
        raise TriweldError(f"the C compiler {command[0]} failed:\n{done.stderr[-2000:]}", hint=hint)
    return done.stdout
