"""How a program is called, whether it is evaluated or compiled.

The `core` that runs takes parameters as further inputs and gives set ones as further outputs. Each
of its outputs is a new contiguous tensor. Views that end the user's outputs are applied to those
afterwards, so they cost no launch and are views, as in eager.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from triweld.graph.eager.arguments import (
    SizeConditions,
    as_argument,
    by_name,
    find_device,
    find_sizes,
)
from triweld.graph.eager.evaluate import run_node, run_program
from triweld.graph.nodes import Input, Node, Value
from triweld.graph.ops.memory import get_parameter, materialize, set_parameter
from triweld.graph.ops.views import broadcast_to, narrow, reshape, transpose
from triweld.graph.program import Program
from triweld.support.errors import TriweldError, blaming_the_caller

_UPDATING: weakref.WeakKeyDictionary[Program, threading.RLock] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_UPDATING.clear)  # the threads that held them are gone


class Call(NamedTuple):
    arguments: list[Any]  # for the core's inputs
    sizes: dict[str, int]
    device: torch.device
    wants_numpy: bool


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
        # A view of the caller's own tensor needs no buffer. Ours are never handed out.
        theirs = {value for value in closed.inputs if not value.const}
        buffers = {x: materialize(x) for x, views in ends if not (views and x in theirs)}
        outputs = [*buffers.values(), *map(materialize, self.set.values())]
        self.core = closed.replace(inputs=[*closed.inputs, *self.read.values()], outputs=outputs)
        self.outputs, self.ends, self.bases = closed.outputs, ends, list(buffers)
        self.conditions = SizeConditions(self.core.replace(outputs=[*outputs, *closed.outputs]))

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any], kept: Mapping[str, Any]) -> Call:
        """Check a call. `kept` has the values of inputs that may be left out."""
        given = by_name([x.name for x in self.program.inputs], args, kwargs)
        wants_numpy = any(isinstance(x, np.ndarray | np.generic) for x in given.values())
        given = {**kept, **given}
        if missing := [value for value in self.program.inputs if value.name not in given]:
            listing = ", ".join(f"{value.name!r} ({value.type})" for value in missing)
            raise TriweldError(f"no value was given for the input {listing}")
        if unset := [name for name in self.read if name not in self.program.parameters]:
            hint = f"set program.parameters[{unset[0]!r}]"
            raise TriweldError(f"the parameter {unset[0]!r} has no value", hint=hint)
        values: list[Any] = [
            *(given[x.name] for x in self.program.inputs),
            *map(self.program.parameters.get, self.read),
        ]
        facts = tuple(map(_facts_of, values))
        if (known := self._checked.get(facts)) is not None:
            return Call([x.detach() for x in values], *known, wants_numpy)
        inputs = self.core.inputs
        arguments = [as_argument(value, x) for value, x in zip(inputs, values, strict=True)]
        sizes = find_sizes(inputs, arguments)
        self.conditions.check(sizes)
        device = find_device(inputs, arguments) or torch.empty(0, device=self.device).device
        if facts and all(
            x and x[0] == device and not value.weak for value, x in zip(inputs, facts)
        ):
            self._checked = {facts: (sizes, device)}
        arguments = [x if value.weak else x.to(device) for value, x in zip(inputs, arguments)]
        return Call(arguments, sizes, device, wants_numpy)

    def finish(self, results: Sequence[torch.Tensor], call: Call) -> Any:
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

    def evaluate(self, /, *args: Any, **kwargs: Any) -> Any:
        with self.updating():
            call = self.bind(args, kwargs, {})
            results = run_program(self._live, call.arguments, call.sizes, call.device)
            return self.finish(results, call)

    def updating(self) -> contextlib.AbstractContextManager[object]:
        """Runs that set a program's parameters take turns, so that none loses another's update."""
        if not self.set:
            return contextlib.nullcontext()
        return _UPDATING.setdefault(self.program, threading.RLock())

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


@blaming_the_caller
def evaluate(program: Program, /, *args: Any, **kwargs: Any) -> Any:
    """Run a program op by op in eager. This is the reference for everything that is compiled."""
    return Interface(program).evaluate(*args, **kwargs)


def _facts_of(x: Any) -> tuple[torch.device, torch.dtype, torch.Size] | None:
    """All that checking a call looks at, for a tensor that can be passed on as it is."""
    is_plain = isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_neg()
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


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """NumPy has no bf16; fp32 holds it exactly."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()
