"""The disk cache: compiled kernels and tuning results, one compressed JSON file for each.

Whatever goes wrong with it is a miss. A key holds generated source, so no entry can be stale.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import zlib
from pathlib import Path
from typing import Any

import torch
import triton

import triweld
from triweld.support.errors import TriweldError
from triweld.support.files import accessing, replacing

SUFFIX = ".triweld-cache"


def directory() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "triweld")
    return Path(os.path.expanduser(os.environ.get("TRIWELD_CACHE_DIR") or usual))


def key_of(*parts: object) -> str:
    versions = triweld.__version__, torch.__version__, triton.__version__
    return hashlib.sha256(ascii((versions, parts)).encode()).hexdigest()


def read(key: str) -> Any:
    """The entry, or None. zlib's checksum tells a damaged one."""
    try:
        return json.loads(zlib.decompress((directory() / f"{key}{SUFFIX}").read_bytes()))
    except (OSError, zlib.error, ValueError):
        return None


def write(key: str, entry: Any) -> None:
    with contextlib.suppress(OSError, TriweldError):
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(directory() / f"{key}{SUFFIX}") as draft:
            draft.write_bytes(zlib.compress(json.dumps(entry).encode(), 1))


def entries() -> list[Path]:
    return list(directory().glob(f"*{SUFFIX}"))


def clear() -> int:
    """Remove every entry, and nothing else that is in the folder. Gives the bytes freed."""
    freed = 0
    for entry in entries():
        with accessing(entry, "remove"), contextlib.suppress(FileNotFoundError):
            size = entry.stat().st_size
            entry.unlink()
            freed += size
    return freed
