"""Imports an exported module's copy of the runtime. The module runs this file's text first."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec


class Importer(importlib.abc.SourceLoader):
    """Finds and loads modules among `files`, which has the text at each relative path."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        is_ours = self.get_filename(name) in self._files
        return importlib.util.spec_from_loader(name, self) if is_ours else None

    def get_filename(self, name: str) -> str:
        stem = name.replace(".", "/")
        return package if (package := f"{stem}/__init__.py") in self._files else f"{stem}.py"

    def get_data(self, path: str) -> bytes:
        return self._files[path].encode()


def install(package: str, files: Mapping[str, str]) -> None:
    """Make the package importable. Modules with equal copies share the first one."""
    if package not in sys.modules:
        sys.meta_path.append(Importer(files))
