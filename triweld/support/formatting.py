"""Names, counts, bytes and times as people read them, in pictures, reports and commands."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def printable(text: object) -> str:
    """`text` with line breaks, terminal codes and the like escaped as Python would."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def abridged(items: Sequence[str], most: int) -> str:
    return ", ".join(items[:most]) + f" and {len(items) - most:,} more" * (len(items) > most)


def in_bytes(count: int) -> str:
    return f"{count} B" if count < 1000 else _scaled(count / 1000, ("kB", "MB", "GB", "TB"))


def in_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e6, ("µs", "ms", "s"))


def _scaled(amount: float, units: Iterable[str]) -> str:
    *smaller, largest = units
    for unit in smaller:
        if round(amount, 1) < 1000:
            return f"{amount:.1f} {unit}"
        amount /= 1000
    return f"{amount:,.1f} {largest}"
