"""Which engine runs, what it is planned for, and what the disk cache keeps."""

import logging
import shutil

import pytest
import torch
import torch.nn.functional as F

import triweld as tw
from tests.helpers import assert_same, compiled
from triweld.compiler import engines
from triweld.runtime.cpu import toolchain
from triweld.runtime.cpu.processor import Processor
from triweld.runtime.interpreter.kernel import InterpretedKernel
from triweld.tools.cli import doctor


def layer(x):
    return (x @ x.T).softmax(1)


X = torch.randn(40, 24)


@pytest.fixture
def interpreted(monkeypatch):
    """The launches that the interpreter has been asked for."""
    grids, launch = [], InterpretedKernel.__getitem__
    monkeypatch.setattr(
        InterpretedKernel,
        "__getitem__",
        lambda self, grid: grids.append(grid) or launch(self, grid),
    )
    return grids


@pytest.fixture
def loaded(monkeypatch):
    """The plans that the native engine has loaded."""
    modules, load = [], Processor.load
    monkeypatch.setattr(Processor, "load", lambda *call: modules.append(call[1]) or load(*call))
    return modules


@pytest.fixture
def builds(monkeypatch, empty_cache):
    """The sources that the C compiler has been given, in a process that has loaded none."""
    sources, build = [], toolchain.build_library
    monkeypatch.setattr(toolchain, "_LOADED", {})
    monkeypatch.setattr(
        toolchain, "build_library", lambda *call: sources.append(call[2]) or build(*call)
    )
    return sources


@pytest.mark.parametrize(
    ("engine", "is_checked", "interprets"),
    [("auto", 0, 0), ("native", 0, 0), ("interpreter", 0, 1), ("auto", 1, 1), ("native", 1, 1)],
)
def test_only_a_wish_or_the_checked_mode_interprets(engine, is_checked, interprets, interpreted):
    with tw.checked(bool(is_checked)):
        assert_same(compiled(layer, engine=engine)(X), layer(X))
    assert bool(interpreted) == interprets


def test_an_unknown_engine_is_refused():
    with pytest.raises(tw.TriweldError, match="native"):
        tw.explain(layer, X, engine="nativ")


def test_a_named_gpus_plan_runs_natively(loaded, interpreted):
    assert_same(compiled(layer, target="sm_80")(X), layer(X))
    ((first, *_),) = (module.launches for module in loaded)
    planned = tw.explain(layer, X, target="sm_80").kernels[0]
    assert (
        loaded[0].kernels[first.kernel].blocks.items() <= planned.config.items() and not interpreted
    )


def test_explain_shows_the_plan_that_runs_only_when_asked(loaded):
    compiled(layer)(X)
    usual, report = tw.explain(layer, X), tw.explain(layer, X, target="cpu")
    assert (usual.target.name, usual.c_source, usual.kernels[0].c_source) == ("sm_90", "", None)
    assert [x.config for x in report.kernels] == [
        loaded[0].kernels[x.kernel].blocks for x in loaded[0].launches
    ]
    assert "multiply_f32" in report.kernels[0].c_source
    assert "multiply_f32" in report.c_source and "multiply_f32" in report._repr_html_()
    with pytest.raises(tw.TriweldError, match="counted for a GPU"):
        report.kernels[0].compile()


@pytest.mark.parametrize("engine", ["native", "interpreter"])
def test_the_profiler_sees_each_launch(engine):
    run = compiled(layer, engine=engine, target="cpu")
    run(X)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run(X)
    names = [event.name for event in profile.events() if event.name.startswith("triweld::")]
    assert names == [f"triweld::{x.name}" for x in tw.explain(layer, X, target="cpu").kernels]


def test_without_a_compiler(monkeypatch, interpreted, capsys):
    monkeypatch.setenv("CC", "no-such-compiler")
    engines._say_what_to_install.cache_clear()
    said = []
    monkeypatch.setattr(logging.getLogger("triweld"), "warning", lambda *words: said.append(words))
    for _ in range(2):
        assert_same(compiled(layer)(X), layer(X))
    assert interpreted and len(said) == 1 and "install gcc or clang" in said[0][1]
    with pytest.raises(Exception, match="finds no C compiler"):
        compiled(layer, engine="native")(X)
    assert "multiply_f32" in tw.explain(layer, X, target="cpu").c_source
    doctor.doctor(None)
    assert "no C compiler was found" in capsys.readouterr().out


