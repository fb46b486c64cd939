"""ATen in terms of Triweld's ops. Importing this fills the table of lowerings."""

import torch

from triweld.support.compat.versions import needing

with needing(torch):  # the table names private operators too
    from triweld.frontend.aten import (  # noqa: F401
        attention,
        convolution,
        creation,
        elementwise,
        experts,
        indexing,
        layers,
        matrices,
        pooling,
        randomness,
        recurrent,
        reductions,
        segments,
        sorting,
        special,
        views,
    )
    from triweld.frontend.aten.table import Decline, find_lowering, fitted

__all__ = ["Decline", "find_lowering", "fitted"]
