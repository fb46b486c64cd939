"""A grouped program, ready to run at any sizes and on inputs of any strides.

A call picks a variant of the generated module by engine, by torch's flags, by the layout and
alignment of each input, and by each symbolic size's class: the power of two at or above it, and
whether it is a multiple of 16. A new variant is scheduled and generated anew, but shares the
binaries of equal kernels. It is grouped anew only under other flags, or if its sizes or layouts are
far from those that guided grouping.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from triweld.codegen_triton.host.module import Module
from triweld.compiler.engines import Cuda, Engine, cpu_engine
from triweld.compiler.hints import Hints
from triweld.compiler.layouts import Layout, Layouts, ranges_of
from triweld.compiler.variants import Variant
from triweld.fusion.schedule.specialisation import Specialisation
from triweld.fusion.targets.lookup import find_target
from triweld.fusion.targets.target import ALIGNMENT, Target
from triweld.graph.eager.evaluate import concrete
from triweld.graph.nodes import Value
from triweld.graph.passes.base import Remarks
from triweld.graph.program import Program
from triweld.runtime.cuda.gpu import Gpu, gpu_of
from triweld.runtime.interpreter.checking import is_checked
from triweld.runtime.loader import HostFunction
from triweld.support.compat.of_torch import matcher_of, numeric_settings, with_its_data
from triweld.support.errors import TriweldError
from triweld.support.flags import Flags

MOST_REMEMBERED_CALLS = 1024
MOST_VARIANTS = 128


class _Call(NamedTuple):
    """How to run one kind of call, and how to know another of its kind."""

    run: HostFunction
    sizes: Mapping[str, int]
    gpu: Gpu | None
    context: Hashable  # False if a tensor is misaligned, so that it serves no other call
    matches: Callable[..., bool]


class Executable:
    """`target` overrides the device's own. With `gpu_tiles` a CPU keeps a GPU's block sizes.

    `regroup` gives the program to run for a call, in place of `program`.
    """

    def __init__(
        self,
        program: Program,
        target: str | Target | None = None,
        gpu_tiles: bool = False,
        tuning_budget: float | None = None,
        uses_graphs: bool = False,
        remarks: Remarks | None = None,
        engine: str = "auto",
        gemm: str = "auto",
        regroup: Callable[[Hints], Program] | None = None,
    ) -> None:
        self.program, self.target, self.gpu_tiles = program, target, gpu_tiles
        self.tuning_budget, self.uses_graphs = tuning_budget, uses_graphs
        self.remarks, self.engine = remarks or {}, engine
        self.gemm, self._regroup = gemm, regroup
        self._variants: dict[Hashable, Callable[[], HostFunction]] = {}
        self._layouts = Layouts(program.inputs)
        self._calls: dict[Hashable, _Call] = {}
        self._last: _Call | None = None
        self._is_tensor = [not value.weak for value in program.inputs]

    def __call__(
        self, arguments: list[Any], sizes: Mapping[str, int], device: torch.device
    ) -> list[torch.Tensor]:
        """Run, and empty `arguments`."""
        call = self._last = self._look_up(arguments, sizes, device)
        if call.gpu is None or call.gpu.is_current():
            return call.run(arguments, call.sizes, device)
        with call.gpu.as_current():
            return call.run(arguments, call.sizes, device)

    def _look_up(
        self, arguments: list[Any], sizes: Mapping[str, int], device: torch.device
    ) -> _Call:
        """This is the only guard that the kernels have. Most calls are like the one before."""
        on_a_cpu = device.type == "cpu" and (is_checked(), torch.get_num_threads())
        # A CUDA graph holds the libraries' settings too, and each kind of call has its own graphs.
        context = device, numeric_settings(), on_a_cpu, *sizes.items()
        tensors, last = list(itertools.compress(arguments, self._is_tensor)), self._last
        if last and last.context == context and last.matches(*tensors):
            addresses = list(map(torch.Tensor.data_ptr, tensors))
            if math.gcd(*addresses) % ALIGNMENT == 0 and 0 not in addresses:
                return last
        key = context, *map(_facts_of, tensors)
        if (found := self._calls.get(key)) is None:
            if len(self._calls) >= MOST_REMEMBERED_CALLS:
                self._calls.clear()
            run, sizes = self._prepare(arguments, sizes, device)
            if any(x.numel() and not x.data_ptr() for x in tensors):
                run = functools.partial(_with_their_data, run)
            is_aligned = all(x.data_ptr() % ALIGNMENT == 0 for x in tensors)
            found = _Call(run, sizes, gpu_of(device), is_aligned and context, matcher_of(tensors))
            self._calls[key] = found
        return found

    def plan(
        self, strides: Sequence[Sequence[int]], sizes: Mapping[str, int], target: str | Target
    ) -> tuple[Module, dict[str, int]]:
        """The module that `target` would run for such a call, and the sizes it would be given."""
        layout, sizes = Layouts(self.program.inputs).of(strides, sizes)
        specialisation = Specialisation(find_target(target), ranges_of(sizes, layout), Flags.now())
        module = self._variant(layout, sizes, specialisation).planned()
        return dataclasses.replace(module, remarks=self.remarks), sizes

    def _prepare(
        self, arguments: list[Any], sizes: Mapping[str, int], device: torch.device
    ) -> tuple[HostFunction, dict[str, int]]:
        if device.type not in ("cpu", "cuda"):
            hint = "tw.explain plans a program from meta tensors" if device.type == "meta" else None
            raise TriweldError(f"Triweld runs on cuda and cpu tensors, not on {device}", hint=hint)
        pairs = list(zip(self.program.inputs, arguments, strict=True))
        tensors = {value: x for value, x in pairs if not value.weak}
        for value, x in tensors.items():
            _check_argument(value, x, sizes, device)
        strides = [() if value.weak else x.stride() for value, x in pairs]
        misaligned = frozenset(value for value, x in tensors.items() if x.data_ptr() % ALIGNMENT)
        layout, sizes = self._layouts.of(strides, sizes, misaligned)
        engine = engine_for(device, self.engine, self.gpu_tiles, self.uses_graphs)
        ranges, flags = ranges_of(sizes, layout), Flags.now()
        key = engine, layout, frozenset(ranges.items()), flags
        if (found := self._variants.pop(key, None)) is None:
            target = find_target(self.target or engine.target)
            specialisation = engine.adapted(Specialisation(target, ranges, flags))
            found = engine.prepare(self._variant(layout, sizes, specialisation), sizes)
        self._variants[key] = found  # the one that was wanted last comes last
        if len(self._variants) > MOST_VARIANTS:
            self._variants.pop(next(iter(self._variants)), None)
            self._calls.clear()  # some of them hold it
        return found(), sizes

    def _variant(
        self, layout: Layout, sizes: Mapping[str, int], specialisation: Specialisation
    ) -> Variant:
        layouts, misaligned, _ = layout
        program = self.program
        if self._regroup is not None:
            strides: dict[Value, Any] = dict(zip(program.inputs, concrete(layouts, sizes)))
            own = {name: sizes[name] for name in program.symbols}
            program = self._regroup(Hints(own, strides, specialisation.flags))
        return Variant(program, layouts, specialisation, misaligned, self.tuning_budget, self.gemm)


def engine_for(device: torch.device, wish: str, gpu_tiles: bool, uses_graphs: bool) -> Engine:
    if (gpu := gpu_of(device)) is None:
        return cpu_engine(wish, gpu_tiles)
    if wish == "interpreter":
        raise TriweldError(f"the interpreter runs CPU tensors, and these are on {device}")
    return Cuda(gpu, uses_graphs)


def _facts_of(x: Any) -> Hashable:
    if not isinstance(x, torch.Tensor):
        return None
    address = x.data_ptr()
    return x.dtype, x.shape, x.stride(), x.device, address % ALIGNMENT == 0, address == 0


def _with_their_data(run: HostFunction, arguments: list[Any], *where: Any) -> list[torch.Tensor]:
    """Autograd can hand out zeros that have no storage. Any other such tensor has been freed."""
    arguments[:] = map(with_its_data, arguments)
    if any(torch.is_tensor(x) and x.numel() and not x.data_ptr() for x in arguments):
        raise TriweldError("a kernel's input has no memory: its storage was resized to nothing")
    return run(arguments, *where)


def _check_argument(value: Value, x: Any, sizes: Mapping[str, int], device: torch.device) -> None:
    """A kernel is given bare addresses, so it would read any other tensor as this one."""
    expected = value.dtype, concrete(value.shape, sizes), device
    given = (x.dtype, tuple(x.shape), x.device) if isinstance(x, torch.Tensor) else (type(x),)
    if given != expected:
        was, now = (", ".join(map(str, facts)) for facts in (expected, given))
        raise TriweldError(f"a kernel's input was compiled as {was}, and is given as {now}")
