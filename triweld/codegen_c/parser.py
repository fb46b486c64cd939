"""From the text of a kernel's Triton IR, with its calls inlined, to nodes.

A pointer becomes a parameter and an integer offset. Every change of shape becomes a view.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from triweld.codegen_c.copies import copy_fp16_as_bits
from triweld.codegen_c.ir import (
    ARITHMETIC_SCANS,
    Axes,
    Combination,
    Function,
    Node,
    Region,
    bits,
    limits,
    through_views,
    unsupported,
)

_STATEMENT = re.compile(r'(?:(%[\w.$-]+)(?::\d+)? = )?"?(\w+(?:\.\w+)+)"?(.*)')
_VALUE = re.compile(r"%[\w.$-]+(?:#\d+)?")
_TYPE = re.compile(r"(?:tensor<((?:\d+x)+))?(?:!tt\.ptr<)?(bf16|[if]\d+\w*)")
_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')
_FLOATS = {"f16": torch.half, "bf16": torch.bfloat16, "f32": torch.float, "f64": torch.double}
NARROWEST_DOT = 16  # so few rows or columns do not pay for packing bf16 in pairs
_INTEGERS = ("i1", "i8", "i16", "i32", "i64")


class _Pointer(NamedTuple):
    position: int
    offset: Node


class _Statement(NamedTuple):
    name: str
    op: str
    text: str  # all that follows the op
    operands: list[Any]

    @property
    def result(self) -> tuple[str, tuple[int, ...]]:
        """The element type and the shape that the statement names last."""
        sizes, type = _TYPE.findall(self.text.rpartition(" : ")[2])[-1]
        if type not in _FLOATS and type not in _INTEGERS:
            raise unsupported(f"values of type {type}")
        return type, tuple(map(int, sizes.split("x")[:-1]))

    def number(self, attribute: str) -> int:
        return int(re.findall(rf"{attribute} = (-?\d+)", self.text)[0])


def parse(text: str, has_bf16_dot: bool = False) -> Function:
    return _Parser(map(str.strip, text.splitlines()), has_bf16_dot).function()


class _Parser:
    def __init__(self, lines: Iterator[str], has_bf16_dot: bool) -> None:
        self.lines, self.has_bf16_dot = lines, has_bf16_dot
        self.values: dict[str, Any] = {}
        self.body: list[Node] = []
        self.loops: frozenset[Node] = frozenset()
        self.messages: list[str] = []
        self.is_serial = False
        self.readers: dict[str, Callable[[_Statement], Any]] = {
            "arith.constant": self._constant,
            "arith.cmpi": self._comparison,
            "arith.cmpf": self._comparison,
            "tt.get_program_id": lambda _: self._add("program_id", "i32"),
            "tt.get_num_programs": lambda _: self._add("num_programs", "i32"),
            "tt.make_range": lambda s: self._add("range", *s.result, [], s.number("start")),
            "tt.addptr": self._advance,
            "tt.load": self._load,
            "tt.store": self._store,
            "tt.atomic_rmw": self._store,
            "tt.assert": self._assert,
            "tt.gather": self._gather,
            "tt.reduce": self._reduce,
            "tt.scan": self._scan,
            "tt.dot": self._dot,
            "tt.extern_elementwise": self._library_call,
            "scf.for": self._loop,
            "scf.if": self._branch,
        }
        for op in ("splat", "broadcast", "expand_dims", "trans", "reshape", "unsplat"):
            self.readers[f"tt.{op}"] = self._view
        for op in ("gpu.barrier", "ttg.barrier", "tt.return"):  # one thread runs a whole program
            self.readers[op] = lambda _: None

    def function(self) -> Function:
        header = next(line for line in self.lines if line.startswith("tt.func"))
        parameters: list[str] = []
        for name, pointer, type in re.findall(r"(%[\w.$-]+): (!tt\.ptr<)?(\w+)", header):
            position = len(parameters)
            parameters.append(f"*{'i8' if type == 'i1' else type}" if pointer else type)
            self.values[name] = (
                _Pointer(position, self._add("constant", "i32", (), [], 0))
                if pointer
                else self._add("argument", type, (), [], position)
            )
        self._block()
        copy_fp16_as_bits(self.body, {})
        return Function(parameters, self.body, self.messages, self.is_serial)

    def _add(
        self,
        kind: str,
        type: str = "",
        shape: tuple[int, ...] = (),
        operands: list[Node] | None = None,
        attribute: Any = None,
    ) -> Node:
        self.body.append(Node(kind, type, shape, operands or [], attribute, [], self.loops))
        return self.body[-1]

    def _block(self) -> tuple[list[Node], str]:
        """Read up to a closing brace. Gives what the block yields, and that last line."""
        yielded: list[Node] = []
        while not (line := next(self.lines)).startswith("}"):
            name, op, text = _STATEMENT.findall(line)[0]
            if op == "tt.assert":  # its message is the user's text
                names = _VALUE.findall(text)[:1]
            else:
                names = _VALUE.findall(re.sub(r"%[\w.$-]+ = ", "", text))
            statement = _Statement(name, op, text, [self.values[x] for x in names])
            if op in ("scf.yield", "tt.scan.return", "tt.reduce.return"):
                yielded = statement.operands
            else:
                self.values[name] = self.readers.get(op, self._elementwise)(statement)
        return yielded, line

    def _elementwise(self, statement: _Statement) -> Node | _Pointer:
        dialect, kind = statement.op.split(".")
        operands = statement.operands
        if kind == "bitcast" and isinstance(operands[0], _Pointer):
            return operands[0]
        if not operands or not all(isinstance(x, Node) for x in operands) or dialect == "scf":
            raise unsupported(statement.op)
        type, shape = statement.result
        if kind == "select" and operands[0].shape != shape:
            operands[0] = self._add("view", "i1", shape, operands[:1], ())
        return self._add(kind, type, shape, operands)

    def _library_call(self, statement: _Statement) -> Node:
        (symbol,) = re.findall(r'symbol = "__nv_(\w+)"', statement.text)
        return self._add("libdevice", *statement.result, statement.operands, symbol)

    def _comparison(self, statement: _Statement) -> Node:
        predicate = statement.text.partition(",")[0].strip()
        return self._add("compare", "i1", statement.result[1], statement.operands, predicate)

    def _constant(self, statement: _Statement) -> Node:
        literal = statement.text.split()[0].removeprefix("dense<").removesuffix(">")
        type, shape = statement.result if " : " in statement.text else ("i1", ())
        return self._add("constant", type, shape, [], _number(literal, type))

    def _view(self, statement: _Statement) -> Node | _Pointer:
        (source,) = statement.operands
        tile = source.offset if isinstance(source, _Pointer) else source
        shape = () if statement.op == "tt.unsplat" else statement.result[1]
        view = self._add("view", tile.type, shape, [tile], _axes(statement, tile.shape, shape))
        return source._replace(offset=view) if isinstance(source, _Pointer) else view

    def _advance(self, statement: _Statement) -> _Pointer:
        pointer, offset = statement.operands
        if through_views(pointer.offset)[0].is_constant(0):
            return _Pointer(pointer.position, offset)
        # A constant is added last, where it becomes a part of the instruction that loads.
        is_shifted = (offset.kind, offset.type) == ("addi", "i64")
        is_shifted = is_shifted and through_views(offset.operands[1])[0].kind == "constant"
        total, *terms = (
            x if x.type == "i64" else self._add("extsi", "i64", x.shape, [x])
            for x in (pointer.offset, *(offset.operands if is_shifted else [offset]))
        )
        for term in terms:
            total = self._add("addi", "i64", offset.shape, [total, term])
        return _Pointer(pointer.position, total)

    def _load(self, statement: _Statement) -> Node:
        (position, offset), *rest = statement.operands
        type, shape = statement.result
        absent = [("i1", -1), (type, 0)][len(rest) :]
        rest += [self._add("constant", kind, shape, [], number) for kind, number in absent]
        return self._add("load", type, shape, [offset, *rest], position)

    def _store(self, statement: _Statement) -> None:
        (position, offset), value, *mask = statement.operands
        is_atomic = statement.op == "tt.atomic_rmw"
        combine = re.match(r" f?(add|max),", statement.text)
        if is_atomic and not combine:
            raise unsupported("an atomic update other than a sum or a signed maximum")
        self.is_serial |= is_atomic and ", cta," not in statement.text
        mask = mask or [self._add("constant", "i1", value.shape, [], -1)]
        kind = f"atomic_{combine[1]}" if combine else "store"
        self._add(kind, value.type, value.shape, [offset, *mask, value], position)

    def _assert(self, statement: _Statement) -> None:
        escaped = _STRING.findall(statement.text)[0].encode()
        plain = re.sub(rb"\\(\w\w|.)", lambda found: _unescaped(found[1]), escaped)
        (condition,) = statement.operands
        self._add("assert", "i1", condition.shape, [condition], len(self.messages))
        self.messages.append(plain.decode())

    def _gather(self, statement: _Statement) -> Node:
        tile, indices = statement.operands
        if len(tile.shape) != 1:
            raise unsupported("tl.gather on a tile of several axes")
        copy = self._add("copy", tile.type, tile.shape, [tile])
        return self._add("gather", *statement.result, [copy, indices])

    def _reduce(self, statement: _Statement) -> Node:
        region, last_line = self._region()
        if (combiner := _single_op(region)) is None:
            raise unsupported(f"a reduction that combines with {_listed(region)}")
        reduction = Combination(combiner, statement.number("axis"))
        (type, shape), (tile,) = statement._replace(text=last_line).result, statement.operands
        if (combiner, type) == ("addi", "i64") and _sum_fits_32_bits(tile, reduction.axis):
            is_widened = tile.kind != "select" and tile.operands[0].type == "i32"
            terms = (
                tile.operands[0] if is_widened else self._add("trunci", "i32", tile.shape, [tile])
            )
            total = self._add("reduce", "i32", shape, [terms], reduction)
            return self._add("extsi", type, shape, [total])
        return self._add("reduce", type, shape, [tile], reduction)

    def _scan(self, statement: _Statement) -> Node:
        (region, _), tiles, axis = self._region(), statement.operands, statement.number("axis")
        if "reverse = true" in statement.text or any(x.body or x.shape for x in region.body):
            raise unsupported(f"a reversed scan, or one that combines with {_listed(region)}")
        if (combiner := _single_op(region)) in ARITHMETIC_SCANS:
            return self._add(
                "scan", tiles[0].type, tiles[0].shape, tiles, Combination(combiner, axis)
            )
        for k, tile in enumerate(tiles):
            combination = Combination("", axis, region._replace(chosen=k))
            result = self._add("scan", tile.type, tile.shape, tiles, combination)
            self.values[f"{statement.name}#{k}"] = result
        return result

    def _region(self) -> tuple[Region, str]:
        """The combining code of a reduction or a scan, and the line that closes it."""
        declared = re.findall(r"(%[\w.$-]+): (\w+)", next(self.lines))
        parameters = [Node("parameter", type) for _, type in declared]
        self.values |= {name: x for (name, _), x in zip(declared, parameters)}
        outer, self.body = self.body, []
        results, last_line = self._block()
        body, self.body = self.body, outer
        return Region(parameters, body, results, 0), last_line

    def _dot(self, statement: _Statement) -> Node:
        left, right, start = statement.operands
        type, shape = statement.result
        if len(shape) != 2 or type not in ("f32", "f64", "i32"):
            raise unsupported(f"a GEMM of {len(shape)} axes in {type}")
        if type == "i32":
            return self._add("dot", type, shape, [left, right, start], "i8")
        if not right.is_constant(1):
            is_paired = self.has_bf16_dot and left.type == "bf16" and min(shape) > NARROWEST_DOT
            return self._add(
                "dot", type, shape, [left, right, start], "bf16" if is_paired else type
            )
        # A GEMM with ones is how a GPU sums rows.
        wide = self._add("extf", type, left.shape, [left])
        sums = self._add("reduce", type, shape[:1], [wide], Combination("addf", 1))
        return self._add("addf", type, shape, [start, self._add("view", type, shape, [sums], (0,))])

    def _loop(self, statement: _Statement) -> Node | None:
        lower, upper, step, *starts = statement.operands
        counter, *names = re.findall(r"(%[\w.$-]+) = ", statement.text)
        carried = [self._add("carried", x.type, x.shape) for x in starts]
        for variable, start in zip(carried, starts):
            self._add("assign", start.type, start.shape, [start], variable)
        induction = self._add("induction", lower.type, (), [lower, upper])
        loop = self._add("for", "", (), [lower, upper, step], induction)
        self.values |= {counter: induction, **dict(zip(names, carried))}
        outer = self.body, self.loops
        self.body, self.loops = loop.body, self.loops | {induction}
        self._assign(carried, self._block()[0])
        self.body, self.loops = outer
        self.values |= {f"{statement.name}#{k}": x for k, x in enumerate(carried)}
        return carried[0] if carried else None

    def _branch(self, statement: _Statement) -> Node | None:
        outer, start, results = self.body, len(self.body), list[Node]()
        for kind in ("if", "else"):
            self.body = self._add(kind, "", (), statement.operands).body
            yielded, last_line = self._block()
            if not all(isinstance(x, Node) for x in yielded):
                raise unsupported("an `if` that gives a pointer")
            results = results or [
                Node("carried", x.type, x.shape, loops=self.loops) for x in yielded
            ]
            self._assign(results, yielded)
            self.body = outer
            if "else" not in last_line:
                break
        outer[start:start] = results
        self.values |= {f"{statement.name}#{k}": x for k, x in enumerate(results)}
        return results[0] if results else None

    def _assign(self, variables: list[Node], values: list[Node]) -> None:
        """All are read before any is assigned. A copy that proves needless is never written."""
        copies = [self._add("copy", x.type, x.shape, [x]) for x in values]
        for variable, copy in zip(variables, copies, strict=True):
            self._add("assign", copy.type, copy.shape, [copy], variable)


def _single_op(region: Region) -> str | None:
    """The kind of a region that is one op on its two parameters."""
    is_single = len(region.body) == 1 and region.results == region.body
    return (
        region.body[0].kind if is_single and region.body[0].operands == region.parameters else None
    )


def _sum_fits_32_bits(tile: Node, axis: int) -> bool:
    """Whether its terms were widened from so few bits, or are zeros under a mask."""
    count = tile.shape[axis]
    while tile.kind in ("extsi", "extui", "select"):
        if tile.kind == "select" and not tile.operands[2].is_constant(0):
            return False
        tile = tile.operands[tile.kind == "select"]
    return count << bits(tile.type) <= 1 << 31


def _listed(region: Region) -> str:
    return ", ".join(node.kind for node in region.body)


def _axes(statement: _Statement, source: tuple[int, ...], shape: tuple[int, ...]) -> Axes:
    if statement.op == "tt.expand_dims":
        return tuple(axis + (axis >= statement.number("axis")) for axis in range(len(source)))
    if statement.op == "tt.trans":
        order = re.findall(r"\d+", re.findall(r"array<i32: (.*?)>", statement.text)[0])
        return tuple(order.index(str(axis)) for axis in range(len(source)))
    if statement.op == "tt.broadcast":
        return tuple(axis if size == shape[axis] else None for axis, size in enumerate(source))
    long = [axis for axis, size in enumerate(shape) if size > 1]
    if source and [size for size in source if size > 1] != [shape[axis] for axis in long]:
        raise unsupported("a reshape that splits or merges axes")
    return tuple(long.pop(0) if size > 1 else None for size in source)


def _number(literal: str, type: str) -> float:
    if type in _INTEGERS:
        lowest = limits(type)[0]
        number = {"true": 1, "false": 0}.get(literal) if literal.isalpha() else int(literal, 0)
        return ((number or 0) - lowest) % (1 << bits(type)) + lowest
    if literal.startswith("0x"):
        raw = bytearray(int(literal, 16).to_bytes(bits(type) // 8, "little"))
        return torch.frombuffer(raw, dtype=_FLOATS[type]).item()
    return torch.tensor(float(literal), dtype=_FLOATS[type], device="cpu").item()


def _unescaped(escape: bytes) -> bytes:
    return bytes.fromhex(escape.decode()) if len(escape) == 2 else escape
