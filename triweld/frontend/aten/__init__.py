"""ATen in terms of Triweld's ops. Importing this fills the table of lowerings."""

from triweld.frontend.aten import creation, elementwise, indexing, layers, reductions, views
from triweld.frontend.aten.table import Decline, find_lowering, fitted

__all__ = [
    "Decline",
    "creation",
    "elementwise",
    "find_lowering",
    "fitted",
    "indexing",
    "layers",
    "reductions",
    "views",
]
