"""What `tw.explain` gives."""

from __future__ import annotations

from triweld.support.files import PathLike, replacing
from triweld.tools.explain.records import Launches
from triweld.tools.explain.rendering import as_html, as_text


class Report(Launches):
    """A plan that shows itself in a terminal, in a notebook, and as a page."""

    def save(self, path: PathLike) -> None:
        """Write one HTML file that needs no other, with every launch and every listing whole."""
        with replacing(path) as temporary:
            temporary.write_text(as_html(self, is_whole=True), encoding="utf-8")

    def __str__(self) -> str:
        return as_text(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return as_html(self, is_whole=False)
