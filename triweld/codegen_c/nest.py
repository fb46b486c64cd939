"""One loop nest as C: its outer loops, its vector loop, and what each of its roots writes."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from triweld.codegen_c.bounds import Bound, identity
from triweld.codegen_c.ir import ARITHMETIC_SCANS, ATOMICS, WRITES, Node, Region, unsupported
from triweld.codegen_c.lanes import (
    ORIGIN,
    TRUE,
    Coordinate,
    Lanes,
    Point,
    Term,
    each_lane,
    first_lane,
)
from triweld.codegen_c.layout import Layout
from triweld.codegen_c.prefetch import Prefetch
from triweld.codegen_c.steps import Step, destination, inputs_of, tensor_accesses
from triweld.codegen_c.templates import expression, literal, register
from triweld.support.names import Namer

ACCUMULATORS = 4  # taken in turn, so that an addition need not wait for the one before
MOST_UNROLLED = 12  # statements; in a longer loop, the turns cost little
ROWS_AHEAD = 12  # that a scatter prefetches

# An fp32 sum of more terms than this is cut into stretches, whose sums are added in fp64. Otherwise
# its rounding error would grow with its length.
LONGEST_SUM_ACROSS, STRETCH_ACROSS = 64, 32  # where each lane has its own result
LONGEST_SUM_ALONG, STRETCH_ALONG = 4096, 2048  # where several accumulators share the terms


def extent(scalars: Lanes, size: int, bounds: Iterable[Bound]) -> str:
    """How many lanes of an axis count."""
    count = str(size)
    for bound in sorted(bounds):
        sides = bound.comparison.operands
        first, limit = (scalars.value(x, (ORIGIN,) * len(x.shape)).code for x in sides)
        count = scalars.define("i32", f"count_below({first}, {limit}, {count})", 0).code
    return count


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def block(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *indented(lines), "}"]


def nest_code(step: Step, layout: Layout, namer: Namer) -> list[str]:
    return _Nest(step, layout, namer).code()


class _Nest:
    def __init__(self, step: Step, layout: Layout, namer: Namer) -> None:
        self.step, self.layout, self.namer = step, layout, namer
        self.axis = layout.vector_axis[step]
        self.outer = [axis for axis in range(len(step.shape)) if axis != self.axis]
        self.lanes = Lanes(layout, namer, len(self.outer), step.filled)
        self.lanes.is_in_registers = layout.is_in_registers(step)
        terms = {axis: Term(f"i{axis}", level) for level, axis in enumerate(self.outer, 1)}
        terms[self.axis] = Term("start", self.lanes.run_level, 1)
        self.point: Point = tuple(Coordinate(terms[k], x) for k, x in enumerate(step.extents))
        self.before_nest: list[str] = []
        self.before_row: list[str] = []
        self.writes: list[str] = []
        self.guards: list[str] = []  # of those writes that have one for the whole row
        self.after_stretch: list[str] = []  # of the vector axis
        self.after_row: list[str] = []
        self.after_step: defaultdict[int, list[str]] = defaultdict(list)  # of each outer axis
        self.after_nest: list[str] = []
        self.takes_turns = False  # among several accumulators

    def code(self) -> list[str]:
        step, levels, scalars = self.step, self.lanes.lines, Lanes(self.layout, self.namer)
        counts = [extent(scalars, *pair) for pair in zip(step.shape, step.extents)] or ["1"]
        for node in self._products_in_order() if self.lanes.is_in_registers else ():
            self.lanes.value(node, self.point)
        for root in step.roots:
            self._emit(root)
        skips_rows = self._skips_rows()
        if skips_rows:
            self._prefetch_a_later_row()
        for prefetch in () if skips_rows else self.layout.prefetches[step]:
            self._prefetch(prefetch)
        body = [*levels[-1], *self.writes]
        is_unrolled = self.takes_turns and len(body) <= MOST_UNROLLED and not self.lanes.has_runs
        macro = "FOUR_VECTORS_AT_ONCE" if is_unrolled else "EACH_VECTOR"
        macro = "OVERLAPPING_VECTORS" if self.lanes.has_runs and self._may_repeat() else macro
        head = f"{macro}("
        if self.lanes.is_in_registers:  # past a run's end, a variable's lanes still count
            body = [f"const i32 kept = {'count' if self.lanes.has_runs else 'LANES'};", *body]
            head = head if self.lanes.has_runs else f"ONE_VECTOR({step.shape[-1]},"
        lines = [*levels[-2], head, *indented(body), ")"]
        if self.after_stretch:
            flush = block("if (end >= due)", [*self.after_stretch, f"due = end + {STRETCH_ALONG};"])
            self.before_row.append(f"i32 due = {STRETCH_ALONG};")
            lines = ["end = MINIMUM(end, due);", *lines, *flush]
        if self.lanes.has_runs or self.after_stretch:
            head = f"for (i32 start = 0, end; end = {counts[self.axis]}, start < end; start = end)"
            lines = block(head, lines)
        else:
            lines = [f"const i32 start = 0, end = {counts[self.axis]};", *lines]
        lines = [*self.before_row, *lines, *self.after_row]
        for level, axis in reversed(list(enumerate(self.outer, 1))):
            head = f"for (i32 i{axis} = 0; i{axis} < {counts[axis]}; i{axis}++)"
            lines = [*levels[level], *lines, *self.after_step[axis]]
            lines = self._over_wanted_rows(head, lines) if skips_rows else block(head, lines)
        # Loads are moved out of the loops, so an empty nest must not begin.
        guard = " && ".join(f"{count} > 0" for count in counts if not count.isdigit())
        lines = block(f"if ({guard})", [*levels[0], *lines]) if guard else [*levels[0], *lines]
        return block("", [*scalars.lines[0], *self.before_nest, *lines, *self.after_nest])

    def _skips_rows(self) -> bool:
        """Whether it is a scatter's, and all its writes have masks that hold for whole rows."""
        adds = any(root.kind in ATOMICS for root in self.step.roots)
        return adds and self.outer == [0] and len(self.guards) == len(self.writes)

    def _over_wanted_rows(self, head: str, body: list[str]) -> list[str]:
        """List those rows first. A branch for each would be mispredicted about half the time."""
        listing = ["const i32 later = i0;", *self.lanes.lines[1], "rows[listed] = i0;"]
        listing.append(f"listed += ({' | '.join(self.guards)}) != 0;")
        current = f"const i32 i0 = rows[k], later = rows[MINIMUM(k + {ROWS_AHEAD}, listed - 1)];"
        return [
            f"i32 rows[{self.step.shape[0]}], listed = 0;",
            *block(head, listing),
            *block("for (i32 k = 0; k < listed; k++)", [current, *body]),
        ]

    def _prefetch_a_later_row(self) -> None:
        storage = self.layout.storage
        point = self.point[0]._replace(term=Term("later", 1)), self.point[1]
        found = {x for root in self.step.roots for x in tensor_accesses(root, storage)}
        for access in (x for x in storage.facts if (x, (0, 1)) in found):  # in the kernel's order
            if (offset := self.lanes.value(access.operands[0], point)).step == 1:
                address = first_lane(f"argument{access.attribute}", offset)
                self.writes.append(f"__builtin_prefetch({address}, 0, 3);")

    def _products_in_order(self) -> list[Node]:
        """The roots' chains of `tl.fma` as the source interleaves them, to spare registers."""
        found, pending = [], [x.operands[0] for x in self.step.roots if x.kind == "copy"]
        stored = self.layout.storage.stored
        while pending:
            if (node := pending.pop()).kind in ("fma", "select") and node not in stored:
                found.append(node)
                pending.append(node.operands[2])
        return sorted(found, key=self.layout.storage.facts.positions.__getitem__)

    def _may_repeat(self) -> bool:
        """Whether it only copies from tensors to tiles."""
        return all(root.kind == "load" for root in self.step.roots)

    def _emit(self, root: Node) -> None:
        if root.kind in WRITES:
            offset, mask = (self.lanes.value(x, self.point) for x in root.operands[:2])
            values = map(self._vector, root.operands[2:])
            how = root.kind.removeprefix("atomic_") if root.kind in ATOMICS else "store"
            self._write(f"argument{root.attribute}", root.type, offset, mask, *values, how=how)
        elif root.kind == "assert":
            holds, failure = self.lanes.value(root.operands[0], self.point), root.attribute + 1
            if holds.step == 0:
                self.lanes.lines[holds.level].append(f"if (!{holds.code}) return {failure};")
            else:
                self.writes.append(f"if (any_false({holds.code}, count)) return {failure};")
        elif root.kind == "reduce":
            self._reduce(root)
        elif root.kind == "scan" and root.attribute.region:
            self._scan_tuples(root, root.attribute.region)
        elif root.kind == "scan":
            self._scan(root)
        elif (tile := destination(root, self.layout.storage)) in self.layout.tiles:
            source = root if root in self.step.filled else inputs_of(root)[0]
            self._write_tile(tile, self.point, self._vector(source))

    def _prefetch(self, prefetch: Prefetch) -> None:
        access, loop, locality, distance = prefetch
        offset = access.operands[0]
        steps, point = self.layout.storage.facts[offset].steps, self.point
        step = steps[0] if distance and len(steps) == 1 else 1
        if steps[self.axis] != step:  # a transposed tile's lines lie along the other axis
            if 1 not in steps or len(set(self.step.shape)) > 1:
                return
            point = tuple(Coordinate(x.term) for x in reversed(point))
        lanes = self.lanes if distance else self.lanes.one_turn_later(loop)
        if (first := lanes.value(offset, point)).step is None:
            return
        address = first_lane(f"argument{access.attribute}", first, step)
        address = f"(char *)({address}) + {distance}" if distance else address
        self.writes.append(f"__builtin_prefetch({address}, 0, {locality});")

    def _vector(self, node: Node) -> str:
        return self.lanes.vector(self.lanes.value(node, self.point), node.type).code

    def _write_tile(self, tile: Node, point: Point, value: str) -> None:
        name, offset = self.lanes.tile_offset(tile, point)
        if tile in self.layout.registers and self.lanes.is_in_registers:
            self.writes.append(f"store_f32({first_lane(name, offset)}, {value}, kept);")
        else:
            self._write(name, register(tile.type), offset, TRUE, value)

    def _write(
        self, pointer: str, type: str, offset: Term, mask: Term, *values: str, how: str = "store"
    ) -> None:
        """Store or combine. It takes no atomic instruction, as no other thread has its elements."""
        wanted, step = "1" if mask.step == 0 else f"{mask.code}[lane]", len(values)
        if mask.step != 0 or offset.step != step:
            macro = "SCATTER(" if how == "store" else f"SCATTER_INTO({how}, "
            line = ", ".join(
                f"{macro}{type}, {wanted}, ({pointer} + {k})[{each_lane(offset)}], {value})"
                for k, value in enumerate(values)
            )
        elif step == 1:
            address = first_lane(pointer, offset)
            line = f"{how}_{type}({address}, {values[0]}, count)"
        else:
            address, rows = first_lane(pointer, offset, step), ", ".join(values)
            rows = f"({register(type)}v[]){{{rows}}}"
            line = f"store_interleaved_{type}({address}, {rows}, {step}, count)"
        if mask.step == 0 and mask != TRUE:
            self.guards += [mask.code] * (mask.level == 1)
            line = f"if ({mask.code}) {line}"
        self.writes.append(f"{line};")

    def _reduce(self, root: Node) -> None:
        axis, kind = root.attribute.axis, register(root.type)
        element, neutral = root.operands[0], _neutral(root)
        kept = (*self.point[:axis], *self.point[axis + 1 :])
        name, offset = self.lanes.tile_offset(root, kept)
        size = math.prod(root.shape)
        self.before_nest.append(f"for (i32 i = 0; i < {size}; i++) {name}[i] = {neutral};")
        if axis == self.axis:
            self._reduce_along(root, f"{name}[{offset.code}]")
            return
        so_far = self.lanes.read(name, kind, offset, TRUE, Term(f"splat_{kind}(0)", 0, None))
        self._write_tile(root, kept, _combined(root, [so_far.code, self._vector(element)]))
        if _is_an_fp32_sum(root) and element.shape[axis] > LONGEST_SUM_ACROSS and len(kept) == 1:
            wide = self.namer.numbered("wide")
            self.before_nest.append(f"f64 {wide}[{size}] = {{0}};")
            is_due = f"i{axis} % {STRETCH_ACROSS} == {STRETCH_ACROSS - 1}"
            self.after_step[axis].append(f"if ({is_due}) carry_over({name}, {wide}, {size}, 0);")
            self.after_nest.append(f"carry_over({name}, {wide}, {size}, 1);")

    def _reduce_along(self, root: Node, result: str) -> None:
        """Reduce along the vector axis, in registers."""
        kind, element, length = register(root.type), root.operands[0], self.step.shape[self.axis]
        count = 1 if length <= 64 else ACCUMULATORS
        self.takes_turns |= count > 1
        total, *rest = totals = [self.namer.numbered("total") for _ in range(count)]
        turn = " ".join(f"{old} = {new};" for old, new in zip(totals, [*rest, "next"]))
        if (root.attribute.combiner, root.type) == ("addf", "f64"):
            terms = f"first_lanes_f64(count, {self._vector(element)}, splat_f64(0))"
            self.before_row += [f"f64_sums {x} = {{0}};" for x in totals]
            self.writes.append(f"{{ f64_sums next = {total} + added_in_pairs({terms}); {turn} }}")
            self.after_row.append(f"{result} = total_of({' + '.join(totals)});")
            return
        self.before_row += [f"{kind}v {x} = splat_{kind}({_neutral(root)});" for x in totals]
        combined = self._fused(root, total) or _combined(root, [total, self._vector(element)])
        update = f"first_lanes_{kind}(count, {combined}, {total})"
        self.writes.append(f"{{ {kind}v next = {update}; {turn} }}")
        if _is_an_fp32_sum(root) and length > LONGEST_SUM_ALONG:
            wide = self.namer.numbered("wide")
            stretch = f"added_in_pairs(CONVERT({' + '.join(totals)}, f64v))"
            self.before_row.append(f"f64_sums {wide} = {{0}};")
            self.after_stretch += [f"{wide} += {stretch};", f"{' = '.join(totals)} = splat_f32(0);"]
            self.after_row.append(f"{result} = total_of({wide} + {stretch});")
            return
        self.after_row += [f"{total} = {_combined(root, [total, x])};" for x in rest]
        self.after_row.append(f"FOLD({kind}, {total}, {_combined(root, [total, 'other'])});")
        self.after_row.append(f"{result} = {total}[0];")

    def _fused(self, root: Node, total: str) -> str | None:
        """`total` plus a chain of `tl.fma` that starts from zero, as that chain from `total`."""
        node, factors = root.operands[0], []
        if node.kind == "select" and self.lanes.value(node.operands[0], self.point) == TRUE:
            node = node.operands[1]
        while node.kind == "fma" and node not in self.layout.storage.stored:
            *pair, node = node.operands
            factors.append(", ".join(map(self._vector, pair)))
        if not _is_an_fp32_sum(root) or not node.is_constant(0):
            return None
        return functools.reduce(lambda sum, x: f"multiply_add({x}, {sum})", factors, total)

    def _scan(self, root: Node) -> None:
        """Scan one element after another, and floats in fp64, as torch does on a CPU."""
        value, kind = self._vector(root.operands[0]), register(root.type)
        running, sign = self.namer.numbered("running"), ARITHMETIC_SCANS[root.attribute.combiner]
        self.before_row.append(f"{'f64' if root.is_float else kind} {running} = {_neutral(root)};")
        name, offset = self.lanes.tile_offset(root, self.point)
        element = f"{name}[{each_lane(offset)}] = {running} {sign}= {value}[lane];"
        self.writes.append(f"for (i32 lane = 0; lane < count; lane++) {element}")

    def _scan_tuples(self, root: Node, region: Region) -> None:
        """Scan a vector of tuples by Hillis and Steele's method, then add the carry."""
        names = {x: self.namer.numbered("s") for x in (*region.parameters, *region.body)}
        totals, given = (
            region.parameters[: len(root.operands)],
            region.parameters[len(root.operands) :],
        )

        def named(node: Node) -> str:
            if node.kind != "constant":  # Triton may move one of those out of the region
                return names[node]
            return f"splat_{register(node.type)}({literal(node.attribute, node.type)})"

        def defined(node: Node, code: str) -> str:
            return f"{register(node.type)}v {names[node]} = {code};"

        def combine(earlier: Iterable[str], mask: str) -> list[str]:
            lines = list(map(defined, totals, earlier))
            for x in (x for x in region.body if x.operands):
                lines.append(defined(x, expression(x, [*map(named, x.operands)], True)))
            for k, (x, y) in enumerate(zip(given, region.results)):
                chosen = f"select_{register(x.type)}({mask}, {named(y)}, {names[x]})"
                lines.append(f"__auto_type next{k} = {chosen};")
            return lines + [f"{names[x]} = next{k};" for k, x in enumerate(given)]

        begun, carries = self.namer.numbered("begun"), [f"carry_{names[x]}" for x in given]
        self.before_row.append(f"i32 {begun} = 0;")
        self.before_row += [f"{register(x.type)}v {y} = {{0}};" for x, y in zip(given, carries)]
        self.writes += [defined(x, self._vector(tile)) for x, tile in zip(given, root.operands)]
        for n in (1, 2, 4, 8):
            earlier = (f"MOVED_UP({register(x.type)}, {names[x]}, {n})" for x in given)
            self.writes += block(f"if ({n} < count)", combine(earlier, f"IOTA >= {n}"))
        self.writes += block(f"if ({begun}++)", combine(carries, "IOTA >= 0"))
        for x, carry in zip(given, carries):
            self.writes.append(f"{carry} = splat_{register(x.type)}({names[x]}[count - 1]);")
        self._write_tile(root, self.point, names[given[region.chosen]])


def _is_an_fp32_sum(reduction: Node) -> bool:
    return (reduction.attribute.combiner, reduction.type) == ("addf", "f32")


def _neutral(reduction: Node) -> str:
    if (number := identity(reduction.attribute.combiner, reduction.type)) is None:
        raise unsupported(f"a reduction that combines with {reduction.attribute.combiner}")
    return literal(number, reduction.type)


def _combined(reduction: Node, operands: Sequence[str]) -> str:
    return expression(
        Node(reduction.attribute.combiner, reduction.type, (), [reduction, reduction]),
        operands,
        True,
    )
