"""`export`: a program as one Python module that needs only torch, and Triton or a C compiler.

The module holds the generated kernels and their host function as they are. Around them it has
copies of the compiler's own argument checks and torch calls, and a `forward` that uses those.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch

from triweld.codegen_triton.host.launch import Launch
from triweld.codegen_triton.host.module import Module
from triweld.codegen_triton.host.planning import plan_of
from triweld.compiler import CompiledProgram, Options, Pipeline
from triweld.compiler.choosing.chooser import Chooser
from triweld.compiler.variants import Variant
from triweld.fusion.schedule.specialisation import Specialisation
from triweld.fusion.targets.cpu import CpuTarget
from triweld.fusion.targets.target import ALIGNMENT, Target
from triweld.graph.eager import as_an_op, checks, overlaps
from triweld.graph.eager.arguments import size_name
from triweld.graph.eager.interface import Interface
from triweld.graph.nodes import Value
from triweld.graph.program import Program
from triweld.graph.symbolic.indexing import dense_strides
from triweld.graph.text.printer import format_program
from triweld.graph.text.saving import checksum_of, parameters_on_the_cpu
from triweld.graph.types import is_integer
from triweld.support import torch_calls
from triweld.support.compat.of_torch import base_of, tracer_at_work, wraps_its_data
from triweld.support.errors import TriweldError, blaming_the_caller
from triweld.support.files import PathLike, accessing, replacing
from triweld.support.flags import Flags
from triweld.support.names import Namer
from triweld.support.version import VERSION
from triweld.tools.arguments import check_size_names, fastest_device, uncompiled
from triweld.tools.export import standalone
from triweld.tools.export.calls import as_code, reference_call, step_lines
from triweld.tools.export.kernels import kernel_parts, runtime_parts, source_of
from triweld.tools.export.strictness import PREFIX, STRICTEST, as_the_second_plan, objections_to

ANY_SIZE = range(2**31)
TENSORS_SUFFIX = ".tensors.pt"


@blaming_the_caller
def export(
    program: Program | CompiledProgram,
    path: PathLike,
    /,
    *,
    sizes: Mapping[str, int | range] | None = None,
    **options: Any,
) -> None:
    """Write the module `path`, whose `forward` runs the program, and its tensors beside it.

    `sizes` gives the largest value of a named size, or a range of its values. The module is for a
    GPU unless `target` is "cpu".
    """
    program, options = uncompiled(program, options)
    with accessing(path, "write") as file:
        if file.suffix != ".py":
            raise TriweldError(f"the name of a module ends in .py, unlike {str(file)!r}")
    device, given = fastest_device(), Options.of(options)
    target = given.target_for(device)
    if is_for_the_cpu := isinstance(target, CpuTarget):
        # The module is built where it is imported, perhaps on a CPU without bf16 instructions.
        device, target = torch.device("cpu"), dataclasses.replace(target, has_bf16_dot=False)
    interface, pipeline = Interface(program), Pipeline(dataclasses.replace(given, target=target))
    ranges = _ranges(interface, sizes or {})
    if unset := interface.read.keys() - program.parameters.keys():
        raise TriweldError(f"the parameter {min(unset)!r} has no value to export")

    typical = {name: ranges[name][-1] for name in sizes or {}}
    bounds = {name: _bounds(allowed) for name, allowed in ranges.items()}
    simplified = pipeline.simplify(interface.core)

    def planned(flags: Flags) -> Module:
        executable = pipeline.group(simplified, typical, device, flags=flags)
        known = Specialisation(target, bounds, flags, is_portable=is_for_the_cpu)
        layouts = [dense_strides(x.shape) for x in simplified.inputs]
        grouped = functools.partial(executable.grouped, None)
        variant = Variant(grouped, layouts, known, (), pipeline.options, not is_for_the_cpu)
        return variant.module(Chooser(pipeline.options, target, flags))

    module = planned(Flags.now())
    strict = planned(STRICTEST) if objections_to(module) else None
    _Writer(interface, ranges).write(module, strict, target, file)


def _ranges(interface: Interface, given: Mapping[str, int | range]) -> dict[str, range]:
    if not isinstance(given, Mapping):
        raise TriweldError(f'sizes are given by name, as in {{"batch": 64}}, not as {given!r}')
    conditions = interface.conditions
    conditions.check_all_known({size_name(n) for x in interface.core.inputs for n in x.shape})
    ranges = dict.fromkeys(sorted(conditions.symbols), ANY_SIZE)
    check_size_names(given, ranges)
    for name, allowed in given.items():
        span: Any = range(allowed + 1) if is_integer(allowed) else allowed  # type: ignore[operator]
        if not (isinstance(span, range) and span and 0 <= span[0] <= span[-1] < 2**63):
            message = f"give the size {name!r} its largest value or a rising range, not {allowed!r}"
            raise TriweldError(message)
        ranges[name] = span
    return ranges


def _bounds(allowed: range) -> tuple[int, int]:
    """To a `Specialisation`, an upper end that is a multiple of 16 says that every value is one."""
    would_mislead = allowed[-1] % ALIGNMENT == 0 and any(n % ALIGNMENT for n in allowed[:2])
    return allowed[0], allowed[-1] + would_mislead


class _Writer:
    def __init__(self, interface: Interface, ranges: Mapping[str, range]) -> None:
        self.interface, self.program, self.ranges = interface, interface.program, ranges
        self.constants: dict[str, torch.Tensor] = {}
        self.labels = dict[Value, str](zip(interface.core.inputs, interface.footprint.labels))
        self.given = {x: f"given[{k}]" for k, x in enumerate(self.labels)}

    def write(self, module: Module, strict: Module | None, target: Target, file: Path) -> None:
        """`strict` runs in the place of `module` where torch's flags forbid that."""
        plans, run = [self._plan(module, target)], "run"
        if strict is not None:
            plans.append(as_the_second_plan(self._plan(strict, target)))
            run = f"({PREFIX}run if {' or '.join(objections_to(module))} else run)"
        tensors = {"parameters": parameters_on_the_cpu(self.program), "constants": self.constants}
        checksum = checksum_of(format_program(self.program, stored={}), {}, self.constants)
        beside = file.with_suffix(TENSORS_SUFFIX) if any(tensors.values()) else None
        loading = f"_read_tensors(__file__, {beside.name!r}, {checksum})" if beside else "{}, {}"
        parts = [
            f'"""Exported by Triweld {VERSION} for {target.name}. Call `forward`."""',
            *map(source_of, (standalone, torch_calls, checks, overlaps, as_an_op)),
            *map(inspect.getsource, list[Any]([base_of, tracer_at_work, wraps_its_data])),
            "import types\ntorch_calls = types.SimpleNamespace(**globals())",
            "_entry = _outside_dynamo(run_as_an_op)",
            *runtime_parts(target),
            *plans,
            f"parameters, _constants = {loading}",
            f"_FOOTPRINT = {self._footprint()}",
            _function("_forward(theirs)", [*self._checks(), *self._run(run)]),
            *(["_forward_in_turn = _in_turn(_forward)"] if self.interface.set else []),
            self._forward(),
        ]
        with replacing(file) as draft:
            draft.write_text(_joined(parts), "utf-8")
            if beside:
                with replacing(beside) as tensors_draft, tensors_draft.open("wb") as stream:
                    _save(tensors | {"checksum": checksum}, stream)

    def _plan(self, module: Module, target: Target) -> str:
        plan = plan_of(module)
        for node in (step for step in module.steps if not isinstance(step, Launch)):
            list(step_lines(node, {}))  # it refuses what cannot be exported
        kept = {x.data_ptr(): key for key, x in self.constants.items()}
        keys = [kept.setdefault(x.data_ptr(), str(len(kept))) for x in plan.constants]
        self.constants |= dict(zip(keys, plan.constants))
        source = _joined(kernel_parts(plan, target))
        source = source.replace(f"import {torch_calls.__name__} as torch_calls\n", "")
        source = re.sub(
            r"\bconstants\[(\d+)\]",
            lambda x: f"_kept_on(device, _constants, {keys[int(x[1])]!r})",
            source,
        )
        return source

    def _forward(self) -> str:
        namer = Namer()
        names = [namer.like(x.name) for x in self.program.inputs]
        takes = ", ".join(f"{name}: {x.type}" for name, x in zip(names, self.program.inputs))
        gives = ", ".join(str(value.type) for value in self.program.outputs)
        gives = gives if self.program.single else f"({gives})"
        summary = f"{self.program.name}({takes}) -> {gives}"
        listed = ", ".join(names)
        entry = "_forward_in_turn" if self.interface.set else "_forward"
        call = f"_entry({self.program.name!r}, {entry}, [{listed}])"
        return _function(f"forward({listed})", [repr(summary), f"return {call}"])

    def _footprint(self) -> str:
        """Sets of positions are in hexadecimal, since Python limits the digits of a decimal."""
        name, labels, sources, written, apart = self.interface.footprint
        listed = ", ".join(map(hex, sources))
        keyed = ", ".join(f"{k}: {x:#x}" for k, x in written.items())
        return f"Footprint({name!r}, {labels!r}, [{listed}], {{{keyed}}}, {apart:#x})"

    def _checks(self) -> Iterator[str]:
        """Lines that leave checked values in `given`, and find `device` and `sizes`.

        `theirs` keeps the values as the caller has them.
        """
        inputs, read = self.program.inputs, self.interface.read
        yield "given, theirs = list(theirs), list(theirs)"
        for x in inputs:
            yield f"{self.given[x]} = {self._checked(x, self.given[x])}"
        tensors = ", ".join(f"{x.name!r}: {self.given[x]}" for x in inputs if not x.weak)
        yield f"device = _device_of({{{tensors}}})"
        for name, x in read.items():
            yield f"theirs.append(_kept_on(device, parameters, {name!r}))"
            yield f"given.append({self._checked(x, 'theirs[-1]')})"
        yield "sizes = {}"
        axes = [(size_name(n), x, axis) for x in self.given for axis, n in enumerate(x.shape)]
        for name, allowed in self.ranges.items():
            length = next(f"{self.given[x]}.shape[{axis}]" for n, x, axis in axes if n == name)
            yield f"sizes[{name!r}] = _size({name!r}, {length}, {allowed})"
        for size in (required := self.interface.conditions).conditions:
            yield f"_require({as_code(size)} >= 0, {required.wording(size)!r}, sizes)"

    def _checked(self, x: Value, code: str) -> str:
        facts = f"{self.labels[x]!r}, {str(x.type)!r}, {code}, {x.dtype}"
        return f"checked_number({facts}).item()" if x.weak else f"checked_tensor({facts}, {x.rank})"

    def _run(self, run: str) -> Iterator[str]:
        interface = self.interface
        written = interface.footprint.written
        yield "ready = ["
        for k, (x, given) in enumerate(self.given.items()):
            # Kernels update a copy, so that no other input can overlap what they write.
            own = f"{given}.to(device, copy=True)" if k in written else f"sent_to(device, {given})"
            layout = f"{x.dtype}, {as_code(x.shape)}, {as_code(dense_strides(x.shape))}"
            yield f"    {given if x.weak else f'as_planned({self.labels[x]!r}, {own}, {layout})'},"
        yield "]"
        if written:
            yield "begin_writes(_FOOTPRINT, theirs)"
        yield "with _current(device), torch.autocast(device.type, enabled=False):"
        yield f"    results = {run}(list(ready), sizes, device, *_where_to_launch())"
        for k in written:
            yield f"theirs[{k}].detach().copy_(ready[{k}])"
        yield "results = with_history(_FOOTPRINT, theirs, results)"
        for k, name in enumerate(interface.set, len(interface.bases)):
            yield f"parameters[{name!r}] = results[{k}]"
        bases = {x: f"theirs[{k}].to(device)" for k, x in enumerate(self.given)}
        bases |= {base: f"results[{k}]" for k, base in enumerate(interface.bases)}
        outputs = [
            functools.reduce(lambda code, view: reference_call(view, code), views, bases[base])
            for base, views in interface.ends
        ]
        listed = "".join(f"{output}, " for output in outputs).rstrip()
        yield f"return {outputs[0]}" if self.program.single else f"return ({listed})"


def _save(tensors: Mapping[str, Any], stream: IO[bytes]) -> None:
    """torch hides a failed write behind its failure to finish the archive."""
    try:
        torch.save(tensors, stream)
    except RuntimeError as error:
        raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


def _joined(parts: Iterable[str]) -> str:
    return "\n\n\n".join(map(str.strip, parts)) + "\n"


def _function(head: str, lines: Iterable[str]) -> str:
    return f"def {head}:\n" + "".join(f"    {line}\n" for line in lines)
