"""What the text of the user's code says about a line."""

import ast
import linecache
import warnings
from functools import cache

from samebits.recorder.places import Place

_CONTEXT = 3
_MOST_CHARACTERS = 240
_CLOCKS = {
    *(name + unit for name in ("time", "perf_counter", "monotonic", "process_time") for unit in ("", "_ns")),
    *("timestamp", "total_seconds", "elapsed_time", "default_timer"),
}
_CONVERSIONS = {"float", "int", "round", "sum", "max", "min", "abs", "mean", "array"}
_CONSTRUCTORS = {"tensor", "as_tensor", "Tensor", "FloatTensor", "DoubleTensor", "full", "fill_", "add_", "from_numpy"}


def text(file: str, line: int) -> str:
    return linecache.getline(file, line).rstrip()[:_MOST_CHARACTERS]


def context(place: Place) -> tuple[int, list[str]]:
    first = max(place.line - _CONTEXT, 1)
    last = min(place.line + _CONTEXT, len(linecache.getlines(place.file)))
    return first, [text(place.file, line) for line in range(first, last + 1)]


@cache
def _nodes(file: str) -> list[ast.AST]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except (SyntaxError, ValueError, RecursionError):
        return []


@cache
def _branches(file: str) -> list[tuple[int, int]]:
    kinds = ast.If | ast.While | ast.For | ast.IfExp | ast.Match
    return sorted((node.lineno, node.end_lineno or 0) for node in _nodes(file) if isinstance(node, kinds))


def branch(place: Place) -> int | None:
    """The line of the innermost statement that decides whether this line runs."""
    return next((first for first, last in reversed(_branches(place.file)) if first <= place.line <= last), None)


def called(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _is_time(node: ast.AST | None, names: set[str]) -> bool:
    """Whether an expression is a reading of the clock, or plain arithmetic on one."""
    if isinstance(node, ast.Call):
        return called(node) in _CLOCKS or (called(node) in _CONVERSIONS and any(_is_time(a, names) for a in node.args))
    if isinstance(node, ast.BinOp):
        # A remainder makes noise of a time.
        return not isinstance(node.op, ast.Mod) and (_is_time(node.left, names) or _is_time(node.right, names))
    if isinstance(node, ast.List | ast.Tuple):
        return any(_is_time(item, names) for item in node.elts)
    return isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in names


@cache
def _clock_lines(file: str) -> set[int]:
    flows: list[tuple[ast.AST, ast.AST]] = []
    calls = [node for node in _nodes(file) if isinstance(node, ast.Call)]
    for node in _nodes(file):
        if isinstance(node, ast.Assign):
            flows += [(target, node.value) for target in node.targets]
        elif isinstance(node, ast.AugAssign | ast.AnnAssign) and node.value is not None:
            flows.append((node.target, node.value))
    flows += [
        (call.func.value, call.args[0])
        for call in calls
        if isinstance(call.func, ast.Attribute) and call.func.attr == "append" and call.args
    ]
    names: set[str] = set()
    while fresh := {ast.unparse(target) for target, value in flows if _is_time(value, names)} - names:
        names |= fresh
    uses = [value for _, value in flows if _is_time(value, names)]
    uses += [call for call in calls if called(call) in _CONSTRUCTORS and any(_is_time(a, names) for a in call.args)]
    return {line for use in uses for line in range(use.lineno, use.end_lineno + 1)}  # type: ignore[attr-defined]


def reads_clock(place: Place) -> bool:
    """Whether the line turns a time or a duration into a tensor."""
    if place.reads_clock is None:
        place.reads_clock = place.line in _clock_lines(place.file)
    return place.reads_clock
