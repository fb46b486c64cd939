"""Turning generated source into Python objects that Triton can inspect."""

from __future__ import annotations

import functools
import hashlib
import linecache
from typing import Any


def execute(source: str, namespace: dict[str, Any]) -> dict[str, Any]:
    """Run a generated module. Its source stays visible to `inspect` and in tracebacks."""
    name = f"triweld_generated_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    file = f"<{name}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace["__name__"] = name
    exec(compile(source, file, "exec", dont_inherit=True), namespace)
    return namespace


@functools.lru_cache(maxsize=4096)
def load_kernel(source: str, name: str) -> Any:
    """One object for each distinct kernel, so that Triton compiles it once."""
    return execute(source, {})[name]
