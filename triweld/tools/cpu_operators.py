"""The operators that torch picks only for a CPU, under neutral names for a plan for a GPU."""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule

from triweld.frontend.aten.operators import define
from triweld.frontend.aten.table import aten
from triweld.support.compat.of_torch import schema_of


def _twin(op: Any, name: str) -> Any:
    return define(f"{name}({str(schema_of(op)).partition('(')[2]}", op, op)


ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_NAMES = {
    ATTENTION: "scaled_dot_product_attention",
    ATTENTION_BACKWARD: "scaled_dot_product_attention_backward",
    aten.mkldnn_rnn_layer.default: "lstm_layer",
    aten.mkldnn_rnn_layer_backward.default: "lstm_layer_backward",
}
TWINS = {op: _twin(op, name) for op, name in _NAMES.items()}


def with_neutral_operators(module: GraphModule) -> GraphModule:
    for node in module.graph.nodes:
        if node.op == "call_function" and node.target in TWINS:
            node.target = node.meta["original_aten"] = TWINS[node.target]
    return module


def neutral_name(name: str) -> str:
    return next((str(twin) for op, twin in TWINS.items() if str(op) == name), name)
