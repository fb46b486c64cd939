"""The pass manager, and the passes that need no target. Importing this registers them."""

from triweld.graph.passes import accumulation, cleanup, folding, pruning, simplification, transposes

__all__ = ["accumulation", "cleanup", "folding", "pruning", "simplification", "transposes"]
