"""Identifiers for printed programs and generated code. Users' names never reach either raw."""

from __future__ import annotations

import keyword
import re
from collections import Counter
from collections.abc import Iterable


class Namer:
    """Hands out distinct ASCII identifiers, each as close to the wish as it can be."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = {*reserved, *keyword.kwlist, "__debug__"}
        self._counts: Counter[str] = Counter()

    def like(self, wish: str) -> str:
        stem = re.sub(r"\W+", "_", wish, flags=re.ASCII)[:60]
        stem = stem if stem[:1].isalpha() else f"v{stem}"
        return self.numbered(f"{stem}_") if stem in self._taken else self._take(stem)

    def numbered(self, stem: str) -> str:
        while (name := f"{stem}{self._counts[stem]}") in self._taken:
            self._counts[stem] += 1
        return self._take(name)

    def _take(self, name: str) -> str:
        self._taken.add(name)
        return name
