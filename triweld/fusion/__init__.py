"""Which ops share a kernel, and how each kernel is tiled. Importing this registers the passes."""

from triweld.fusion import bundling, grouping, partials, splitting
from triweld.fusion.attention import fusing

__all__ = ["bundling", "fusing", "grouping", "partials", "splitting"]
