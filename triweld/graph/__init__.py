"""The IR: sizes, types, ops, programs, and the passes that know nothing of kernels."""

from triweld.graph.text import printer  # so that every program can be printed

__all__ = ["printer"]
