"""A grouped program as one Python module: its kernels, and a function that launches them.

`run(arguments, sizes, device)` empties `arguments` and drops each tensor after its last reader.
The runtime binds the kernels' names, and `eager`, the list of ops that torch runs.

The function has a second spelling for compiled kernels, which skips Triton's look at each argument.
It passes addresses to `launch[i]` and `boxes[i][j]`, and takes the `stream`, and `given`: nothing,
or a tensor to use for each output. It allocates with `empty`, or with `temporary` if only kernels
will see the result.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from triweld.codegen_triton.emit.helpers import HELPERS
from triweld.codegen_triton.host.module import Launch, Module
from triweld.codegen_triton.kernels.bundle import generate_bundle
from triweld.codegen_triton.kernels.kernel import (
    IMPORTS,
    Kernel,
    KernelCode,
    generate_kernel,
    origins,
)
from triweld.fusion.grouping.horizontal import is_bundle
from triweld.fusion.memory.layout import computes, overwritten, strides_of
from triweld.fusion.schedule.config import Tiles
from triweld.fusion.schedule.kernel import schedule
from triweld.fusion.schedule.specialisation import Setting
from triweld.fusion.targets.target import Cpu
from triweld.graph.nodes import Literal, Node, Origin, Value
from triweld.graph.ops.calls import display_name
from triweld.graph.ops.group import body_of
from triweld.graph.ops.memory import alias, write
from triweld.graph.passes.cleanup import dce, decompose
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import Atom, Expr, Size, render
from triweld.graph.symbolic.indexing import Shape
from triweld.support.formatting import printable
from triweld.support.names import Namer

_HOST_IMPORTS = "import struct\n\nimport torch\n"
_DESCRIPTOR_IMPORT = "from triton.tools.tensor_descriptor import TensorDescriptor\n"
_RESERVED = (
    """
    TensorDescriptor arguments boxes device eager empty float given int launch libdevice max min run
    sizes stream struct temporary tl torch triton
