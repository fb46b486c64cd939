"""Triweld's part in `torch.compiler.save_cache_artifacts` and `load_cache_artifacts`."""

from __future__ import annotations

import contextlib
import json
import os
import zlib
from collections.abc import Iterable

from triweld.support import cache
from triweld.support.compat.of_aot import Artifact


def packed(keys: Iterable[str]) -> bytes:
    """Those entries of the disk cache."""
    return zlib.compress(json.dumps({key: cache.read(key) for key in sorted(keys)}).encode())


def unpack(data: bytes) -> None:
    """Add packed entries to the disk cache. Those that it has stay, and with them their bits."""
    for key, entry in json.loads(zlib.decompress(data)).items():
        if entry is not None and cache.read(key) is None:
            cache.write(key, entry)


def take_what_was_loaded() -> None:
    """Move into the disk cache what `load_cache_artifacts` has left in torch's."""
    with contextlib.suppress(OSError):
        for file in _ARTIFACT.loaded():
            if file.lstat().st_uid == os.getuid():  # torch's folder is in /tmp
                with contextlib.suppress(zlib.error):
                    unpack(file.read_bytes())
                file.unlink()


def _note(key: str) -> None:
    _used.add(key)
    _ARTIFACT.offer()


_used: set[str] = set()
_ARTIFACT = Artifact("triweld", lambda: packed(_used))
cache.WATCHERS.append(_note)
