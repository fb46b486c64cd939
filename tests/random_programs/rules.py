"""Which rewrites, fusions and kinds of kernel a compile has used."""

import contextlib
from unittest import mock

from triweld.codegen_triton.host.launch import Launch
from triweld.compiler.grouping import GROUP, LAY_OUT
from triweld.compiler.pipeline import SIMPLIFY
from triweld.fusion.attention.block_mask import ruled_out
from triweld.fusion.attention.intervals import loaded_bounds
from triweld.fusion.loops.elementwise import computes
from triweld.fusion.memory.layout import overwritten
from triweld.graph.ops.group import body_of
from triweld.graph.ops.lookup import put, take
from triweld.graph.ops.memory import write
from triweld.graph.ops.parts import loaded_base
from triweld.graph.ops.patches import patches, patches_by_phase
from triweld.graph.ops.pointwise import multiply_add
from triweld.graph.ops.reductions import Scan
from triweld.graph.ops.shifted_sums import shifted_exponential, shifted_sum
from triweld.graph.passes.base import PASSES
from triweld.graph.passes.manager import PassManager
from triweld.graph.passes.rewriting import RuleSet


def _has(schedule, *ops):
    return any(node.op in ops for node in schedule.body)


# Each is asked of a kernel's schedule and of its loops.
FEATURES = {
    "pointwise chain": lambda s, n: n.kind == "pointwise" and sum(map(computes, s.body)) > 1,
    "pointwise siblings": lambda s, n: n.kind == "pointwise" and len(s.body.outputs) > 1,
    "pointwise in square tiles": lambda s, n: n.kind == "pointwise" and "m" in n.extents,
    "fused gather": lambda s, n: _has(s, take) and sum(map(computes, s.body)) > 1,
    "scatter": lambda s, n: _has(s, put),
    "several reductions of a row": lambda s, n: (
        n.kind == "reduction" and len(n.reduction_reads) > 1
    ),
    "scan": lambda s, n: any(isinstance(node.op, Scan) for node in s.body),
    "row walked in steps": lambda s, n: s.has_long_rows,
    "online softmax": lambda s, n: s.has_long_rows and any(map(shifted_exponential, s.body)),
    "Welford's variance": lambda s, n: s.has_long_rows and any(map(_is_a_variance, s.body)),
    "matmul with a masked tail": lambda s, n: s.config.peeled,
    "column sums beside rows": lambda s, n: n.part_size and "r" in n.extents,
    "matmul epilogue": lambda s, n: n.gemms and sum(map(computes, s.body)) > len(n.gemms),
    "matmuls sharing an operand": lambda s, n: n.gemms and n.partners,
    "matmuls in one accumulator": lambda s, n: len(n.gemms) > 1 and not n.partners,
    "operand sums in a matmul": lambda s, n: n.gemms and n.operand_sums,
    "row statistics in a matmul": lambda s, n: n.gemms and "n" in n.parts,
    "column statistics in a matmul": lambda s, n: n.gemms and "m" in n.parts,
    "implicit GEMM": lambda s, n: n.gemms and _has(s, patches),
    "implicit GEMM in phases": lambda s, n: n.gemms and _has(s, patches_by_phase),
    "direct convolution": lambda s, n: _has(s, multiply_add),
    "matmul by TMA": lambda s, n: s.config.tma,
    "persistent matmul": lambda s, n: s.config.persistent,
    "matmul with a subtiled epilogue": lambda s, n: s.config.subtiled,
    "skinny matmul": lambda s, n: n.gemms and s.config.blocks["m"] == 16 and _is_16_bit(n),
    "operand computed as it loads": lambda s, n: n.gemms and _has_a_prologue(n),
    "packed operand": lambda s, n: any(x.attrs["packing"][0] > 1 for x in n.gemms),
    "matmul in 8 bits": lambda s, n: any(x.operands[0].dtype.itemsize == 1 for x in n.gemms),
    "64-bit offsets": lambda s, n: s.uses_int64,
    "input updated in place": lambda s, n: _has(s, write) and any(map(computes, s.body)),
}
# Each is asked of an attention kernel's schedule and of its loops.
ATTENTION_FEATURES = {
    "attention forward": lambda s, n: n.softmax,
    "attention backward": lambda s, n: not n.softmax and not n.stores_tiles,
    "attention bias gradient": lambda s, n: n.stores_tiles,
    "attention with dropped weights": lambda s, n: any(n.conditions.values()),
    "attention with computed keys or values": lambda s, n: n.computed_streams,
    "attention that skips by what it loads": lambda s, n: _skips_by_what_it_loads(n),
    "attention by TMA": lambda s, n: s.config.tma,
    "attention with a loop for whole blocks": lambda s, n: s.config.peeled,
    "attention that skips masked blocks": lambda s, n: ruled_out(n) is not None,
}
# Each is asked of the record of `cluster`.
GROUPINGS = {
    "value recomputed": lambda record: _work(record.after) > _work(record.before),
    "scatter into an input": lambda record: any(map(_is_done_by_a_scatter, record.after)),
}


def every_rule():
    rules = {*FEATURES, *ATTENTION_FEATURES, *GROUPINGS}
    for each in (PASSES[name] for name in (*SIMPLIFY, *LAY_OUT, *GROUP)):
        if isinstance(each, RuleSet):
            rules.update(rule.name for listed in each.rules.values() for rule in listed)
        else:
            rules.add(each.name)
    return rules


class Watch:
    """`grouped` has each program as it went to codegen."""

    def __init__(self):
        self.fired, self.grouped = set(), []

    @contextlib.contextmanager
    def compiling(self):
        run, make = PassManager.run, Launch.__init__

        def watched_run(manager, program):
            result = run(manager, program)
            for record in manager.records:
                self._note_pass(record)
            if any(record.name == "cluster" for record in manager.records):
                self.grouped.append(result)
            return result

        def watched_launch(launch, *args, **kwargs):
            make(launch, *args, **kwargs)
            for schedule in launch.kernel.schedules:
                nest = schedule.nest
                table = ATTENTION_FEATURES if nest.kind == "attention" else FEATURES
                self.fired.update(name for name, holds in table.items() if holds(schedule, nest))

        with (
            mock.patch.object(PassManager, "run", watched_run),
            mock.patch.object(Launch, "__init__", watched_launch),
        ):
            yield

    def _note_pass(self, record):
        if isinstance(PASSES[record.name], RuleSet):
            self.fired.update(record.rules_fired)
        elif record.after.nodes != record.before.nodes:
            self.fired.add(record.name)
        if record.name == "cluster":
            self.fired.update(name for name, holds in GROUPINGS.items() if holds(record))


def _is_a_variance(node):
    return (found := shifted_sum(node)) and not found.is_exponential


def _work(program):
    nodes = (inner for node in program for inner in body_of(node) or [node])
    return sum(computes(node) for node in nodes if node.results)


def _is_done_by_a_scatter(node):
    return node.op is write and overwritten(node.operands[1]) is node.operands[0]


def _has_a_prologue(nest):
    return any(loaded_base(x).node for gemm in nest.gemms for x in gemm.operands[:2])


def _skips_by_what_it_loads(nest):
    return (test := ruled_out(nest, loaded_keys=True)) is not None and loaded_bounds([test])


def _is_16_bit(nest):
    return nest.gemms[0].operands[0].dtype.itemsize == 2
