"""Follows values through the names of one file: readings of the clock, and what makes a seed differ between runs."""

import ast
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from samebits.recorder import source
from samebits.recorder.places import Place

_CLOCKS = {
    *(name + unit for name in ("time", "perf_counter", "monotonic", "process_time") for unit in ("", "_ns")),
    *("timestamp", "total_seconds", "elapsed_time", "default_timer"),
}
_VOLATILE = {*_CLOCKS, "now", "utcnow", "getpid", "get_ident", "hash", "id", "urandom", "uuid4", "randbits"}
_CONVERSIONS = {"float", "int", "round", "sum", "max", "min", "abs", "mean", "array", "list"}
_CONSTRUCTORS = {"tensor", "as_tensor", "Tensor", "FloatTensor", "DoubleTensor", "full", "fill_", "add_", "from_numpy"}
_Function = ast.FunctionDef | ast.AsyncFunctionDef
# A name's text, and the function that it is local to.
_Key = tuple[str, ast.AST | None]


class _File:
    """It goes by names alone, whatever the order of the statements."""

    def __init__(self, file: str) -> None:
        nodes = source.nodes(file)
        self.calls = [node for node in nodes if isinstance(node, ast.Call)]
        self._scopes: dict[ast.AST, ast.AST] = {}
        self._functions: dict[str, list[_Function]] = {}
        # Outer functions come first, so an inner one's own names replace theirs.
        for function in nodes:
            if isinstance(function, _Function):
                self._functions.setdefault(function.name, []).append(function)
                self._take_locals(function)
        self.flows = [(key, value) for node in nodes for to, value in self._moves(node) if (key := self.key(to))]

    def _take_locals(self, function: _Function) -> None:
        inside: list[Any] = list(ast.walk(function))
        names = {node: node.arg if type(node) is ast.arg else node.id for node in inside if _is_name(node)}
        own = {name for node, name in names.items() if not isinstance(getattr(node, "ctx", None), ast.Load)}
        own -= {name for node in inside if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
        self._scopes.update((node, function) for node, name in names.items() if name in own)

    def _moves(self, node: ast.AST) -> Iterator[tuple[ast.AST, ast.expr]]:
        if isinstance(node, ast.Assign):
            yield from ((target, node.value) for target in node.targets)
        elif isinstance(node, ast.AugAssign | ast.AnnAssign) and node.value is not None:
            yield node.target, node.value
        elif isinstance(node, ast.Call):
            if isinstance(node.func, ast.Attribute) and node.func.attr == "append" and node.args:
                yield node.func.value, node.args[0]
            for function in self._functions.get(source.called(node), ()):
                parameters = {each.arg: each for each in function.args.args if each.arg not in ("self", "cls")}
                yield from zip(parameters.values(), node.args, strict=False)
                yield from ((parameters[each.arg], each.value) for each in node.keywords if each.arg in parameters)

    def key(self, node: ast.AST) -> _Key | None:
        named = _is_name(node) or isinstance(node, ast.Attribute | ast.Subscript)
        return (node.arg if type(node) is ast.arg else ast.unparse(node), self._scopes.get(node)) if named else None

    def spread(self, line_of: Callable[["_File", ast.AST, dict[Any, int]], int]) -> dict[Any, int]:
        """The names that such a value reaches, each with the line that made it."""
        reached: dict[Any, int] = {}
        while fresh := {k: at for k, value in self.flows if k not in reached and (at := line_of(self, value, reached))}:
            reached |= fresh
        return reached

    def time_at(self, node: ast.AST, names: dict[Any, int]) -> int:
        """0 unless an expression is a reading of the clock, or plain arithmetic on one."""
        parts: list[ast.expr] = []
        if isinstance(node, ast.Call):
            if source.called(node) in _CLOCKS:
                return node.lineno
            parts = node.args if source.called(node) in _CONVERSIONS else []
        # A remainder makes noise of a time.
        elif isinstance(node, ast.BinOp) and not isinstance(node.op, ast.Mod):
            parts = [node.left, node.right]
        elif isinstance(node, ast.List | ast.Tuple):
            parts = node.elts
        elif names and (line := names.get(self.key(node))):
            return line
        elif isinstance(node, ast.Subscript):
            parts = [node.value]
        return max((self.time_at(part, names) for part in parts), default=0)

    def volatile_at(self, node: ast.AST, names: dict[Any, int]) -> int:
        """0 unless any part of an expression changes from run to run."""
        for part in ast.walk(node):
            if isinstance(part, ast.Call) and source.called(part) in _VOLATILE:
                return part.lineno
            if names and (line := names.get(self.key(part))):
                return line
        return 0


def _is_name(node: ast.AST) -> bool:
    return isinstance(node, ast.Name | ast.arg)


_file = cache(_File)


def _lines(node: ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


@cache
def _clock_lines(path: str) -> set[int]:
    if not any(isinstance(node, ast.Call) and source.called(node) in _CLOCKS for node in source.nodes(path)):
        return set()
    file = _file(path)
    names = file.spread(_File.time_at)
    uses = [value for _, value in file.flows if file.time_at(value, names)]
    uses += [node for node in source.nodes(path) if isinstance(node, ast.BinOp) and file.time_at(node, names)]
    makers = (call for call in file.calls if source.called(call) in _CONSTRUCTORS)
    uses += [call for call in makers if any(file.time_at(argument, names) for argument in call.args)]
    return {line for use in uses for line in _lines(use)}


def reads_clock(place: Place) -> bool:
    """Whether the line computes with a time or a duration, or turns one into a tensor."""
    if place.reads_clock is None:
        place.reads_clock = place.line in _clock_lines(place.file)
    return place.reads_clock


@cache
def volatile_tests(path: str) -> set[int]:
    """The lines of each `if` and `while` that goes by the clock or the like."""
    file = _file(path)
    names = file.spread(_File.volatile_at)
    tests = (node for node in source.nodes(path) if isinstance(node, ast.If | ast.While))
    return {node.lineno for node in tests if file.volatile_at(node.test, names)}


@cache
def seed_origin(path: str, line: int) -> int:
    """The line that reads the clock, the process's id or the like for a call on this one, or else 0."""
    file = _file(path)
    given = [part for call in file.calls if line in _lines(call) for part in (*call.args, *call.keywords)]
    if all(isinstance(part, ast.Constant) for part in given):
        return 0
    names = file.spread(_File.volatile_at)
    return max(file.volatile_at(part, names) for part in given)
