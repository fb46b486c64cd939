"""One launch as a program of its own, so that it can be generated and run with other configs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from triweld.codegen_triton.host.launch import Launch
from triweld.codegen_triton.host.module import Module, generate_module
from triweld.fusion.schedule.config import KernelConfig
from triweld.fusion.schedule.program import schedule_program
from triweld.graph.program import Program, extract, inline


class SingleLaunch:
    """`changes` are made to its specialisation."""

    def __init__(self, launch: Launch, **changes: Any) -> None:
        node, known = launch.node, launch.specialisation
        self.program, outside = extract("single_launch", [node], node.results)
        self.specialisation = dataclasses.replace(known, **changes)
        self.strides = [launch.strides[value] for value in outside]
        pairs = zip(self.program.inputs, outside)
        self.misaligned = [inner for inner, value in pairs if value in launch.misaligned]
        self._body = node.attrs["body"]

    def module_with(self, config: KernelConfig | None) -> Module:
        return self._generate(self.program, {self._body: config} if config else {})

    def launch_with(self, config: KernelConfig | None) -> Launch:
        return self.module_with(config).launches[0]

    def module_of(self, alternative: Program) -> Module:
        """With a grouped program in the place of the kernel."""
        outputs = inline(alternative, self.program.nodes[0].operands)
        return self._generate(self.program.replace(nodes=(), outputs=outputs), {})

    def _generate(self, program: Program, chosen: Mapping[Program, KernelConfig]) -> Module:
        return generate_module(
            schedule_program(program, self.strides, self.specialisation, self.misaligned, chosen)
        )
