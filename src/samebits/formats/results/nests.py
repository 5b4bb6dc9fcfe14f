"""Takes nested dicts and lists apart into columns, by path."""

from typing import Any

from samebits.formats.results.columns import Collector

# Longer than this, a dict is a table, whose keys are data.
_MOST_KEYS = 2000
# Up to this length, a tuple or a list inside a list is a record, whose places have their own meanings.
_LONGEST_RECORD = 8
_MOST_NODES = 20_000_000


class Printed(str):
    """A number as the file spells it."""

    __slots__ = ()


_SPELL: dict[type, Any] = {Printed: str, float: repr, int: lambda n: str(n) if n.bit_length() < 200 else hex(n)}


class Walker:
    def __init__(self, out: Collector) -> None:
        self.out = out
        self._ancestors: dict[int, int] = {}
        self._nodes = 0

    def visit(self, value: Any, path: str) -> None:
        kind, out = type(value), self.out
        self._nodes += 1
        if self._nodes > _MOST_NODES:
            raise ValueError("too many values")
        if kind in _SPELL:
            out.structure.add("number")
            out.column(path, "number").add(_SPELL[kind](value))
        elif kind is str:
            out.structure.add("text")
            out.column(path, "text").add(value)
        elif value is None or kind is bool:
            out.structure.add("constant")
            out.column(path, "text").add(repr(value))
        elif kind in (bytes, bytearray):
            out.structure.add("bytes")
            out.column(path, "bytes").add_bytes([value])
        elif id(value) in self._ancestors:
            out.structure.add(f"cycle {self._ancestors[id(value)]}")
        else:
            self._ancestors[id(value)] = len(self._ancestors)
            self.container(value, path)
            del self._ancestors[id(value)]

    def container(self, value: Any, path: str) -> None:
        if isinstance(value, dict):
            self.pairs(list(value.items()), path)
        elif isinstance(value, list | tuple):
            self.items(value, path)
        else:
            raise TypeError(f"a {type(value)} can't be read")

    def pairs(self, pairs: list[tuple[Any, Any]], path: str) -> None:
        self.out.structure.add(f"dict {len(pairs)}")
        for key, item in pairs:
            if type(key) is str and len(pairs) <= _MOST_KEYS:
                self.out.structure.add("key")
                self.out.structure.add(key)
                self.visit(item, f"{path}[{key[:100]!r}]")
            else:
                self.visit(key, f"{path}.keys()")
                self.visit(item, f"{path}[*]")

    def items(self, items: list[Any] | tuple[Any, ...], path: str) -> None:
        self.out.structure.add(f"{type(items).__name__} {len(items)}")
        if len(items) <= _LONGEST_RECORD and (isinstance(items, tuple) or path.endswith("[*]")):
            for at, item in enumerate(items):
                self.visit(item, f"{path}[{at}]")
        elif len(kinds := set(map(type, items))) == 1 and (kind := kinds.pop()) in _SPELL:
            self.out.structure.add("numbers")
            self.out.column(f"{path}[*]", "number").extend(list(map(_SPELL[kind], items)))
        else:
            for item in items:
                self.visit(item, f"{path}[*]")
