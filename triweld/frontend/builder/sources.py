"""Builder methods that bring tensors in: inputs, parameters, constants and random fills."""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from triweld.frontend.builder.core import BuilderCore, DTypeLike, SizeLike
from triweld.frontend.builder.variable import Variable
from triweld.graph.eager.interface import Interface
from triweld.graph.nodes import Input, Op, Value
from triweld.graph.ops import creation, fills, generator, memory
from triweld.graph.program import Program, inline_with_effects
from triweld.graph.types import TensorType, as_dtype, as_shape, as_size, is_integer
from triweld.support.errors import TriweldError, unknown
from triweld.support.tensors import per_tensor


class SourceOps(BuilderCore):
    def create_input(
        self,
        dtype: DTypeLike,
        shape: Sequence[SizeLike],
        name: str | None = None,
        const: bool = False,
    ) -> Variable:
        """Declare an input. A size may be a name. Work on `const` inputs alone runs only once."""
        type = TensorType(as_dtype(dtype), as_shape(shape))
        name = self._named(name, "input")
        return self._declare(name, Input(name, type, bool(const)))

    def parameter(self, value: torch.Tensor | np.ndarray, name: str | None = None) -> Variable:
        """Give the program a copy of `value` to own, and read it."""
        tensor = _copied(value)
        name = self._named(name, "parameter")
        read = memory.get_parameter(name=name, shape=tensor.shape, dtype=tensor.dtype)
        self._parameters[name], self._parameter_values[name] = tensor, self._declare(name, read)
        return self._parameter_values[name]

    def get_parameter(self, name: str) -> Variable:
        """The parameter as it is at this point in the program."""
        if name not in self._parameter_values:
            raise unknown("parameter", name, self._parameter_values)
        return self._parameter_values[name]

    def set_parameter(self, x: Variable, name: str) -> None:
        """Make each run store `x` in `program.parameters[name]`, where the next run reads it."""
        value, old = self._tensor(x), self._parameter_values.get(name)
        if old is not None and old.type != value.type:
            raise TriweldError(
                f"the parameter {name!r} is {old.type}, and cannot become {value.type}"
            )
        name = name if old is not None else self._claim(name)
        for each in self._ties.get(name, [name]):
            self._record_all(memory.set_parameter.apply(value, name=each))
        self._parameter_values[name] = x

    def call(self, program: Program, *inputs: Variable, prefix: str = "") -> Any:
        """Put in a program's ops, such as a captured model's.

        Its parameters keep their names, after `prefix`. Calls of one program share them.
        """
        if not isinstance(program, Program):
            raise TriweldError(f"expected a Program, not {type(program).__name__}")
        interface, given = Interface(program), self._tensors(inputs)
        if [x.type for x in given] != [x.type for x in program.inputs]:
            takes = ", ".join(str(x.type) for x in program.inputs)
            raise TriweldError(f"the program {program.name!r} takes ({takes})")
        if unset := interface.read.keys() - program.parameters.keys():
            raise TriweldError(f"the parameter {min(unset)!r} has no value")
        body = interface.core.replace(outputs=[*interface.outputs, *interface.set.values()])
        if any(node.op is memory.write for node in body):
            raise TriweldError(
                f"the program {program.name!r} writes to an input, so it cannot be called"
            )
        self._adopt({f"{prefix}{name}": x for name, x in program.parameters.items()})
        given += [self._as_last_set(f"{prefix}{name}") for name in interface.read]
        own_seed = generator.seed()  # or two calls would draw the same numbers
        body = body.rebuild(lambda node: own_seed if node.op is generator.seed else None)
        outputs, effects = inline_with_effects(body, given)
        self._take(effects)
        results = list(map(self._record, outputs))
        for name, new in zip(interface.set, results[len(program.outputs) :]):
            self.set_parameter(new, f"{prefix}{name}")
        return results[0] if program.single else tuple(results[: len(program.outputs)])

    def _adopt(self, parameters: Mapping[str, torch.Tensor]) -> None:
        """Declare a called program's parameters. Names of one tensor stay one value."""
        taken = [name for name in parameters if self._cells.owner_of(name)]
        for name in (name for name in taken if self._called.get(name) is not parameters[name]):
            raise TriweldError(
                f"{self.name!r} already has another parameter named {name!r}",
                hint='keep the two apart, as in b.call(program, x, prefix="second.")',
            )
        groups = per_tensor(lambda x: [], parameters)
        for name in (name for name in parameters if name not in taken):
            if tied := groups[name]:
                self._claim(name)
                self._declared[name] = self._parameter_values[name] = self._declared[tied[0]]
                self._parameters[name] = self._parameters[tied[0]]
            else:
                self.parameter(parameters[name], name)
            tied.append(name)
            self._called[name], self._ties[name] = parameters[name], tied

    def _as_last_set(self, name: str) -> Value:
        """A parameter's value, whichever of its names it was last set by."""
        if len(self._ties[name]) == 1:
            return self._parameter_values[name].value
        sets = (x for x in reversed(self._cells.nodes) if x.op is memory.set_parameter)
        return next(
            (x.operands[0] for x in sets if x.attrs["name"] == name), self._declared[name].value
        )

    def constant(
        self, value: Any, name: str | None = None, dtype: DTypeLike | None = None
    ) -> Variable:
        """A tensor, an array, nested lists or a number, fixed in the program's text."""
        tensor = _copied(value, None if dtype is None else as_dtype(dtype))
        return self._record(creation.constant(value=tensor), self._claim(name) if name else None)

    def fill_constant(
        self,
        shape: Sequence[SizeLike],
        value: float,
        name: str | None = None,
        dtype: DTypeLike = "float32",
    ) -> Variable:
        filled = creation.fill_constant(shape=shape, value=value, dtype=dtype)
        creation.require_fit(value, filled.dtype)
        return self._record(filled, self._claim(name) if name else None)

    def arange(
        self,
        start: float | SizeLike,
        stop: float | SizeLike | None = None,
        step: float = 1,
        dtype: DTypeLike | None = None,
    ) -> Variable:
        ends = (0, start) if stop is None else (start, stop)
        first, last = (as_size(end) if isinstance(end, str) else end for end in ends)
        return self._op(fills.arange, start=first, stop=last, step=step, dtype=dtype)

    def uniform_random(
        self,
        shape: Sequence[SizeLike],
        min: float = -1.0,
        max: float = 1.0,
        seed: int = 0,
        dtype: DTypeLike = "float32",
    ) -> Variable:
        """Draw from [min, max). With `seed=0` each run draws anew, by `torch.manual_seed`."""
        return self._random(fills.uniform_random, seed, shape=shape, low=min, high=max, dtype=dtype)

    def gaussian_random(
        self,
        shape: Sequence[SizeLike],
        mean: float = 0.0,
        std: float = 1.0,
        seed: int = 0,
        dtype: DTypeLike = "float32",
    ) -> Variable:
        return self._random(
            fills.gaussian_random, seed, shape=shape, mean=mean, std=std, dtype=dtype
        )

    def randint(
        self,
        shape: Sequence[SizeLike],
        min: int,
        max: int,
        seed: int = 0,
        dtype: DTypeLike = "int64",
    ) -> Variable:
        return self._random(fills.randint, seed, shape=shape, low=min, high=max, dtype=dtype)

    def dropout(
        self, x: Variable, p: float = 0.5, training: bool = True, seed: int = 0
    ) -> Variable:
        """Zero each element with probability `p`, and scale the others to make up for it."""
        value = self._tensor(x)
        return self._random(fills.dropout, seed, value, probability=p, bits=True) if training else x

    def _random(self, op: Op, seed: int, *operands: Value, **attrs: Any) -> Variable:
        if not is_integer(seed):
            raise TriweldError(f"a seed is an integer, not {seed!r}")
        if seed:
            fixed = creation.fill_constant(shape=(), value=int(seed) % 2**63, dtype=torch.int64)
            return self._record(op(*operands, fixed, stream=0, **attrs))
        self._seed = generator.seed() if self._seed is None else self._seed
        self._streams += 1
        return self._record(op(*operands, self._seed, stream=self._streams, **attrs))

    def _named(self, name: str | None, stem: str) -> str:
        """Claim `name`, or else a numbered one that has never been used, so no layers share it."""
        numbered = (f"{stem}_{k}" for k in itertools.count())
        free = (x for x in numbered if x not in self._declared and not self._cells.owner_of(x))
        return self._claim(next(free) if name in (None, "") else name)


def _copied(data: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    if isinstance(data, torch.Tensor):
        if data.layout != torch.strided:
            raise TriweldError(f"expected a dense tensor, not {data.layout}", hint="use to_dense()")
        tensor = data.detach().to(dtype=dtype, memory_format=torch.contiguous_format, copy=True)
    else:
        try:
            tensor = torch.tensor(
                data.copy() if isinstance(data, np.ndarray) else data, dtype=dtype
            )
        except (RuntimeError, TypeError, ValueError) as error:
            raise TriweldError(f"cannot make a tensor of {reprlib.repr(data)}: {error}") from None
    as_dtype(tensor.dtype)
    return tensor
