"""An exported graph, traced again with no writes and with torch's own gradient for each op.

Decomposing forgets all that autograd knows, so this leaves `markers` where it matters.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from triweld.frontend.aten.decompositions import decompositions
from triweld.frontend.aten.interpolation import UPSAMPLINGS
from triweld.frontend.aten.recurrent import KINDS, recurrent_layers
from triweld.frontend.aten.rewrites import rounding_once
from triweld.frontend.aten.table import aten
from triweld.frontend.bridge import markers
from triweld.frontend.bridge.derivatives import (
    STATISTICS,
    has_its_gradient,
    root_of,
    with_torchs_gradient,
)
from triweld.frontend.bridge.exporting import TRACKED, refusal
from triweld.frontend.bridge.markers import is_float
from triweld.frontend.fx.queries import (
    by_parameter,
    example,
    name_of,
    origin_of,
    tensors_in,
    written_parameters,
)
from triweld.frontend.sdpa.decomposition import decomposed_sdpa
from triweld.support.compat.of_torch import HigherOrderOperator, OpOverload, tree_leaves, tree_map
from triweld.support.compat.of_tracing import functionalized
from triweld.support.errors import TriweldError, first_line

OWN_PRECISION = "triweld_own_precision"  # in a node's meta["custom"]: it is in an autocast block
_MODE_FLAGS = ("train", "training", "use_input_stats")
_DETACHING = (aten.detach.default, aten.detach_.default)
_REPLACED: dict[Any, Callable[..., Any]] = {
    aten.view.default: aten.reshape.default,  # decomposing may change the strides that it needs
    aten.requires_grad_.default: lambda x, *wanted: x,
    aten.scaled_dot_product_attention.default: decomposed_sdpa,
    **UPSAMPLINGS,
    **{getattr(aten, x).input: functools.partial(recurrent_layers, x) for x in KINDS.values()},
}
# torch's decomposition has `abs` in it, whose derivative at 0 would spoil the higher ones.
_SMOOTH = {aten.log_sigmoid_backward.default: rounding_once(lambda dy, x, _: dy * (-x).sigmoid())}


class Retraced(NamedTuple):
    """A graph from the exported one's tensors to its outputs, and then to each of those tensors as
    it is left. It holds only where sympy's `conditions` do."""

    graph: torch.fx.Graph
    conditions: list[Any]


def retraced(module: GraphModule, switches: bool) -> Retraced:
    """Trace it again. With `switches`, an op in training mode is traced in both modes."""
    for node in module.graph.nodes:
        if name_of(node) == "_unwrap_for_grad":
            raise refusal("a derivative of torch.func", node, "a program has no autograd in it")
    examples = [example(x) for x in module.graph.find_nodes(op="placeholder")]

    def run(*tensors: Tensor) -> list[Any]:
        given = iter(tensors)
        arguments = [next(given) if isinstance(x, Tensor) else x for x in examples]
        outputs = _Retracer(module, _State(switches)).run(*arguments)
        return [*outputs, *tensors]

    fakes = [x for x in examples if isinstance(x, Tensor)]
    return Retraced(*functionalized(run, fakes, decompositions() | _SMOOTH))


class _State:
    """What the blocks of one graph share."""

    def __init__(self, switches: bool) -> None:
        self.switches = switches
        # A detached tensor has its base's data and a history of its own. Here it is a copy, and
        # each pair that is listed under a base has to be made equal again when that is written.
        self._pairs: defaultdict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def detached(self, x: Tensor) -> Tensor:
        copy = markers.stop_gradient(x)
        self._pairs[id(root_of(x))].append((x, copy))
        self._pairs[id(copy)].append((copy, x))
        return copy

    def share_write(self, written: Tensor) -> None:
        waiting, seen = [root_of(written)], {id(root_of(written))}
        while waiting:
            for new, old in self._pairs[id(waiting.pop())]:
                if id(root := root_of(old)) not in seen:
                    old.copy_(markers.with_history_of(old, new))
                    seen.add(id(root))
                    waiting.append(root)


