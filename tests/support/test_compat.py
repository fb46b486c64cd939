"""Private names of torch and Triton stay in `support/compat`, which says when one is missing."""

import ast
import re
import runpy
from pathlib import Path

import pytest
import torch
import triton

import triweld as tw
from triweld.support.compat import (
    of_aot,
    of_eager,
    of_interpreter,
    of_operators,
    of_torch,
    of_tracing,
    of_triton,
)

PACKAGE = Path(tw.__file__).parent
PRIVATE = re.compile(
    r"torch(?!\.ops\.)(\.\w+)*\.(_[^_]|experimental)|triton\.(_[^_]|runtime|backends|compiler)"
    r"|.*\.(_base|_schema|inner_exception|node\.(expr|hint|shape_env)|fake_mode)$"
)


def names_in(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (module + alias.name for alias in node.names)


def test_no_other_module_names_one():
    users = {file for file in PACKAGE.rglob("*.py") if any(map(PRIVATE.match, names_in(file)))}
    modules = of_aot, of_eager, of_interpreter, of_operators, of_torch, of_tracing, of_triton
    assert users == {Path(module.__file__) for module in modules}


@pytest.mark.parametrize(
    ("module", "owner", "name", "versions"),
    [
        (of_torch, torch._prims_common, "suggest_memory_format", "torch 2.11 to 2."),
        (of_eager, torch._C, "_dispatch_keys", "torch 2.11 to 2."),
        (of_operators, torch._C, "_dispatch_has_kernel", "torch 2.11 to 2."),
        (
            of_interpreter,
            triton.runtime.interpreter.ReduceOps,
            "generic_reduce",
            "triton 3.6 to 3.",
        ),
        (of_triton, of_triton.nvidia, "include_dirs", "triton 3.6 to 3."),
    ],
)
def test_a_missing_one_names_the_versions_that_work(module, owner, name, versions, monkeypatch):
    monkeypatch.delattr(owner, name)
    with pytest.raises(tw.TriweldError, match=f"lacks .*{name}.* works with {versions}"):
        runpy.run_path(module.__file__)
