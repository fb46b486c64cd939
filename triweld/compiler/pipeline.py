"""The passes, in their order."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from triweld.compiler.engines import Engine, engine_for
from triweld.compiler.executable import Executable
from triweld.compiler.grouping import Passes
from triweld.compiler.hints import Hints
from triweld.fusion.loops.kinds import is_fusible
from triweld.fusion.targets.target import Target
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.calls import display_name
from triweld.graph.ops.group import body_of
from triweld.graph.ops.memory import write
from triweld.graph.passes.base import find_passes
from triweld.graph.program import Program
from triweld.graph.recurrence import recurrence
from triweld.support.errors import TriweldError
from triweld.support.flags import Flags

SIMPLIFY = (
    "simplify",
    "decompose",
    "dce",
    "remove_identity",
    "simplify",
    "cse",
    "fold_transposes",
    "fold_constants",  # any earlier, it would hide that a fill and its transpose are one operand
    "cse",
    "prune_rows",
    "accumulate_products",
)


class Pipeline(Passes):
    """Takes programs from their frontends to executables, under one set of options."""

    def simplify(self, program: Program, is_new: bool = True) -> Program:
        """Run the passes that need no target. The user's come first, if it `is_new` to them."""
        added = [each for each in find_passes(self.options.passes) if not each.on_groups]
        program, _ = self.run([*added * is_new, *SIMPLIFY], program, {})
        for node in filter(is_fallback, program):
            self.allow_fallback(display_name(node), node.line)
        return program

    def group(
        self,
        program: Program,
        sizes: Mapping[str, int],
        device: torch.device,
        strides: Mapping[Value, tuple[int, ...]] | None = None,
        flags: Flags | None = None,
        has_setup: bool = False,
        ranges: Mapping[str, range] | None = None,
    ) -> Executable:
        """`sizes`, the inputs' `strides` and torch's `flags` are hints: the result runs at any."""
        hints = Hints(dict(sizes), strides or {}, flags or Flags.now(), ranges or {})
        return Executable(program, self, hints, self.target_for(device), has_setup)

    def target_for(self, device: torch.device) -> Target:
        """What a program on that device is grouped for."""
        is_the_engines = self.options.target is None and device.type == "cpu"
        return self.engine_for(device).target if is_the_engines else self.options.target_for(device)

    def engine_for(self, device: torch.device) -> Engine:
        return engine_for(device, self.options)

    def allow_fallback(self, name: str, line: object) -> None:
        if self.options.fallback == "error":
            where = f" at {line}" if line else ""
            hint = 'with fallback="allow" it runs in eager, and the rest is still fused'
            raise TriweldError(f"Triweld has no kernel for {name}{where}", hint=hint)


def is_fallback(node: Node) -> bool:
    has_a_kernel = is_fusible(node) or node.op in (write, recurrence) or body_of(node) is not None
    return not (has_a_kernel or node.op.library)