class _Retracer(Interpreter):
    def __init__(
        self, module: GraphModule, state: _State, tracks: bool = True, is_in_autocast: bool = False
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._state, self._tracks, self._is_in_autocast = state, tracks, is_in_autocast

    def run_node(self, n: Node) -> Any:
        self._node = n
        try:
            return super().run_node(n)
        except TriweldError:
            raise
        except Exception as error:
            raise refusal(name_of(n), n, first_line(error)) from error

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(target, HigherOrderOperator):
            return self._block(*args)
        if not isinstance(target, OpOverload) or target.namespace == "triweld":
            return target(*args, **kwargs)
        if target in _DETACHING:
            return self._state.detached(args[0]) if is_float(args[0]) else args[0]
        written = _written_by(target, args, kwargs)
        with torch.fx.traceback.annotate({OWN_PRECISION: self._is_in_autocast}):
            if self._node.meta.get(TRACKED, self._tracks):
                result = self._tracked(target, args, kwargs, written)
            else:
                result = self._untracked(target, args, kwargs, written)
            for x in (*written, *_statistics_updated_by(target, args, kwargs)):
                self._state.share_write(x)
        return result

    def _block(self, *args: Any) -> Any:
        """Run the body of a `with` block that sets the gradient mode or autocast."""
        name, state = name_of(self._node), self._state
        if name == "wrap_with_set_grad_enabled":
            tracks, body, *operands = args
            return _Retracer(body, state, tracks, self._is_in_autocast).run(*operands)
        if name == "wrap_with_autocast":
            device, dtype, is_enabled, _, body, *operands = args
            with torch.autocast(device, dtype, is_enabled, cache_enabled=False):
                return _Retracer(body, state, self._tracks, True).run(*operands)
        if name == "with_effects":
            raise refusal(str(args[1]), self._node, "it has an effect")
        raise refusal(name, self._node, "a program has no control flow, and no code in Python")

    def _tracked(self, op: OpOverload, args: Any, kwargs: Any, written: Sequence[Tensor]) -> Any:
        function = _replacement_of(op)
        inference = _in_inference_mode(op, args, kwargs) if self._state.switches else None
        is_in_place = len(written) == 1 and written[0] is args[0]
        if inference is None and (has_its_gradient(op, args) or (written and not is_in_place)):
            return function(*args, **kwargs)

        def pure(*args: Any, **kwargs: Any) -> Any:
            return function(*([args[0].clone(), *args[1:]] if is_in_place else args), **kwargs)

        def run(args: Any, kwargs: Any) -> Any:
            if has_its_gradient(op, args):
                return pure(*args, **kwargs)
            return with_torchs_gradient(op, pure, args, kwargs, origin_of(self._node).line)

        # This one comes first, since the other may update what it reads.
        other = None if inference is None else run(*inference)
        result = run(args, kwargs)
        if inference is not None:
            result = tree_map(_by_mode, result, other)
        return args[0].copy_(result) if is_in_place else result

    def _untracked(self, op: OpOverload, args: Any, kwargs: Any, written: Sequence[Tensor]) -> Any:
        """Run an op that autograd does not see. Its results are leaves; writes keep a history."""
        histories = [x.clone() for x in written]
        inference = _in_inference_mode(op, args, kwargs) if self._state.switches else None
        function, given = _replacement_of(op), tree_leaves((args, kwargs))
        other = inference and function(inference[0][0].clone(), *inference[0][1:], **inference[1])
        result = function(*args, **kwargs)
        if inference is not None:
            switched = tree_map(_by_mode, result, other)
            result = result.copy_(switched) if written else switched
        for x, history in zip(written, histories):
            x.copy_(markers.with_history_of(history, x))

        def cut(y: Any) -> Any:
            if not is_float(y) or any(y is x for x in given):
                return y
            return self._state.detached(y)

        return tree_map(cut, result)


def _replacement_of(op: OpOverload) -> Callable[..., Any]:
    is_chunked = op.name() == "torch_nn::_linear_cross_entropy_batch_chunked"  # defined when used
    return _whole_cross_entropy if is_chunked else _REPLACED.get(op, op)


def _whole_cross_entropy(x: Tensor, w: Tensor, labels: Tensor, *rest: Any) -> Sequence[Tensor]:
    """The loss in one piece. In chunks it has only the gradients that its example needed."""
    bias, weight, reduction, ignored = rest[:4]
    loss = F.cross_entropy(F.linear(x, w, bias), labels, weight, None, ignored, None, reduction)
    return loss, *(x.new_zeros(0) for _ in range(3))


def _by_mode(training: Any, inference: Any) -> Any:
    is_alike = isinstance(training, Tensor) and training.shape == inference.shape
    return markers.by_mode(training, inference) if is_alike else training


def _written_by(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors whose values it changes."""
    if torch.Tag.inplace_view in op.tags or op in _REPLACED:
        return []
    return tensors_in(list(map(by_parameter(op, args, kwargs).get, written_parameters(op))))


def _statistics_updated_by(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> list[Tensor]:
    """What a norm in training mode writes, which its schema does not say."""
    given = by_parameter(op, args, kwargs)
    is_training = any(given.get(name) is True for name in _MODE_FLAGS)
    return [x for name in STATISTICS if is_training and is_float(x := given.get(name))]


def _in_inference_mode(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]] | None:
    """The arguments that a module in `eval()` mode would give it, if they are others."""
    given = by_parameter(op, args, kwargs)
    has_no_statistics = given.get("running_mean", ...) is None
    has_no_dropout = 0 in (given.get("dropout"), given.get("p"))
    changes: dict[str, Any] = {name: False for name in _MODE_FLAGS if given.get(name) is True}
    changes |= {"dropout_p": 0.0} if given.get("dropout_p") else {}
    if not changes or has_no_statistics or has_no_dropout:
        return None
    values = list((given | changes).values())
    return values[: len(args)], dict(zip(kwargs, values[len(args) :]))
