"""Triweld's own torch operators, which exist only in the graphs that it compiles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("triweld", "DEF")


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any], *tags: Any) -> Any:
    name = _LIBRARY.define(schema, tags=tags)
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"triweld::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.triweld, name).default
