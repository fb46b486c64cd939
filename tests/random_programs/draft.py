"""A program while it is drawn. Each line runs at once, so a step need not know what fits."""

import contextlib
import math
import re
import warnings
from typing import Any, NamedTuple

import torch
from hypothesis import strategies as st

import triweld as tw
from tests.random_programs import vocabulary
from tests.random_programs.case import CHIPS, LAYOUTS, Input
from triweld.graph.types import DTYPE_NAMES

FLOATS = ("f32", "f64", "bf16", "f16")
INTEGERS = ("i64", "i32", "i16", "i8", "u8")
MOST_ELEMENTS, MOST_AXES = 12_000, 5


class Unfit(Exception):
    """Eager or the builder refuses the step, which is then left out."""


class Value(NamedTuple):
    """In `shape`, a size is a number, a symbol's name, or None if it is neither."""

    name: str
    dtype: str
    shape: tuple
    example: Any

    def __str__(self):
        return self.name

    @property
    def rank(self):
        return len(self.shape)

    @property
    def is_float(self):
        return self.dtype in FLOATS

    def size(self, axis):
        """As source."""
        size = self.shape[axis]
        return str(size) if isinstance(size, int) else f"{self}.shape[{axis}]"

    def sizes(self):
        return [self.size(axis) for axis in range(self.rank)]


class Draft:
    def __init__(self, draw, frontend):
        self._draw, self.frontend = draw, frontend
        self.inputs, self.lines, self.values, self.writes = [], [], [], []
        self.most_elements = MOST_ELEMENTS
        self.dtype = self.choice(FLOATS + ("f32", "f32", "bf16"))
        self.chip = self.choice(list(CHIPS)) if self.chance(0.7) else "sm_90"
        self.gpu_tiles = self.chance(0.5)
        self.trains = self.splits = False
        self.is_special = self.chance(0.2)
        self.sizes = [self.choice([2, 3, 4, 5, 6, 8, 12, 16, 17, 24, 35, 64]) for _ in range(3)]
        self.sizes += [self.choice([1, 1, 0])] if self.chance(0.25) else []
        if self.chance(0.1):  # indices that differ in general may then look alike
            self.sizes = [1, 1, self.sizes[0]]
        self.calls = [{}, {}] if self.chance(0.1) else [{}]
        if self.chance(0.25):
            first, second = ([2, 3, 7, 16, 20, 33], [4, 9, 1, 32, 0, 17, 40])
            self.calls = [{name: self.choice(n) for name in "nm"} for n in (first, second)]
            self.sizes += ["n", "m", "n"]
        self._scopes = [vocabulary.for_torch() for _ in self.calls]
        self._builder = tw.NetBuilder() if frontend == "builder" else None
        self._scopes += [vocabulary.for_builder(self._builder)] if self._builder else []
        self._count, self._versions = 0, {}

    def number(self, low, high):
        return self._draw(st.integers(low, high))

    def choice(self, options):
        if not options:
            raise Unfit
        return options[self.number(0, len(options) - 1)]

    def chance(self, probability):
        return self.number(0, 19) >= 20 * (1 - probability)

    def shuffled(self, items):
        return self._draw(st.permutations(list(items)))

    def size(self):
        return self.choice(self.sizes)

    def axis(self, x):
        return self.choice(range(x.rank))

    def pick(self, fits=lambda x: True):
        """Mostly a recent value, so that chains grow long."""
        found = [x for x in reversed(self.values) if fits(x)]
        return self.choice(found[: self.choice([1, 1, 3, len(found)])])

    def floats(self, least_rank=1):
        x = self.pick(lambda x: x.rank >= least_rank)
        return x if x.is_float else self.let(f"cast({x} * 0.125, {self.dtype})")

    def partner(self, shape, dtype, values=None):
        """An earlier value of this type, or a new input."""
        found = [x for x in self.values if (x.shape, x.dtype) == (tuple(shape), dtype)]
        is_old = found and (None in shape or self.chance(0.3))
        return self.choice(found) if is_old else self.input(shape, dtype, values)

    def input(self, shape, dtype, values=None):
        if None in shape:
            raise Unfit
        self._check_size(max(math.prod(call.get(n, n) for n in shape) for call in self.calls))
        if self.is_special and self.chance(0.5):
            values = "special"
        made = Input(
            self._name("x"),
            dtype,
            tuple(shape),
            tuple(self.choice(LAYOUTS) if self.chance(0.35) else "dense" for _ in range(2)),
            values or ("coarse" if self.chance(0.15) else "normal"),
            bool(self._builder) and self.calls == [{}] and self.chance(0.05),
        )
        self.inputs.append(made)
        for call, sizes in enumerate(self.calls):
            self._scopes[call][made.name] = made.tensor(call, sizes)
        self._versions[made.name] = self._scopes[0][made.name]._version
        if self._builder:
            self._scopes[-1][made.name] = self._builder.create_input(dtype, shape)
        return self._value(made.name)

    def let(self, expression):
        name = self._name("v")
        self.do(f"{name} = {expression}")
        return self._value(name)

    def do(self, line):
        code = compile(line, "<step>", "exec")
        try:
            with warnings.catch_warnings(action="ignore"):
                for scope in self._scopes:
                    exec(code, scope)
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError, tw.TriweldError) as error:
            raise Unfit from error
        self.lines.append(line)

    @contextlib.contextmanager
    def attempt(self):
        """A step is taken whole or not at all."""
        kept = [
            (items, len(items)) for items in (self.inputs, self.lines, self.values, self.writes)
        ]
        try:
            yield
        except Unfit:
            for items, length in kept:
                del items[length:]
        self.most_elements = MOST_ELEMENTS

    def unread(self):
        """The values that no line reads."""
        text = " ".join(line.split(" = ", 1)[-1] for line in self.lines)
        read = set(re.findall(r"\b(v\d+)\b(?!\.shape)", text))
        return [x for x in self.values if x.name.startswith("v") and x.name not in read]

    def mutated(self):
        """The inputs that a line has changed in place."""
        now = {each: self._scopes[0][each.name] for each in self.inputs}
        return {each.name for each, x in now.items() if x._version > self._versions[each.name]}

    def _name(self, stem):
        self._count += 1
        return f"{stem}{self._count}"

    def _value(self, name):
        tensors = [scope[name] for scope in self._scopes[: len(self.calls)]]
        self._check_size(max(map(torch.numel, tensors)))
        if tensors[0].ndim > MOST_AXES:
            raise Unfit
        symbols = {tuple(call[name] for call in self.calls): name for name in self.calls[0]}
        shape = tuple(
            symbols.get(sizes, sizes[0] if len(set(sizes)) == 1 else None)
            for sizes in zip(*(x.shape for x in tensors))
        )
        if self._builder:  # it knows whether two sizes are equal only in these calls
            sizes = self._scopes[-1][name].shape
            shape = tuple(
                n if isinstance(n, int) else str(n) if str(n) in "nm" else None for n in sizes
            )
        self.values.append(Value(name, DTYPE_NAMES[tensors[0].dtype], shape, tensors[0]))
        return self.values[-1]

    def _check_size(self, elements):
        if elements > self.most_elements:
            raise Unfit
