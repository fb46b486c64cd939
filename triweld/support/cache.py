"""The disk cache: graphs, plans, kernels and tuning results, one compressed JSON file for each.

Whatever goes wrong with it is a miss. A key holds generated source, so no entry can be stale.
Beyond its size bound, the entries that have gone unused for longest are removed.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sys
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from triweld.support.errors import TriweldError
from triweld.support.files import accessing, replacing
from triweld.support.version import VERSION

SUFFIX = ".triweld-cache"
DEFAULT_MEGABYTES = 1024
# The bytes that this process may still write to each folder before it looks at the size again.
_allowance: Counter[Path] = Counter()
WATCHERS: list[Callable[[str], object]] = []  # they learn the key of each entry that is used


def directory() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "triweld")
    return Path(os.path.expanduser(os.environ.get("TRIWELD_CACHE_DIR") or usual))


def size_bound() -> int:
    """The most bytes that the cache may hold."""
    text = os.environ.get("TRIWELD_CACHE_MB", "").strip() or str(DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise TriweldError(f"TRIWELD_CACHE_MB is a whole number of megabytes, not {text!r}")
    return int(text) * 10**6


def key_of(*parts: object) -> str:
    triton = sys.modules.get("triton")  # a module that is exported for a CPU does without
    versions = VERSION, torch.__version__, triton and triton.__version__
    return hashlib.sha256(ascii((versions, parts)).encode()).hexdigest()


def read(key: str) -> Any:
    """The entry, or None. zlib's checksum tells a damaged one."""
    file = directory() / f"{key}{SUFFIX}"
    try:
        entry = json.loads(zlib.decompress(file.read_bytes()))
    except (OSError, zlib.error, ValueError):
        return None
    with contextlib.suppress(OSError):
        os.utime(file)  # it has been used
    note_use(key)
    return entry


def note_use(key: str) -> None:
    for watcher in list(WATCHERS):
        watcher(key)


def write(key: str, entry: Any) -> None:
    folder, bound, data = directory(), size_bound(), zlib.compress(json.dumps(entry).encode(), 1)
    with contextlib.suppress(OSError, TriweldError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(folder / f"{key}{SUFFIX}") as temporary:
            temporary.write_bytes(data)
        note_use(key)
        _allowance[folder] -= len(data)
        if _allowance[folder] < 0:
            _allowance[folder] = bound // 10
            _evict(down_to=bound - bound // 10)


def _evict(down_to: int) -> None:
    for entry, status in sorted(statuses().items(), key=lambda each: -each[1].st_mtime_ns):
        down_to -= status.st_size
        if down_to < 0:
            entry.unlink(missing_ok=True)


def entries() -> list[Path]:
    return list(directory().glob(f"*{SUFFIX}"))


def statuses() -> dict[Path, os.stat_result]:
    """Each entry's file, with its size and times."""
    found = {}
    for entry in entries():
        # Another process may be evicting or clearing too.
        with accessing(entry, "read"), contextlib.suppress(FileNotFoundError):
            found[entry] = entry.stat()
    return found


def clear() -> int:
    """Remove every entry, and nothing else that is in the folder. Gives the bytes freed."""
    found = statuses()
    for entry in found:
        with accessing(entry, "remove"):
            entry.unlink(missing_ok=True)
    return sum(status.st_size for status in found.values())
