"""Builder methods that arrange, pick and place elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from triweld.frontend.builder import slicing
from triweld.frontend.builder.core import AxesLike, BuilderCore, DTypeLike, Operand, SizeLike
from triweld.frontend.builder.variable import Variable
from triweld.graph.ops import lookup, shaping, views
from triweld.graph.symbolic.indexing import other_axes, picked, replaced
from triweld.graph.types import as_axes, as_axis, as_list, as_shape
from triweld.support.errors import ShapeError


class ShapeOps(BuilderCore):
    def reshape(self, x: Variable, shape: Sequence[SizeLike]) -> Variable:
        """The same elements in another shape, in which one size may be -1."""
        return self._op(views.reshape, x, shape=shape)

    def transpose(self, x: Variable, axis: Sequence[int]) -> Variable:
        """Reorder the axes: axis `k` of the result is axis `axis[k]` of `x`."""
        return self._op(views.transpose, x, order=as_list(axis))

    def broadcast_to(
        self,
        x: Variable,
        out_shape: Sequence[SizeLike],
        broadcast_axes: Sequence[int] | None = None,
    ) -> Variable:
        """Expand `x`. `broadcast_axes` says where its axes go; by default they go last."""
        value, shape = self._tensor(x), as_shape(out_shape)
        if broadcast_axes is not None:
            axes = as_axes(broadcast_axes, len(shape))
            if len(axes) != value.rank or list(axes) != sorted(axes):
                raise ShapeError(f"broadcast_axes needs {value.rank} rising axes, not {list(axes)}")
            sizes = dict(zip(axes, value.shape))
            value = views.reshaped(
                value,
                tuple(sizes.get(k, 1) for k in range(min(axes, default=len(shape)), len(shape))),
            )
        return self._record(views.broadcast_to(value, shape=shape))

    def squeeze(self, x: Variable, axes: AxesLike = None) -> Variable:
        """Drop axes of size 1: those given, or all of them."""
        shape = self._tensor(x).shape
        ones = [axis for axis, size in enumerate(shape) if size == 1]
        dropped = ones if axes is None else as_axes(axes, len(shape)) or ones
        if not set(dropped) <= set(ones):
            raise ShapeError(
                f"only an axis of size 1 can be squeezed, not axes {list(dropped)} of {x.type}"
            )
        return self.reshape(x, picked(shape, other_axes(len(shape), dropped)))

    def expand_dims(self, x: Variable, axes: int | Sequence[int]) -> Variable:
        """Add axes of size 1, at these positions in the result."""
        sizes = list(self._tensor(x).shape)
        rank = len(sizes) + len(as_list(axes))
        for axis in sorted(as_axes(as_list(axes), rank)):
            sizes.insert(axis, 1)
        return self.reshape(x, sizes)

    def slice(
        self,
        x: Variable,
        axes: Sequence[int],
        starts: Sequence[SizeLike | None],
        ends: Sequence[SizeLike | None],
        strides: Sequence[int] | None = None,
    ) -> Variable:
        """Python's `start:end:stride` on each of `axes`."""
        value = self._tensor(x)
        for span in slicing.spans(value, axes, starts, ends, strides):
            value = span.taken_from(value)
        return self._record(value)

    def slice_assign(
        self,
        x: Variable,
        assign: Operand,
        axes: Sequence[int],
        starts: Sequence[SizeLike | None],
        ends: Sequence[SizeLike | None],
        strides: Sequence[int] | None = None,
    ) -> Variable:
        """`x` with `assign`, broadcast and converted, in place of what `slice` would take."""
        value = self._tensor(x)
        spans = slicing.spans(value, axes, starts, ends, strides)
        return self._record(slicing.assigned(value, self._operand(assign), spans))

    def subscript(self, x: Variable, key: Any) -> Variable:
        """`x[key]` as in torch, for integers, slices, None, `...` and variables of indices."""
        items = key if isinstance(key, tuple) else (key,)
        indices = [self._tensor(item) if isinstance(item, Variable) else item for item in items]
        return self._record(slicing.subscripted(self._tensor(x), indices))

    def split(
        self, x: Variable, num_or_sections: int | Sequence[SizeLike], axis: int = 0
    ) -> tuple[Variable, ...]:
        """Cut an axis into so many equal parts, or parts of these sizes; one may be -1."""
        return self._record_all(
            shaping.split.apply(self._tensor(x), sections=num_or_sections, axis=axis)
        )

    def concat(self, xs: Sequence[Variable], axis: int = 0) -> Variable:
        parts = self._tensors(xs)
        if not parts:
            raise ShapeError("concat needs at least one variable")
        return self._record(views.concat(*shaping.same_dtype(parts), axis=axis))

    def pad(
        self,
        x: Variable,
        paddings: Sequence[SizeLike] | Sequence[Sequence[SizeLike]],
        value: float = 0,
    ) -> Variable:
        """Pad with `value`, by a (before, after) pair for each axis, first axis first."""
        flat = [amount for pair in as_list(paddings) for amount in as_list(pair)]
        return self._op(shaping.pad, x, paddings=flat, value=value)

    def flip(self, x: Variable, axes: int | Sequence[int]) -> Variable:
        return self._op(views.flip, x, axes=axes)

    reverse = flip

    def repeat(self, x: Variable, repeats: SizeLike, axis: int = 0) -> Variable:
        """Each element `repeats` times in a row, as `numpy.repeat`."""
        return self._op(shaping.repeat, x, repeats=repeats, axis=axis)

    def gather(self, x: Variable, index: Variable, axis: int = 0) -> Variable:
        """`torch.gather` if `index` has the rank of `x`, and otherwise `numpy.take`."""
        is_aligned = self._tensor(index).rank == self._tensor(x).rank
        return self._op(shaping.gather if is_aligned else shaping.index_select, x, index, axis=axis)

    def gather_nd(self, x: Variable, index: Variable) -> Variable:
        """Pick slices of `x`. The last axis of `index` holds positions along its first axes."""
        value, places = self._tensor(x), self._tensor(index)
        depth = places.shape[-1] if places.rank else 0
        if not isinstance(depth, int) or not 1 <= depth <= value.rank:
            raise ShapeError(f"the last axis of {places.type} cannot index {value.type}")
        columns = [slicing.subscripted(places, [..., k]) for k in range(depth)]
        return self._record(lookup.take(value, *shaping.advanced_indices(value, columns)[0]))

    def scatter(
        self, x: Variable, index: Variable, updates: Operand, axis: int = 0, add: bool = False
    ) -> Variable:
        """`torch.scatter`, or with `add` its `scatter_add`. A vector `index` places slices."""
        value, places, new = self._tensor(x), self._tensor(index), self._operand(updates)
        axis = as_axis(axis, value.rank)
        if places.rank == 1 and value.rank > 1:
            shape = replaced(value.shape, axis, places.shape[0])
            if not new.weak and new.shape != shape:
                raise ShapeError(f"the updates need the shape {list(shape)}, not {list(new.shape)}")
            places = views.expanded(views.along(places, axis, value.rank), shape)
        return self._record(shaping.scatter(value, places, new, axis=axis, add=bool(add)))

    def scatter_assign(
        self, x: Variable, updates: Operand, index: Variable, axis: int = 0
    ) -> Variable:
        return self.scatter(x, index, updates, axis)

    def scatter_add(
        self, x: Variable, updates: Operand, index: Variable, axis: int = 0
    ) -> Variable:
        return self.scatter(x, index, updates, axis, add=True)

    def lookup_table(
        self, table: Variable, ids: Variable, padding_idx: int | None = None
    ) -> Variable:
        """The rows `ids` of `table`. The row `padding_idx` gets no gradient."""
        return self._op(shaping.lookup_table, table, ids, padding_idx=padding_idx)

    def embedding(self, ids: Variable, table: Variable, padding_idx: int | None = None) -> Variable:
        """`lookup_table`, with torch's order of arguments."""
        return self.lookup_table(table, ids, padding_idx)

    def one_hot(
        self,
        indices: Variable,
        depth: SizeLike,
        on_value: float = 1,
        off_value: float = 0,
        dtype: DTypeLike = "float32",
    ) -> Variable:
        """A new last axis of `depth` classes."""
        return self._op(
            shaping.one_hot,
            indices,
            depth=depth,
            on_value=on_value,
            off_value=off_value,
            dtype=dtype,
        )
