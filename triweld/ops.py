"""Every op by its name in the text form, for use in composites, gradient rules and rewrites."""

from __future__ import annotations

import importlib
import pkgutil

from triweld.graph import gradient_ops as _gradient_ops  # noqa: F401  (it defines some)
from triweld.graph import ops as _definitions
from triweld.graph import scans as _scans  # noqa: F401
from triweld.graph.nodes import OPS, Op

for _module in pkgutil.iter_modules(_definitions.__path__):
    importlib.import_module(f"{_definitions.__name__}.{_module.name}")


def __getattr__(name: str) -> Op:
    if name not in OPS:
        raise AttributeError(f"Triweld has no op named {name!r}")
    return OPS[name]


def __dir__() -> list[str]:
    return sorted(OPS)
