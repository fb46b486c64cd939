"""Finding the calls of higher-order ops, also inside checkpoints and other child graphs."""

from __future__ import annotations

from torch.fx import GraphModule

from triweld.frontend.higher_order.flex import route_flex_attention
from triweld.frontend.higher_order.scans import route_scan
from triweld.support.compat.of_torch import HigherOrderOperator

_ROUTES = {"associative_scan": route_scan, "flex_attention": route_flex_attention}


def route_higher_order_ops(module: GraphModule) -> None:
    for owner in [child for child in module.modules() if isinstance(child, GraphModule)]:
        calls = (x for x in owner.graph.nodes if isinstance(x.target, HigherOrderOperator))
        if routed := [x for x in calls if x.target.name() in _ROUTES]:
            for node in routed:
                _ROUTES[node.target.name()](node)
            owner.recompile()
