"""The pass manager, and the passes that need no target. Importing this registers them."""

from triweld.graph.passes import cleanup, folding, simplification, transposes

__all__ = ["cleanup", "folding", "simplification", "transposes"]
