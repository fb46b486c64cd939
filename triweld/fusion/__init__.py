"""Which ops share a kernel, and how it is scheduled. Importing this registers the passes."""

from triweld.fusion.attention import fusing
from triweld.fusion.grouping import cluster, horizontal
from triweld.fusion.rewrites import partial_reductions, split_k, split_reductions

__all__ = ["cluster", "fusing", "horizontal", "partial_reductions", "split_k", "split_reductions"]
