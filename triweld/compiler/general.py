"""The ranges of a general plan, which serves any sizes so that a new one waits for no compiler."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from triweld.compiler.hints import SMALLEST_SIZE_CLASS
from triweld.compiler.layouts import Layout, Range, size_class
from triweld.fusion.attention.legality import AttentionNest
from triweld.fusion.loops.gemm import GroupedGemmNest
from triweld.fusion.loops.nest import LoopNest
from triweld.fusion.loops.reduction import ReductionNest
from triweld.fusion.loops.spec import nest_of
from triweld.fusion.targets.target import ALIGNMENT
from triweld.graph.ops.group import spec_of
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import Size, symbols_of
from triweld.graph.symbolic.indexing import next_power_of_two

LARGEST_SIZE = 2**31 - 1
BITS_OF_A_PRODUCT = 48  # of all the sizes, which leaves 64-bit offsets room for the fixed ones
MOST_KEYS = 2**16 - 1  # attention sorts its blocks of keys in one vector
HEADROOM = 16  # a size may grow at least so many times


def general_ranges(
    grouped: Program, sizes: Mapping[str, int], layout: Layout, declared: Mapping[str, range]
) -> dict[str, Range]:
    """Each size may be nearly anything, or what was `declared`, unless a tile has to hold it."""
    nests = list(_nests_of(grouped))
    held = symbols_of(size for nest in nests for size in _held_whole(nest))
    keys = symbols_of(nest.extents["j"] for nest in nests if isinstance(nest, AttentionNest))
    free = grouped.symbols - held
    widest = min(2 ** (BITS_OF_A_PRODUCT // max(len(free), 1)) - 1, LARGEST_SIZE)

    def range_of(name: str, size: int) -> Range:
        if name in held:
            return size_class(size)
        top = min(widest, MOST_KEYS) if name in keys else widest
        top = max(LARGEST_SIZE if name in dict(layout.ranges) else top, HEADROOM * size - 1)
        allowed = declared.get(name, range(0))
        return bounds_of(allowed) if size in allowed and allowed[-1] <= top else (1, top)

    return {name: range_of(name, size) for name, size in sorted(sizes.items())}


def bounds_of(allowed: range) -> Range:
    """As a `Specialisation` has them: a top that is a multiple of 16 says that every value is."""
    would_mislead = allowed[-1] % ALIGNMENT == 0 and any(n % ALIGNMENT for n in allowed[:2])
    return allowed[0], allowed[-1] + would_mislead


def in_classes(allowed: range) -> list[range]:
    """A range without zero, cut at each power of two."""
    found, allowed = [], allowed[allowed[0] == 0 :]
    while allowed:
        top = next_power_of_two(max(allowed[0], SMALLEST_SIZE_CLASS))
        found.append(part := range(allowed[0], min(top, allowed[-1]) + 1, allowed.step))
        allowed = allowed[len(part) :]
    return found


def _nests_of(grouped: Program) -> Iterator[LoopNest]:
    for node in grouped:
        if spec := spec_of(node):
            yield from _nests_of(node.attrs["body"]) if spec.has_parts else [nest_of(node)]


def _held_whole(nest: LoopNest) -> list[Size]:
    """Attention's head dimensions, the groups of a GEMM, and a row whose columns are summed."""
    if isinstance(nest, AttentionNest):
        return list(nest.head_extents.values())
    if isinstance(nest, GroupedGemmNest):
        return list(nest.ends.shape)
    return [nest.extents["r"]] if isinstance(nest, ReductionNest) and nest.part_size else []
