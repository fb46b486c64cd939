"""A plan: all that it takes to run a compiled program, as plain data.

Buffers and sizes go by the names of their variables in the host function. A size is a number, or a
Python expression of those variables.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from triweld.support.flags import Flags

Size = int | str
# Triton vectorises an access whose address is a multiple of 16 bytes, and sizes of 16 elements.
ALIGNMENT = 16
LARGEST_INT32 = 2**31 - 1
LARGEST_INT32_INDEX = LARGEST_INT32 - (1 << 17)  # with room for a ragged tile
LARGEST_RECYCLED = 32 << 20  # bytes; malloc takes fresh pages for a larger buffer
SLACK_BYTES = 512 << 10  # may be held longer than needed, where that spares calls
IMPORTS = (
    "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
)


class Buffer(NamedTuple):
    """A tensor's type and layout. A number is passed by value."""

    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    is_number: bool = False
    is_aligned: bool = True


class SizeRange(NamedTuple):
    """The values that a named size may take. `step` divides each of them."""

    variable: str
    low: int
    high: int
    step: int


class Parameter(NamedTuple):
    """A kernel's argument: its Triton type, a power of two that divides it, and a size's range."""

    type: str
    divisor: int = 1
    bounds: tuple[int, int] | None = None


@dataclass(frozen=True)
class KernelSource:
    """A Triton function, with all that it takes to compile it.

    `digest` is equal for functions that differ only in their names and comments.
    """

    name: str
    digest: str
    function: str = field(repr=False)
    helpers: tuple[str, ...] = field(repr=False)
    parameters: tuple[Parameter, ...]
    blocks: Mapping[str, int]
    options: Mapping[str, Any]
    target: str
    # What only the C for a CPU depends on.
    most_programs: int
    most_tensors: int  # in one kernel of a horizontal fusion
    gemm_dtypes: tuple[torch.dtype, ...]
    has_bf16_dot: bool

    @property
    def module(self) -> str:
        """Python that defines just this kernel."""
        return "\n\n".join([IMPORTS, *self.helpers, self.function])


class Allocate(NamedTuple):
    buffer: str
    reused: str | None  # a dead buffer whose memory it takes
    donor: str | None  # an operand that it overwrites instead, if no one else holds that
    is_temporary: bool  # only kernels see it, so it can come from a pool
    offset: Size | None  # in the arena


class Arena(NamedTuple):
    """One buffer for many temporaries. A call that would need over `most_bytes` does without it."""

    bytes: Size
    levels: Mapping[str, str]  # the variables for places in it, each from the earlier ones
    most_bytes: int | None


class Rename(NamedTuple):
    """`buffer` is another name for `earlier`."""

    buffer: str
    earlier: str


class Free(NamedTuple):
    buffers: tuple[str, ...]


class Descriptor(NamedTuple):
    """A tensor as TMA sees it."""

    buffer: str
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    block: tuple[int, ...]


class KernelCall(NamedTuple):
    """A launch of the kernel at that position. A literal among its `tensors` is a number.

    If it `is_repeated`, its last integer counts steps. It is launched with each step in that place.
    """

    kernel: int
    programs: Size
    tensors: tuple[str, ...]
    descriptors: tuple[Descriptor, ...]
    integers: tuple[Size, ...]
    estimated_seconds: float
    choice: str  # which config it has, and why
    is_repeated: bool = False


class TorchCall(NamedTuple):
    """An op that torch runs. `code` gives a list of its results."""

    name: str
    kind: Literal["library", "fallback", "view", "constant"]
    code: str
    operands: tuple[str, ...]
    results: tuple[str, ...]
    may_draw: bool  # from torch's generator
    choice: str


Step = Allocate | Rename | Free | KernelCall | TorchCall


