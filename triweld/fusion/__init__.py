"""Which ops share a kernel, and how each kernel is tiled. Importing this registers the passes."""

from triweld.fusion import grouping

__all__ = ["grouping"]
