import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import triweld as tw
from tests.helpers import assert_same
from triweld.support import cache
from triweld.support.compat import of_triton

TEXT = "x: f32[8]; return exp(x)"
WARM_START = """
import torch, triweld as tw
from benchmarks.harness import stub_driver
from triweld.support.compat import of_triton

of_triton.compile_kernel = None
with stub_driver.installed() as gpu:
    gpu.seconds = None
    tw.compile(tw.parse({text!r}), mode="max-autotune")(*torch.ones(2, 16, 16).half())
"""


@pytest.fixture
def compiles(monkeypatch, empty_cache):
    calls, real = [], of_triton.compile_kernel
    monkeypatch.setattr(of_triton, "compile_kernel", lambda *x: calls.append(x) or real(*x))
    return calls


def binary(text=TEXT, target="sm_90"):
    return tw.explain(tw.parse(text), target=target).kernels[0].compile()


def test_the_key_holds_the_program_the_target_and_the_versions(compiles, monkeypatch):
    assert binary() == binary()
    assert len(compiles) == 1
    binary(TEXT.replace("exp", "tanh")), binary(TEXT.replace("f32", "f16")), binary(target="sm_80")
    for version in ("triweld.support.cache.VERSION", "torch.__version__", "triton.__version__"):
        monkeypatch.setattr(version, "99.0")
        assert cache.key_of("x") != (monkeypatch.undo() or cache.key_of("x"))
    assert len(compiles) == 4


@pytest.mark.parametrize(
    "damage", [lambda x: x[: len(x) // 2], lambda x: b"", lambda x: x[:99] + b"?" + x[100:]]
)
def test_a_damaged_entry_costs_one_recompile(compiles, damage):
    first = binary()
    (entry,) = cache.entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert binary() == binary() == first
    assert len(compiles) == 2


@pytest.mark.parametrize("place", ["/proc/triweld", "/sys", __file__])
def test_a_folder_that_cannot_be_written_costs_only_recompiles(compiles, gpu, monkeypatch, place):
    monkeypatch.setenv("TRIWELD_CACHE_DIR", place)
    x = torch.randn(8)
    assert_same(tw.compile(tw.parse(TEXT))(x), x.exp())
    assert (len(compiles), cache.entries()) == (1, [])


def test_eight_processes_at_once_see_whole_entries_or_none(empty_cache):
    entry, children = list(range(20_000)), []
    for _ in range(8):
        if (child := os.fork()) == 0:
            is_whole = False
            try:
                is_whole = all(
                    cache.write("k", entry) or cache.read("k") == entry for _ in range(9)
                )
            finally:
                os._exit(not is_whole)
        children.append(child)
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * 8
    assert list(empty_cache.iterdir()) == cache.entries() != []


def test_a_new_process_compiles_and_tunes_nothing(gpu, empty_cache):
    text = "x: f16[16, 16]; y: f16[16, 16]; return relu(matmul(x, y))"
    gpu.seconds = lambda work: 1e-6
    tw.compile(tw.parse(text), mode="max-autotune")(*torch.ones(2, 16, 16).half())
    command = [sys.executable, "-c", WARM_START.format(text=text)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_clearing_leaves_other_files_alone(empty_cache):
    binary()
    (notes := empty_cache / "notes.txt").write_text("mine")
    size = cache.entries()[0].stat().st_size
    assert cache.clear() == size
    assert list(empty_cache.iterdir()) == [notes]


def test_the_folder_follows_the_users_settings(monkeypatch):
    monkeypatch.delenv("TRIWELD_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert cache.directory() == Path.home() / ".cache" / "triweld"
    monkeypatch.setenv("XDG_CACHE_HOME", "/scratch")
    assert cache.directory() == Path("/scratch/triweld")


def test_the_entries_that_went_unused_for_longest_make_room(empty_cache, monkeypatch):
    monkeypatch.setenv("TRIWELD_CACHE_MB", "1")
    for number in range(40):
        cache.write(f"entry{number}", os.urandom(50_000).hex())
        os.utime(empty_cache / f"entry{number}{cache.SUFFIX}", (number, number))
        assert cache.read("entry0") is not None
        assert sum(entry.stat().st_size for entry in cache.entries()) <= 10**6
    assert cache.read("entry1") is None and cache.read("entry39") is not None


def test_a_size_bound_that_is_no_number_is_named(empty_cache, monkeypatch):
    monkeypatch.setenv("TRIWELD_CACHE_MB", "2 GB")
    with pytest.raises(tw.TriweldError, match=r"TRIWELD_CACHE_MB .* not '2 GB'"):
        cache.write("entry", 1)
