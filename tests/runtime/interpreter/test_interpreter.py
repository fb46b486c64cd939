import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton.language as tl

import triweld as tw
from triweld.runtime.interpreter import kernel as interpreter
from triweld.runtime.interpreter.kernel import InterpretedKernel
from triweld.runtime.loader import load_kernel

COPY = """
import triton
import triton.language as tl

@triton.jit
def copy(source, target, read_from, write_to):
    steps = tl.arange(0, 8)
    tl.store(target + write_to + steps, tl.load(source + read_from + steps))
"""


def patched_names():
    return [dict(vars(owner)) for owner in (tl, tl.core, tl.math, tl.tensor, tl.extra.libdevice)]


@pytest.mark.parametrize("offsets", [(1, 0), (-1, 0), (0, 1)])
def test_a_stray_access_is_caught_and_triton_is_left_as_it_was(offsets):
    kernel, before = InterpretedKernel(load_kernel(COPY, "copy")), patched_names()
    source, target = torch.arange(32.0)[8:16], torch.zeros(32)[8:16]
    with pytest.raises(tw.TriweldError, match="reaches outside its tensors"):
        kernel[(1,)](source, target, *offsets)
    kernel[(1,)](source, target, 0, 0)
    assert target.tolist() == source.tolist()
    assert [names.items() <= now.items() for names, now in zip(before, patched_names())] == [
        True
    ] * 5


ARITHMETIC = """
import triton
import triton.language as tl

@triton.jit
def arithmetic(left, right, results):
    i = tl.arange(0, 4)
    a, b = tl.load(left + i[:, None]), tl.load(right + i)
    for k, value in enumerate([{}]):
        tl.store(results + 16 * k + 4 * i[:, None] + i, value)
"""


@pytest.mark.parametrize("left", [torch.int32, torch.int64])
@pytest.mark.parametrize("right", [torch.int32, torch.int64, torch.int8])
def test_the_quick_index_arithmetic_gives_what_tritons_own_does(left, right, monkeypatch):
    forms = [f"a {sign} {b}" for sign in "+ - * // % & < >=".split() for b in ("b", "-7", "2**30")]
    kernel = InterpretedKernel(load_kernel(ARITHMETIC.format(", ".join(forms)), "arithmetic"))
    operands = torch.tensor([-9, 0, 5, 2**31 - 1]).to(left), torch.tensor([-4, 1, 5, 99]).to(right)
    quick, own = torch.empty(2, len(forms), 16, dtype=torch.int64)
    kernel[(1,)](*operands, quick)
    monkeypatch.setattr(interpreter, "hurry_index_arithmetic", lambda patch: None)
    kernel[(1,)](*operands, own)
    assert torch.equal(quick, own)


def test_a_fresh_process_interprets_and_then_compiles(tmp_path):
    script = """
import sys
import triweld as tw
assert "torch" not in sys.modules
import torch
b = tw.NetBuilder()
program = b.build(b.softmax(b.create_input("bfloat16", (4, 9))))
for _ in range(2):
    tw.compile(program)(torch.ones(4, 9, dtype=torch.bfloat16))
print(tw.explain(program, target="sm_90").kernels[0].compile().target)
"""
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    root = Path(tw.__file__).parent.parent
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=root, env=environment, capture_output=True, text=True
    )
    assert done.stdout == "sm_90\n", done.stderr
