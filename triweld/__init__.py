"""Triweld compiles tensor programs to Triton kernels.

Importing it is free: torch and the compiler load when a name is first used.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from triweld.support.version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from triweld.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    # A saved program needs only these two. The other names import Dynamo, which takes seconds.
    if name in ("load", "compile"):
        importlib.import_module("triweld.ops")  # with the compiler, it defines every op
        compiler = importlib.import_module("triweld.compiler")
        saving = importlib.import_module("triweld.graph.text.saving")
        return saving.load if name == "load" else compiler.compile
    api = (
        None
        if name.startswith("_") and name != "__all__"
        else importlib.import_module("triweld.api")
    )
    if api is None or name not in ("__all__", *api.__all__):
        raise AttributeError(f"module 'triweld' has no attribute {name!r}")
    return getattr(api, name)


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "__version__"]
