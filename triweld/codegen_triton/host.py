"""A grouped program as one Python module: its kernels, and a function that launches them.

`run(arguments, sizes, device)` empties `arguments` and drops each tensor after its last reader.
The runtime binds the kernels' names, and `eager`, the list of ops that torch runs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from triweld.codegen_triton.bundle import generate_bundle
from triweld.codegen_triton.helpers import HELPERS
from triweld.codegen_triton.kernel import IMPORTS, Kernel, KernelCode, generate_kernel, origins
from triweld.fusion.bundling import is_bundle
from triweld.fusion.layout import computes, overwritten, strides_of
from triweld.fusion.schedule import Setting, schedule
from triweld.graph.indexing import Shape
from triweld.graph.names import Namer
from triweld.graph.nodes import Literal, Node, Origin, Value
from triweld.graph.ops.calls import display_name
from triweld.graph.ops.group import body_of
from triweld.graph.ops.memory import write
from triweld.graph.passes.cleanup import dce, decompose
from triweld.graph.program import Program
from triweld.graph.sizes import Atom, Expr, Size, render

_HOST_IMPORTS = "import struct\n\nimport torch\n"
_RESERVED = (
    """
    arguments device eager float int libdevice max min run sizes struct tl torch triton
""".split()
    + list(HELPERS)
)


@dataclass(frozen=True)
class Launch:
    node: Node
    kernel: Kernel
    name: str
    source: str  # a module that defines just this kernel


@dataclass(frozen=True)
class Module:
    steps: list[Launch | Node]
    strides: Mapping[Value, Shape]
    host_source: str
    source: str


def generate_module(program: Program, input_strides: Sequence[Shape], setting: Setting) -> Module:
    return _HostWriter(program, input_strides, setting).module()


class _HostWriter:
    def __init__(self, program: Program, input_strides: Sequence[Shape], setting: Setting) -> None:
        self.program, self.setting = program, setting
        self.strides: dict[Value, Shape] = dict(zip(program.inputs, input_strides, strict=True))
        self.namer = Namer(_RESERVED)
        self.names: dict[Value, str] = {x: self.namer.like(x.name) for x in program.inputs}
        self.size_names: dict[str, str] = {}
        self.definitions: dict[KernelCode, tuple[str, str]] = {}
        self.steps: list[Launch | Node] = []
        self.eager_count = 0
        self.lines: list[str] = []

    def module(self) -> Module:
        program = self.program
        last_use = {value: node for node in program for value in (*node.results, *node.operands)}
        returned = set(program.outputs)
        self._drop(
            [value for value in program.inputs if not (value in last_use or value in returned)]
        )
        for node in program:
            self.names.update((value, self.namer.numbered("t")) for value in node.results)
            self.strides.update((value, strides_of(value, self.strides)) for value in node.results)
            body = body_of(node)
            if node.op is write:  # the kernel that made the value has stored it in place
                self.lines.append(f"{self.names[node.result]} = {self.names[node.operands[0]]}")
            elif body is None:
                self._call_eager(node)
            else:
                self._launch(node, dce(decompose(body)))  # a group written by hand may need it
            done = (x for x in (*node.operands, *node.results) if last_use[x] is node)
            self._drop([value for value in done if value not in returned])
        lines = [
            f"[{self._listed(program.inputs)}] = arguments",
            "arguments.clear()",
            *(f"{name} = sizes[{symbol!r}]" for symbol, name in self.size_names.items()),
            *self.lines,
            f"return [{self._listed(program.outputs)}]",
        ]
        function = "def run(arguments, sizes, device):\n" + "".join(
            f"    {line}\n" for line in lines
        )
        helpers = dict.fromkeys(helper for code in self.definitions for helper in code.helpers)
        kernels = [text for _, text in self.definitions.values()]
        whole = "\n\n".join([_HOST_IMPORTS + IMPORTS, *helpers, *kernels, function])
        return Module(self.steps, self.strides, f"{_HOST_IMPORTS}\n\n{function}", whole)

    def _launch(self, node: Node, body: Program) -> None:
        outer: dict[Value, Value] = dict(zip(body.inputs, node.operands, strict=True))
        given = {inner: self.strides.get(value, ()) for inner, value in outer.items()}
        for inner, value in zip(body.outputs, node.results, strict=True):
            if (earlier := overwritten(inner)) is not None:
                made = self.names[outer[earlier]]
            elif inner in outer:
                made = self.names[outer[inner]]  # the same output twice
            else:
                layout = f"{self._sizes(value.shape)}, {self._sizes(self.strides[value])}"
                made = f"torch.empty_strided({layout}, dtype={value.dtype}, device=device)"
            outer[inner] = value
            self.lines.append(f"{self.names[value]} = {made}")
        if all(0 in value.shape for value in node.results):
            return
        if is_bundle(body):
            kernel = generate_bundle(body, given, self.setting)
        else:
            kernel = generate_kernel(schedule(body, given, self.setting))
        if kernel.programs == 0:
            return
        name, text = self._define(kernel)
        source = "\n\n".join([IMPORTS, *kernel.code.helpers, text])
        self.steps.append(Launch(node, kernel, name, source))
        arguments = [self._kernel_argument(outer[value]) for value in kernel.tensors]
        arguments += map(self._size, kernel.sizes)
        arguments += [f"{key}={item}" for key, item in (kernel.blocks | kernel.options).items()]
        self.lines.append(f"{name}[({self._size(kernel.programs)},)]({', '.join(arguments)})")

    def _define(self, kernel: Kernel) -> tuple[str, str]:
        """The name and the source of the first kernel with this code."""
        if kernel.code not in self.definitions:
            nodes = [node for each in kernel.schedules for node in each.body]
            name = self.namer.numbered(_kernel_stem(origins(filter(computes, nodes))))
            self.definitions[kernel.code] = (
                name,
                _comments(origins(nodes)) + kernel.code.function(name),
            )
        return self.definitions[kernel.code]

    def _call_eager(self, node: Node) -> None:
        call = f"eager[{self.eager_count}]([{self._listed(node.operands)}], sizes, device)"
        self.lines.append(
            f"[{self._listed(node.results)}] = {call}  # {_one_line(display_name(node))}"
        )
        self.steps.append(node)
        self.eager_count += 1

    def _drop(self, values: Sequence[Value]) -> None:
        if named := [value for value in dict.fromkeys(values) if not isinstance(value, Literal)]:
            self.lines.append(f"del {self._listed(named)}")

    def _kernel_argument(self, value: Value) -> str:
        text = self._listed([value])
        if not value.weak:
            return text
        is_float = value.dtype.is_floating_point
        return f'struct.unpack("q", struct.pack("d", {text}))[0]' if is_float else f"int({text})"

    def _listed(self, values: Sequence[Value]) -> str:
        return ", ".join(
            self._number(value.number) if isinstance(value, Literal) else self.names[value]
            for value in values
        )

    def _number(self, number: float | Expr) -> str:
        if isinstance(number, Expr):
            return self._size(number)
        return f'float("{number}")' if isinstance(number, float) else repr(number)

    def _sizes(self, sizes: Shape) -> str:
        return f"({', '.join(map(self._size, sizes))}{',' * (len(sizes) == 1)})"

    def _size(self, size: Size) -> str:
        return render(size, self._spell_symbol)

    def _spell_symbol(self, atom: Atom) -> str | None:
        if atom.kind == "symbol" and atom.name not in self.size_names:
            self.size_names[atom.name] = self.namer.like(atom.name)
        return self.size_names.get(atom.name) if atom.kind == "symbol" else None


def _kernel_stem(found: Sequence[Origin]) -> str:
    names = list(dict.fromkeys(Namer().like(origin.op.lstrip("_")) for origin in found))
    return "_".join(names[:4] or ["copy"]) + "_"


def _comments(found: Sequence[Origin]) -> str:
    lines = dict.fromkeys(origin.line for origin in found if origin.line is not None)
    return "".join(f"# {_one_line(f'{line}  {line.code}'.rstrip())}\n" for line in lines)


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
