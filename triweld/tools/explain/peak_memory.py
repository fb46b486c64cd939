"""The peak memory of a plan. A buffer lives from the launch that writes it to its last reader."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping

from triweld.codegen_triton.host.launch import Launch
from triweld.codegen_triton.host.module import Module
from triweld.fusion.memory.layout import overwritten
from triweld.graph.eager.evaluate import concrete
from triweld.graph.nodes import Value
from triweld.graph.ops.memory import alias
from triweld.graph.program import Program
from triweld.support.algorithms import dead_after


class Lifetimes:
    """Buffers go by any key. One that is not allocated here is the caller's, and does not count."""

    def __init__(self) -> None:
        self._touched: list[list[Hashable]] = []  # by each launch
        self._bytes: dict[Hashable, int] = {}
        self._allocated: list[int] = []  # the bytes, by each launch

    def launch(self, read: Iterable[Hashable], allocated: Mapping[Hashable, int]) -> None:
        new = {key: size for key, size in allocated.items() if key not in self._bytes}
        self._touched.append([*filter(self._bytes.__contains__, read), *new])
        self._allocated.append(sum(new.values()))
        self._bytes |= new

    def run(
        self,
        program: Program,
        module: Module,
        sizes: Mapping[str, int],
        keys: Mapping[Value, Hashable],
    ) -> None:
        """`keys` names the inputs and outputs that other programs share."""
        names: dict[Value, Hashable] = dict(keys)
        tuned = zip(program.outputs, module.program.outputs)  # tuning may have rebuilt the program
        names |= {new: keys[old] for old, new in tuned if old in keys}
        for node in (step.node if isinstance(step, Launch) else step for step in module.steps):
            allocated: dict[Hashable, int] = {}
            for value in node.results:
                base = node.operands[0] if node.op is alias else overwritten(value)
                names[value] = names.get(value, value) if base is None else names.get(base, base)
                if base is None:
                    allocated[names[value]] = (
                        concrete(value.type.numel, sizes) * value.dtype.itemsize
                    )
            self.launch((names.get(x, x) for x in node.operands), allocated)
        self.launch((names.get(x, x) for x in module.program.outputs), {})

    @property
    def peak(self) -> int:
        live = peak = 0
        for allocated, dead in zip(self._allocated, dead_after(self._touched)):
            peak = max(peak, live + allocated)
            live += allocated - sum(map(self._bytes.__getitem__, dead))
        return peak
