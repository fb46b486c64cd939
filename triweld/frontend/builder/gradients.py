"""Builder methods for backward passes: `grad`, and the ops for writing one out by hand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, overload

from triweld.frontend.builder.core import BuilderCore
from triweld.frontend.builder.variable import Variable
from triweld.graph import gradient_ops
from triweld.graph.autodiff import gradients
from triweld.graph.nodes import Op
from triweld.graph.ops import activations, statistics
from triweld.graph.types import as_list
from triweld.support.errors import TriweldError

Variables = Variable | Sequence[Variable]
Gradients = tuple[Variable, ...]


class GradientOps(BuilderCore):
    @overload
    def grad(self, y: Variables, wrt: Variable, upstream: Variables | None = None) -> Variable: ...
    @overload
    def grad(
        self, y: Variables, wrt: Sequence[Variable], upstream: Variables | None = None
    ) -> Gradients: ...
    def grad(
        self, y: Variables, wrt: Variables, upstream: Variables | None = None
    ) -> Variable | Gradients:
        """The gradients of `y` in reverse mode. `upstream` defaults to ones.

        They are variables like any other, so `grad` applies to them too. One that `y` does not
        depend on is zero.
        """
        outputs = self._tensors(y)
        seeds: list[Any] = [None] * len(outputs) if upstream is None else as_list(upstream)
        seeds = [None if seed is None else self._tensor(seed) for seed in seeds]
        if len(seeds) != len(outputs):
            raise TriweldError(
                f"{len(outputs)} output(s) need as many upstream gradients, not {len(seeds)}"
            )
        found = tuple(map(self._record, gradients(outputs, self._tensors(wrt), seeds)))
        return found if isinstance(wrt, Sequence) else found[0]

    def relu_grad(self, y: Variable, dout: Variable) -> Variable:
        """The gradient of `relu`, from its result `y`."""
        return self._op(activations.relu_grad, y, dout)

    def sigmoid_grad(self, y: Variable, dout: Variable) -> Variable:
        """The gradient of `sigmoid`, from its result `y`."""
        return self._op(activations.sigmoid_grad, y, dout)

    def tanh_grad(self, y: Variable, dout: Variable) -> Variable:
        """The gradient of `tanh`, from its result `y`."""
        return self._op(activations.tanh_grad, y, dout)

    def softmax_grad(self, y: Variable, dout: Variable, axis: int = -1) -> Variable:
        """The gradient of `softmax`, from its result `y`."""
        return self._op(statistics.softmax_grad, y, dout, axis=axis)

    def gelu_grad(self, x: Variable, dout: Variable, approximate: str = "none") -> Variable:
        """The gradient of `gelu`, from its operand `x`."""
        return self._op(activations.gelu_grad, x, dout, approximate=approximate)

    def silu_grad(self, x: Variable, dout: Variable) -> Variable:
        return self._op(activations.silu_grad, x, dout)

    def add_grad(self, x: Variable, y: Variable, dout: Variable) -> Gradients:
        return self._each(gradient_ops.add_grad, x, y, dout)

    def subtract_grad(self, x: Variable, y: Variable, dout: Variable) -> Gradients:
        return self._each(gradient_ops.subtract_grad, x, y, dout)

    def multiply_grad(self, x: Variable, y: Variable, dout: Variable) -> Gradients:
        return self._each(gradient_ops.multiply_grad, x, y, dout)

    def divide_grad(self, x: Variable, y: Variable, dout: Variable) -> Gradients:
        return self._each(gradient_ops.divide_grad, x, y, dout)

    def matmul_grad(
        self,
        x: Variable,
        y: Variable,
        dout: Variable,
        transpose_x: bool = False,
        transpose_y: bool = False,
        alpha: float = 1.0,
    ) -> Gradients:
        return self._each(
            gradient_ops.matmul_grad,
            x,
            y,
            dout,
            transpose_x=transpose_x,
            transpose_y=transpose_y,
            alpha=alpha,
        )

    def conv2d_grad(self, x: Variable, w: Variable, dout: Variable, **attrs: Any) -> Gradients:
        """The gradients of `x` and `w`. The keywords are those of `conv2d`."""
        return self._each(gradient_ops.conv2d_grad, x, w, dout, **attrs)

    def pool2d_grad(self, x: Variable, dout: Variable, **attrs: Any) -> Variable:
        """The gradient of `x`. The keywords are those of `pool2d`."""
        return self._op(gradient_ops.pool2d_grad, x, dout, **attrs)

    def layer_norm_grad(
        self, x: Variable, scale: Variable, bias: Variable, dout: Variable, epsilon: float = 1e-5
    ) -> Gradients:
        axis = -self._tensor(scale).rank
        return self._each(
            gradient_ops.layer_norm_grad, x, scale, bias, dout, axis=axis, epsilon=epsilon
        )

    def batch_norm_grad(
        self,
        x: Variable,
        scale: Variable,
        dout: Variable,
        epsilon: float = 1e-5,
        data_layout: str = "NCHW",
    ) -> Gradients:
        """The gradients of `x`, the scale and the bias in training."""
        return self._each(
            gradient_ops.batch_norm_grad,
            x,
            scale,
            dout,
            epsilon=epsilon,
            data_format=data_layout,
        )

    def _each(self, op: Op, *xs: Variable, **attrs: Any) -> Gradients:
        return self._record_all(op.apply(*self._tensors(xs), **attrs))
