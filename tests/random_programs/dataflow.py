"""Which of a program's ops and results docs/numerics.md excuses, found from an eager run alone."""

from typing import NamedTuple
from unittest import mock

import networkx as nx
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

PRODUCTS = {"mm", "bmm", "mv", "dot"}
EXPONENTIALS = {"_softmax", "_safe_softmax", "_log_softmax", "exp"}
SELECTS = {"masked_fill", "where", "tril", "triu"}


def name_of(op):
    return op.overloadpacket.__name__.removesuffix("_")


class Attention(NamedTuple):
    """`ops` lie between its products. `reach` has all that depend on its weights."""

    ops: set
    reach: set
    dtypes: set  # of its products
    has_a_mask: bool
    drops_weights: bool


class Dataflow(TorchDispatchMode):
    """A graph of the ops that run inside it, which are numbered in order. Views are left out."""

    def __init__(self):
        super().__init__()
        self.graph, self.is_in_backward = nx.DiGraph(), False
        self.count, self._writers = 0, {}
        self._calls = []  # of scaled_dot_product_attention: the numbers of its ops, and its dtype

    def watching(self):
        """torch's math backend widens its operands, so its ops do not show a call's dtype."""
        attend = F.scaled_dot_product_attention

        def watched(query, *args, **kwargs):
            first, result = self.count, attend(query, *args, **kwargs)
            self._calls.append((range(first, self.count), query.dtype))
            return result

        return mock.patch.object(F, "scaled_dot_product_attention", watched)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        number, results = self.count, op(*args, **kwargs or {})
        self.count += 1
        made = _tensors(results)
        if made and not op.is_view and name_of(op) != "_unsafe_view":
            facts = {"name": name_of(op), "dtype": made[0].dtype, "backward": self.is_in_backward}
            self.graph.add_node(number, **facts)
            sources = map(self.writer_of, _tensors((args, kwargs)))
            self.graph.add_edges_from((x, number) for x in sources if x is not None)
            self._writers |= {x.untyped_storage(): number for x in made}
        return results

    def writer_of(self, tensor):
        return self._writers.get(tensor.untyped_storage())

    def attentions(self):
        """Each exponential between two products, and each call of the library's attention."""
        for op, name in self.graph.nodes("name"):
            if "scaled_dot_product" in name:
                yield Attention({op}, self.reach_of([op]), self._dtypes([op]), True, True)
            elif name in EXPONENTIALS:
                before, after = self._up_to_products(op, True), self._up_to_products(op, False)
                ends = [list(filter(self._is_product, side)) for side in (before, after)]
                if all(ends):
                    scores = before & self.reach_of(ends[0])
                    has_a_mask = not self._names(scores).isdisjoint({*SELECTS, "add", "sub"})
                    drops = not self._names(after).isdisjoint(SELECTS)
                    dtypes = self._dtypes(ends[0] + ends[1])
                    dtypes |= {dtype for ops, dtype in self._calls if op in ops}
                    yield Attention(scores | after, self.reach_of([op]), dtypes, has_a_mask, drops)

    def convolutions(self):
        return {op for op, name in self.graph.nodes("name") if name == "convolution"}

    def sums_of_products(self, results):
        """The additions of matmuls that have no other reader."""
        returned, found = set(map(self.writer_of, results)), set()
        for op, name in self.graph.nodes("name"):
            terms = list(self.graph.predecessors(op))
            are_products = all(self._is_product(x) or x in found for x in terms)
            are_private = all(self.graph.out_degree(x) == 1 and x not in returned for x in terms)
            if name == "add" and len(terms) == 2 and are_products and are_private:
                found.add(op)
        return found

    def reach_of_zero_gradients(self):
        nodes = self.graph.nodes(data=True)
        return self.reach_of(op for op, x in nodes if x["backward"] and "zeros" in x["name"])

    def reach_of(self, ops):
        return {x for op in ops for x in (op, *nx.descendants(self.graph, op))}

    def _up_to_products(self, start, is_upstream):
        found, pending = set(), [start]
        while pending:
            if (op := pending.pop()) not in found:
                found.add(op)
                step = self.graph.predecessors if is_upstream else self.graph.successors
                pending += () if self._is_product(op) else step(op)
        return found

    def _is_product(self, op):
        return self.graph.nodes[op]["name"] in PRODUCTS

    def _names(self, ops):
        return {self.graph.nodes[op]["name"] for op in ops}

    def _dtypes(self, ops):
        return {self.graph.nodes[op]["dtype"] for op in ops}


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]
