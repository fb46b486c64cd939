"""Running a plan's setup once, and again only for other values of its inputs."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from triweld.runtime.plan import Plan, Rename
from triweld.runtime.streams import Kept, is_only_recorded
from triweld.support.compat.of_eager import numeric_settings, version_of

Work = dict[Hashable, Kept]  # the results of setups, for one value of each of their inputs
_IS_A_MODULES = "triweld_is_a_modules"


class Setup:
    """A plan's work on its constant inputs."""

    def __init__(self, plan: Plan, loaded: Callable[[], Callable[..., Any]]) -> None:
        setup = plan.setup
        assert setup is not None
        self._key, self._positions, self._loaded = setup.key, plan.constant_inputs, loaded
        read, read_by_each_call = _read_by(setup), _read_by(plan)
        self._read = [k for k, name in zip(self._positions, setup.inputs) if name in read]
        # While it has results for these inputs, a call need not check them.
        self.own_inputs = {k for k in self._positions if plan.inputs[k] not in read_by_each_call}
        self._sizes = list(setup.sizes)
        code = setup.key, *(x.digest for x in setup.kernels), *setup.functions
        self._by_weights = _OF_EQUAL_SETUPS.setdefault(code, _WorkByWeights())

    def results(
        self,
        arguments: list[Any],
        sizes: Mapping[str, int],
        device: torch.device,
        work: Work | None = None,
        may_run: bool = True,
    ) -> list[torch.Tensor]:
        """The setup's results, or an empty list if it would have to run and may not.

        `work` is the caller's for these constants. Without it they are frozen weights.
        """
        if work is None:
            work = self._by_weights.find([*map(arguments.__getitem__, self._read)], device)
        key = self._key, device, numeric_settings(), *map(sizes.__getitem__, self._sizes)
        constants = map(arguments.__getitem__, self._positions)
        if (kept := work.get(key)) is None:
            if not may_run:
                return []
            kept = Kept(self._loaded()([*constants], sizes, device), device)
            if not is_only_recorded(device):
                work[key] = kept
        return kept.on_the_current_stream(constants)


def _read_by(plan: Plan) -> set[str]:
    """The buffers that a plan's steps use, or that it returns."""
    read = {x for launch in plan.launches for x in launch.tensors}
    read |= {x.buffer for launch in plan.launches for x in launch.descriptors}
    read |= {x for call in plan.torch_calls for x in call.operands}
    return read | {*plan.outputs, *(x.earlier for x in plan.steps if isinstance(x, Rename))}


def share_with_a_module(x: torch.Tensor) -> torch.Tensor:
    """Note that a module's optimizer can reach the memory of `x`, and give `x` back."""
    vars(x.untyped_storage())[_IS_A_MODULES] = True
    return x


def may_be_trained(x: object) -> bool:
    """Whether an optimizer may write it. A fused one leaves its version as it was."""
    return isinstance(x, torch.Tensor) and (
        x.requires_grad or _IS_A_MODULES in vars(x.untyped_storage())
    )


def work_on(given: Sequence[Any], frozen_unasked: Sequence[int]) -> Work | None:
    """The `work` for a call. It starts afresh while weights that no user froze may be trained."""
    return {} if any(may_be_trained(given[k]) for k in frozen_unasked) else None


class _WorkByWeights:
    """The work on each set of weights. It holds none of them, and goes when one of them does."""

    def __init__(self) -> None:
        self._watches: dict[tuple[int, ...], _Watch] = {}

    def find(self, weights: Sequence[torch.Tensor], device: torch.device) -> Work:
        """It is empty if they are new, or if torch has counted a write to one."""
        watch = self._watches.get(key := tuple(map(id, weights)))
        if watch is None or watch.state != watch.state_of(weights):
            forget = _forgetting(weakref.ref(self), key)
            recorded = watch.recorded if watch else {}
            watch = self._watches[key] = _Watch(weights, forget, recorded)
        if is_only_recorded(device):
            watch.recorded[id(watch.work)] = watch.work
        return watch.work


class _Watch:
    """Some weights as they were for `work`. A user's CUDA graph may still read what is `recorded`.

    `forget` is called when a weight or its storage is freed, before another can get its address.
    """

    def __init__(
        self,
        weights: Sequence[torch.Tensor],
        forget: Callable[[Any], None],
        recorded: dict[int, Work],
    ) -> None:
        owners = (*weights, *(x.untyped_storage() for x in weights))
        self._references = [weakref.ref(x, forget) for x in owners]
        self._has_a_version = [not x.is_inference() for x in weights]
        self.state, self.recorded = self.state_of(weights), recorded
        self.work: Work = {}

    def state_of(self, weights: Sequence[torch.Tensor]) -> list[int]:
        counted = itertools.compress(weights, self._has_a_version)
        return [*map(torch.Tensor.data_ptr, weights), *map(version_of, counted)]


def _forgetting(owner: weakref.ref[_WorkByWeights], key: tuple[int, ...]) -> Callable[[Any], None]:
    def forget(_: Any) -> None:
        if (table := owner()) is not None:
            table._watches.pop(key, None)

    return forget


# Plans for other sizes, also of other graphs, mostly do the same with the weights.
_OF_EQUAL_SETUPS: weakref.WeakValueDictionary[Hashable, _WorkByWeights] = (
    weakref.WeakValueDictionary()
)
