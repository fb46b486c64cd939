import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
USER_SCRIPT = """
import sys, torch
x = torch.randn(4, 5)
assert "triweld" not in sys.modules
run = torch.compile(lambda v: v.softmax(1), backend="triweld")
torch.testing.assert_close(run(x), x.softmax(1))
import triweld
triweld.NetBuilder, triweld.explain
print(triweld.__file__)
"""


def test_the_wheel_works_outside_the_checkout_through_its_entry_point(tmp_path):
    pytest.importorskip("build")
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "triweld", source / "triweld")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    python = [sys.executable, "-m"]
    subprocess.run([*python, "build", "--wheel", "--no-isolation", source], check=True)
    (wheel,) = source.glob("dist/*.whl")
    subprocess.run(
        [*python, "pip", "install", "--no-deps", "--no-index", "--target", site, wheel], check=True
    )
    templates = [{file.name for file in top.glob("triweld/**/templates/*")} for top in (ROOT, site)]
    assert templates[0] and templates[0] == templates[1]
    environment = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(
        [sys.executable, "-c", USER_SCRIPT],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.stdout.startswith(str(site)), done.stderr
    (installed,) = importlib.metadata.distributions(path=[str(site)])
    assert installed.entry_points.select(group="pytest11").names == {"triweld.pytest_plugin"}
    command = [site / "bin" / "triweld", "--version"]
    assert subprocess.check_output(command, cwd=tmp_path, env=environment).startswith(b"triweld ")
