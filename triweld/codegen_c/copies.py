"""Moving fp16 as its bits. A register holds it as fp32, and that conversion quiets a NaN."""

from __future__ import annotations

import dataclasses

import torch

from triweld.codegen_c.ir import Node

# For each kind that only moves its data: how many operands come before the data.
_MOVES = {"constant": 0, "view": 0, "select": 1, "load": 2}


def copy_fp16_as_bits(body: list[Node], bits: dict[Node, Node]) -> None:
    """Give each fp16 that is only moved a twin in `bits`, and have stores and bitcasts read that.

    Whichever of the two nothing reads is never computed.
    """
    nodes, body[:] = list(body), []

    def bits_of(value: Node, reader: Node) -> Node:
        if value not in bits:
            body.append(Node("bitcast", "i16", value.shape, [value], loops=reader.loops))
        return bits.get(value) or body[-1]

    for node in nodes:
        copy_fp16_as_bits(node.body, bits)
        if node.kind in ("store", "bitcast") and node.operands[-1] in bits:
            node.operands[-1] = bits[node.operands[-1]]
            node.type = "i16" if node.kind == "store" else node.type
        elif node.type == "f16" and node.kind in _MOVES:
            start = _MOVES[node.kind]
            data = node.operands[start:]
            if node.kind in ("constant", "load") or any(_is_loaded(bits.get(x)) for x in data):
                operands = [*node.operands[:start], *(bits_of(x, node) for x in data)]
                twin = bits[node] = dataclasses.replace(node, type="i16", operands=operands)
                if node.kind == "constant":
                    twin.attribute = _as_int16(node.attribute)
                body.append(twin)
        body.append(node)


def _is_loaded(twin: Node | None) -> bool:
    return twin is not None and twin.kind != "constant"


def _as_int16(number: float) -> int:
    return int(torch.tensor(number, dtype=torch.half, device="cpu").view(torch.int16))
