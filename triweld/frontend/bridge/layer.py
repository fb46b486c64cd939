"""A program as a differentiable function of tensors, compiled for each way that it is called."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from triweld.compiler import Options, Pipeline
from triweld.frontend.bridge.halves import Halves, split
from triweld.frontend.bridge.precision import retyped, with_narrow_products
from triweld.graph.autodiff import gradients
from triweld.graph.eager.arguments import SizeConditions, as_argument, find_device, find_sizes
from triweld.graph.eager.interface import Interface
from triweld.graph.nodes import Input, Node, Value
from triweld.graph.ops.generator import seed
from triweld.graph.ops.group import body_of
from triweld.graph.ops.memory import write
from triweld.graph.ops.pointwise import converted
from triweld.graph.passes.cleanup import cse, dce, decompose
from triweld.graph.program import Program, inline
from triweld.graph.types import TensorType
from triweld.runtime.executable import Executable
from triweld.support.errors import TriweldError


class Usage(NamedTuple):
    """The tensors' dtypes and which want gradients, the module's dtype, and autocast's."""

    dtypes: tuple[torch.dtype, ...]
    trained: tuple[bool, ...]
    dtype: torch.dtype
    autocast: torch.dtype | None


class Layer:
    """Its `function` takes the inputs, the parameters and any seed, and gives the outputs and the
    parameters that are set."""

    def __init__(self, program: Program, options: Options) -> None:
        self.interface, self.pipeline = Interface(program), Pipeline(options)
        core, drawn = dce(self.interface.core), Input("<seed>", TensorType(torch.int64, ()))
        self.is_random = any(node.op is seed for node in core)

        def visit(node: Node) -> Sequence[Value] | None:
            if node.op is write:
                hint = "give the new value as an output"
                raise TriweldError("a module's program cannot write to its input", hint=hint)
            if node.op is seed:
                return [drawn]
            return None if (body := body_of(node)) is None else inline(body, node.operands)

        outputs = [*self.interface.outputs, *self.interface.set.values()]
        inputs = [*core.inputs, *[drawn] * self.is_random]
        self.function = Program(core.name, inputs, outputs, core.nodes).rebuild(visit)
        while any(map(body_of, self.function)):
            self.function = self.function.rebuild(visit)
        self.function = dce(self.function)
        floats = [x.dtype for x in inputs if x.dtype.is_floating_point and not x.weak]
        self.dtype = max(floats, key=floats.count, default=torch.float32)  # that `to` replaces
        self.variants: list[Variant] = []
        self._numbers: dict[Usage, int] = {}
        self._lock = threading.Lock()

    def number_of(self, usage: Usage) -> int:
        """Its position among the `variants`."""
        with self._lock:
            if usage not in self._numbers:
                self.variants.append(Variant(self, usage))
                self._numbers[usage] = len(self.variants) - 1
            return self._numbers[usage]


class Variant:
    def __init__(self, layer: Layer, usage: Usage) -> None:
        self.layer, self.usage, pipeline = layer, usage, layer.pipeline
        function = self._adapted(layer.function)
        self.inputs, self.conditions = function.inputs, SizeConditions(function)
        self.results, self.symbols = len(function.outputs), sorted(function.symbols)
        visible = function.outputs[: len(layer.interface.outputs)]
        self.differentiable = [k for k, y in enumerate(visible) if y.dtype.is_floating_point]
        ends = [visible[k] for k in self.differentiable]
        upstream = [Input(f"<upstream {k}>", y.type) for k, y in enumerate(ends)]
        leaves = [x for x, is_trained in zip(self.inputs, usage.trained) if is_trained]
        found = gradients(ends, leaves, upstream)
        joint = function.replace(
            inputs=[*self.inputs, *upstream], outputs=[*function.outputs, *found]
        )
        narrow = usage.autocast or (usage.dtype if usage.dtype.itemsize == 2 else None)
        joint = decompose(joint)
        joint = cse(dce(joint if narrow is None else with_narrow_products(joint, narrow)))
        joint = pipeline.simplify(joint)
        self.halves: Halves = split(
            joint, len(self.inputs), self.results, pipeline.options.fuses_attention
        )
        self._executables: dict[Any, Executable] = {}

    def forward(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        arguments = list(map(as_argument, self.inputs, tensors))
        sizes = find_sizes(self.inputs, arguments)
        self.conditions.check(sizes)
        device = find_device(self.inputs, arguments) or torch.device("cpu")
        return self._run(self.halves.forward, arguments, sizes, device)

    def backward(
        self, tensors: Sequence[torch.Tensor], sizes: Mapping[str, int], device: torch.device
    ) -> list[torch.Tensor]:
        program = self.halves.backward
        return self._run(program, list(map(as_argument, program.inputs, tensors)), sizes, device)

    def _run(
        self, program: Program, arguments: list[Any], sizes: Mapping[str, int], device: torch.device
    ) -> list[torch.Tensor]:
        arguments = [
            x if value.weak else x.to(device) for value, x in zip(program.inputs, arguments)
        ]
        if (
            key := (program, device, torch.are_deterministic_algorithms_enabled())
        ) not in self._executables:
            given = zip(program.inputs, arguments)
            strides: dict[Value, Any] = {value: x.stride() for value, x in given if not value.weak}
            self._executables[key] = self.layer.pipeline.group(program, sizes, device, strides)
        return self._executables[key](arguments, sizes, device)

    def _adapted(self, function: Program) -> Program:
        """A wider dtype replaces the program's own. A narrower one is converted at both ends."""
        usage, own = self.usage, self.layer.dtype
        is_wider = usage.dtype.itemsize > own.itemsize
        inner = retyped(function, own, usage.dtype) if is_wider else function
        parameters, inputs = set(self.layer.interface.read.values()), []
        for declared, x, dtype in zip(function.inputs, inner.inputs, usage.dtypes, strict=True):
            is_free = (
                declared in parameters or usage.autocast is not None or dtype == usage.dtype != own
            )
            is_float = dtype.is_floating_point and x.dtype.is_floating_point and not x.weak
            inputs.append(Input(x.name, TensorType(dtype, x.shape)) if is_free and is_float else x)
        arguments = [
            x if x.weak else converted(x, old.dtype) for x, old in zip(inputs, inner.inputs)
        ]
        outputs = [
            converted(y, usage.dtype) if y.dtype == own else y for y in inline(inner, arguments)
        ]
        return Program(function.name, inputs, outputs)
