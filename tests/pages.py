"""Reading the HTML that Triweld shows, and programs that are hard to show."""

import importlib.util
import shutil
from collections import Counter
from html.parser import HTMLParser

import pytest

import triweld as tw

needs_dot = pytest.mark.skipif(
    not (importlib.util.find_spec("graphviz") and shutil.which("dot")), reason="needs Graphviz"
)
AWKWARD_NAMES = [
    '<script>alert("x")</script>',
    '"]; a -> b [x="',
    "&lt;&amp;&#10;&x; {{ 7 * 7 }}",
    "a\\N\\G\\l\\",
    "]]> --> </svg></style>",
    "'''\nraise SystemExit #",
    "\x1b[31m\r\0\ud800",
    "重み w",
    "torch",
]


class Page(HTMLParser):
    """`text` is what a reader sees with everything unfolded."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self._pieces = Counter(), [], []
        self.feed(html)
        self.text = " ".join("".join(self._pieces).split())

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes += attributes

    def handle_data(self, data):
        self._pieces += [] if self.cdata_elem == "style" else [data]


def named_everywhere(name):
    """The program, an input, a size and a parameter all have `name` in theirs."""
    b = tw.NetBuilder(name)
    x = b.create_input("float32", (name, 2), name)
    w = b.fill_constant((2,), 1.0) + b.parameter([1.0, 2.0], f"{name}2")
    b.set_parameter(w, f"{name}2")
    return b.build(b.sort(x * w))


def long_chain(count):
    b = tw.NetBuilder("chain")
    x, w = (b.create_input("float32", (64, 64), name) for name in "xw")
    for _ in range(count // 4):
        x = b.tanh(x @ w + w) * 2
    return b.build(x)
