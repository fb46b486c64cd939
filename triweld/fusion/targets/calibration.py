"""The rates that `triweld calibrate` has measured on a chip. They are kept in the disk cache."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from triweld.fusion.targets.target import Target
from triweld.support import cache
from triweld.support.flags import Flags

T = TypeVar("T", bound=Target)


def calibrated(target: T) -> T:
    """`target` as it is, unless its chip has been measured with as many multiprocessors.

    Under the deterministic flag no measurement counts, since other rates give other tiles.
    """
    if Flags.now().deterministic:
        return target
    if not (rates := _recorded(cache.directory(), key := _key(target))):
        return target
    cache.note_use(key)
    return dataclasses.replace(target, **rates, is_calibrated=True)


def record(target: Target, rates: Mapping[str, Any]) -> bool:
    """Whether the cache has kept them."""
    cache.write(_key(target), rates)
    _recorded.cache_clear()
    return _recorded(cache.directory(), _key(target)) == rates


def _key(target: Target) -> str:
    fields = [field.name for field in dataclasses.fields(target)]
    return cache.key_of("calibration", fields, target.chip, target.name, target.multiprocessors)


@functools.cache
def _recorded(folder: Path, key: str) -> dict[str, Any]:
    rates = cache.read(key) or {}
    return {name: tuple(x) if isinstance(x, list) else x for name, x in rates.items()}
