"""What one compiled variant of a program may assume about its sizes and its target."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.target import ALIGNMENT, Target
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.symbolic.expressions import Atom, Size, interval
from triweld.support.flags import DEFAULT_FLAGS, Flags


@dataclass(frozen=True)
class Specialisation:
    """A target and a range for each symbol. If 16 divides its top, 16 divides the symbol."""

    target: Target
    ranges: Mapping[str, tuple[int, int]]
    flags: Flags = DEFAULT_FLAGS
    large_blocks: bool = False  # for the interpreter
    is_portable: bool = False  # no TMA, epilogue subtiling or PTX, so a CPU can run a GPU's plan
    checks_indices: bool = True  # a kernel that is timed on made-up indices only masks them
    likely_sizes: Mapping[str, int] | None = None  # in a general plan, what configs are chosen for

    @property
    def tf32(self) -> bool:
        return self.flags.tf32

    @property
    def gpu(self) -> GpuTarget | None:
        """The chip, if kernels may use what only a GPU can run."""
        return self.target if isinstance(self.target, GpuTarget) and not self.is_portable else None

    @property
    def may_use_ptx(self) -> bool:
        return self.gpu is not None

    @property
    def runs_on_a_cpu(self) -> bool:
        """Whether the kernel is for a CPU, and not to run exactly what a GPU would."""
        return self.large_blocks or not self.may_use_ptx

    @property
    def gpu_with_fp8(self) -> GpuTarget | None:
        return self.gpu if self.gpu and self.gpu.has_fp8 else None

    def dot_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """What `tl.dot` is given. Where it lacks a type of 8 bits, a wider float is exact."""
        is_native = self.gpu_with_fp8 if dtype.is_floating_point else self.may_use_ptx
        if dtype.itemsize > 1 or is_native or self.target.multiplies_in_words(dtype):
            return dtype
        return torch.float16 if self.target.has_tensor_cores else torch.float32

    def rounds_to_tf32(self, dtype: torch.dtype) -> bool:
        """Whether a GEMM's operands of that dtype are rounded on their way to the tensor cores."""
        return self.tf32 and dtype == torch.float32 and self.may_use_ptx

    def smallest(self, size: Size) -> int:
        return interval(size, self.ranges)[0]

    def largest(self, size: Size) -> int:
        return interval(size, self.ranges)[1]

    def likely(self, size: Size) -> int:
        return self.largest(size) if self.likely_sizes is None else self.model.guess(size)

    @property
    def guards_its_offsets(self) -> bool:
        """Whether offsets have 32 bits whatever the ranges, and a guard refuses larger calls."""
        return self.likely_sizes is not None and self.may_use_ptx

    def divisor(self, size: Size) -> int:
        """The largest power of two, up to 16, that is known to divide `size`."""
        terms = {(): size} if isinstance(size, int) else size.terms
        known = (count * math.prod(map(self._divisor, atoms)) for atoms, count in terms.items())
        return math.gcd(ALIGNMENT, *known)

    def _divisor(self, atom: Atom) -> int:
        if atom.kind == "symbol":
            return 1 if self.ranges[atom.name][1] % ALIGNMENT else ALIGNMENT
        if atom.kind in ("%", "min", "max"):
            return min(map(self.divisor, atom.args))
        if atom.kind == "//" and isinstance(by := atom.args[1], int):
            whole = self.divisor(atom.args[0])
            return 1 if whole % by else whole // by
        return 1

    @property
    def model(self) -> TimeModel:
        """The time model, with each size at its likely or else its largest value."""
        hints = self.likely_sizes or {name: high for name, (_, high) in self.ranges.items()}
        return TimeModel(self.target, hints, self.tf32)
