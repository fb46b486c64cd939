"""How a program is called, whether it is evaluated or compiled.

The `core` that runs takes parameters as further inputs and gives set ones as further outputs. Each
of its outputs is a new contiguous tensor. Views that end the user's outputs are applied to those
afterwards, so they cost no launch and are views, as in eager.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from triweld.graph.eager.arguments import (
    SizeConditions,
    as_argument,
    by_name,
    find_device,
    find_sizes,
)
from triweld.graph.eager.as_an_op import (
    Backward,
    Footprint,
    begin_writes,
    needing_gradients,
    run_as_an_op,
    with_history,
)
from triweld.graph.eager.backward import Recomputation, gradient_sources, reached_from
from triweld.graph.eager.checks import sent_to
from triweld.graph.eager.evaluate import run_node, run_program
from triweld.graph.nodes import Input, Node, Value
from triweld.graph.ops.group import body_of
from triweld.graph.ops.memory import get_parameter, materialize, set_parameter, write
from triweld.graph.ops.views import broadcast_to, narrow, reshape, transpose, view_base
from triweld.graph.program import Program
from triweld.support.errors import TriweldError, blaming_the_caller

GRAPH_BREAK = "tw.as_module makes a program that torch.compile can take whole"
_UPDATING: weakref.WeakKeyDictionary[Program, threading.RLock] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_UPDATING.clear)  # the threads that held them are gone


class Call(NamedTuple):
    arguments: list[Any]  # for the core's inputs
    sizes: dict[str, int]
    device: torch.device
    wants_numpy: bool
    given: Sequence[Any]  # what the arguments were made from


class Interface:
    def __init__(self, program: Program, device: torch.device | str | None = None) -> None:
        """`device` is for a program whose inputs do not name one."""
        if not isinstance(program, Program):
            hint = "builder.build gives a Program; torch.compile takes functions and modules"
            raise TriweldError(f"expected a Program, not {type(program).__name__}", hint=hint)
        program.verify(set(program.nodes))
        self.program, self.device = program, device
        self.read: dict[str, Input] = {}
        self.set: dict[str, Value] = {}
        self._checked: dict[Hashable, tuple[dict[str, int], torch.device]] = {}  # the last call
        closed = program.rebuild(self._lift_parameter)
        ends = [_trailing_views(value) for value in closed.outputs]
        self._writes = _writes_in(closed)
        for x in (x for x in closed.inputs if x.const and x in self._writes):
            raise TriweldError(f"the input {x.name!r} is constant, so it cannot be written")
        # A view of the caller's own tensor needs no buffer. Ours are never handed out.
        theirs = {x for x in closed.inputs if not (x.const or x.weak or x in self._writes)}
        buffers = {x: materialize(x) for x, views in ends if not (views and x in theirs)}
        outputs = [*buffers.values(), *map(materialize, self.set.values())]
        self.core = closed.replace(inputs=[*closed.inputs, *self.read.values()], outputs=outputs)
        if self._writes:
            self.core = _with_writes_last(self.core)
        self.outputs, self.ends, self.bases = closed.outputs, ends, list(buffers)
        self.conditions = SizeConditions(self.core.replace(outputs=[*outputs, *closed.outputs]))

    def run(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        kept: Mapping[str, Any],
        run_core: Callable[[Call], Sequence[Tensor]],
        backward: Callable[[], Backward],
    ) -> Any:
        """One whole call. `kept` has the values of inputs that may be left out."""
        run = functools.partial(self._run, run_core, backward)
        if not self.set:
            return run_as_an_op(self.program.name, run, self._given(args, kwargs, kept))
        # Runs that set a program's parameters take turns, so that none loses another's update.
        with _UPDATING.setdefault(self.program, threading.RLock()):
            return run_as_an_op(self.program.name, run, self._given(args, kwargs, kept))

    def evaluate(self, /, *args: Any, **kwargs: Any) -> Any:
        def run_core(call: Call) -> list[Tensor]:
            return run_program(self._live, call.arguments, call.sizes, call.device)

        def backward() -> Backward:
            return self.backward(lambda program: Interface(program, self.device).evaluate)

        return self.run(args, kwargs, {}, run_core, backward)

    def backward(self, prepare: Callable[[Program], Callable[..., Any]]) -> Backward:
        """`prepare` turns a program of gradients into a function."""
        return Recomputation(self.core, self.footprint.sources, prepare)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any], kept: Mapping[str, Any]) -> Call:
        """Check a call, and run nothing."""
        return self._checked_call(self._given(args, kwargs, kept))

    def finish(self, results: Sequence[Tensor], call: Call) -> Any:
        """What the caller gets for the core's results."""
        self.program.parameters.update(zip(self.set, results[len(self.bases) :], strict=True))
        tensors = dict(zip([*self.core.inputs, *self.bases], [*call.arguments, *results]))
        outputs: list[Any] = []
        for base, views in self.ends:
            tensor = tensors[base]
            for view in views:
                (tensor,) = run_node(view, [tensor], call.sizes, call.device)
            outputs.append(_to_numpy(tensor) if call.wants_numpy else tensor)
        return outputs[0] if self.program.single else tuple(outputs)

    @functools.cached_property
    def footprint(self) -> Footprint:
        labels = [f"the input {x.name!r}" for x in self.program.inputs]
        labels += [f"the parameter {name!r}" for name in self.read]
        sources = gradient_sources(self.core)
        writes = {self.core.inputs.index(x): node for x, node in self._writes.items()}
        return Footprint(
            self.program.name,
            labels,
            [sources.get(x, 0) for x in self.core.outputs[: len(self.bases)]],
            {k: reached_from(node.operands, sources) for k, node in writes.items()},
            sum(node.attrs.get("apart", False) << k for k, node in writes.items()),
        )

    def _given(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], kept: Mapping[str, Any]
    ) -> list[Any]:
        """A value for each of the core's inputs."""
        inputs, parameters = self.program.inputs, self.program.parameters
        if kwargs or len(args) != len(inputs):
            named = {**kept, **by_name([x.name for x in inputs], args, kwargs)}
            if missing := [value for value in inputs if value.name not in named]:
                listing = ", ".join(f"{value.name!r} ({value.type})" for value in missing)
                raise TriweldError(f"no value was given for the input {listing}")
            args = [named[x.name] for x in inputs]
        if unset := [name for name in self.read if name not in parameters]:
            hint = f"set program.parameters[{unset[0]!r}]"
            raise TriweldError(f"the parameter {unset[0]!r} has no value", hint=hint)
        return [*args, *map(parameters.get, self.read)]

    def _checked_call(self, given: Sequence[Any]) -> Call:
        facts = tuple(map(_facts_of, given))
        if (known := self._checked.get(facts)) is not None:
            plain = [x.detach() if x.requires_grad or type(x) is not Tensor else x for x in given]
            return Call(plain, *known, False, given)
        inputs = self.core.inputs
        arguments = [as_argument(value, x) for value, x in zip(inputs, given, strict=True)]
        sizes = find_sizes(inputs, arguments)
        self.conditions.check(sizes)
        device = find_device(inputs, arguments) or torch.empty(0, device=self.device).device
        if facts and all(
            x and x[0] == device and not value.weak for value, x in zip(inputs, facts)
        ):
            self._checked = {facts: (sizes, device)}
        arguments = [x if value.weak else sent_to(device, x) for value, x in zip(inputs, arguments)]
        own = given[: len(self.program.inputs)]
        wants_numpy = any(isinstance(x, np.ndarray | np.generic) for x in own)
        return Call(arguments, sizes, device, wants_numpy, given)

    def _run(
        self,
        run_core: Callable[[Call], Sequence[Tensor]],
        backward: Callable[[], Backward],
        given: Sequence[Any],
    ) -> Any:
        call = self._checked_call(given)
        results = self._writing(run_core, call) if self._writes else run_core(call)
        if not call.wants_numpy and (trained := needing_gradients(given)):
            results = with_history(self.footprint, given, results, backward())
            # An output that is a view of an input gets its gradient from torch.
            for k, x in enumerate(given):
                if trained >> k & 1:
                    call.arguments[k] = x.to(call.device)
        return self.finish(results, call)

    def _writing(
        self, run_core: Callable[[Call], Sequence[Tensor]], call: Call
    ) -> Sequence[Tensor]:
        """Run, and pass on each write that went to a copy of what the caller gave."""
        for k in begin_writes(self.footprint, call.given):
            call.arguments[k] = call.arguments[k].clone()
        results = run_core(call)
        for k in self.footprint.written:
            _write_back(call.given[k], call.arguments[k])
        return results

    @functools.cached_property
    def _live(self) -> Program:
        """Unused ops are not compiled, so they must not fail an evaluation either."""
        return self.core.keeping(self.core.live_nodes())

    def _lift_parameter(self, node: Node) -> list[Value] | None:
        if node.op is get_parameter:
            name = node.attrs["name"]
            return [self.read.setdefault(name, Input(f"<parameter {name}>", node.result.type))]
        if node.op is set_parameter:
            self.set[node.attrs["name"]] = node.operands[0]
            return []
        return None


