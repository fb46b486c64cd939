"""Which notebook cell put what into a builder, so that running it again replaces that.

A cell is known by the id that its notebook sends, or else by its text. Outside IPython there is one
cell, and it runs once.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from triweld.graph.nodes import Input, Node
from triweld.support.errors import SourceLine, running_shell


@dataclass(eq=False)
class Cell:
    inputs: list[Input] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    names: dict[str, SourceLine | None] = field(default_factory=dict)


class Cells:
    """The latest run of each cell, in the order in which they first ran."""

    def __init__(self) -> None:
        self.current = Cell()
        self._cells: dict[str | None, Cell] = {None: self.current}
        self._run: Any = None

    def follow_the_shell(self) -> bool:
        """Start a new record if a cell has begun to run since the last call, and say if one has."""
        shell = running_shell()
        run = shell.displayhook.exec_result if shell else None
        if run is None or run is self._run:
            return False
        self._run = run
        self.current = self._cells[run.info.cell_id or run.info.raw_cell] = Cell()
        return True

    @property
    def inputs(self) -> list[Input]:
        return [value for cell in self._cells.values() for value in cell.inputs]

    @property
    def nodes(self) -> list[Node]:
        return [node for cell in self._cells.values() for node in cell.nodes]

    @property
    def earlier_nodes(self) -> list[Node]:
        earlier = takewhile(lambda cell: cell is not self.current, self._cells.values())
        return [node for cell in earlier for node in cell.nodes]

    def owner_of(self, name: str) -> Cell | None:
        return next((cell for cell in self._cells.values() if name in cell.names), None)
