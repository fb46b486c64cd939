"""The text of one kernel as it grows: its parameters, loop variables, masks and memory accesses.

A statement that does not vary with the open loop is written in front of that loop.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from triweld.codegen_triton.emit.terms import Term
from triweld.fusion.schedule.kernel import Schedule
from triweld.fusion.schedule.tma import window_of
from triweld.graph.nodes import Value
from triweld.graph.symbolic.expressions import (
    Atom,
    Expr,
    Size,
    at_most,
    render,
    substitute,
    variables_of,
)
from triweld.graph.symbolic.indexing import Shape
from triweld.support.names import Namer

# For each loop variable: the loop that it counts, and its axis in a block.
VARIABLES = {
    "x": ("x", 0),
    "r": ("r", 1),
    "m": ("m", 0),
    "n": ("n", 1),
    "k_left": ("k", 1),
    "k_right": ("k", 0),
    "j": ("j", 1),
    "j_down": ("j", 0),
    "d": ("d", 1),
    "e": ("e", 1),
}


class Descriptor(NamedTuple):
    """A kernel parameter that the host builds from one of the kernel's tensors."""

    tensor: Value
    shape: Shape
    strides: Shape
    box: tuple[int, ...]


class Writer:
    def __init__(self, schedule: Schedule, program_id: str) -> None:
        self.program_id = program_id + ".to(tl.int64)" * schedule.is_wide
        self.schedule, self.extents = schedule, dict(schedule.analysis.nest.extents)
        self.index_dtype = torch.int64 if schedule.is_wide else torch.int32
        self.namer = Namer()
        self.lines: list[str] = []
        self.sizes: dict[Expr, str] = {}  # what the host passes
        self.streams: dict[int, str] = {}  # so do these, so that equal layers share a kernel
        self.descriptors: dict[Descriptor, str] = {}
        self.halved: frozenset[str] = frozenset()  # loops whose blocks are now half as long
        self.helpers: dict[str, str] = {}
        self.has_checks = False
        self.loaded_indices: dict[str, frozenset[str]] = {}
        self.memo: dict[Hashable, Term] = {}
        self._starts: dict[str, str] = {}
        self._inner_lines: list[str] = []
        self._inner_loops: frozenset[str] = frozenset()

    def write(self, line: str, loops: frozenset[str] = frozenset()) -> None:
        (self._inner_lines if loops & self._inner_loops else self.lines).append(line)

    def assign(self, code: str, dtype: torch.dtype, loops: frozenset[str], stem: str = "t") -> Term:
        """A name for `code`, which has no side effect."""
        if code not in self.memo:
            self.memo[code] = Term(self.namer.numbered(stem), dtype, loops)
            self.write(f"{self.memo[code].code} = {code}", loops)
        return self.memo[code]

    def start_variable(self, name: str, first: str) -> None:
        """Define a loop variable as one block of indices from `first` on, and its mask."""
        loop, axis = VARIABLES[name]
        self._starts[name] = first or "0"
        self.forget(frozenset([name]))
        steps = f"tl.arange(0, {self.block(loop)})" + ".to(tl.int64)" * self.schedule.is_wide
        steps += ("[:, None]", "[None, :]")[axis] if len(self.extents) > 1 else ""
        self.write(f"{name} = {f'{first} + ' if first else ''}{steps}", frozenset([name]))
        if loop in self.schedule.masked:
            end = self.index(self.extents[loop]).code
            self.write(f"{name}_mask = {name} < {end}", frozenset([name]))

    @contextlib.contextmanager
    def loop(self, loop: str, part_size: int | None = None) -> Iterator[None]:
        """Statements written in here repeat for each block of the loop, or of the current part."""
        names = [name for name, (counted, _) in VARIABLES.items() if counted == loop]
        end = self.index(part_size or self.extents[loop]).code
        end = f"tl.cast({end}, tl.int64)" if self.schedule.is_wide else end
        with self.repeating(names) as lines:
            for name in names:
                self.start_variable(name, f"part * {part_size} + start" if part_size else "start")
            yield
        self.lines += [f"for start in range(0, {end}, {block_name(loop)}):", *indented(lines)]

    @contextlib.contextmanager
    def repeating(self, variables: Iterable[str]) -> Iterator[list[str]]:
        """The statements written in here that vary with `variables`, for the caller's own loop."""
        self._inner_loops = frozenset(variables)
        yield self._inner_lines
        self.forget(self._inner_loops)
        self._inner_lines, self._inner_loops = [], frozenset()

    def forget(self, loops: frozenset[str]) -> None:
        for key in [key for key, term in self.memo.items() if term.loops & loops]:
            del self.memo[key]

    def block(self, loop: str) -> str:
        return block_name(loop) + " // 2" * (loop in self.halved)

    def count_blocks(self, loop: str) -> str:
        block = block_name(loop)
        return f"({self.index(self.extents[loop]).code} + {block} - 1) // {block}"

    def index(self, size: Size) -> Term:
        """Integer arithmetic. Unlike other terms, its code may need parentheses."""
        names: Any = () if isinstance(size, int) else size.variables
        loops = frozenset().union(*(self.loaded_indices.get(name, [name]) for name in names))
        return Term(render(size, self._spell), self.index_dtype, loops)

    def from_the_host(self, size: Expr, name: str = "") -> str:
        """The parameter in which the host passes a size."""
        if size not in self.sizes:
            self.sizes[size] = self.namer.like(f"size_{name or len(self.sizes)}")
        return self.sizes[size]

    def condition(self, size: Size) -> Term:
        """Whether `size` is at least zero. Only `index < bound` and `>=` keep loads wide."""
        fixed = substitute(size, dict.fromkeys(variables_of([size]), 0))
        is_upper = at_most(size, fixed)
        sides = (fixed - size, fixed + 1) if is_upper else (size - fixed, -fixed)
        index, bound = map(self.index, sides)
        code = f"{index.code} {'<' if is_upper else '>='} {bound.code}"
        return self.assign(code, torch.bool, index.loops, "inside")

    def loop_masks(self, loops: Iterable[str]) -> list[Term]:
        return [
            Term(f"{name}_mask", torch.bool, frozenset([name]))
            for name in VARIABLES
            if name in loops and VARIABLES[name][0] in self.schedule.masked
        ]

    def active(self, loops: frozenset[str], guards: Sequence[Term] = ()) -> Term | None:
        """The lanes that count for something that varies over `loops`; None if all do."""
        masks = [*self.loop_masks(loops | loops_of(guards)), *guards]
        return self.all_of(masks) if masks else None

    def all_of(self, masks: Sequence[Term]) -> Term:
        if len(masks) == 1:
            return masks[0]
        return self.assign(" & ".join(m.code for m in masks), torch.bool, loops_of(masks), "mask")

    def block_shape(self, loops: Iterable[str]) -> str:
        sizes = ["1"] * min(len(self.extents), 2)
        for loop, axis in (VARIABLES[name] for name in loops if name in VARIABLES):
            sizes[axis] = self.block(loop)
        return f"[{', '.join(sizes)}]"

    def spread(self, term: Term, loops: frozenset[str]) -> Term:
        """`term` with a lane for each iteration of `loops`."""
        if loops & VARIABLES.keys() <= term.loops:
            return term
        loops |= term.loops
        return Term(f"tl.broadcast_to({term.code}, {self.block_shape(loops)})", term.dtype, loops)

    def address(self, pointer: str, offset: Size, loops: frozenset[str]) -> Term:
        """The pointers at `offset`, with a lane for each iteration of `loops`."""
        term = self.index(offset)
        code = pointer if offset == 0 else f"{pointer} + {_bound_tightly(term)}"
        return self.spread(term._replace(code=code), loops)

    def load_box(self, tensor: Value, pointer: str, offset: Size) -> Term | None:
        """A factor's tile by TMA, if it can come that way. It is loaded as it lies in memory."""
        loops = self.index(offset).loops
        if not loops & self._inner_loops - {"j"} or not (
            found := self._box(tensor, pointer, offset)
        ):
            return None
        name, corner, box, names = found
        code = f"{name}.load({corner})"
        blocks = ", ".join(self.block(VARIABLES[name][0]) for name in names)
        code = f"tl.reshape({code}, [{blocks}])" if len(box) > 2 else code
        return self.assign(
            f"tl.trans({code})" if VARIABLES[names[0]][1] else code, tensor.dtype, loops
        )

    def store_box(self, tensor: Value, pointer: str, offset: Size, term: Term) -> str | None:
        """The statement that stores a whole tile by TMA, if it can go that way."""
        if not (found := self._box(tensor, pointer, offset)):
            return None
        name, corner, box, names = found
        code = self.spread(term, frozenset(names)).code
        code = f"tl.trans({code})" if VARIABLES[names[0]][1] else code
        blocks = ["1"] * (len(box) - 2) + [self.block(VARIABLES[name][0]) for name in names]
        code = f"tl.reshape({code}, [{', '.join(blocks)}])" if len(box) > 2 else code
        return f"{name}.store({corner}, {code})"

    def _box(
        self, tensor: Value, pointer: str, offset: Size
    ) -> tuple[str, str, tuple[int, ...], tuple[str, str]] | None:
        """A descriptor's name, the box's corner and shape, and the variables that span it."""
        tiles, itemsize = self.schedule.tiles, tensor.dtype.itemsize
        is_supported = tiles.tma and tensor.dtype.is_floating_point and itemsize <= 4
        window = window_of(offset, itemsize, self.schedule.setting) if is_supported else None
        if window is None or not set(window.loops) <= VARIABLES.keys():
            return None
        loops = [VARIABLES[name][0] for name in window.loops]
        batch = len(window.shape) - 2
        box = (*[1] * batch, *(tiles.blocks[loop] // (1 + (loop in self.halved)) for loop in loops))
        descriptor = Descriptor(tensor, window.shape, window.strides, box)
        name = self.descriptors.setdefault(descriptor, f"{pointer}_box{len(self.descriptors)}")
        corner = [self.index(i).code for i in window.corner]
        for axis, start in enumerate(map(self._starts.__getitem__, window.loops), batch):
            corner[axis] = start if corner[axis] == "0" else f"{start} + {corner[axis]}"
        return name, f"[{', '.join(corner)}]", box, window.loops

    def _spell(self, atom: Atom) -> str | None:
        if atom.kind == "variable":
            return atom.name
        if not atom.variables:
            # The host works these out: its division floors, and Triton learns their alignment.
            name = self.from_the_host(Expr({(atom,): 1}), atom.name)
            return f"tl.cast({name}, tl.int64)" if self.schedule.is_wide else name
        # A dividend is negative only in masked lanes. What Triton wrongly assumes of those stays
        # within an aligned group of lanes, and no such group has both signs.
        terms = [self.index(arg) for arg in atom.args]
        code = f" {atom.kind} ".join(map(_bound_tightly, terms))
        return self.assign(code, self.index_dtype, loops_of(terms), "i").code


def _bound_tightly(index: Term) -> str:
    return index.code if index.code.isidentifier() or index.code.isdigit() else f"({index.code})"


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def block_name(loop: str) -> str:
    return f"{loop.upper()}_BLOCK"


def loops_of(terms: Iterable[Term]) -> frozenset[str]:
    return frozenset().union(*(term.loops for term in terms))
