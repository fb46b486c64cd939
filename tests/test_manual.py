"""The examples run, and so do the code blocks of each page, top to bottom. No link is broken."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch

from tests.helpers import DEVICE
from triweld.__main__ import main

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text("utf-8")
]


def _blocks(page, download):
    """The page's Python blocks that download a model, or those that do not."""
    blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    return "\n".join(block for block in blocks if ("from_pretrained" in block) == download)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text("utf-8")
    script = tmp_path / "page.py"
    script.write_text(_blocks(page, download=False), "utf-8")
    assert "tw" in runpy.run_path(
        str(script), run_name=f"page_{PAGES.index(page)}"
    )  # Dynamo keeps it
    if page.name == "command-line.md":
        for line in re.findall(r"^triweld (.*)", text, re.MULTILINE):
            assert main(shlex.split(line)) == 0, line


@pytest.mark.pretrained
@pytest.mark.sampled(0)
def test_the_readmes_exported_encoder_gives_eagers_states(tmp_path, monkeypatch, native):
    monkeypatch.chdir(tmp_path)
    assert [page.name for page in PAGES if _blocks(page, download=True)] == ["README.md"]
    names = {}
    exec(_blocks(ROOT / "README.md", download=True), names)
    want = names["model"](**names["tokenize"]("Any other sentence.", return_tensors="pt"))[0]
    torch.testing.assert_close(names["states"], want, rtol=1e-4, atol=1e-4)


def _prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", _prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_each_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        text = re.sub(r"`[^`]*`", "", _prose(page))
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in _anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_architectures_listings_are_what_the_compiler_makes(capsys):
    walk = (ROOT / "docs/architecture.md").read_text("utf-8").partition("## Two programs")[2]
    exec(re.findall(r"```python\n(.*?)```", walk, re.DOTALL)[0], {})
    made = capsys.readouterr().out
    listings = re.findall(r"```text\n(.*?)\n```", walk, re.DOTALL)
    assert len(listings) == 5 and [listing for listing in listings if listing not in made] == []


def test_the_demo_checks_and_times_both_frontends_and_shows_a_kernel(capsys, native):
    runpy.run_path(str(ROOT / "examples/demo.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.count("agrees with eager") == 2
    # On a GPU the matmuls may be cuBLAS's.
    assert ("tl.store(" if DEVICE.type == "cuda" else "tl.dot(") in printed
    assert printed.count(" x\n") == 3


@pytest.mark.sampled(0)
def test_fine_tuning_follows_eagers_loss_curve():
    pytest.importorskip("transformers")
    eager, triweld = runpy.run_path(str(ROOT / "examples/fine_tune.py"))["main"]()
    assert len(triweld) == 20
    assert triweld == pytest.approx(eager, rel=1e-3)
    assert triweld[-1] < 0.7 * triweld[0]