""".split()
    + list(HELPERS)
)


def generate_module(
    program: Program,
    input_strides: Sequence[Shape],
    setting: Setting,
    misaligned: Collection[Value] = (),
    tiles: Mapping[Program, Tiles] | None = None,
) -> Module:
    """`tiles` overrides the cost model, for the groups with those bodies."""
    return _HostWriter(program, input_strides, setting, misaligned, tiles or {}).module()


class _HostWriter:
    def __init__(
        self,
        program: Program,
        input_strides: Sequence[Shape],
        setting: Setting,
        misaligned: Collection[Value],
        tiles: Mapping[Program, Tiles],
    ) -> None:
        self.program, self.setting, self.tiles = program, setting, tiles
        self.strides: dict[Value, Shape] = dict(zip(program.inputs, input_strides, strict=True))
        self.misaligned = set(misaligned)
        self.namer = Namer(_RESERVED)
        self.names: dict[Value, str] = {x: self.namer.like(x.name) for x in program.inputs}
        self.size_names: dict[str, str] = {}
        self.definitions: dict[KernelCode, tuple[str, str]] = {}
        self.steps: list[Launch | Node] = []
        self.eager_count = 0
        self.lines: list[tuple[str, str]] = []  # in both spellings
        self.returned = {value: k for k, value in reversed(list(enumerate(program.outputs)))}
        self.private: set[Value] = set()  # buffers that no other tensor can be a view of
        self.temporaries = _temporaries(program) if isinstance(setting.target, Cpu) else set()
        self.dead: list[Value] = []  # since the last step

    def module(self) -> Module:
        program = self.program
        last_use = {value: node for node in program for value in (*node.results, *node.operands)}
        self.dead = [x for x in program.inputs if not (x in last_use or x in self.returned)]
        for node in program:
            self._run(node)
            done = (x for x in (*node.operands, *node.results) if last_use[x] is node)
            self.dead += [x for x in dict.fromkeys(done) if x not in self.returned]
        self._drop()
        has_boxes = any(isinstance(step, Launch) and step.kernel.descriptors for step in self.steps)
        imports = _HOST_IMPORTS + _DESCRIPTOR_IMPORT * has_boxes
        function, direct = self._function(0, ""), self._function(1, ", stream, given")
        helpers = dict.fromkeys(helper for code in self.definitions for helper in code.helpers)
        kernels = [text for _, text in self.definitions.values()]
        whole = "\n\n".join([imports + IMPORTS, *helpers, *kernels, function])
        hosts = f"{imports}\n\n{function}", f"{_HOST_IMPORTS}\n\n{direct}"
        return Module(program, self.steps, self.strides, *hosts, whole)

    def _function(self, spelling: int, parameters: str) -> str:
        lines = [
            f"[{self._listed(self.program.inputs)}] = arguments",
            "arguments.clear()",
            *(f"{name} = sizes[{symbol!r}]" for symbol, name in self.size_names.items()),
            *(both[spelling] for both in self.lines),
            f"return [{self._listed(self.program.outputs)}]",
        ]
        body = "".join(f"    {line}\n" for line in lines)
        return f"def run(arguments, sizes, device{parameters}):\n{body}"

    def _write(self, line: str, direct: str | None = None) -> None:
        self.lines.append((line, direct or line))

    def _run(self, node: Node) -> None:
        for value in node.results:
            self.names[value] = self.namer.numbered("t")
            self.strides[value] = strides_of(value, self.strides)
            if node.op is alias or overwritten(value) in self.misaligned:
                self.misaligned.add(value)
        if node.op is write:  # the kernel that made the value has stored it in place
            self._write(f"{self.names[node.result]} = {self.names[node.operands[0]]}")
        elif (body := body_of(node)) is None:
            self._call_eager(node)
        else:
            self._launch(node, dce(decompose(body)))  # a group written by hand may need it

    def _launch(self, node: Node, body: Program) -> None:
        outer: dict[Value, Value] = dict(zip(body.inputs, node.operands, strict=True))
        given = {inner: self.strides.get(value, ()) for inner, value in outer.items()}
        self._place_results(node, body, outer)
        if all(0 in value.shape for value in node.results):
            return
        if is_bundle(body):
            kernel = generate_bundle(body, given, self.setting)
        else:
            is_aligned = self.misaligned.isdisjoint(node.operands)
            tiles = self.tiles.get(node.attrs["body"])
            kernel = generate_kernel(schedule(body, given, self.setting, is_aligned, tiles))
        if kernel.programs == 0:
            return
        name, text = self._define(kernel)
        source = "\n\n".join([IMPORTS, *kernel.code.helpers, text])
        tensors = tuple(outer[value] for value in kernel.tensors)
        self._call_kernel(name, kernel, outer)
        self.steps.append(
            Launch(node, kernel, name, source, tensors, self.strides, self.misaligned)
        )

    def _place_results(self, node: Node, body: Program, outer: dict[Value, Value]) -> None:
        fresh: list[Value] = []
        second_names: dict[Value, Value] = {}
        for inner, value in zip(body.outputs, node.results, strict=True):
            changed = overwritten(inner)
            earlier = outer.get(inner if changed is None else changed)  # or the same output twice
            outer[inner] = value
            if earlier is None:
                fresh.append(value)
            else:
                second_names[value] = earlier
        self._allocate(fresh)
        for value, earlier in second_names.items():
            self._write(f"{self.names[value]} = {self.names[earlier]}")
            self.private.discard(earlier)

    def _allocate(self, values: Sequence[Value]) -> None:
        """A buffer that has just died serves again. Keeping one for longer would cost memory."""
        spares = {value: self._take_spare(value) for value in values}
        self._drop()
        for value, spare in spares.items():
            layout = f"{self._sizes(value.shape)}, {self._sizes(self.strides[value])}"
            plain = spare or f"torch.empty_strided({layout}, dtype={value.dtype}, device=device)"
            allocator = "temporary" if value in self.temporaries else "empty"
            direct = spare or f"{allocator}({layout}, {value.dtype})"
            if value in self.returned:
                direct = f"given[{self.returned[value]}] if given else {direct}"
            self._write(f"{self.names[value]} = {plain}", f"{self.names[value]} = {direct}")
            if spare:
                self._write(f"del {spare}")
        self.private.update(values)

    def _take_spare(self, value: Value) -> str | None:
        for spare in filter(self.private.__contains__, self.dead):
            is_alike = (spare.type, self.strides[spare]) == (value.type, self.strides[value])
            if is_alike and (value in self.temporaries or spare not in self.temporaries):
                self.dead.remove(spare)
                return self.names[spare]
        return None

    def _call_kernel(self, name: str, kernel: Kernel, outer: Mapping[Value, Value]) -> None:
        number, programs = len(self.steps) - self.eager_count, self._size(kernel.programs)
        plain = [self._kernel_argument(outer[value]) for value in kernel.tensors]
        direct = [x + ".data_ptr()" * (not value.weak) for x, value in zip(plain, kernel.tensors)]
        for k, (value, shape, strides, box) in enumerate(kernel.descriptors):
            tensor, layout = (
                self.names[outer[value]],
                f"{self._sizes(shape)}, {self._sizes(strides)}",
            )
            plain.append(f"TensorDescriptor({tensor}, {layout}, {list(box)})")
            direct.append(f"*boxes[{number}][{k}]({tensor}.data_ptr(), {layout})")
        sizes = [*map(self._size, kernel.sizes), *map(str, kernel.streams)]
        keywords = [f"{key}={item}" for key, item in (kernel.blocks | kernel.options).items()]
        self._write(
            f"{name}[({programs},)]({', '.join(plain + sizes + keywords)})",
            f"launch[{number}]({', '.join([programs, 'stream', *direct, *sizes])})  # {name}",
        )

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
        self._drop()
        self.private.difference_update(node.operands)
        call = f"eager[{self.eager_count}]([{self._listed(node.operands)}], sizes, device)"
        self._write(f"[{self._listed(node.results)}] = {call}  # {printable(display_name(node))}")
        self.steps.append(node)
        self.eager_count += 1

    def _drop(self) -> None:
        if named := [value for value in self.dead if not isinstance(value, Literal)]:
            self._write(f"del {self._listed(named)}")
        self.dead = []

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


def _temporaries(program: Program) -> set[Value]:
    """The results that only kernels read, and that go by no second name."""
    groups = {node: body for node in program if (body := body_of(node)) is not None}
    seen = {*program.outputs, *(x for node in program if node not in groups for x in node.operands)}
    for node, body in groups.items():
        is_renamed = any(overwritten(x) is not None or x.node is None for x in body.outputs)
        if is_renamed or len(set(body.outputs)) < len(body.outputs):
            seen.update(node.operands, node.results)
    return {value for node in groups for value in node.results} - seen


def _kernel_stem(found: Sequence[Origin]) -> str:
    names = list(dict.fromkeys(Namer().like(origin.op.lstrip("_")) for origin in found))
    return "_".join(names[:4] or ["copy"]) + "_"


def _comments(found: Sequence[Origin]) -> str:
    lines = dict.fromkeys(origin.line for origin in found if origin.line is not None)
    return "".join(f"# {printable(f'{line}  {line.code}'.rstrip())}\n" for line in lines)
