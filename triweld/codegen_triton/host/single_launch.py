"""One launch as a program of its own, so that it can be generated and run with other configs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from triweld.codegen_triton.host.launch import Launch
from triweld.codegen_triton.host.module import Module, generate_module
from triweld.fusion.schedule.config import KernelConfig
from triweld.fusion.schedule.program import schedule_program
from triweld.fusion.targets.target import Target
from triweld.graph.program import Program, extract


class SingleLaunch:
    def __init__(self, launch: Launch, target: Target | None = None) -> None:
        node, known = launch.node, launch.specialisation
        self.program, outside = extract("single_launch", [node], node.results)
        self.specialisation = dataclasses.replace(known, target=target or known.target)
        self.strides = [launch.strides[value] for value in outside]
        pairs = zip(self.program.inputs, outside)
        self.misaligned = [inner for inner, value in pairs if value in launch.misaligned]
        self._body = node.attrs["body"]

    def module(
        self, program: Program, chosen: Mapping[Program, KernelConfig] | None = None
    ) -> Module:
        """For a program with the same inputs."""
        return generate_module(
            schedule_program(program, self.strides, self.specialisation, self.misaligned, chosen)
        )

    def module_with(self, config: KernelConfig | None) -> Module:
        return self.module(self.program, {self._body: config} if config else None)

    def launch_with(self, config: KernelConfig | None) -> Launch:
        return self.module_with(config).launches[0]
