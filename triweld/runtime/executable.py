"""A grouped program, ready to run at any sizes and on inputs of any strides.

Passes never run again. A call picks a variant of the generated module by device, by the layout of
each input and by each symbolic size's class: the power of two at or above it, and whether it is a
multiple of 16. There are few of those, and kernels that two variants share are compiled once.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from triweld.codegen_triton.host import Launch, Module, generate_module
from triweld.fusion.layout import strides_of
from triweld.fusion.schedule import Setting
from triweld.fusion.target import Target, target_of
from triweld.fusion.tiles import power_of_two_above
from triweld.graph import sizes as algebra
from triweld.graph.errors import TriweldError
from triweld.graph.evaluate import concrete, run_node
from triweld.graph.indexing import Shape
from triweld.graph.nodes import Node
from triweld.graph.ops.calls import display_name
from triweld.graph.ops.creation import constant
from triweld.graph.ops.memory import alias, with_strides
from triweld.graph.program import Program
from triweld.runtime.interpreter import InterpretedKernel
from triweld.runtime.loader import execute, load_kernel

HostFunction = Callable[[list[Any], Mapping[str, int], torch.device], list[torch.Tensor]]
MOST_REMEMBERED_CALLS = 1024
SMALLEST_SIZE_CLASS = 16


class Executable:
    """`target` overrides the device's own. With `gpu_tiles` the interpreter keeps its tiles."""

    def __init__(
        self, program: Program, target: Target | None = None, gpu_tiles: bool = False
    ) -> None:
        self.program, self.target, self.gpu_tiles = program, target, gpu_tiles
        self._variants: dict[Any, HostFunction] = {}
        self._calls: dict[Any, tuple[HostFunction, dict[str, int]]] = {}

    def __call__(
        self, arguments: list[Any], sizes: Mapping[str, int], device: torch.device
    ) -> list[torch.Tensor]:
        """Run, and empty `arguments`. Their shapes and dtypes are the caller's to check."""
        strides = tuple(x.stride() if isinstance(x, torch.Tensor) else () for x in arguments)
        key = device, strides, tuple(sizes.items()), allows_tf32()
        if (found := self._calls.get(key)) is None:
            if len(self._calls) >= MOST_REMEMBERED_CALLS:
                self._calls.clear()
            found = self._calls[key] = self._variant(strides, sizes, device)
        if device.type != "cuda":
            return found[0](arguments, found[1], device)
        with torch.cuda.device(device):
            return found[0](arguments, found[1], device)

    def plan(
        self, strides: Sequence[Sequence[int]], sizes: Mapping[str, int], target: Target
    ) -> tuple[Module, dict[str, int]]:
        """The module that a GPU would run for such a call, and the sizes that it would be given."""
        layouts, sizes = self._layouts(strides, sizes)
        setting = Setting(target, _size_classes(sizes), allows_tf32())
        return generate_module(self.program, layouts, setting), sizes

    def _variant(
        self, strides: Sequence[Sequence[int]], sizes: Mapping[str, int], device: torch.device
    ) -> tuple[HostFunction, dict[str, int]]:
        if device.type not in ("cpu", "cuda"):
            hint = "tw.explain plans a program from meta tensors" if device.type == "meta" else None
            raise TriweldError(f"Triweld runs on cuda and cpu tensors, not on {device}", hint=hint)
        layouts, sizes = self._layouts(strides, sizes)
        classes = _size_classes(sizes)
        key = device, layouts, frozenset(classes.items()), allows_tf32()
        if key not in self._variants:
            is_interpreted = device.type == "cpu"
            large_tiles = is_interpreted and not self.gpu_tiles
            setting = Setting(self.target or target_of(device), classes, allows_tf32(), large_tiles)
            module = generate_module(self.program, layouts, setting)
            self._variants[key] = _load(module, is_interpreted)
        return self._variants[key], sizes

    def _layouts(
        self, strides: Sequence[Sequence[int]], sizes: Mapping[str, int]
    ) -> tuple[tuple[Shape, ...], dict[str, int]]:
        """Each input's strides in terms of its shape. A stride with a gap becomes a new size."""
        sizes, layouts = dict(sizes), []
        for position, (value, given) in enumerate(zip(self.program.inputs, strides, strict=True)):
            lengths = concrete(value.shape, sizes)
            is_static = not algebra.symbols_of(value.shape)
            layout: list[algebra.Size] = [0] * value.rank
            dense: algebra.Size = 1
            keys = [(given[axis], lengths[axis] != 1, -axis) for axis in range(value.rank)]
            for axis in sorted(range(value.rank), key=keys.__getitem__):
                if lengths[axis] != 1 and given[axis] == 0:
                    continue
                if lengths[axis] == 1 or given[axis] == algebra.evaluate(dense, sizes):
                    layout[axis] = dense
                elif is_static:
                    layout[axis] = given[axis]
                else:
                    layout[axis] = algebra.symbol(name := f"<stride {position} {axis}>")
                    sizes[name] = given[axis]
                dense = layout[axis] * value.shape[axis]
            layouts.append(tuple(layout))
        return tuple(layouts), sizes


def allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _size_class(size: int) -> tuple[int, int]:
    top = max(power_of_two_above(size), SMALLEST_SIZE_CLASS)
    bottom = top // 2 + 1 if top > SMALLEST_SIZE_CLASS else 0
    return bottom, top if size % 16 == 0 else top - 1


def _size_classes(sizes: Mapping[str, int]) -> dict[str, tuple[int, int]]:
    return {name: _size_class(size) for name, size in sizes.items()}


def _load(module: Module, is_interpreted: bool) -> HostFunction:
    namespace: dict[str, Any] = {"eager": []}
    for step in module.steps:
        if not isinstance(step, Launch):
            namespace["eager"].append(_eager_step(step))
        elif step.name not in namespace:
            kernel = load_kernel(step.source, step.name)
            namespace[step.name] = InterpretedKernel(kernel) if is_interpreted else kernel
    if is_interpreted:
        _announce_interpreter()
    return execute(module.host_source, namespace)["run"]


def _eager_step(node: Node) -> HostFunction:
    layouts: Any = [value.shape for value in node.results], list(map(strides_of, node.results))
    kept: list[torch.Tensor] = []

    def step(
        operands: list[Any], sizes: Mapping[str, int], device: torch.device
    ) -> list[torch.Tensor]:
        if kept:
            return kept
        results = run_node(node, operands, sizes, device)
        shapes, strides = concrete(layouts, sizes) if sizes else layouts
        for value, result, shape in zip(node.results, results, shapes, strict=True):
            if (result.dtype, result.shape) != (value.dtype, shape):
                gave = f"{result.dtype} of shape {list(result.shape)}"
                raise TriweldError(f"{display_name(node)} was to give {value.type} but gave {gave}")
        results = list(results if node.op is alias else map(with_strides, results, strides))
        if node.op is constant:
            kept.extend(results)
        return results

    return step


@functools.cache
def _announce_interpreter() -> None:
    logging.getLogger("triweld").warning(
        "Triweld runs CPU tensors under Triton's interpreter, which is for checking, not for speed."
    )
