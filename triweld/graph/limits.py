"""How large a program may be. Each limit lies far above real use; docs/limits.md states them."""

from __future__ import annotations

from typing import NamedTuple

from triweld.support.errors import LimitError


class Limit(NamedTuple):
    most: int
    what: str

    def check(self, count: int) -> None:
        if count > self.most:
            raise LimitError(f"too many {self.what}: the limit is {self.most:,}")


AXES = Limit(64, "axes in a tensor")
ELEMENTS = Limit(2**63 - 1, "elements in a tensor")
OPS = Limit(500_000, "ops in a program")
TERMS = Limit(1024, "terms in a size")
SIZE_DEGREE = Limit(64, "factors in a term of a size")
INTEGER_BITS = Limit(64, "bits in an integer")
SIZE_TEXT = Limit(16_384, "characters in a size")
NESTING = Limit(200, "levels of nesting")
GROUP_NESTING = Limit(16, "levels of groups in groups")
TEXT = Limit(32 * 2**20, "characters in a program's text")
