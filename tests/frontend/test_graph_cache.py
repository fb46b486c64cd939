"""A graph from the disk cache, or from another process, does what a new one would."""

import contextlib
import itertools
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo import compiled_autograd
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import triweld as tw
from tests.helpers import assert_same, compiled, sample
from triweld.frontend import backend
from triweld.frontend.aten.table import LOWERINGS
from triweld.frontend.sdpa import choice
from triweld.fusion.targets import calibration
from triweld.support import cache

pytestmark = pytest.mark.usefixtures("native", "empty_cache")


@pytest.fixture
def traces(monkeypatch):
    """One item for each run of AOTAutograd."""
    made, real = [], backend.aot_autograd
    monkeypatch.setattr(backend, "aot_autograd", lambda **given: made.append(1) or real(**given))
    return made


def long_step(x, w):
    """Enough ops for the plans of both halves to be kept."""
    y = x @ w
    for k in range(24):
        y = (y * 0.5 + k).sin()
    return y.T


def with_gradients(function, *inputs):
    y = function(*inputs)
    return [y, *torch.autograd.grad(y.sum(), inputs)]


def test_a_second_compile_runs_neither_autograd_nor_a_pass(traces, monkeypatch):
    inputs = sample(4, 6, grad=True), sample(6, 5, grad=True)
    first = with_gradients(compiled(long_step), *inputs)
    assert_same(first, with_gradients(long_step, *inputs))
    monkeypatch.setattr(tw.PassManager, "run", lambda *_: pytest.fail("a pass ran again"))
    assert_same(with_gradients(compiled(long_step), *inputs), first, rtol=0, atol=0)
    assert len(traces) == 1


