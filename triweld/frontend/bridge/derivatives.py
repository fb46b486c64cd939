"""torch's own derivative of an op, traced beside it.

The derivative of a decomposition is not the op's: it differs at kinks and ties, and meets
`0 * inf` in a branch that is not taken.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from triweld.frontend.bridge import markers
from triweld.frontend.bridge.markers import is_float
from triweld.frontend.fx.queries import by_parameter, is_complex
from triweld.support.compat.of_eager import base_of
from triweld.support.compat.of_torch import OpOverload, schema_of, tree_leaves, tree_map
from triweld.support.compat.of_tracing import is_under_vmap

# Triweld's rules for these are torch's, and in the forms that its passes look for.
_SAME_GRADIENT = frozenset(
    """
    add addmm baddbmm bmm cat clone conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d convolution copy cos cumprod div dropout einsum exp feature_dropout gelu gru
    index_put linalg_vander linear log_softmax logcumsumexp lstm masked_fill matmul mean mm mul neg
    prod rnn_relu rnn_tanh rsub scaled_dot_product_attention sigmoid silu sin softmax stack sub sum
    tanh vander where
    """.split()
)
# Ops whose second derivative is traced too. Differentiating the decomposed backward would be wrong
# at kinks or in saturation for the first line, and would meet an op with no rule for the rest.
_TRACED_TWICE = re.compile(
    r"(binary_cross_entropy|[cs]?elu|huber_loss|prelu|softplus)_?"
    r"|bilinear|cholesky.*|digamma|grid_sampler.*|lgamma|linalg_(?!.*norm).*|matrix_exp"
    r"|max_pool.*|ormqr"
)
STATISTICS = ("running_mean", "running_var")


def _reflected(
    a: Tensor, tau: Tensor, other: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    """`ormqr`, with the product of the reflectors as `I - V T Vᴴ`."""
    v = a[..., : tau.shape[-1]]
    v = v.tril(-1) + _identity_like(v)
    overlaps = tau[..., None] * (v.mH @ v)
    t = torch.linalg.solve_triangular(overlaps, tau.diag_embed(), upper=True, unitriangular=True)
    t = t.mH if transpose else t
    return other - (v @ (t @ (v.mH @ other)) if left else other @ v @ t @ v.mH)


def _identity_like(x: Tensor) -> Tensor:
    return torch.eye(x.shape[-2], x.shape[-1], dtype=x.dtype, device=x.device)


# What is differentiated in place of an op. torch's derivatives of these two invert each reflector,
# which loses every digit unless it is nearly orthogonal.
_STABLE: dict[str, Callable[..., Tensor]] = {
    "linalg_householder_product": lambda a, tau: _reflected(a, tau, _identity_like(a)),
    "ormqr": _reflected,
}


def root_of(x: Tensor) -> Tensor:
    """The tensor that `x` is a view of, or else `x`."""
    return x if base_of(x) is None else base_of(x)


def has_its_gradient(op: OpOverload, operands: Any) -> bool:
    """Whether differentiating its lowering gives what torch would. That holds for any view."""
    aliases = [x.alias_info for x in schema_of(op).returns if x.alias_info]
    is_a_view = any(not x.is_write for x in aliases) or torch.Tag.inplace_view in op.tags
    name = op.overloadpacket.__name__.removesuffix("_")
    return is_a_view or (
        op.namespace == "aten" and name in _SAME_GRADIENT and not is_complex(operands)
    )


def with_torchs_gradient(
    op: OpOverload,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    line: object,
) -> Any:
    """The results of `function`, which stands for `op`, each with the backward that autograd has.

    Where that fails, the last operands are given up one by one: it is mostly they that have no
    derivative, as the weights of a loss do. A gradient for one of those is then an error.
    """
    name = op.overloadpacket.__name__
    operands = [x for key, x in by_parameter(op, args, kwargs).items() if key not in STATISTICS]
    floats = list({id(x): x for x in tree_leaves(operands) if is_float(x)}.values())
    if is_under_vmap():  # where autograd cannot be called
        reason = markers.failure_of(name, line, RuntimeError("it is under vmap"))
        args, kwargs = tree_map(
            lambda x: markers.undifferentiable(x, reason) if is_float(x) else x, (args, kwargs)
        )
        return function(*args, **kwargs)
    reason = ""
    for count in range(len(floats), 0, -1):
        try:
            return _differentiated(name, function, args, kwargs, floats, count, reason)
        except Exception as error:
            reason = markers.failure_of(name, line, error)

    def refusing(y: Any) -> Any:
        return markers.refusing([y], floats, reason)[0] if floats and is_float(y) else y

    return tree_map(refusing, function(*args, **kwargs))


def _differentiated(
    name: str,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    floats: Sequence[Tensor],
    count: int,
    reason: str,
) -> Any:
    """By the first `count` of the operands that are `floats`."""
    leaves = {id(x): x.detach().requires_grad_() for x in floats[:count]}
    tracked_args, tracked_kwargs = tree_map(lambda x: leaves.get(id(x), x), (args, kwargs))
    with torch.enable_grad():
        results = function(*tracked_args, **tracked_kwargs)
        ends = _STABLE[name](*tracked_args, **tracked_kwargs) if name in _STABLE else results
    bases = (root_of(y) for y in tree_leaves(results) if is_float(y))
    if {id(y) for y in bases} & {id(x) for x in leaves.values()}:  # a view that has not said so
        return function(*args, **kwargs)
    barred = [markers.undifferentiable(x, reason) for x in floats[count:]]

    def backward(y: Tensor, given: list[Tensor]) -> list[Tensor | None]:
        found = _gradients(y, list(leaves.values()), given)
        # The backward of a scatter's or a segment's product masks zeros, so it has no derivative.
        if _TRACED_TWICE.fullmatch(name) or any(x == "prod" for x in args if isinstance(x, str)):
            found = [
                None if dx is None else with_its_backward(dx, y, x, given[0])
                for dx, x in zip(found, leaves.values())
            ]
        return [*found, *map(torch.zeros_like, barred)]

    def with_its_backward(dx: Tensor, y: Tensor, x: Tensor, dy: Tensor) -> Tensor:
        def second(given: list[Tensor]) -> list[Tensor | None]:
            seed = dy.detach().requires_grad_()
            (recorded,) = torch.autograd.grad(y, x, seed, create_graph=True)
            return _gradients(recorded, [seed, *leaves.values()], given)

        label, sources = f"{name}_backward", [dy, *floats[:count]]
        try:
            return markers.with_backward(label, [dx], sources, second)[0]
        except Exception as error:  # the first derivative is still good
            return markers.refusing([dx], sources, markers.failure_of(label, None, error))[0]

    def marked(y: Any, end: Any) -> Any:
        """Each result has its own backward, so that one that is unused adds nothing."""
        if not is_float(y):
            return y.detach() if isinstance(y, Tensor) and y.requires_grad else y
        if not y.requires_grad:
            return markers.stop_gradient(y)
        sources = [*floats[:count], *barred]
        return markers.with_backward(name, [y], sources, functools.partial(backward, end))[0]

    return tree_map(marked, results, ends)


def _gradients(y: Tensor, leaves: list[Tensor], given: list[Tensor]) -> list[Tensor | None]:
    return list(torch.autograd.grad(y, leaves, given, retain_graph=True, allow_unused=True))
