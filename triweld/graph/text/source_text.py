"""A program's text as `ast` needs it, and errors that point into the text as it was given."""

from __future__ import annotations

import ast
import re
import textwrap

from triweld.support.errors import ParseError

Syntax = ast.expr | ast.stmt | ast.arg | ast.keyword
WIDEST_EXCERPT = 160
LONGEST_MESSAGE = 1000
_MARGIN = re.compile(r"^[ \t]+", re.MULTILINE)


class SourceText:
    def __init__(self, text: str) -> None:
        text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        self.dedented = textwrap.dedent(_MARGIN.sub(lambda found: found[0].expandtabs(4), text))
        self.given_lines, self.lines = text.split("\n"), self.dedented.split("\n")

    def statements(self) -> list[ast.stmt]:
        try:
            return ast.parse(self.dedented).body
        except SyntaxError as error:
            raise self.error(error.msg, error.lineno or 1, (error.offset or 1) - 1) from None
        except (RecursionError, MemoryError):  # how Python's parser says that its stack is full
            raise ParseError("this text has an expression that is too long or too deep") from None
        except ValueError as error:
            raise ParseError(f"this text is not a program: {error}") from None

    def error_at(self, syntax: Syntax, message: str) -> ParseError:
        before = self.lines[syntax.lineno - 1].encode()[: syntax.col_offset]  # ast counts bytes
        return self.error(message, syntax.lineno, len(before.decode()))

    def error(self, message: str, line: int, column: int) -> ParseError:
        line = min(line, len(self.lines))
        given = self.given_lines[line - 1]
        column = max(max(column, 0) + len(given) - len(self.lines[line - 1]), 0)
        if len(message) > LONGEST_MESSAGE:
            message = f"{message[: LONGEST_MESSAGE // 2]} ... {message[-LONGEST_MESSAGE // 2 :]}"
        error = ParseError(f"line {line}, column {column + 1}: {message}")
        start = max(column - WIDEST_EXCERPT // 2, 0) if len(given) > WIDEST_EXCERPT else 0
        excerpt = given[start : start + WIDEST_EXCERPT].replace("\t", " ")
        error.seen = [excerpt, " " * (column - start) + "^"]
        return error
