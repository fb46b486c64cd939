"""Running the system's C compiler."""

import base64
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from triweld.support.errors import TriweldError

HOW_TO_INSTALL = "install gcc or clang, as with `apt install gcc`, or name a compiler in CC"
# A fused multiply-add would skip one of eager's roundings, and integers wrap as in torch. The first
# line undoes what a wrapper script may have put before it.
FLAGS = """
    -O2 -fno-fast-math -fno-unsafe-math-optimizations
    -shared -fPIC -fvisibility=hidden -fwrapv -fno-strict-aliasing -ffp-contract=off
    -fno-math-errno -fno-trapping-math -w -Wno-psabi
""".split()
# CC says which compiler builds for which chip. What C means is not its to change, so these of its
# flags are left out: every -f but those for linking and debugging, and the -m that touch rounding.
_IGNORED_FLAG = re.compile(
    r"-(O|std=|ansi|cl-|f(?!(no-)?(sanitize|use-ld|omit-frame))"
    r"|m(fpmath|recip|pc[0-9]|daz-ftz|low-precision))"
)


def find_compiler(named: str, path: str | None) -> tuple[tuple[str, ...], str] | None:
    """Its command and the macros that it defines. `named` is the value of CC."""
    for name, *flags in [shlex.split(named)] if named.strip() else [["cc"], ["gcc"], ["clang"]]:
        if program := shutil.which(name, path=path):
            pairs = zip([name, *flags], flags)  # what follows -Xlinker is not the compiler's
            flags = [x for last, x in pairs if last.startswith("-X") or not _IGNORED_FLAG.match(x)]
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
    headers: Mapping[str, str],
) -> str:
    """A shared library, in base 64. `headers` has the text of each file that it may include."""
    with tempfile.TemporaryDirectory(prefix="triweld-") as folder:
        for name, text in headers.items():
            Path(folder, name).write_text(text, "utf-8")
        paths = ["-I", folder, "-o", str(file := Path(folder, "built.so")), "-xc", "-", "-lm"]
        _run_compiler([*command, *FLAGS, *_flags_for_the_chip(macros), *flags, *paths], source)
        return base64.b64encode(file.read_bytes()).decode()


def _flags_for_the_chip(macros: str) -> list[str]:
    if "__AVX512F__" in macros:
        return ["-mprefer-vector-width=512"]
    # Allocating its 16 registers loop by loop, gcc keeps an epilogue's constants in them and puts
    # an accumulator of the inner loop on the stack, which halves a convolution's speed.
    return ["-fira-region=one"] * ("__x86_64__" in macros and "__clang__" not in macros)


def _run_compiler(command: list[str], source: str) -> str:
    done = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
    if done.returncode:
        hint = f'{HOW_TO_INSTALL}; options={{"engine": "interpreter"}} needs none'
        raise TriweldError(f"the C compiler {command[0]} failed:\n{done.stderr[-2000:]}", hint=hint)
    return done.stdout