def test_a_broken_compiler_is_an_error_in_its_own_words(monkeypatch, interpreted):
    monkeypatch.setenv("CC", "cc --no-such-flag")
    with pytest.raises(Exception, match=r"(?s)the C compiler .* failed.*no-such-flag"):
        compiled(layer)(X)
    assert not interpreted


def test_a_warm_start_compiles_nothing(builds, monkeypatch):
    compiled(layer)(X)
    assert builds
    builds.clear()
    toolchain._LOADED.clear()
    monkeypatch.delattr("triweld.support.compat.of_triton.triton_ir")
    assert_same(compiled(layer)(X), layer(X))
    assert not builds


@pytest.mark.parametrize("change", ["#define __AVX9000__ 1", '#define __VERSION__ "99"'])
def test_another_cpu_or_compiler_shares_no_machine_code(builds, change):
    here = toolchain.find_toolchain()
    for each in (here, here, toolchain.Toolchain(here.command, f"{here.macros}\n{change}")):
        each.library("int nothing;")
    assert len(builds) == 2 and "__VERSION__" in here.macros


def test_a_damaged_cache_is_built_again(builds, empty_cache):
    compiled(layer)(X)
    for file in filter(lambda path: path.is_file(), empty_cache.rglob("*")):
        file.write_bytes(file.read_bytes()[:100])
    toolchain._LOADED.clear()
    assert_same(compiled(layer)(X), layer(X))
    shutil.rmtree(empty_cache)
    assert_same(compiled(layer)(X), layer(X))


@pytest.mark.parametrize("blas_wins", [False, True])
def test_max_autotune_times_tiles_and_blas(empty_cache, monkeypatch, blas_wins):
    def seconds(self, work):
        with torch.profiler.profile() as profile:
            work()
        is_blas = any(event.name in ("aten::mm", "aten::matmul") for event in profile.events())
        timed.append(is_blas)
        return 1e-6 if is_blas == blas_wins else 1.0

    timed, x = [], torch.randn(100, 30)
    monkeypatch.setattr(Processor, "seconds", seconds)
    assert_same(compiled(lambda x: x @ x.T, mode="max-autotune")(x), x @ x.T)
    assert any(timed) and timed.count(False) > 1
    report = tw.explain(lambda x: x @ x.T, x, mode="max-autotune", target="cpu")
    assert bool(report.library_calls) == blas_wins


@pytest.mark.parametrize(
    ("queries", "keys", "dtype", "takes_the_kernel"),
    [
        (64, 2048, torch.float32, True),
        (1, 100, torch.float32, True),
        (1, 2048, torch.float32, False),
        (1, 2048, torch.bfloat16, True),
    ],
)
def test_attention_takes_the_library_where_that_is_faster(queries, keys, dtype, takes_the_kernel):
    def attend(q, k):
        return F.scaled_dot_product_attention(q, k, k)

    heads = [torch.randn(1, 2, length, 16, dtype=dtype) for length in (queries, keys)]
    assert bool(tw.explain(attend, *heads, target="cpu").library_calls) != takes_the_kernel
    assert_same(compiled(attend)(*heads), attend(*heads))


@pytest.mark.parametrize("library_seconds", [1e-9, 1e9])
def test_max_autotune_times_attention_both_ways(empty_cache, monkeypatch, library_seconds):
    def seconds(self, work):
        with torch.profiler.profile() as profile:
            work()
        is_library = any("scaled_dot_product" in event.name for event in profile.events())
        return library_seconds if is_library else 1.0

    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    monkeypatch.setattr(Processor, "seconds", seconds)
    x = torch.randn(1, 2, 20, 16)
    assert_same(compiled(attend, mode="max-autotune")(x), attend(x))
    report = tw.explain(attend, x, mode="max-autotune", target="cpu")
    assert bool(report.library_calls) == (library_seconds < 1)
