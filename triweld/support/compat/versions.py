"""What to say when a library lacks a private name."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from types import ModuleType

from triweld.support.errors import TriweldError

TESTED = {"torch": ("2.11", "2.16"), "triton": ("3.6", "3.9")}  # the oldest and the newest


@contextlib.contextmanager
def needing(library: ModuleType) -> Iterator[None]:
    """Turn a missing name in the block into an error that names the versions that work."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        name, (oldest, newest) = library.__name__, TESTED[library.__name__]
        raise TriweldError(
            f"{name} {library.__version__} lacks something that Triweld needs ({error}); "
            f"Triweld works with {name} {oldest} to {newest}",
            hint=f'pip install "{name}=={newest}.*"',
        ) from error


def having(owner: object, names: str) -> None:
    """Raise now if `owner` lacks one of these attributes, which are only used later."""
    operator.attrgetter(*names.split())(owner)
