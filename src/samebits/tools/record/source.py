"""What the text of the user's code says about a line. No string literal or comment leaves this module."""

import ast
import linecache
import warnings
import zlib
from functools import cached_property

from samebits.formats.trace import redacting
from samebits.tools.record.places import Place

_CONTEXT = 3
_MOST_CHARACTERS = 240
_BRANCHES = ast.If | ast.While | ast.For | ast.IfExp | ast.Match | ast.ListComp | ast.GeneratorExp


class _File:
    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        self.shown = redacting.code(lines)

    @cached_property
    def nodes(self) -> list[ast.AST]:
        try:
            with warnings.catch_warnings(action="ignore"):
                return list(ast.walk(ast.parse("".join(self.lines))))
        except (SyntaxError, ValueError, RecursionError):
            return []

    @cached_property
    def branches(self) -> list[tuple[int, int, int]]:
        """Each one's first and last line, and the line that decides."""
        found = (node for node in self.nodes if isinstance(node, _BRANCHES))
        return sorted((node.lineno, node.end_lineno or 0, _decider(node)) for node in found)

    @cached_property
    def marks(self) -> str:
        """For each line of code: where it stands, and 16 bits of its hash, which are too few to give a secret back."""
        words: list[list[str]] = [[] for _ in self.lines]
        for token in redacting.tokens(self.lines):
            words[token.start[0] - 1].append(token.string)
        places = ["b" if line[:1].isspace() else "t" for line in self.lines]
        for node in self.nodes:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                places[node.lineno - 1 : node.end_lineno] = "f" * len(places[node.lineno - 1 : node.end_lineno])
            elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                words[node.lineno - 1] = []
        hashes = (zlib.crc32(ascii(line).encode()) & 0xFFFF for line in words)
        return ",".join(
            f"{place}{hashed:04x}" * bool(line) for place, hashed, line in zip(places, hashes, words, strict=True)
        )


_files: dict[str, _File] = {}


def _file(path: str) -> _File:
    lines = linecache.getlines(path)
    if path not in _files or (_files[path].lines is not lines and lines):
        _files[path] = _File(lines)
    return _files[path]


def text(file: str, line: int) -> str:
    return "".join(_file(file).shown[line - 1 : line])[:_MOST_CHARACTERS]


def context(place: Place) -> tuple[int, list[str]]:
    first = max(place.line - _CONTEXT, 1)
    last = min(place.line + _CONTEXT, len(_file(place.file).lines))
    return first, [text(place.file, line) for line in range(first, last + 1)]


def marks(file: str) -> str:
    return _file(file).marks


def _decider(node: ast.stmt | ast.expr) -> int:
    if isinstance(node, ast.For) or (isinstance(node, ast.While) and isinstance(node.test, ast.Constant)):
        return next((inner.lineno for inner in node.body if _jumps(inner)), node.lineno)
    return node.lineno


def _jumps(node: ast.AST) -> bool:
    """Whether it is an `if` that ends a loop, or one turn of it."""
    return isinstance(node, ast.If) and isinstance(node.body[-1], ast.Break | ast.Continue)


def branch(place: Place) -> int | None:
    """The line of the innermost statement or expression that decides whether this line's ops run."""
    branches = reversed(_file(place.file).branches)
    return next((line for first, last, line in branches if first <= place.line <= last), None)
