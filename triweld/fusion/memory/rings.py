"""Chains: a CPU's convolutions in one launch, each of which reads only the one before it.

They take turns a row at a time, and so an image between two is never whole. Its last few rows lie
in a *ring buffer*, which stays in the cache.
"""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import torch

from triweld.fusion.loops.nest import NotOneKernel
from triweld.fusion.loops.spec import nest_of
from triweld.fusion.loops.tiled import StripNest
from triweld.fusion.memory.layout import overwritten, strides_of
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.group import SPEC_RULES, KernelSpec, spec_of
from triweld.graph.ops.patches import Axis, patches
from triweld.graph.program import Program
from triweld.graph.symbolic.indexing import channels_last_strides, same_layout


class Link(NamedTuple):
    """An image between two kernels, and how the reader's window slides down it."""

    image: Value
    height: int  # of the reader's result
    stride: int
    padding: int
    span: int  # the rows that a window covers, and so those of the ring

    @property
    def row_length(self) -> int:
        length = self.image.shape[1] * self.image.shape[3]
        assert isinstance(length, int)
        return length


def link_between(writer: Node, reader: Node) -> Link | None:
    """The link, if `reader` takes the one result of `writer` only as the image to convolve."""
    first, second = _strips_of(writer), _strips_of(reader)
    if not (first and second and len(writer.results) == 1):
        return None
    image, (stored,), body = writer.result, writer.attrs["body"].outputs, reader.attrs["body"]
    own, dense = first.anchor.result, channels_last_strides(image.shape)
    if image.type != own.type or first.index_maps.get(stored) != first.index_maps[own]:
        return None
    if reader.operands.count(image) != 1 or not same_layout(own.shape, strides_of(image), dense):
        return None
    windows, *others = body.users(body.inputs[reader.operands.index(image)]) or [second.anchor]
    if others or windows.op is not patches:
        return None
    axis = Axis(*(windows.attrs[x][0] for x in ("window", "strides", "paddings", "dilations")))
    sizes = second.anchor.result.shape[2], axis.stride, axis.padding, axis.span
    known = [n for n in sizes if isinstance(n, int)]
    link = Link(image, *known) if len(known) == len(sizes) else None
    return link if link and link.stride <= link.span else None  # or else it would skip rows


def links_of(body: Program) -> list[Link]:
    """Those between the kernels of a chain."""
    found = [link_between(writer, reader) for writer, reader in pairwise(body)]
    links = [x for x in found if x and x.image not in body.outputs and not body.users(x.image)[1:]]
    if not links or len(links) < len(found):
        raise NotOneKernel(
            "each convolution of a chain has to be the only reader of the one before"
        )
    return links


def _strips_of(kernel: Node) -> StripNest | None:
    """Its nest, if that sums strips of new fp32 images whose size is known."""
    is_new = all(overwritten(x) is None for x in kernel.results)
    if (spec := spec_of(kernel)) is None or spec.has_parts or not is_new:
        return None
    if not isinstance(nest := nest_of(kernel), StripNest):
        return None
    batch, *image = nest.anchor.result.shape
    is_known = batch != 0 and len(image) == 3 and all(isinstance(n, int) and n for n in image)
    return nest if is_known and nest.anchor.result.dtype == torch.float32 else None


def _chain_spec(body: Program) -> KernelSpec:
    links_of(body)
    return KernelSpec("chain", loops=(), anchors=())


SPEC_RULES["chain"] = _chain_spec
