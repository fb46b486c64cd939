"""Saved programs: all comes back, nothing is lost on a failure, and a file can only compute."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import triweld as tw
from tests.graph.text.test_text import ODD_NAMES, PROGRAMS, inputs_for, outcome, training_step
from tests.helpers import DEVICE, assert_same, sample
from triweld.graph.nodes import OPS
from triweld.graph.types import DTYPE_NAMES

FIRST_FORMAT = Path(__file__).with_name("format_1.tw")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "program.tw"


def read_back(program, file, **options):
    program.save(file)
    loaded = tw.load(file, **options)
    assert str(loaded) == str(program)
    return loaded


def calling(target, args="(operand(0),)"):
    results = "((0, f32, (2,), (1,)),)"
    call = f"fallback(x, target={target!r}, args={args}, kwargs={{}}, results={results})"
    return f"x: f32[2]; return {call}"


def rewrite_manifest(file, change):
    with safetensors.safe_open(file, "pt") as opened:
        manifest = json.loads(opened.metadata()["triweld"])
    tensors = safetensors.torch.load(file.read_bytes())
    safetensors.torch.save_file(tensors, file, {"triweld": json.dumps(change(manifest))})


def test_a_file_of_the_first_format_loads_for_good():
    """Never write this file again. A new format adds a file of its own beside it."""
    program = tw.load(FIRST_FORMAT, device=DEVICE)
    x, scale = sample(5, 4), sample(3)
    table = torch.arange(12.0, device=DEVICE).reshape(4, 3) / 8
    hidden = (x @ table + torch.tensor([0.5, -1.25, -torch.inf], device=DEVICE)).relu()
    logits = F.gelu(hidden * scale, approximate="tanh") @ table.T
    want = logits.cummax(1).values.softmax(1) + 2, hidden.flatten()

    assert_same(tw.compile(program)(x, scale, **{"the shift": 2.0}), want)
    assert program.name == "first format"
    assert program.parameters["steps"] == 12
    assert program.parameters["table"] is program.parameters["head"]


def test_a_captured_model_of_the_second_format_loads_for_good():
    """Its groups have specs. Never write this file again."""
    program, x = tw.load(FIRST_FORMAT.with_name("format_2.tw"), device=DEVICE), sample(5, 4)
    w = program.parameters
    hidden = F.linear(x, w["0.weight"], w["0.bias"]).relu()
    hidden = F.layer_norm(hidden, (6,), w["2.weight"], w["2.bias"])
    assert_same(tw.compile(program)(x), F.linear(hidden, w["3.weight"], w["3.bias"]).softmax(-1))


def test_a_gradient_rule_may_call_only_what_the_program_may(file):
    rule = calling("aten.from_file.default").partition("return ")[2]
    text = f"""def program(y: f32[2]):
        def rule(x: f32[2]):
            return {rule}
        return with_gradient(y, y, rule=rule)"""
    tw.parse(text).save(file)
    with pytest.raises(
        tw.TriweldError, match=r"from_file\.default, which is not a tensor operator"
    ):
        tw.load(file)


def test_grouped_kernels_of_the_first_format_load_for_good():
    """Its groups have no specs. Never write this file again."""
    program = tw.load(FIRST_FORMAT.with_name("format_1_grouped.tw"), device=DEVICE)
    x, ids = sample(2, 24, 16), torch.arange(24, device=DEVICE) % 5
    w, bias, table = leaves = [
        program.parameters[name].clone().requires_grad_() for name in ("w", "bias", "table")
    ]
    hidden = F.gelu(x @ w + bias) + table[ids]
    loss = ((hidden @ hidden.mT / 4).softmax(-1) @ x).square().sum()
    want = loss, *torch.autograd.grad(loss, leaves), w.exp(), table.amax(1)

    assert_same(tw.compile(program)(x, ids), want, rtol=1e-3, atol=1e-3)
    kinds = [kernel.kind for kernel in tw.explain(program).kernels]
    assert kinds.count("attention") == 3 and {"matmul", "bundle", "scatter"} <= set(kinds)


@pytest.mark.parametrize("build", PROGRAMS)
@pytest.mark.parametrize("passes", [[], ["cluster", "bundle_small_kernels"]], ids=len)
def test_what_is_loaded_gives_the_same_values(build, passes, file):
    program = tw.PassManager(passes).run(build())
    inputs = inputs_for(program)
    got, want = outcome(read_back(program, file), inputs), outcome(program, inputs)
    assert_same(got, want, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", DTYPE_NAMES, ids=str)
def test_parameters_and_constants_keep_their_bits(dtype, file):
    raw = torch.randint(2 if dtype == torch.bool else 256, (40, 64), dtype=torch.uint8)
    raw[0] = 1 if dtype == torch.bool else 255  # a NaN with a sign and a payload
    tensors = [raw.view(dtype), raw.view(dtype)[3, 1], raw.view(dtype)[:0]]
    b = tw.NetBuilder()
    program = b.build([make(x) for make in (b.parameter, b.constant) for x in tensors])
    for got, want in zip(tw.evaluate(read_back(program, file)), tensors * 2, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert torch.equal(got.flatten().view(torch.uint8), want.flatten().view(torch.uint8))


def test_a_large_constant_is_stored_as_bytes(file):
    b = tw.NetBuilder()
    b.build(b.constant(torch.randn(100_000))).save(file)
    assert file.stat().st_size < 401_000


@pytest.mark.parametrize(("ending", "kind"), [("x", torch.Tensor), ("(x,)", tuple), ("()", tuple)])
def test_one_result_and_a_tuple_stay_apart(ending, kind, file):
    loaded = read_back(tw.parse(f"x: f32[n]; return {ending}"), file)
    assert isinstance(tw.evaluate(loaded, sample(3)), kind)


def test_tied_parameters_are_stored_once_and_stay_tied(file):
    w = sample(100, 100)
    given = {"a": w, "b": w.detach(), "equal": w.clone(), "row": w[1], "corner": w[:2, :3].T}
    loaded = read_back(tw.parse("return ()", given), file, device=DEVICE).parameters
    assert list(loaded) == list(given)
    assert_same(list(loaded.values()), list(given.values()))
    assert loaded["a"] is loaded["b"] and loaded["a"] is not loaded["equal"]
    assert file.stat().st_size < 2.1 * w.nbytes
    moved = tw.load(file).to("meta").parameters
    assert moved["a"] is moved["b"]


def test_parameters_of_any_making_are_saved(file):
    given = {
        "trained": torch.nn.Parameter(torch.ones(2)),
        "array": np.arange(3, dtype=np.int32)[::-1],
        "spread": torch.ones(1).expand(2),
        "negated": torch.tensor([1j, 1j]).conj().imag,
        **dict.fromkeys([*ODD_NAMES, "__metadata__"], torch.zeros(1)),
    }
    loaded = read_back(tw.parse("return ()", given), file).parameters
    assert {name: x.tolist() for name, x in loaded.items()} == {
        name: x.tolist() for name, x in given.items()
    }


def test_saving_keeps_what_training_has_done_and_gives_the_same_bytes(file):
    program = training_step()
    tw.evaluate(program, *inputs_for(program))
    loaded = read_back(program, file, device=DEVICE)
    assert torch.equal(loaded.parameters["w"], program.parameters["w"])
    first = file.read_bytes()
    loaded.save(file)
    assert file.read_bytes() == first


def test_a_loaded_program_does_not_depend_on_its_file(file):
    loaded = read_back(tw.parse("return ()", {"w": torch.ones(5000)}), file)
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert loaded.parameters["w"].sum() == 5000


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_save_that_fails_leaves_the_old_file_and_nothing_else(failure, file, monkeypatch):
    def write_half(tensors, draft, metadata):
        draft.write_bytes(b"half")
        raise failure

    file.write_bytes(b"old")
    monkeypatch.setattr(safetensors.torch, "save_file", write_half)
    with pytest.raises(tw.TriweldError if isinstance(failure, OSError) else KeyboardInterrupt):
        training_step().save(file)
    assert list(file.parent.iterdir()) == [file]
    assert file.read_bytes() == b"old"


def test_saving_keeps_links_and_permissions(file):
    plain, link = file.with_name("plain"), file.with_name("link")
    plain.touch()
    training_step().save(file)
    assert file.stat().st_mode == plain.stat().st_mode
    file.chmod(0o640)
    link.symlink_to(file.name)
    tw.parse("return ()").save(str(link))
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o640
    assert len(tw.load(file)) == 0


@pytest.mark.parametrize("use", [tw.load, lambda path: training_step().save(path)])
def test_a_path_that_is_no_file_is_named(use, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, cause in [
        (tmp_path, "it is a folder"),
        (tmp_path / "pipe", "not a regular file"),
        (tmp_path / "missing" / "a.tw", "a.tw: No such file"),
        (None, "expected the path of a file"),
    ]:
        with pytest.raises(tw.TriweldError, match=cause):
            use(path)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (torch.ones(2, device="meta"), "'w' has no dense values"),
        (torch.ones(2).to_sparse(), "'w' has no dense values"),
        (torch.ones(2, dtype=torch.complex64), "not a supported dtype"),
        ([1.0], "'w' is list, not a tensor"),
    ],
)
def test_a_parameter_that_cannot_be_saved_is_refused(value, cause, file):
    with pytest.raises(tw.TriweldError, match=cause):
        tw.parse("return ()", {"w": value}).save(file)
    assert not file.exists()


def test_a_users_op_is_saved_by_name(file, monkeypatch):
    @tw.composite("saved.apply")
    def apply(x, *, how):
        return x + 1

    def program(how):
        b = tw.NetBuilder()
        return b.build(b.apply(apply, b.create_input("float32", (2,)), how=how))

    read_back(program(1 + 2j), file)
    with pytest.raises(tw.TriweldError, match="cannot be saved, since it would not load"):
        program(print).save(file)
    monkeypatch.delitem(OPS, "saved.apply")
    with pytest.raises(tw.ParseError, match=r"cannot load .*unknown op 'saved.apply'"):
        tw.load(file)


def test_no_changed_or_missing_byte_goes_unnoticed(file):
    tw.parse("x: f32[2]; return exp(x)", {"w": torch.ones(3)}).save(file)
    whole, text = file.read_bytes(), str(tw.load(file))
    note = range(whole.index(b"written_by"), whole.index(b"program\\"))  # only for messages
    flipped = (whole[:k] + bytes([whole[k] ^ 1]) + whole[k + 1 :] for k in range(len(whole)))
    for k, damaged in enumerate([*flipped, *(whole[:n] for n in range(len(whole))), whole + b"0"]):
        file.write_bytes(damaged)
        try:
            loaded = tw.load(file)
        except tw.TriweldError as error:
            assert str(file) in str(error)
        else:
            assert k in note and str(loaded) == text


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: {"version": 4, "written_by": "9.0"}, "(?s)in format 4.*upgrade.* by 9.0"),
        (lambda m: m | {"version": "1"}, "damaged.*not a format version"),
        (lambda m: m | {"program": "return ()"}, "damaged.*checksum"),
        (lambda m: {"version": 1}, "damaged.*it lacks 'program'"),
        (lambda m: [m], "damaged"),
    ],
)
def test_a_newer_or_edited_file_says_so(change, cause, file):
    training_step().save(file)
    rewrite_manifest(file, change)
    with pytest.raises(tw.TriweldError, match=cause):
        tw.load(file)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda file: file.write_text("return ()"), "tw.parse reads a program's text"),
        (lambda file: file.touch(), "the file is empty"),
        (lambda file: torch.save({}, file), "is not a saved program"),
        (lambda file: safetensors.torch.save_file({}, file), "holds no Triweld program"),
    ],
)
def test_another_kind_of_file_is_refused(write, cause, file):
    write(file)
    with pytest.raises(tw.TriweldError, match=cause):
        tw.load(file)


@pytest.mark.parametrize(
    "target",
    [
        *("load_library", "import_module", "aten.add.Tensor.__class__", "aten.__class__.__init__"),
        *("aten.save", "aten.save.default", "aten.from_file.default", "aten.from_file.out"),
        *("aten._print.default", "aten.manual_seed.default", "aten.add_.Tensor", "aten.add.op"),
        *("aten.set_.source_Storage", "debugprims.load_tensor.default", "prim.Print.default"),
        *("profiler._record_function_enter.default", "inductor._reinterpret_tensor.default"),
    ],
)
@pytest.mark.parametrize("grouped", [False, True])
def test_a_file_reaches_only_tensor_operators(target, grouped, file, monkeypatch):
    declaration, call = calling(target).split("; return ")
    text = f"{declaration}\nwith group:\n y = {call}\n yield y\nreturn y"
    monkeypatch.setattr("triweld.graph.text.saving.format_program", lambda *_, **__: written)
    written = text if grouped else calling(target)
    with monkeypatch.context() as unchecked:
        unchecked.setattr("triweld.graph.text.saving.read_text", lambda *_, **__: None)
        tw.parse("return ()").save(file)
    with pytest.raises(
        tw.TriweldError, match=r"no operator|not a tensor operator|not part of ATen"
    ):
        tw.load(file)


def test_a_custom_operator_loads_only_when_it_is_allowed(file):
    @torch.library.custom_op("saving_test::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    tw.parse(calling("saving_test.double.default")).save(file)
    with pytest.raises(tw.TriweldError, match=r"allow=\['saving_test'\]"):
        tw.load(file)
    x = sample(2)
    assert_same(tw.evaluate(tw.load(file, allow={"saving_test"}), x), x * 2)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("random(seed(), shape=(2,), stream='print(1)')", "takes an integer as stream"),
        ("materialize(x, strides=('print(1)', 1))", "a tuple of sizes as strides"),
        ("alias(x, shape=(2,), strides=(1.5,), offset=0, of=(2, 1))", "tuple of sizes"),
        ("fill_constant(shape=b'ab', value=0)", "a size is an integer or a name"),
        ("narrow(x, axis=0, start=0.5, length=1)", "takes a size as start"),
        ("get_parameter(name=1, shape=(), dtype=f32)", "takes text as name"),
        ("restate(x, shape=(1000,))", r"restate does not fit f32\[2, 2\]"),
        (calling("aten.exp.default", "(operand(1),)").partition("return ")[2], "no operand"),
        (
            "fallback(target='aten.exp.default', args=(), kwargs={}, results=((0, 'x', (), ()),))",
            "each result of a call",
        ),
    ],
)
def test_an_attribute_is_of_the_kind_that_its_op_declares(call, cause):
    with pytest.raises(tw.ParseError, match=cause):
        tw.parse(f"x: f32[2, 2]; return {call}")


def test_a_device_that_is_not_there_is_named():
    with pytest.raises(tw.TriweldError, match="the device 'nowhere' cannot be used"):
        tw.load(FIRST_FORMAT, device="nowhere")


WITHOUT_DYNAMO = """
import sys, torch, triweld as tw
program, x = tw.load(sys.argv[1]), torch.randn(4, 3)
from triweld.graph.nodes import OPS
known, run = set(OPS), tw.compile(program)
torch.testing.assert_close(run(x), x.relu())
assert "torch._dynamo" not in sys.modules
import triweld.api
assert set(OPS) - known == {"by_torch"}  # only the partitioner makes it, and removes it again
"""


def test_a_new_process_knows_every_op_and_runs_a_program_without_importing_dynamo(file, native):
    tw.parse("def f(x: f32[n, 3]): return relu(x)").save(file)
    subprocess.run([sys.executable, "-c", WITHOUT_DYNAMO, file], check=True)
