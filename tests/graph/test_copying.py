"""Programs and compiled programs copy and pickle, and share their parameters between threads."""

import copy
import pickle
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import triweld as tw
from tests.helpers import assert_same, sample

copying = pytest.mark.parametrize(
    "twin_of", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)


def counter():
    b = tw.NetBuilder("counter")
    x = b.create_input("float32", ("batch", 2), "x")
    b.set_parameter(b.parameter(sample() * 0, "total") + b.reduce_mean(x), "total")
    return b.build(x * 2)


@copying
def test_a_copy_computes_the_same_and_has_its_own_parameters(twin_of):
    program, x = counter(), sample(4, 2) * 0 + 1
    run = tw.compile(program, passes=["simplify"], fuse=False)
    run(x)
    for twin in (twin_of(run), tw.compile(twin_of(program))):
        assert_same(twin(x), x * 2)
        assert (str(twin.program), twin.program.parameters["total"]) == (str(program), 2)
    assert program.parameters["total"] == 1 and not twin_of(run).pipeline.options.fuse


@copying
def test_a_copy_keeps_the_constants_that_were_bound(twin_of):
    run = tw.compile(tw.parse("w: const[f32[3]]; x: f32[3]; return add(exp(w), x)"))
    run.bind(w=(w := sample(3)))
    assert_same(twin_of(run)(x=w), w.exp() + w)


@copying
def test_a_long_program_and_a_grouped_one_are_copied(twin_of):
    b = tw.NetBuilder()
    x = b.create_input("float32", ("n", 8))
    for _ in range(5000):
        x = b.relu(x)
    long, (grouped,) = b.build(x), tw.explain(counter()).programs
    assert [str(twin_of(long)), str(twin_of(grouped))] == [str(long), str(grouped)]
    assert twin_of(long).nodes[-1].line == long.nodes[-1].line


def test_a_new_process_unpickles_any_op():
    b = tw.NetBuilder()
    program = b.build(
        b.conv2d(b.create_input("float32", (1, 1, 4, 4)), b.parameter(torch.ones(1, 1, 3, 3)))
    )
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer), end='')"
    printed = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(program))
    assert printed.decode() == str(program)


def test_threads_lose_no_update(native):
    program, x = counter(), sample(4, 2) * 0 + 1
    runs = [tw.compile(program), tw.compile(program), lambda x: tw.evaluate(program, x)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda run: run(x), runs * 100))
    assert program.parameters["total"] == 300


def test_threads_lose_no_update_in_an_exported_module(tmp_path):
    tw.export(counter().to("cpu"), tmp_path / "counter.py")
    forward = runpy.run_path(str(tmp_path / "counter.py"))["forward"]
    module, x = forward.__globals__, torch.ones(4, 2)

    def run(arguments, sizes, device):
        """In place of the kernels. The product lets go of the GIL between the read and the set."""
        torch.ones(99, 99) @ torch.ones(99, 99)
        return [x * 2, arguments[1] + 1]

    vars(module["_program"]).update(_plan_on=lambda *_: (run, None), _usable=lambda _: x.device)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(forward, [x] * 200))
    assert module["parameters"]["total"] == 200
