"""A program as a differentiable function of tensors, compiled for each way that it is called."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from triweld.compiler import CompiledProgram, Options, Pipeline
from triweld.compiler.executable import Executable
from triweld.frontend.bridge.modes import in_inference_mode, switched
from triweld.frontend.bridge.precision import retyped, with_narrow_products
from triweld.frontend.training.halves import Traced, contents_of, split, without_upstream
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.autodiff import gradients_or_none
from triweld.graph.eager.arguments import input_spec, size_conditions, size_name
from triweld.graph.eager.backward import Recomputation, worth_saving
from triweld.graph.eager.interface import Interface
from triweld.graph.nodes import Input, Node, Value
from triweld.graph.ops.composite import decomposed
from triweld.graph.ops.custom_gradients import weight
from triweld.graph.ops.generator import seed
from triweld.graph.ops.group import body_of
from triweld.graph.ops.memory import materialize, write
from triweld.graph.ops.modes import by_mode, full_precision
from triweld.graph.ops.pointwise import converted
from triweld.graph.passes.cleanup import cse, dce
from triweld.graph.program import Program, inline, inline_with_effects, inputs_read_by
from triweld.graph.types import TensorType
from triweld.support.calling.arguments import as_argument, checked_call, sent_to
from triweld.support.calling.specs import InputSpec
from triweld.support.compat.of_torch import example_value
from triweld.support.errors import TriweldError
from triweld.support.flags import Flags


class Usage(NamedTuple):
    """What a layer is compiled for: the tensors' device and dtypes, which of them want gradients,
    the module's dtype and mode, and autocast's dtype."""

    device: torch.device
    dtypes: tuple[torch.dtype, ...]
    trained: tuple[bool, ...]
    dtype: torch.dtype
    is_training: bool
    autocast: torch.dtype | None


class Backward(NamedTuple):
    """A backward that gives a gradient for each tensor that is `reached`, by position."""

    program: Program
    reached: list[int]
    specs: list[InputSpec]  # of the program's inputs


class Layer:
    """A program as a function from its inputs, its parameters and any seed, to its outputs and the
    parameters that it sets."""

    def __init__(self, program: Program, options: Options, saves_inputs: bool) -> None:
        self.interface, self.pipeline = Interface(program), Pipeline(options)
        self.saves_inputs = saves_inputs
        core, drawn = dce(self.interface.core), Input("<seed>", TensorType(torch.int64, ()))
        self.is_random = any(node.op is seed for node in core)

        def visit(node: Node) -> Sequence[Value] | None:
            if node.op is write:
                hint = "give the new value as an output"
                raise TriweldError("a module's program cannot write to its input", hint=hint)
            if node.op is seed:
                return [drawn]
            if node.op is weight:  # whether it is trained is now the nn.Parameter's to say
                return node.operands
            return None if (body := body_of(node)) is None else inline(body, node.operands)

        outputs = [*self.interface.outputs, *self.interface.set.values()]
        inputs = [*core.inputs, *[drawn] * self.is_random]
        function = Program(core.name, inputs, outputs, core.nodes).rebuild(visit)
        while any(map(body_of, function)):
            function = function.rebuild(visit)
        self._function = dce(function)
        floats = [x.dtype for x in inputs if x.dtype.is_floating_point and not x.weak]
        self.dtype = max(floats, key=floats.count, default=torch.float32)  # that `to` replaces
        self.compiled: list[CompiledLayer] = []
        self._numbers: dict[Usage, int] = {}
        self._lock = threading.Lock()

    def set_in(self, is_training: bool) -> list[str]:
        """The parameters that it sets in a mode."""
        return [name for name, x in self.interface.set.items() if is_training or x.made_by(by_mode)]

    def function_in(self, is_training: bool) -> Program:
        if is_training:
            return self._function
        count, outputs = len(self.interface.outputs), self._function.outputs
        updates = map(
            dict(zip(self.interface.set, outputs[count:])).__getitem__, self.set_in(False)
        )
        return in_inference_mode(self._function.replace(outputs=[*outputs[:count], *updates]))

    def draws_in(self, is_training: bool) -> bool:
        """Whether it uses its seed in a mode."""
        if not self.is_random:
            return False
        function = self._function if is_training else dce(self._function.rebuild(switched))
        return bool(function.users(function.inputs[-1]))

    def number_of(self, usage: Usage, tensors: Sequence[torch.Tensor]) -> int:
        """The position in `compiled` of a usage, for which the first `tensors` give the hints."""
        with self._lock:
            if usage not in self._numbers:
                self.compiled.append(CompiledLayer(self, usage, tensors))
                self._numbers[usage] = len(self.compiled) - 1
            return self._numbers[usage]


class CompiledLayer:
    """A layer's forward and backward for one usage."""

    def __init__(self, layer: Layer, usage: Usage, tensors: Sequence[torch.Tensor]) -> None:
        self.layer, self.usage, pipeline = layer, usage, layer.pipeline
        self._function = function = self._adapted(layer.function_in(usage.is_training))
        self.inputs, self.conditions = function.inputs, size_conditions(function)
        self._specs = list(map(input_spec, self.inputs))
        self.results, self.symbols = len(function.outputs), sorted(function.symbols)
        visible = function.outputs[: len(layer.interface.outputs)]
        self.differentiable = [k for k, y in enumerate(visible) if y.dtype.is_floating_point]
        self._ends = [visible[k] for k in self.differentiable]
        self._leaves = [k for k, is_trained in enumerate(usage.trained) if is_trained]
        self._upstream = [Input(f"<upstream {k}>", y.type) for k, y in enumerate(self._ends)]
        found = self._all_gradients()
        buffers = map(materialize, [*function.outputs, *found.values()])
        joint = function.replace(inputs=[*self.inputs, *self._upstream], outputs=buffers)
        self._reached = list(found)
        joint = self._simplified(joint)
        hints = {name: example_value(n, 1) for name, n in self.sizes_in(tensors).items()}
        model = TimeModel(pipeline.target_for(usage.device), hints, Flags.now().tf32)
        self.halves = split(joint, len(self.inputs), self.results, pipeline, model, Traced())
        # The inputs that only a second derivative needs.
        read = inputs_read_by(Program("gradients", (), found.values())).keys()
        self.unsaved = [
            k for k, x in enumerate(self.inputs) if x in read and k not in self.halves.saved
        ]
        self._backwards: dict[tuple[int, ...], Backward] = {}
        self._executables: dict[Program, Executable] = {}

    def sizes_in(self, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        """The named sizes, which are torch's symbolic integers in a trace."""
        axes = [
            pair for value, x in zip(self.inputs, tensors) for pair in zip(value.shape, x.shape)
        ]
        return {name: length for size, length in reversed(axes) if (name := size_name(size))}

    def forward(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        arguments, sizes, _, _ = checked_call(self._specs, self.conditions, tensors, "cpu")
        return self._run(self.halves.forward, arguments, sizes)

    def backward_from(self, used: Sequence[int]) -> Backward:
        """The backward for when only these of the `differentiable` outputs have gradients."""
        if (key := tuple(used)) not in self._backwards:
            program, count = self.halves.backward, len(self._ends)
            if absent := [k for k in range(count) if k not in used]:
                program = without_upstream(program, count, absent)
            reached = list(self._gradients(used))
            outputs = map(dict(zip(self._reached, program.outputs)).__getitem__, reached)
            program = dce(program.replace(outputs=outputs))
            self._backwards[key] = Backward(program, reached, list(map(input_spec, program.inputs)))
        return self._backwards[key]

    def backward(
        self, used: Sequence[int], tensors: Sequence[torch.Tensor], sizes: Mapping[str, int]
    ) -> list[torch.Tensor]:
        program, _, specs = self.backward_from(used)
        return self._run(program, list(map(as_argument, specs, tensors)), sizes)

    @functools.cached_property
    def reused(self) -> dict[int, Value]:
        """The costly values of the function that the forward saves, by its outputs' positions."""
        wanted, outputs = worth_saving(self._function), self.halves.forward.outputs
        ends = self._simplified(self._function.replace(outputs=wanted)).outputs
        both = cse(Program("both", self.inputs, [*map(contents_of, outputs), *ends])).outputs
        places = {x: k for k, x in enumerate(both[self.results : len(outputs)], self.results)}
        return {places[x]: y for x, y in zip(both[len(outputs) :], wanted) if x in places}

    @functools.cached_property
    def differentiable_backward(self) -> Recomputation:
        """The backward for `create_graph`. It takes the inputs and then the `reused` values."""
        # The products of a second derivative do not say which of the forward's they come from.
        is_exact = any(node.op is full_precision for node in self._function)
        return Recomputation(
            self._function.replace(outputs=[*self._function.outputs, *self.reused.values()]),
            lambda x: CompiledProgram(x if is_exact else self._narrowed(x), self.layer.pipeline),
            len(self.reused),
        )

    def _simplified(self, program: Program) -> Program:
        return self.layer.pipeline.simplify(cse(dce(decomposed(self._narrowed(program)))))

    def _narrowed(self, program: Program) -> Program:
        """The program with its products in autocast's dtype, or in the module's 16-bit one."""
        usage = self.usage
        if narrow := usage.autocast or (usage.dtype if usage.dtype.itemsize == 2 else None):
            return with_narrow_products(decomposed(program, keeping=full_precision), narrow)
        return program

    def _gradients(self, used: Sequence[int]) -> dict[int, Value]:
        """The gradients from those outputs, by the position of each input that they reach."""
        ends, upstream = ([values[k] for k in used] for values in (self._ends, self._upstream))
        found = gradients_or_none(ends, [self.inputs[k] for k in self._leaves], upstream)
        return {k: dx for k, dx in zip(self._leaves, found) if dx is not None}

    def _all_gradients(self) -> dict[int, Value]:
        """The gradients from the outputs that have any. Others raise only in a backward."""
        with contextlib.suppress(TriweldError):
            return self._gradients(range(len(self._ends)))
        possible = []
        for k in range(len(self._ends)):
            with contextlib.suppress(TriweldError):
                self._gradients([k])
                possible.append(k)
        return self._gradients(possible)

    def _run(
        self, program: Program, arguments: list[Any], sizes: Mapping[str, int]
    ) -> list[torch.Tensor]:
        device = self.usage.device
        arguments = [
            x if value.weak else sent_to(device, x) for value, x in zip(program.inputs, arguments)
        ]
        if program not in self._executables:
            given = zip(program.inputs, arguments)
            strides: dict[Value, Any] = {value: x.stride() for value, x in given if not value.weak}
            self._executables[program] = self.layer.pipeline.group(program, sizes, device, strides)
        return self._executables[program](arguments, sizes, device)

    def _adapted(self, function: Program) -> Program:
        """The function in the module's dtype. One that is narrower is converted at both ends."""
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
        results, effects = inline_with_effects(inner, arguments)
        outputs = [converted(y, usage.dtype) if y.dtype == own else y for y in results]
        return Program(function.name, inputs, outputs, effects)