def test_symbolic_sizes_views_effects_and_torchs_own_steps_come_back(traces):
    def function(x):
        picked = checkpoint(torch.cos, x, use_reentrant=False)[x[:, 0] > 0]
        with_an_effect = torch.linalg.inv(x.T @ x + 1).sum()
        return picked.sum() + x.view(-1)[x.size(0) ** 2 // 5 :].sum() + with_an_effect

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for rows in (7, 9):
            x, fast = sample(rows, 4, grad=True), compiled(function, True, fallback="allow")
            assert_same(with_gradients(fast, x), with_gradients(function, x))
    assert len(traces) == 1


def test_floats_that_tracing_fixes_are_those_of_the_call(traces):
    def function(x, eps):
        return F.layer_norm(x, (4,), eps=eps)

    def sloped(x, slope):
        return F.leaky_relu(x * slope, slope)

    x = sample(3, 4)
    for _ in range(2):
        traces.clear()
        assert_same(compiled(function, dynamic=True)(x, 0.5), function(x, 0.5))
    assert not traces
    for each, number in itertools.product((function, sloped), (0.25, 0.75)):
        assert_same(compiled(each, dynamic=True)(x, number), each(x, number))


def test_a_cached_optimizer_updates_its_own_parameters(traces):
    for _ in range(2):
        weights = sample(5, grad=True)
        weights.grad, before = sample(5), weights.detach().clone()
        compiled(torch.optim.Adam([weights], lr=0.5).step, fullgraph=False)()
        assert_same(weights.detach(), before - 0.5 * weights.grad.sign())
    assert len(traces) == 1


def test_guards_that_tracing_added_come_back(traces, monkeypatch):
    table = backend.decompositions()
    table[torch.ops.aten.sin.default] = lambda x: x + 1 if x.size(0) > 5 else x - 1
    monkeypatch.setattr(backend, "decompositions", lambda: table)
    for order in ((4, 8), (8, 4)):
        fast = compiled(lambda x: x.sin(), dynamic=True)
        assert [fast(sample(n) * 0)[0] for n in order] == [1 if n > 5 else -1 for n in order]
    assert len(traces) == 2


def test_guards_on_overlaps_and_offsets_come_back(traces):
    def update(x, y):
        return x.add_(1) * y

    def window(x):
        return x.as_strided((2,), (1,), 3) * 2

    for _ in range(2):
        fast, data = compiled(update), sample(8)
        fast(sample(4), sample(4))
        copy = data.clone()
        assert_same(fast(data[:4], data[2:6]), update(copy[:4], copy[2:6]))
        fast = compiled(window)
        for start in (0, 1):
            assert_same(fast(data[start : start + 6]), window(data[start : start + 6]))
    assert len(traces) == 5  # the graph for inputs that overlap is not kept


def test_a_cached_backward_runs_twice_and_under_compiled_autograd(traces):
    x = sample(5, grad=True)
    for _ in range(2):
        x.grad, y = None, compiled(lambda x: (x @ x).exp() * x)(x).sum()
        y.backward(retain_graph=True)
        with compiled_autograd._enable(torch.compile(backend="eager")):
            y.backward()
        assert_same(x.grad, 2 * with_gradients(lambda x: (x @ x).exp() * x, x)[1])
    assert len(traces) == 1


def test_whatever_changes_the_graph_changes_its_key(monkeypatch):
    keys, real = [], backend.graph_key
    monkeypatch.setattr(backend, "graph_key", lambda *call: keys.append(real(*call)) or "unused")
    monkeypatch.setattr(backend, "cached_graph", lambda *_: lambda *inputs: [None])
    x = sample(1, 2, 4, 4)

    def note(x=x, y=None, factor=1.0, within=None, **options):
        def function(x, y):
            return F.scaled_dot_product_attention(x, x, y) * factor

        with within or contextlib.nullcontext():
            compiled(function, tuning=False, **options)(x, x.clone() if y is None else y)

    note()
    note()
    note(factor=1.0 + 2**-52)
    note(x.mT)
    note(x.double())
    note(x.clone().requires_grad_())
    note(y=x.detach())
    note(level=1)
    note(attention="library")
    note(within=torch.autocast(x.device.type))
    note(within=torch.inference_mode())
    note(within=sdpa_kernel(SDPBackend.MATH))
    note(within=torch.compiler.config.patch(cache_key_tag="other"))
    note(within=torch._functorch.config.patch(cse=False))
    note(within=mock.patch("triweld.frontend.caching.keys.package_digest", str))
    note(within=mock.patch.object(choice._Attention, "_suits_the_library", return_value=True))
    note(within=mock.patch.object(calibration, "_recorded", return_value={"bandwidth": 1e9}))
    assert keys[0] == keys[1]
    assert None not in keys
    assert len(set(keys)) == len(keys) - 1


def shifted_by(n):
    return lambda x: x + n


def test_code_that_can_change_under_its_name_is_never_cached(traces):
    x = sample(4)
    for n in (1, 2):
        with torch.library._scoped_library("tests_cache", "DEF") as library:
            library.define("shift(Tensor x) -> Tensor")
            library.impl("shift", lambda x, n=n: x + n, "CompositeImplicitAutograd")
            assert_same(compiled(lambda x: torch.ops.tests_cache.shift(x))(x), x + n)
        shift = torch.compiler.allow_in_graph(lambda x, n=n: x + n)
        assert_same(compiled(lambda x, shift=shift: shift(x))(x), x + n)
        with mock.patch.dict(LOWERINGS, {torch.ops.aten.sin.default: lambda _, x, n=n: x + n}):
            assert_same(compiled(lambda x: x.sin())(x), x + n)
        shifting = tw.RuleSet("tests_shifting")
        shifting.rule(tw.Pattern("sin", tw.Capture("x")))(shifted_by(n))
        assert_same(compiled(lambda x: x.sin(), passes=[shifting])(x), x + n)
    assert len(traces) == 8


def test_a_damaged_entry_or_torchs_switch_costs_a_recompile(traces):
    x = sample(4)

    def check(count):
        assert_same(compiled(lambda x: x + 1)(x), x + 1)
        assert len(traces) == count

    with mock.patch.object(backend, "cached_graph", wraps=backend.cached_graph) as spy:
        check(1)
    key = spy.call_args.args[0]
    cache.write(key, cache.read(key)[:400])
    check(2)
    for file in cache.entries():
        file.write_bytes(file.read_bytes()[:-9])
    check(3)
    check(3)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        check(4)
    cache.clear()
    check(5)


def ahead(function, *inputs):
    with torch._dynamo.config.patch(enable_aot_compile=True):
        return compiled(function).aot_compile((inputs, {}))


def test_a_function_that_is_compiled_ahead_refuses_what_its_guards_would():
    def update(x, y):
        return x.add_(1) * y.as_strided((4,), (1,), 1)

    fast, data = ahead(update, sample(4), sample(6)), sample(8)
    assert_same(fast(data[:4].clone(), data[:6]), update(data[:4].clone(), data[:6]))
    with pytest.raises(tw.TriweldError, match="overlaps"):
        fast(data[:4], data[:6])
    with pytest.raises(tw.TriweldError, match="starts elsewhere"):
        fast(sample(4), data[1:7])


ELSEWHERE = """
import os, sys, torch
folder = sys.argv[1]
inputs, want = torch.load(f"{folder}/values")
os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/torch"
assert torch.compiler.load_cache_artifacts(open(f"{folder}/artifacts", "rb").read())
assert "triweld" not in sys.modules

from tests.frontend.test_graph_cache import *
from triweld.runtime.cpu import toolchain
backend.aot_autograd = tw.PassManager.run = toolchain.build_library = None
torch.set_num_threads(2)
torch.set_float32_matmul_precision("highest")
for name in ("cached", "saved"):
    os.environ["TRIWELD_CACHE_DIR"] = f"{folder}/{name}"
    toolchain._LOADED.clear()
    with open(f"{folder}/function", "rb") as file:
        is_saved = name == "saved"
        fast = torch.compiler.load_compiled_function(file) if is_saved else compiled(long_step)
    assert_same(with_gradients(fast, *inputs), want, rtol=0, atol=0)
"""


@pytest.mark.usefixtures("any_region_counts")
def test_artifacts_and_saved_functions_compile_nothing_in_another_process(tmp_path):
    torch.set_float32_matmul_precision("highest")  # the key tells this from a flag never set
    inputs = sample(4, 6, grad=True), sample(6, 5, grad=True)
    with mock.patch.dict("triweld.runtime.cpu.toolchain._LOADED", clear=True):
        want = with_gradients(compiled(long_step), *inputs)
        (tmp_path / "artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
        ahead(long_step, *inputs).save_compiled_function(str(tmp_path / "function"))
    torch.save((inputs, want), tmp_path / "values")
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", ELSEWHERE, tmp_path], check=True, cwd=root)
