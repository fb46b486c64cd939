"""HTML for notebooks and browsers. The templates escape all that is not marked as markup here."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jinja2
import pygments
from markupsafe import Markup
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.token import Token

from triweld.graph.nodes import Node
from triweld.graph.ops.group import body_of
from triweld.graph.program import PRESENTERS, Program
from triweld.support.errors import TriweldError
from triweld.support.formatting import counted, printable, shortened
from triweld.tools.explain.picture import MOST_BOXES, Caption, as_svg, count_ops, draw

MOST_LINES = 300  # of one listing in a notebook
LONGEST_LINE = 400
MOST_HIGHLIGHTED = 50_000  # characters; colouring more takes seconds
_PLAIN = (Token.Name, Token.Operator, Token.Punctuation, Token.Text.Whitespace)


class Picture(NamedTuple):
    svg: Markup | None
    points: int = 0  # of width
    is_abridged: bool = False
    problem: TriweldError | None = None


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)


def program_html(program: Program) -> str:
    return render(
        "program.html",
        program=program,
        ops=count_ops(program),
        groups=sum(body_of(node) is not None for node in program),
        picture=picture_of(program),
        most_lines=MOST_LINES,
    )


def picture_of(program: Program, captions: Mapping[Node, Caption] | None = None) -> Picture:
    try:
        svg = Markup(as_svg(draw(program, captions=captions)))
    except TriweldError as error:
        return Picture(None, problem=error)
    points = int(re.findall(r'width="(\d+)', svg)[0])
    return Picture(svg, points, is_abridged=count_ops(program).total() > MOST_BOXES)


def _highlighted(code: object, most_lines: int | None, language: str) -> Markup:
    """A program's text form passes for Python. Beyond `most_lines`, the middle is left out."""
    lines = str(code).splitlines()
    if most_lines is not None:
        if (excess := len(lines) - most_lines) > 1:
            head = most_lines * 3 // 4
            comment = "//" if language == "c" else "#"
            lines[head : head + excess] = [f"    {comment} … {excess:,} lines are left out"]
        lines = [shortened(line, LONGEST_LINE) for line in lines]
    text = "\n".join(lines)
    return _coloured(text, language) if len(text) <= MOST_HIGHLIGHTED else Markup.escape(text)


@functools.lru_cache(maxsize=64)  # a model's layers share their kernels
def _coloured(text: str, language: str) -> Markup:
    # Most tokens are names and punctuation, which have no colour and so need no element.
    tokens = (
        (Token.Text if kind in _PLAIN else kind, token)
        for kind, token in get_lexer_by_name(language, ensurenl=False).get_tokens(text)
    )
    return Markup(pygments.format(tokens, HtmlFormatter(nowrap=True, classprefix="tw-")))


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("triweld.tools.explain"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(counted=counted, highlighted=_highlighted, printable=printable)


PRESENTERS["html"] = program_html
