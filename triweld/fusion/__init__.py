"""Which ops share a kernel, and how each kernel is tiled. Importing this registers the passes."""

from triweld.fusion import bundling, grouping, partials, splitting

__all__ = ["bundling", "grouping", "partials", "splitting"]
