"""Loads a pickle without importing or calling anything that it names: a placeholder takes each name's place."""

import io
import math
import pickle
from collections.abc import Callable, Iterable
from typing import IO, Any, ClassVar, NamedTuple

# A pickle is loaded whole. Tensors and joblib's arrays are not part of it.
LARGEST_PICKLE = 512 * 2**20
_HAS_OBJECTS = 1


class _Named(type):
    def __repr__(cls) -> str:
        return str(getattr(cls, "name", ""))


class Made(metaclass=_Named):
    """What the pickle would have made by calling `name`, with all that it would have put into it."""

    name: ClassVar[str] = ""
    loader: ClassVar["Loader"]

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    states: list[Any]
    items: list[Any]
    pairs: list[tuple[Any, Any]]

    def __new__(cls, /, *arguments: Any, **keywords: Any) -> "Made":
        self = super().__new__(cls)
        self.arguments, self.keywords, self.states, self.items, self.pairs = arguments, keywords, [], [], []
        return self

    def __repr__(self) -> str:
        return f"{self.name}{self.arguments, self.keywords, self.states, self.items, self.pairs}"

    def __call__(self, /, *arguments: Any) -> Any:
        return self.loader.find_class("operator", "call")(self, *arguments)

    def __setstate__(self, state: Any) -> None:
        self.states.append(state)
        if self.name.endswith("joblib.numpy_pickle.NumpyArrayWrapper"):
            self.items.append(self.loader.inline_array(state))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def append(self, item: Any) -> None:
        self.items.append(item)

    def extend(self, items: Iterable[Any]) -> None:
        self.items.extend(items)

    add = append


class Persistent(NamedTuple):
    """A reference to something outside the pickle, such as a tensor's storage."""

    reference: Any


class Span(NamedTuple):
    """Bytes of the file that lie between the pickle's own."""

    start: int
    size: int


class _Limited:
    """A file that refuses to give more than a pickle may have. What is skipped doesn't count.

    It has no `peek`, with which the unpickler would read ahead, into the arrays that joblib puts between opcodes.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._left, self.readline = file, LARGEST_PICKLE, file.readline

    def read(self, size: int, /) -> bytes:
        self._left -= size
        if self._left < 0:
            raise ValueError("the pickle is too large to load")
        return self._file.read(size)


class Loader(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        # What is in memory needs no limit, which would slow every opcode.
        super().__init__(file if type(file) is io.BytesIO else _Limited(file), encoding="latin1")
        self._file = file
        self._classes: dict[str, type[Made]] = {}

    def find_class(self, module: str, name: str, /) -> Callable[..., Any]:
        full = f"{module}.{name}".replace("__builtin__.", "builtins.").replace("numpy._core.", "numpy.core.")
        if full not in self._classes:
            self._classes[full] = type("Made", (Made,), {"name": full, "loader": self})
        return self._classes[full]

    def persistent_load(self, reference: Any, /) -> Persistent:
        return Persistent(reference)

    def inline_array(self, state: dict[str, Any]) -> Any:
        """joblib writes an array's bytes right after the opcodes that describe it."""
        dtype = state["dtype"]
        item_size, _, flags = dtype.states[0][5:8]
        if flags & _HAS_OBJECTS:
            return Loader(self._file).load()
        if state.get("numpy_array_alignment_bytes") is not None:
            self._file.read(self._file.read(1)[0])
        # A plain type's size is in its name, such as "f8".
        size = math.prod(state["shape"]) * (item_size if item_size >= 0 else int(dtype.arguments[0][1:]))
        span = Span(self._file.tell(), size)
        self._file.seek(span.start + size)
        return span
