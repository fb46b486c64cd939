"""Each check of the checked mode catches a planted fault, and lets the sound kernel pass."""

import threading

import pytest
import torch
from triton.tools.tensor_descriptor import TensorDescriptor

import triweld as tw
from triweld.runtime.interpreter import kernel
from triweld.runtime.interpreter.checking import checked
from triweld.runtime.interpreter.kernel import InterpretedKernel
from triweld.runtime.loader import load_kernel


@pytest.fixture(autouse=True)
def _checked():
    with checked():
        yield


def launch(grid, *lines, **arguments):
    """`x` is the instance's own four elements."""
    body = "".join(f"    {line}\n" for line in lines)
    source = (
        "import triton\nimport triton.language as tl\n\n"
        f"@triton.jit\ndef planted({', '.join(arguments)}):\n"
        f"    p = tl.program_id(0)\n    x = 4 * p + tl.arange(0, 4)\n{body}"
    )
    InterpretedKernel(load_kernel(source, "planted"))[grid](*arguments.values())


@pytest.mark.parametrize("access", ["tl.load(in0 + {})", "tl.store(in0 + {}, 1.0)"])
@pytest.mark.parametrize(
    ("view", "inside"),
    [
        (lambda x: x[::2], "2 * x"),
        (lambda x: x.view(4, 8)[:, :4], "x // 4 * 8 + x % 4"),
        (lambda x: x.view(4, 8)[:, :3].T.expand(2, 3, 4), "x // 3 * 8 + x % 3"),
        (lambda x: x.as_strided((4, 3), (3, 2)), "x // 3 * 3 + x % 3 * 2"),
    ],
)
def test_an_access_between_a_tensors_elements(view, inside, access):
    tensor = view(torch.zeros(32))
    launch((2,), access.format(f"({inside})"), in0=tensor)
    with pytest.raises(tw.TriweldError, match=r"outside its tensors.* between its elements"):
        launch((2,), access.format("x"), in0=tensor)


def test_a_masked_lane_may_point_anywhere():
    out = torch.empty(8)
    line = "tl.store(out0 + x, tl.load(in0 + x, x % 2 == 0, other=-1))"
    launch((2,), line, in0=torch.arange(8.0)[::2], out0=out)
    assert out.tolist() == [0, -1, 2, -1, 4, -1, 6, -1]


@pytest.mark.parametrize(
    ("grid", "mask", "message"),
    [
        ((2,), "x != 6", r"1 of the 8 elements of out0 unwritten, the first at \[1, 2\]"),
        ((1,), "x < 8", r"4 of the 8 elements .* \[1, 0\]"),
        ((0,), "x < 8", "8 of the 8 elements"),
    ],
)
def test_an_unwritten_output_element(grid, mask, message):
    with pytest.raises(tw.TriweldError, match=message):
        launch(grid, f"tl.store(out0 + x, 0.0, {mask})", out0=torch.zeros(2, 4))
    launch(grid, f"tl.store(in0 + x, 0.0, {mask})", in0=torch.zeros(2, 4))


@pytest.mark.parametrize("use", ["tl.load(out0 + x)", "tl.atomic_add(out0 + x, 1.0)"])
def test_an_output_used_before_it_is_written(use):
    launch((2,), "tl.store(out0 + x, 1.0)", use, out0=torch.empty(8))
    with pytest.raises(tw.TriweldError, match="uses an output before writing it"):
        launch((2,), use, "tl.store(out0 + x, 1.0)", out0=torch.empty(8))


ACCESSES = {
    "reads": "tl.load(in0 + x * 0 + {}, p == {})",
    "writes": "tl.store(in0 + x * 0 + {}, p + 1.0, p == {})",
    "adds to": "tl.atomic_add(in0 + x * 0 + {}, 1.0, p == {})",
}


@pytest.mark.parametrize("first", ACCESSES)
@pytest.mark.parametrize("second", ACCESSES)
def test_two_instances_at_one_address(first, second):
    def run(address, instance):
        lines = ACCESSES[first].format(5, 0), ACCESSES[second].format(address, instance)
        launch((3,), *lines, in0=torch.zeros(8))

    run(address=5, instance=0)
    run(address=6, instance=2)
    if first == second != "writes":
        run(address=5, instance=2)
        return
    message = f"race: instance 2 {second} in0 at offset 5, which another instance {first}"
    with pytest.raises(tw.TriweldError, match=message):
        run(address=5, instance=2)


