"""Which ops share a kernel, and how it is scheduled. Importing this registers the passes."""

# ruff: noqa: F401
from triweld.fusion.attention import fusing
from triweld.fusion.convolution import lowering
from triweld.fusion.grouping import (
    chains,
    cluster,
    gemm_bundles,
    horizontal,
    neighbours,
    summed_concats,
)
from triweld.fusion.memory import in_place
from triweld.fusion.rewrites import (
    attention_layouts,
    heads,
    known_norms,
    narrow_operands,
    operand_layouts,
    packed_operands,
    partial_reductions,
    planes,
    recurrences,
    short_reductions,
    sorts,
    split_k,
    split_keys,
    split_reductions,
    split_scatters,
    weight_panels,
    wide_variances,
)
