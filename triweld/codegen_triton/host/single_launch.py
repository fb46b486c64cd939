"""One launch as a program of its own, so that other forms of it can be generated and run."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from triweld.codegen_triton.host.function import generate_module
from triweld.codegen_triton.host.module import Launch, Module
from triweld.fusion.schedule.config import Tiles
from triweld.fusion.targets.target import Target
from triweld.graph.program import Program, extract


class Alone:
    def __init__(self, launch: Launch, target: Target | None = None) -> None:
        node = launch.node
        self.program, outside = extract("alone", [node], node.results)
        self.setting = dataclasses.replace(launch.setting, target=target or launch.setting.target)
        self.strides = [launch.strides[value] for value in outside]
        pairs = zip(self.program.inputs, outside)
        self.misaligned = [inner for inner, value in pairs if value in launch.misaligned]
        self._body = node.attrs["body"]

    def module(self, program: Program, tiles: Mapping[Program, Tiles] | None = None) -> Module:
        """For a program with the same inputs."""
        return generate_module(program, self.strides, self.setting, self.misaligned, tiles)

    def module_with(self, tiles: Tiles | None) -> Module:
        return self.module(self.program, None if tiles is None else {self._body: tiles})

    def launch_with(self, tiles: Tiles | None) -> Launch:
        return self.module_with(tiles).launches[0]