def test_a_writers_own_read_does_not_hide_an_earlier_one():
    with pytest.raises(tw.TriweldError, match="race"):
        launch((2,), "tl.store(in0 + x, tl.load(in0 + x % 4 + 4))", in0=torch.zeros(8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_a_race_between_two_views_of_one_storage(dtype):
    flat, line = torch.zeros(16), "tl.store(in1 + x, tl.load(in0 + x))"
    launch((2,), line, in0=flat[:8], in1=flat[8:].view(dtype))
    with pytest.raises(tw.TriweldError, match="race"):
        launch((2,), line, in0=flat[:8], in1=flat[4:12].view(dtype))


def test_equal_bits_may_be_written_twice_only_where_addresses_can_repeat():
    launch((2,), "tl.store(in0 + x % 4, 1.0)", in0=torch.zeros(4))
    launch((2,), "tl.store(out0 + x % 4, 1.0)", out0=torch.zeros(4).expand(2, 4))
    with pytest.raises(tw.TriweldError, match="race"):
        launch((2,), "tl.store(out0 + x % 4, 1.0)", out0=torch.zeros(4))


@pytest.mark.parametrize("name", ["in0", "out0"])
def test_the_lanes_of_one_store_may_share_an_address_only_with_equal_bits(name):
    launch((1,), f"tl.store({name} + x // 2, x // 2)", **{name: torch.zeros(2)})
    with pytest.raises(tw.TriweldError, match=r"race.* offset 0, with two values at once"):
        launch((1,), f"tl.store({name} + x // 2, x)", **{name: torch.zeros(2)})


def test_every_axis_of_the_grid_runs_and_is_limited():
    out = torch.empty(2, 3, 2, dtype=torch.int32)
    at = "i = (p * 3 + tl.program_id(1)) * 2 + tl.program_id(2)"
    launch((2, 3, 2), at, "tl.store(out0 + i, i)", out0=out)
    assert out.flatten().tolist() == list(range(12))
    for grid in [(2**31,), (1, 70_000), (1, 1, 70_000)]:
        with pytest.raises(tw.TriweldError, match="CUDA cannot launch"):
            launch(grid, in0=out)


def described(tensor, shape=None):
    return TensorDescriptor(tensor, shape or tensor.shape, tensor.stride(), [4, 16])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int8])
def test_descriptors_pad_their_loads_and_clip_their_stores(dtype):
    source = torch.arange(120).to(dtype).repeat(2).view(5, 48)[:, 16:27]
    whole = torch.ones(8, 32, dtype=dtype)
    line = "out0.store([4 * p, 0], in0.load([4 * p, 0]))"
    launch((2,), line, in0=described(source), out0=described(whole[:6, :13]))
    want = torch.ones_like(whole)
    want[:6, :13] = torch.nn.functional.pad(source, (0, 2, 0, 1))
    assert torch.equal(whole, want)


@pytest.mark.parametrize(
    ("line", "shape", "message"),
    [
        ("out0.store([4 * p, 0], in0.load([0, 0]))", (8, 16), "between its elements"),
        ("out0.store([4 * p, 0], in0.load([8, 0]))", (9, 12), "outside its tensors"),
        ("out0.store([2 * p, 0], in0.load([0, 0]))", None, "race"),
        ("out0.store([5 * p, 0], in0.load([0, 0]))", None, "16 of the 128 elements"),
        ("out0.store([4 * p, 0], in0.load([0, 1]))", None, "16-byte boundary"),
    ],
)
def test_descriptors_are_checked(line, shape, message):
    source = described(torch.zeros(8, 16)[:, :12], shape)
    with pytest.raises(tw.TriweldError, match=message):
        launch((2,), line, in0=source, out0=described(torch.empty(8, 16)))


@pytest.mark.parametrize(
    ("sound", "faulty", "message"),
    [
        ("x < 300", "x < 299", "1 of the 300 elements of out0 unwritten"),
        ("* X_BLOCK", "* (X_BLOCK - 1)", "race"),
        ("in0 + (x * 2)", "in0 + x", "between its elements"),
    ],
)
def test_a_fault_in_generated_code(sound, faulty, message, monkeypatch):
    def with_fault(source, name):
        assert sound in source
        return load_kernel(source.replace(sound, faulty), name)

    monkeypatch.setattr(kernel, "load_kernel", with_fault)
    b = tw.NetBuilder()
    run = tw.compile(b.build(b.create_input("float32", (300,)) + 1), gpu_tiles=True)
    with checked(False):
        run(torch.zeros(600)[::2])
    with pytest.raises(tw.TriweldError, match=message):
        run(torch.zeros(600)[::2])


def test_the_environment_sets_the_mode_for_every_thread(monkeypatch):
    outcomes = []

    def unwritten():
        try:
            launch((1,), out0=torch.empty(4))
            outcomes.append("ran")
        except tw.TriweldError:
            outcomes.append("caught")

    for setting in ("0", "1"):
        monkeypatch.setenv("TRIWELD_CHECKED", setting)
        thread = threading.Thread(target=unwritten)
        thread.start()
        thread.join()
    assert outcomes == ["ran", "caught"]
