"""What the text of the user's code says about a line."""

import ast
import linecache
import warnings
from functools import cache

from samebits.recorder.places import Place

_CONTEXT = 3
_MOST_CHARACTERS = 240


def text(file: str, line: int) -> str:
    return linecache.getline(file, line).rstrip()[:_MOST_CHARACTERS]


def context(place: Place) -> tuple[int, list[str]]:
    first = max(place.line - _CONTEXT, 1)
    last = min(place.line + _CONTEXT, len(linecache.getlines(place.file)))
    return first, [text(place.file, line) for line in range(first, last + 1)]


@cache
def nodes(file: str) -> list[ast.AST]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except (SyntaxError, ValueError, RecursionError):
        return []


@cache
def _branches(file: str) -> list[tuple[int, int, int]]:
    """Each one's first and last line, and the line that decides."""
    kinds = ast.If | ast.While | ast.For | ast.IfExp | ast.Match
    return sorted(
        (node.lineno, node.end_lineno or 0, _decider(node)) for node in nodes(file) if isinstance(node, kinds)
    )


def _decider(node: ast.stmt | ast.expr) -> int:
    if isinstance(node, ast.For) or (isinstance(node, ast.While) and isinstance(node.test, ast.Constant)):
        return next((inner.lineno for inner in node.body if jumps(inner)), node.lineno)
    return node.lineno


def jumps(node: ast.AST) -> bool:
    """Whether it is an `if` that ends a loop, or one turn of it."""
    return isinstance(node, ast.If) and isinstance(node.body[-1], ast.Break | ast.Continue)


def branch(place: Place) -> int | None:
    """The line of the innermost statement that decides whether this line runs."""
    return next((line for first, last, line in reversed(_branches(place.file)) if first <= place.line <= last), None)


def called(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))