@dataclass(frozen=True)
class Plan:
    """The steps of one run, and the guards under which they are right.

    The guards are `target`, `flags`, `sizes`, `offsets` and the `inputs`' buffers. `setup` is the
    work that the inputs at `constant_inputs` alone decide, and its results are the last inputs.
    `binaries` has the machine code by cache key, and loading a plan adds what is missing there.
    `functions` are users' ops that have no kernel, and so the one thing here that is not data.
    """

    key: str  # of the program, if this is a setup
    target: str
    flags: Flags
    sizes: Mapping[str, SizeRange]
    offsets: tuple[Size, ...]  # that have to fit 32 bits
    buffers: Mapping[str, Buffer]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    kernels: tuple[KernelSource, ...]
    steps: tuple[Step, ...]
    arena: Arena | None
    constants: tuple[torch.Tensor, ...]
    functions: tuple[Any, ...]
    setup: Plan | None = None
    constant_inputs: tuple[int, ...] = ()
    binaries: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def __str__(self) -> str:
        ranges = (f"{x.low} <= {name} <= {x.high} by {x.step}" for name, x in self.sizes.items())
        lines = [f"for {self.target}, under {self.flags}", *map(ascii, ranges)]
        lines += [f"takes {', '.join(self.inputs)}; gives {', '.join(self.outputs)}"]
        lines += [f"{name}: {buffer}" for name, buffer in self.buffers.items()]
        lines += [f"kernel {k}: {kernel}" for k, kernel in enumerate(self.kernels)]
        setup = [f"setup, from the inputs at {self.constant_inputs}, {self.setup}", "each run,"]
        return "\n".join([*setup * bool(self.setup), *lines, *map(str, self.steps)])

    @property
    def given_inputs(self) -> tuple[str, ...]:
        """Those that do not come from the setup."""
        return self.inputs[: -len(self.setup.outputs)] if self.setup else self.inputs

    @property
    def launches(self) -> list[KernelCall]:
        return [step for step in self.steps if isinstance(step, KernelCall)]

    @property
    def torch_calls(self) -> list[TorchCall]:
        return [step for step in self.steps if isinstance(step, TorchCall)]

    def evaluate(self, shape: Sequence[Size], sizes: Mapping[str, int]) -> tuple[int, ...]:
        if str not in map(type, shape):
            return tuple(shape)  # type: ignore[arg-type]
        variables = {x.variable: sizes[name] for name, x in self.sizes.items()}
        return tuple(n if isinstance(n, int) else eval(_compiled(n), variables) for n in shape)

    def objection(
        self, arguments: Sequence[Any], sizes: Mapping[str, int], device: torch.device
    ) -> str | None:
        """Which guard a call breaks, if any. Kernels get bare addresses, and would not notice."""
        if (flags := Flags.now()) != self.flags:
            return f"the kernels were compiled under {self.flags}, and are called under {flags}"
        for name, (_, low, high, step) in self.sizes.items():
            if name not in sizes or not low <= sizes[name] <= high or sizes[name] % step:
                allowed = f"from {low} to {high} in steps of {step}"
                return f"the kernels take the size {name!r} {allowed}, not {sizes.get(name)}"
        if max(self.evaluate(self.offsets, sizes), default=0) > LARGEST_INT32_INDEX:
            return "the kernels count in 32 bits, which these sizes exceed"
        if len(arguments) != (count := len(self.given_inputs)):
            return f"the kernels take {count} inputs, not {len(arguments)}"
        found = (
            self._misfit(self.buffers[name], x, sizes, device)
            for name, x in zip(self.inputs, arguments)
        )
        return next(filter(None, found), None)

    def _misfit(
        self, buffer: Buffer, x: Any, sizes: Mapping[str, int], device: torch.device
    ) -> str | None:
        if buffer.is_number:
            return None
        shape, strides = self.evaluate(buffer.shape, sizes), self.evaluate(buffer.strides, sizes)
        expected = buffer.dtype, shape, device
        given = (x.dtype, tuple(x.shape), x.device) if isinstance(x, torch.Tensor) else (type(x),)
        if given != expected:
            was, now = (", ".join(map(str, facts)) for facts in (expected, given))
            return f"a kernel's input was compiled as {was}, and is given as {now}"
        axes = zip(shape, strides, own := x.stride())
        if own != strides and x.numel() and any(n > 1 and a != b for n, a, b in axes):
            return f"a kernel's input was compiled for the strides {strides}, and has {x.stride()}"
        if buffer.is_aligned and x.data_ptr() % ALIGNMENT:
            return f"a kernel's input was compiled to start on {ALIGNMENT} bytes, and does not"
        return None


def parts_of(whole: Any) -> list[Any]:
    """A plan or a generated module, and then its setup if it has one."""
    return [whole] if whole.setup is None else [whole, whole.setup]


@functools.lru_cache(1024)
def _compiled(size: str) -> Any:
    return compile(size, "<size>", "eval")
