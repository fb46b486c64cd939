"""Which tiles are kept in a thread's scratch memory. The rest are computed where they are read."""

from __future__ import annotations

from collections import Counter, defaultdict

from triweld.codegen_c.bounds import Bound, Bounds
from triweld.codegen_c.ir import WRITES, Axes, Function, Node, bits, seen_through, through_views
from triweld.codegen_c.panels import Panels, panels_of

ALWAYS_STORED = ("copy", "carried", "reduce", "scan", "dot")
STATEMENTS = (*WRITES, "assert", "assign", "for", "if", "else")
WORTH_STORING = 6  # instructions for each vector; fewer are done again more cheaply
SHORTEST_LINE = 16  # elements; a narrower tile gains nothing from being transposed
FEW_ROWS, MOST_INDIRECT = 16, 512  # as in gemm.c and kernel.h
_WORK = {"view": 0, "constant": 0, "libdevice": 12, "divf": 8, "precise_divf": 8, "exp2": 10}
_WORK |= {"precise_sqrt": 8, "mulhiui": 4, "maximumf": 2}

Reads = frozenset[tuple[Node, Axes]]


class Storage:
    def __init__(self, function: Function, bounds: Bounds) -> None:
        self.bounds, self.facts = bounds, bounds.facts
        nodes = [node for node in function.nodes if self.is_live(node)]
        self.users: defaultdict[Node, list[Node]] = defaultdict(list)
        for node in nodes:
            for operand in dict.fromkeys(node.operands):
                self.users[operand].append(node)
        writes = {(node.attribute, node.loops) for node in nodes if node.kind in WRITES}
        self.stored = {node for node in nodes if node.kind in ALWAYS_STORED}
        self.stored |= {  # only a write within a load's own loop can come before its last use
            x
            for x in nodes
            if x.kind == "load" and any(k == x.attribute and at >= x.loops for k, at in writes)
        }
        self.indirect: set[Node] = set()  # GEMMs that find each left row by a table of offsets
        self.panels: dict[Node, Panels] = {}  # GEMMs whose right operand is stored so
        for node in nodes:
            if node.kind == "dot":
                self._store_operands(node, function)
        self._store_transposed(nodes)
        self._store_costly(nodes)
        self.indirect = {dot for dot in self.indirect if dot.operands[0] not in self.stored}
        self.panels = {k: x for k, x in self.panels.items() if k.operands[1] not in self.stored}
        self._shared: dict[Node, Node] = {}
        self._reads: dict[Node, Reads] = {}
        for node in nodes:
            self._reads[node] = self.reads_to_compute(node)
            if node.kind == "assign":
                self._accumulate_in_place(node)
                self._start_in_place(node)
        accesses = Counter(x.attribute for x in nodes if x.kind in ("load", *WRITES))
        stores = (x for x in function.body if x.kind == "store" and accesses[x.attribute] == 1)
        # The store of each GEMM that sums straight into its tensor, and so needs no tile.
        self.direct = {x.operands[2]: x for x in stores if self._is_direct(x, function)}

    def is_live(self, node: Node) -> bool:
        if node.kind == "assign":
            return node.attribute in self.bounds.demand
        return node.kind in STATEMENTS or node in self.bounds.demand

    def owner(self, node: Node) -> Node:
        """The node whose memory holds this one."""
        while node in self._shared:
            node = self._shared[node]
        return node

    def reads(self, node: Node) -> Reads:
        """The stored tiles and the loads that reading a node comes down to."""
        own = {(node, node.axes)} if node in self.stored or node.kind == "load" else set()
        return frozenset(own) if node in self.stored else self._reads[node] | own

    def reads_to_compute(self, node: Node) -> Reads:
        found: set[tuple[Node, Axes]] = set()
        for k, operand in enumerate(node.operands):
            axes = node.attribute if node.kind == "view" else operand.axes
            axes = (None,) if (node.kind, k) == ("gather", 0) else axes
            found |= {
                (leaf, seen_through(inner, axes, None)) for leaf, inner in self.reads(operand)
            }
        return frozenset(found)

    def _store_operands(self, dot: Node, function: Function) -> None:
        """Store a GEMM's operands, but for those that lie at fixed strides or in panels."""
        (rows, columns), depth = self.bounds.domain(dot), self.bounds.depth(dot)
        for operand, extents in zip(dot.operands, [(rows, depth), (depth, columns)]):
            base, axes = through_views(operand)
            if base.kind == "load":
                offset, mask, _ = base.operands
                pairs = zip(self.bounds.of_mask[mask], seen_through(axes, extents, frozenset()))
                is_unmasked = mask in self.bounds.pure_masks and all(a <= b for a, b in pairs)
                if is_unmasked and base.type == dot.attribute and self.facts[offset].is_linear:
                    continue
                is_right = is_unmasked and operand is not dot.operands[0]
                if is_right and (panels := panels_of(dot, function, self.bounds)):
                    self.panels[dot] = panels
                    continue
            if operand is dot.operands[0] and self._has_whole_rows(dot, depth):
                self.indirect.add(dot)
            else:
                self.stored.add(base)

    def _has_whole_rows(self, dot: Node, depth: frozenset[Bound]) -> bool:
        """Whether each row of the left operand is contiguous or zero, as in a convolution."""
        left = dot.operands[0]
        if left.kind != "load" or left.type != dot.attribute or bits(left.type) < 32:
            return False
        (offset, mask, other), (rows, columns) = left.operands, left.shape
        is_contiguous = self.facts[offset].steps[1] == 1 and 1 not in self.facts[offset].bends
        fits = FEW_ROWS < rows <= MOST_INDIRECT and columns <= MOST_INDIRECT
        return fits and is_contiguous and other.is_constant(0) and self.is_even(mask, 1, depth)

    def is_even(self, mask: Node, axis: int, within: frozenset[Bound]) -> bool:
        """Whether a mask is the same all along an axis, within those bounds."""
        if axis not in self.facts[mask].varies:
            return True
        if mask.kind == "view":
            return self.is_even(mask.operands[0], mask.attribute.index(axis), within)
        if mask.kind == "andi":
            return all(self.is_even(x, axis, within) for x in mask.operands)
        return mask in self.bounds.pure_masks and self.bounds.of_mask[mask][axis] <= within

    def _is_direct(self, store: Node, function: Function) -> bool:
        offset, mask, dot = store.operands
        if dot.kind != "dot" or dot not in function.body or self.users[dot] != [store]:
            return False
        fact = self.facts[offset]
        is_matrix = fact.is_linear and fact.first is not None and 1 in fact.steps
        is_matrix &= dot not in (*self.indirect, *self.panels) or fact.steps[1] == 1
        is_whole = mask in self.bounds.pure_masks and 0 not in fact.steps
        return is_matrix and is_whole and dot.operands[2].is_constant(0)

    def _store_transposed(self, nodes: list[Node]) -> None:
        """Store each load that runs across its store, so that it copies whole lines."""
        along: dict[Node, set[int]] = defaultdict(set)  # the axes that its stores are contiguous in
        for node in reversed(nodes):
            if node.kind in ("load", "store") and min(node.shape, default=0) >= SHORTEST_LINE:
                steps = self.facts[node.operands[0]].steps
                if node.kind == "store":
                    along[node] = {axis for axis, step in enumerate(steps) if step == 1}
                elif 1 in steps and any(steps[axis] not in (0, 1) for axis in along[node]):
                    self.stored.add(node)
            if node.kind != "view" and node not in self.stored:
                for operand in node.operands:
                    along[operand] |= along[node]

    def _store_costly(self, nodes: list[Node]) -> None:
        """Store each float that would otherwise be computed several times over."""
        readers: dict[Node, frozenset[Node]] = {}
        for node in reversed(nodes):
            is_root = node in self.stored or node.kind in STATEMENTS
            readers[node] = frozenset([node]) if is_root else self._readers(node, readers)
        work: dict[Node, int] = {}
        for node in nodes:
            total = self.own_work(node) + sum(work[x] for x in node.operands)
            users = self.users[node]
            forks = all(readers[user] != self._readers(node, readers) for user in users)
            repeats = any(user.loops > node.loops or self._is_broadcast(user) for user in users)
            is_candidate = node.is_float and node.kind not in (*STATEMENTS, "view")
            is_candidate |= _is_chosen_by_floats(node)
            if is_candidate and total >= WORTH_STORING and (forks or repeats):
                self.stored.add(node)
            work[node] = 0 if node in self.stored else min(total, WORTH_STORING)

    def _readers(self, node: Node, readers: dict[Node, frozenset[Node]]) -> frozenset[Node]:
        return frozenset().union(*(readers[user] for user in self.users[node]))

    def own_work(self, node: Node) -> int:
        if node.kind in STATEMENTS:
            return 0
        if node.kind == "load":
            steps = self.facts[node.operands[0]].steps
            return 1 if 1 in steps or not self.facts[node].varies else WORTH_STORING
        if not node.is_float and self.facts[node].first is not None:
            return 0  # indices and their masks are scalars in the loops
        return _WORK.get(node.kind, 1)

    def _is_broadcast(self, node: Node) -> bool:
        if node.kind != "view":
            return False
        grows = any(size > 1 for axis, size in enumerate(node.shape) if axis not in node.attribute)
        return grows or any(map(self._is_broadcast, self.users[node]))

    def _accumulate_in_place(self, assignment: Node) -> None:
        """Let a GEMM add to the loop's variable itself, if nothing else reads the old value."""
        (copy,), carried = assignment.operands, assignment.attribute
        if copy.kind != "copy" or (dot := copy.operands[0]).kind != "dot":
            return
        inside = [user for user in self.users[carried] if user.loops >= copy.loops]
        start = dot.operands[2]
        is_direct = start is carried and inside == [dot]
        is_scaled = inside == [start] and start.kind == "mulf" and self.users[start] == [dot]
        if (is_direct or is_scaled) and dot.loops == copy.loops and start not in dot.operands[:2]:
            self._shared |= {dot: carried, copy: carried}

    def _start_in_place(self, assignment: Node) -> None:
        """Let a loop's variable take over the tile of a product that nothing reads afterwards."""
        (start,), carried = assignment.operands, assignment.attribute
        is_own = start.kind in ("dot", "carried") and start.loops == assignment.loops
        if is_own and self._is_read_only_before(start, assignment):
            self._shared[carried] = start

    def _is_read_only_before(self, node: Node, last: Node) -> bool:
        """Whether all that computes from `node` has been stored by the statement `last`."""
        positions, users = self.facts.positions, self.users[node]
        inlined = (x for x in users if x not in self.stored and x.kind not in STATEMENTS)
        are_early = all(positions[user] <= positions[last] for user in users)
        return are_early and all(self._is_read_only_before(x, last) for x in inlined)


def _is_chosen_by_floats(node: Node) -> bool:
    """Whether it is an integer such as a float's sort key, which has no structure to lose."""
    test = node.operands[0] if node.kind == "select" else node
    return test is not node and test.kind == "compare" and test.operands[0].is_float
