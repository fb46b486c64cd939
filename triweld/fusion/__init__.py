"""Which ops share a kernel, and how each kernel is tiled. Importing this registers the passes."""

from triweld.fusion import grouping, splitting

__all__ = ["grouping", "splitting"]
