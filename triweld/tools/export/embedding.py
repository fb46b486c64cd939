"""The runtime and plain data as Python source, for an exported module to hold.

The copy is a package that is named after its contents, so it meets no other release of Triweld.
"""

from __future__ import annotations

import dataclasses
import hashlib
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from triweld.runtime.cpu.lowering import HEADERS
from triweld.support.errors import PACKAGE_FOLDER

LONGEST_LINE = 100
_IMPORT = re.compile(r"^ *from triweld\.(\S+) import (\([^)]*\)|.*)", re.MULTILINE)


def embedded(data: Any, is_for_the_cpu: bool) -> tuple[str, str]:
    """Statements that import the runtime and the classes in `data`, and an expression for that."""
    files = _runtime_files(is_for_the_cpu)
    package = f"_triweld_{hashlib.sha256(ascii(files).encode()).hexdigest()[:16]}"
    copies = {f"{package}/{path}": _importing(package, text) for path, text in files.items()}
    classes: set[type] = set()
    expression = _literal(data, classes)
    imports = [f"from {x.__module__} import {x.__name__}" for x in classes]
    imports.append("from triweld.tools.export.exported import ExportedProgram")
    lines = [
        "import torch\n",
        f"exec({_literal(_text_of('tools.export.importer'), classes)}, _importer := {{}})\n",
        f'_importer["install"]("{package}", {_literal(copies, classes)})\n',
        *(_importing(package, line) for line in sorted(imports)),
    ]
    return "\n".join(lines), expression


def _runtime_files(is_for_the_cpu: bool) -> dict[str, str]:
    """By path, the text of `exported` and of each module that it needs on that kind of chip."""
    stand_ins = _text_of("tools.export.stand_ins")
    # Whoever catches an exported module's errors has none of Triweld's classes.
    errors = _text_of("support.errors").replace("Error(Exception)", "Error(ValueError)")
    errors = errors.replace("DTypeError(TriweldError)", "DTypeError(TriweldError, TypeError)")
    replaced = {"support.errors": errors, "support.progress": stand_ins}
    if is_for_the_cpu:
        replaced["support.compat.of_triton"] = stand_ins
        replaced["runtime.cpu.lowering"] = f"{stand_ins}\n\nHEADERS = {_literal(HEADERS, set())}\n"
    other_chip = "runtime.cuda" if is_for_the_cpu else "runtime.cpu"

    texts: dict[str, str] = {}
    wanted = ["tools.export.exported"]
    while wanted:
        if (name := wanted.pop()) not in texts and not name.startswith(other_chip):
            texts[name] = replaced.get(name) or _text_of(name)
            wanted += _imported_by(texts[name])
    files = {_path_of(name): text for name, text in texts.items()}
    packages = {folder / "__init__.py": "" for path in files for folder in path.parents}
    return {str(path): text for path, text in sorted((packages | files).items())}


def _imported_by(text: str) -> Iterable[str]:
    for module, names in _IMPORT.findall(text):
        if Path(PACKAGE_FOLDER, _path_of(module)).exists():
            yield module
        else:
            yield from (f"{module}.{name}" for name in re.findall(r"\w+", names))


def _importing(package: str, text: str) -> str:
    """The text, with its imports from Triweld turned to `package`."""
    return _IMPORT.sub(lambda found: found[0].replace("triweld", package, 1), text)


def _path_of(module: str) -> Path:
    return Path(*module.split(".")).with_suffix(".py")


def _text_of(module: str) -> str:
    return Path(PACKAGE_FOLDER, _path_of(module)).read_text("utf-8")


def _literal(x: Any, classes: set[type], indent: str = "") -> str:
    """An expression for plain data. The classes of its records are added to `classes`."""
    inner = f"{indent}    "

    def listed(opening: str, items: Iterable[tuple[str, Any]], closing: str) -> str:
        texts = [label + _literal(item, classes, inner) for label, item in items]
        line = ", ".join(texts) + "," * (opening == "(" and len(texts) == 1)
        if len(inner + line) > LONGEST_LINE:
            line = "".join(f"\n{inner}{text}," for text in texts) + f"\n{indent}"
        return opening + line + closing

    if dataclasses.is_dataclass(x) or hasattr(x, "_fields"):
        classes.add(type(x))
        fields = (("", y) for y in x) if isinstance(x, tuple) else _keywords(vars(x))
        return listed(f"{type(x).__name__}(", fields, ")")
    if isinstance(x, Mapping):
        return listed("{", ((f"{key!r}: ", y) for key, y in x.items()), "}")
    if isinstance(x, tuple | list):
        opening, closing = "()" if isinstance(x, tuple) else "[]"
        return listed(opening, (("", y) for y in x), closing)
    if isinstance(x, str) and "\n" in x:
        lines = (line.encode("unicode_escape").decode() for line in x.split("\n"))
        return "'''" + re.sub(r"'(?='|\Z)", r"\\'", "\n".join(lines)) + "'''"
    if isinstance(x, float) and not math.isfinite(x):
        return f'float("{x}")'
    # Python limits the digits of a decimal, and a set of inputs has a bit for each.
    return hex(x) if isinstance(x, int) and x.bit_length() > 64 else repr(x)


def _keywords(fields: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
    return ((f"{name}=", value) for name, value in fields.items())
