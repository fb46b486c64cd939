"""The parser and the loader take mutated input, and may raise only TriweldError.

`make fuzz-files` sets MUTATIONS, to try that many fresh inputs in each test instead of seeded ones.
"""

import functools
import json
import os
import re
import tempfile
import warnings
from pathlib import Path

import safetensors.torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import triweld as tw
from tests.graph.text.test_saving import FIRST_FORMAT
from tests.graph.text.test_text import PROGRAMS
from triweld.graph.nodes import OPS
from triweld.graph.text import saving

LONG_RUN = int(os.environ.get("MUTATIONS", "0"))
mutating = settings(
    max_examples=LONG_RUN or 100,
    derandomize=not LONG_RUN,
    database=None,
    deadline=5000 if LONG_RUN else None,
    suppress_health_check=list(HealthCheck),
)

TOKEN = re.compile(r"'[^']*'|\w+|\s+|.")
ODD_TOKENS = [
    *"0 -1 1.5 1e999 -inf nan 1j True None ... 'x' b'x' f'{x}' () [] {} (1,) ((),) {1:2}".split(),
    *"2147483648 9223372036854775807 -9223372036854775809 1//0 n%0 size('m') f32[()]".split(),
    *"* ** // = : ; , ( ) [ ] @ # \\ ' lambda yield return with def await operand(9)".split(),
    *("\n", "\t", "\r", "\f", "\0", "\ud800", "\ufeff", "\u2028", "é", "stored('constant/0')"),
    *("tensor(f32[2], [1])", "device('nowhere')", "torch.strided", "\nwith group:\n "),
]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(ODD_TOKENS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("w"), inner),
    max_leaves=4,
)


@functools.cache
def texts():
    programs = [build() for build in PROGRAMS] + [tw.load(FIRST_FORMAT)]
    return [str(tw.PassManager(p).run(program)) for program in programs for p in ([], ["cluster"])]


@st.composite
def mutated(draw, pieces, replacements):
    """A few pieces are replaced, dropped or repeated."""
    pieces = list(pieces)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(pieces)))
        end = start + draw(st.sampled_from([1, 1, 1, 0, 2, 20]))
        pieces[start:end] = draw(
            st.lists(replacements, max_size=1) | st.just(pieces[start:end] * 2)
        )
    return pieces


def mutated_text(text):
    tokens = TOKEN.findall(text)
    return mutated(tokens, st.sampled_from(ODD_TOKENS) | st.sampled_from(tokens)).map("".join)


@st.composite
def calls(draw):
    """Any op on any operands and attributes, which edits of a program seldom reach."""
    op = OPS[draw(st.sampled_from([name for name in sorted(OPS) if "." not in name]))]
    operands = draw(st.lists(st.sampled_from(["x", "y", "i", "s", "1", "size(n)"]), max_size=3))
    values = st.sampled_from([*ODD_TOKENS[:25], "1", "2", "n", "f32", "(0, 1)", "(n, 4)", "'max'"])
    attrs = [
        f"{name}={draw(values)}"
        for name, parameter in op.signature.parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
        and (name not in op.defaults or draw(st.booleans()))
    ]
    inputs = "x: f32[n, 4]; y: f16[2, 2, 4, 4]; i: i64[n, 4]; s: i64[()]"
    return f"{inputs}; {op.name}({', '.join(operands + attrs)}); return x"


def read_or_refused(read, source):
    """What is accepted is a program whose text reads back."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of `1if` and of `'\d'`
            program = read(source)
    except tw.TriweldError as error:
        assert str(error)
        return
    program.verify()
    assert len(tw.parse(str(program))) == len(program)


def load_or_refuse(header, data):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "mutated.tw")
        file.write_bytes((len(header).to_bytes(8, "little") if header else b"") + header + data)
        read_or_refused(tw.load, file)


def first_format():
    """Its header, the manifest in that, and its tensors' bytes."""
    whole = FIRST_FORMAT.read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8:end])
    return header, json.loads(header.pop("__metadata__")["triweld"]), whole[end:]


def encoded(header, manifest):
    return json.dumps(header | {"__metadata__": {"triweld": json.dumps(manifest)}}).encode()


@mutating
@given(st.deferred(lambda: st.one_of(map(mutated_text, texts()))))
def test_mutated_text(text):
    read_or_refused(tw.parse, text)


@mutating
@given(calls())
def test_any_op_with_any_attributes(text):
    read_or_refused(tw.parse, text)


@mutating
@given(mutated(FIRST_FORMAT.read_bytes(), st.integers(0, 255)))
def test_mutated_bytes(content):
    load_or_refuse(b"", bytes(content))


@mutating
@given(st.data())
def test_a_mutated_header(data):
    header, manifest, content = first_format()
    fields = data.draw(st.sampled_from([manifest, header, *header.values()]))
    near_misses = st.sampled_from(["BOOL", "U16", "F8_E4M3", "F4", [2**40, 0], [3, 4], [0, 8]])
    fields[data.draw(st.sampled_from(sorted(fields)))] = data.draw(JSON | near_misses)
    load_or_refuse(encoded(header, manifest), content)


@mutating
@given(st.data())
def test_a_mutated_program_under_a_right_checksum(data):
    header, manifest, content = first_format()
    text = data.draw(mutated_text(manifest["program"]) | JSON)
    parameters = data.draw(st.just(manifest["parameters"]) | JSON)
    tensors = safetensors.torch.load(FIRST_FORMAT.read_bytes())
    checksum = saving.checksum_of(text, parameters, tensors)
    manifest |= {"program": text, "parameters": parameters, "checksum": checksum}
    load_or_refuse(encoded(header, manifest), content)