@torch.compiler.disable(reason=GRAPH_BREAK)
@blaming_the_caller
def evaluate(program: Program, /, *args: Any, **kwargs: Any) -> Any:
    """Run a program op by op in eager. This is the reference for everything that is compiled."""
    return Interface(program).evaluate(*args, **kwargs)


def _writes_in(program: Program) -> dict[Value, Node]:
    """The node that writes each written input. It is a `write`, or a group that holds one."""
    writes: dict[Value, Node] = {}
    for node in (node for node in program if node.op.effect):
        if node.op is write:
            writes[node.operands[0]] = node
        elif (body := body_of(node)) is not None:
            inside = _writes_in(body)
            writes |= {x: node for x, inner in zip(node.operands, body.inputs) if inner in inside}
    return {x: writes[x] for x in program.inputs if x in writes}


def _with_writes_last(program: Program) -> Program:
    """Even op by op, each read then sees an input's old contents."""
    targets = {node.operands[0] for node in program if node.op is write}

    def buffered(node: Node) -> Value | None:
        if node.op is not write or view_base(node.operands[1]) not in targets:
            return None
        return write(node.operands[0], materialize(node.operands[1]), **node.attrs)

    program = program.rebuild(buffered)
    return program.replace(nodes=sorted(program, key=lambda node: node.op is write))


def _write_back(given: Any, argument: Tensor) -> None:
    if not isinstance(given, Tensor):
        if given.ctypes.data != argument.data_ptr():
            given[...] = argument.cpu().numpy()
    elif given.data_ptr() != argument.data_ptr():
        given.detach().copy_(argument)


def _facts_of(x: Any) -> tuple[torch.device, torch.dtype, torch.Size] | None:
    """All that checking a call looks at, for a tensor that can be passed on as it is."""
    is_plain = isinstance(x, Tensor) and x.layout == torch.strided and not x.is_neg()
    return (x.device, x.dtype, x.shape) if is_plain and not x.is_nested else None


def _trailing_views(value: Value) -> tuple[Value, list[Node]]:
    """A value as views of a base. A reshape counts only where it cannot need a copy."""
    views: list[Node] = []
    while (node := value.made_by(transpose, narrow, broadcast_to, reshape)) is not None:
        if node.op is reshape and node.operands[0].made_by(transpose, narrow, broadcast_to):
            break
        views.append(node)
        value = node.operands[0]
    return value, views[::-1]


def _to_numpy(tensor: Tensor) -> np.ndarray:
    """NumPy has no bf16; fp32 holds it exactly."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()
