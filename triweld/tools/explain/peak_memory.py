"""The peak memory of a plan. A buffer lives from the launch that writes it to its last reader."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from itertools import accumulate

from triweld.codegen_triton.host.module import Launch, Module
from triweld.fusion.memory.layout import overwritten
from triweld.graph.eager.evaluate import concrete
from triweld.graph.nodes import Value
from triweld.graph.ops.memory import alias
from triweld.graph.program import Program


class Lifetimes:
    """Buffers go by any key. One that is not allocated here is the caller's, and does not count."""

    def __init__(self) -> None:
        self._time = 0
        self._spans: dict[Hashable, list[int]] = {}  # bytes, first launch, last launch

    def launch(self, read: Iterable[Hashable], allocated: Mapping[Hashable, int]) -> None:
        self._time += 1
        for key in filter(self._spans.__contains__, read):
            self._spans[key][2] = self._time
        for key, size in allocated.items():
            self._spans.setdefault(key, [size, self._time, self._time])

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
        changes = [0] * (self._time + 2)
        for size, first, last in self._spans.values():
            changes[first] += size
            changes[last + 1] -= size
        return max(accumulate(changes))
