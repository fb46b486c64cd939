"""The notebooks run top to bottom in a real kernel, which they share to import torch once."""

import copy
import os
import re
from pathlib import Path

import pytest

from tests.pages import needs_dot

nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
pytestmark = needs_dot
ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("notebooks"))
    own = {"PYTHONPATH": str(ROOT), "IPYTHONDIR": folder, "TMPDIR": folder, "OMP_NUM_THREADS": "1"}
    own["TRIWELD_CHECKED"] = "0"
    client = nbclient.NotebookClient(nbformat.v4.new_notebook())
    with client.setup_kernel(cwd=folder, env=os.environ | own):
        yield client


def run(client, name, times=1):
    """All that the cells printed, and each output that has HTML."""
    client.nb = notebook = nbformat.read(ROOT / "notebooks" / name, as_version=4)
    notebook.cells = [
        nbformat.v4.new_code_cell("%reset -f"),
        *(copy.deepcopy(cell) for cell in notebook.cells for _ in range(times)),
    ]
    for position, cell in enumerate(notebook.cells):
        client.execute_cell(cell, position)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = [output.data for output in outputs if "data" in output]
    printed = "".join(output.get("text", "") for output in outputs)
    return printed, [data["text/html"] for data in shown if "text/html" in data]


def test_the_first_program_with_each_cell_run_twice(client):
    printed, pages = run(client, "1-first-program.ipynb", times=2)
    assert "batch 100 agrees with eager" in printed
    assert re.search(r"In\[\d+\]:2 +x @ w", printed)
    program, report, grouped = pages[::2]
    assert "8 ops" in program
    assert "<svg" in program
    assert re.search(r"In\[\d+\]:1</span> hidden = b\.relu\(x @ w\.T \+ bias\)", report)
    assert grouped.count('class="cluster"') == 2


def test_training_a_convnet(client):
    for package in ("matplotlib", "sklearn"):
        pytest.importorskip(package)
    printed, pages = run(client, "2-training-a-convnet.ipynb")
    losses = re.findall(r"loss (\S+) -> (\S+),", printed)
    assert [float(last) < float(first) / 10 for first, last in losses] == [True, True]
    assert float(re.search(r"accuracy .*: (\S+)%", printed)[1]) > 95
    assert "Measured time" in pages[-1]


@pytest.mark.pretrained
def test_a_pretrained_model(client):
    for package in ("matplotlib", "transformers"):
        pytest.importorskip(package)
    printed, pages = run(client, "4-a-pretrained-model.ipynb")
    assert "agrees with eager" in printed and "times as fast" in printed
    assert "Measured time" in pages[-1] and "modeling_gpt2.py" in pages[-1]


def test_inside_a_transformer(client):
    printed, (report, grouped) = run(client, "3-inside-a-transformer.ipynb")
    assert "agrees with eager" in printed
    assert " 0 bytes spilled" in printed
    assert "hidden = nn.functional.gelu(self.up(normal))" in report
    assert 'class="cluster"' in grouped
    assert "backward" in Path(printed.splitlines()[-1]).read_text("utf-8")


def test_training_a_transformer(client):
    pytest.importorskip("matplotlib")
    printed, _ = run(client, "5-training-a-transformer.ipynb")
    first, last = map(float, re.search(r"loss (\S+) -> (\S+),", printed).groups())
    assert last < 0.62 * first  # eager ends at 0.602, and other roundings move that by 0.003
    assert float(re.search(r"differ by at most (\S+)", printed)[1]) < 1e-3
    assert "120/120" in printed and "steps taken: 120" in printed
