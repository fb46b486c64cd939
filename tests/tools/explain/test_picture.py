import json
import sys

import pytest
import torch

import triweld as tw
from tests.pages import AWKWARD_NAMES, Page, long_chain, named_everywhere, needs_dot
from triweld.support.formatting import printable

GROUPED = """
def f(x: f32[4, 8], w: f32[8, 8], unused: i64[()]):
    with group:
        a = matmul(x, w)
        c = add(a, 1.5)
        yield c
    with group:
        d = exp(c)
        e = multiply(d, x)
        yield d, e
    return e, d
"""


def laid_out(graph):
    """As dot reads it: each cluster's boxes, every box, and the edges, all by their titles."""
    found = json.loads(graph.pipe(format="json"))
    items = found["objects"]
    titles = [next(x["text"] for x in item["_ldraw_"] if "text" in x) for item in items]
    clusters = {
        (title, item["color"]): {titles[k] for k in item["nodes"]}
        for title, item in zip(titles, items[: found["_subgraph_cnt"]])
    }
    edges = {(titles[edge["tail"]], titles[edge["head"]]) for edge in found.get("edges", [])}
    return clusters, titles[len(clusters) :], edges


@needs_dot
def test_groups_are_clusters_of_their_own_colours_and_edges_cross_them():
    clusters, boxes, edges = laid_out(tw.parse(GROUPED).draw())
    assert list(clusters.values()) == [{"matmul", "add(·, 1.5)"}, {"exp", "multiply"}]
    assert len({colour for _, colour in clusters}) == 2
    assert "unused" in boxes
    assert edges == {
        *[("x", "matmul"), ("w", "matmul"), ("matmul", "add(·, 1.5)"), ("add(·, 1.5)", "exp")],
        *[("exp", "multiply"), ("x", "multiply"), ("multiply", "output 0"), ("exp", "output 1")],
    }


@needs_dot
def test_the_parts_of_a_bundle_are_clusters_inside_its_cluster():
    b = tw.NetBuilder()
    program = b.build([b.exp(b.create_input("float32", (n,))) for n in (3, 5)])
    clusters, _, _ = laid_out(tw.explain(program).programs[0].draw())
    assert [title for title, _ in clusters] == ["group 0", "part 0", "part 1"]


@needs_dot
def test_too_many_boxes_close_the_groups_and_then_leave_out_the_last():
    program = tw.parse(GROUPED)
    clusters, _, edges = laid_out(program.draw(most_boxes=3))
    assert not clusters
    assert ("group 0", "group 1") in edges
    assert ("group 0", "1 more op") in laid_out(program.draw(most_boxes=1))[2]
    clusters, _, edges = laid_out(program.draw(-1))
    assert [title for title, _ in clusters] == ["group 1"]
    assert ("1 earlier op", "exp") in edges


@needs_dot
@pytest.mark.parametrize("bad", [{"start": "a"}, {"stop": 1.5}, {"most_boxes": 0}], ids=str)
def test_a_part_is_given_by_integers(bad):
    with pytest.raises(tw.TriweldError, match="positions of ops"):
        tw.parse(GROUPED).draw(**bad)


@needs_dot
def test_a_program_shows_its_picture_and_its_text():
    b = tw.NetBuilder("net")
    y = b.softmax(b.create_input("float16", ("n", 3), "x") * b.parameter(torch.ones(3), "w"), 0)
    page = Page(b.build(y)._repr_html_())
    assert page.text.startswith("net 3 ops, 1 input, 1 parameter, 1 output")
    assert "softmax f32[n, 3]" in page.text
    assert "def net(x: f16[n, 3]):" in page.text
    (tip,) = (value for _, value in page.attributes if value.startswith("softmax\n"))
    assert "axis = 0" in tip
    assert "y = b.softmax(" in tip


@needs_dot
def test_programs_with_no_ops_or_no_outputs_are_drawn():
    assert laid_out(tw.parse("def f(x: f32[2]):\n return x").draw())[2] == {("x", "output")}
    assert "0 ops" in Page(tw.Program("empty", [], [])._repr_html_()).text


@needs_dot
def test_two_thousand_ops_give_a_small_page_that_says_what_it_leaves_out():
    html = long_chain(2000)._repr_html_()
    page = Page(html)
    assert len(html) < 300_000
    for part in ("2,000 ops", "matmul 500", "1,850 more ops", "draw(start=150)", "return t1999"):
        assert part in page.text


@pytest.mark.parametrize(
    ("missing", "advice"),
    [("binding", "pip install graphviz"), pytest.param("dot", "apt install", marks=needs_dot)],
)
def test_without_graphviz_the_text_is_shown_with_what_to_install(
    monkeypatch, tmp_path, missing, advice
):
    if missing == "binding":
        monkeypatch.setitem(sys.modules, "graphviz", None)
    else:
        monkeypatch.setenv("PATH", str(tmp_path))
    program = tw.parse(GROUPED)
    for page in (Page(program._repr_html_()), Page(tw.explain(program)._repr_html_())):
        assert not page.tags["svg"]
        assert advice in page.text
        assert "with group: t0: f32[4, 8] = matmul(x, w)" in page.text


@needs_dot
@pytest.mark.parametrize("name", AWKWARD_NAMES, ids=ascii)
def test_names_stay_text_in_dot(name):
    program, shown = named_everywhere(name), printable(name)
    _, boxes, edges = laid_out(program.draw())
    _, plain_boxes, plain_edges = laid_out(named_everywhere("plain").draw())
    assert (len(boxes), len(edges)) == (len(plain_boxes), len(plain_edges))
    page = Page(program._repr_html_())
    for label in (f"{shown} f32[{shown}, 2]", f"set {shown}2"):
        assert label in page.text
    assert ("xlink:title", shown) in page.attributes
    assert page.tags.keys() == Page(named_everywhere("plain")._repr_html_()).tags.keys()
