"""Builder methods for the layers of a network."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from triweld.frontend.builder.sources import SourceOps
from triweld.frontend.builder.variable import Variable
from triweld.graph.nodes import Literal, Value
from triweld.graph.ops import (
    attention,
    conv2d,
    grouped_matmul,
    losses,
    matmul,
    norms,
    pooling,
    statistics,
)

Pair: TypeAlias = int | Sequence[int]


class LayerOps(SourceOps):
    def matmul(
        self,
        x: Variable,
        y: Variable,
        transpose_x: bool = False,
        transpose_y: bool = False,
        alpha: float = 1.0,
        dtype: Any = None,
    ) -> Variable:
        """`alpha * x @ y` as in torch; a transpose swaps the operand's last two axes first.

        The sum is rounded once to `dtype`, such as a wider float for fp8, or int32 for int8.
        """
        operands = self._tensor(x), self._tensor(y)
        return self._record(
            matmul.general_matmul(*operands, transpose_x, transpose_y, alpha, dtype)
        )

    def grouped_matmul(self, x: Variable, y: Variable, ends: Variable) -> Variable:
        """`x @ y` in groups, as `torch._grouped_mm`. `ends` has where each group stops.

        With `y` of `[G, K, N]`, each group of the rows of `x` has its own matrix. With `x` of
        `[G, M, K]`, so has each group of the columns of `y`. What is beyond the last group is zero.
        With two matrices, the groups are parts of `K`, and the result is `[G, M, N]`.
        """
        operands = self._tensor(x), self._tensor(y), self._tensor(ends)
        return self._record(grouped_matmul.general_grouped_matmul(*operands))

    def softmax(self, x: Variable, axis: int = -1) -> Variable:
        return self._along(statistics.softmax, x, axis)

    def log_softmax(self, x: Variable, axis: int = -1) -> Variable:
        return self._along(statistics.log_softmax, x, axis)

    def cross_entropy(
        self,
        logits: Variable,
        labels: Variable,
        reduction: str = "mean",
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
    ) -> Variable:
        """As torch's, but with the classes on the last axis. `reduction` may be "sum" or "none"."""
        return self._op(
            losses.cross_entropy,
            logits,
            labels,
            reduction=reduction,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
        )

    def attention(
        self,
        query: Variable,
        key: Variable,
        value: Variable,
        mask: Variable | None = None,
        dropout: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
    ) -> Variable:
        """As `scaled_dot_product_attention`, on `[..., heads, tokens, depth]`.

        A bool `mask` is true where a key is seen, and a float one is added. With four axes, keys
        and values may have fewer heads.
        """
        q, k, v = self._tensors([query, key, value])
        given = None if mask is None else self._tensor(mask)
        weights = self._record(attention.attention_weights(q, k, given, bool(is_causal), scale))
        weights = self.dropout(weights, dropout) if dropout else weights
        return self._record(attention.weighted_sum(weights.value, attention.with_heads_of(q, v)))

    def layer_norm(
        self,
        x: Variable,
        scale: Variable | None = None,
        bias: Variable | None = None,
        epsilon: float = 1e-5,
        axis: int | None = None,
    ) -> Variable:
        """Normalise from `axis` on; by default, over the axes of `scale`, or the last one."""
        axis = self._first_normalised(axis, scale, bias)
        affine = self._optional(scale, 1), self._optional(bias, 0)
        return self._record(norms.layer_norm(self._tensor(x), *affine, axis=axis, epsilon=epsilon))

    def rms_norm(
        self,
        x: Variable,
        scale: Variable | None = None,
        epsilon: float = 1e-6,
        axis: int | None = None,
    ) -> Variable:
        axis = self._first_normalised(axis, scale)
        return self._record(
            norms.rms_norm(self._tensor(x), self._optional(scale, 1), axis=axis, epsilon=epsilon)
        )

    def batch_norm(
        self,
        x: Variable,
        scale: Variable,
        bias: Variable,
        mean: Variable,
        variance: Variable,
        epsilon: float = 1e-5,
        momentum: float = 0.9,
        data_layout: str = "NCHW",
        is_test: bool = False,
    ) -> tuple[Variable, ...]:
        """Batch normalisation: `(y,)` if `is_test`, and otherwise `(y, new mean, new variance)`.

        `momentum` is the share of the running statistics that is kept.
        """
        operands = self._tensors([x, scale, bias, mean, variance])
        return self._record_all(
            norms.batch_norm.apply(
                *operands,
                epsilon=epsilon,
                momentum=momentum,
                data_format=data_layout,
                is_test=bool(is_test),
            )
        )

    batchnorm = batch_norm

    def conv2d(
        self,
        x: Variable,
        w: Variable,
        strides: Pair = 1,
        paddings: Pair = 0,
        dilations: Pair = 1,
        groups: int = 1,
        data_format: str = "NCHW",
    ) -> Variable:
        """A 2-d convolution. `w` is (out, in / groups, height, width) in either format."""
        return self._op(
            conv2d.conv2d,
            x,
            w,
            strides=strides,
            paddings=paddings,
            dilations=dilations,
            groups=groups,
            data_format=data_format,
        )

    def pool2d(
        self,
        x: Variable,
        pooling_type: str,
        kernel_size: Pair | None = None,
        strides: Pair | None = None,
        paddings: Pair = 0,
        ceil_mode: bool = False,
        exclusive: bool = True,
        data_format: str = "NCHW",
        global_pooling: bool = False,
    ) -> Variable:
        """A "max" or "avg" pool. Strides default to the window; `exclusive` counts no padding.

        With `global_pooling` the window is the whole plane.
        """
        if global_pooling:
            return self._record(pooling.global_pool2d(self._tensor(x), pooling_type, data_format))
        return self._op(
            pooling.pool2d,
            x,
            pooling_type=pooling_type,
            kernel_size=kernel_size,
            strides=strides,
            paddings=paddings,
            ceil_mode=bool(ceil_mode),
            exclusive=bool(exclusive),
            data_format=data_format,
        )

    def _optional(self, x: Variable | None, neutral: int) -> Value:
        return Literal(neutral) if x is None else self._tensor(x)

    def _first_normalised(self, axis: int | None, *affine: Variable | None) -> int:
        ranks = [self._tensor(factor).rank for factor in affine if factor is not None]
        return -max([*ranks, 1]) if axis is None else axis
