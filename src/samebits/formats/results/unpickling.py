"""Loads a pickle without importing or calling anything that it names: a placeholder takes each name's place."""

import pickle
from collections.abc import Callable, Iterable
from typing import IO, Any, ClassVar, NamedTuple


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


class _Exact:
    """Hides `peek`, with which the unpickler would read ahead, into the arrays that joblib puts between opcodes."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read, self.readline = file.read, file.readline


class Loader(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(_Exact(file), encoding="latin1")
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
        dtype = state["dtype"]
        if has_objects(dtype):
            return Loader(self._file).load()
        if state.get("numpy_array_alignment_bytes") is not None:
            self._file.read(self._file.read(1)[0])
        size = item_size(dtype)
        for length in state["shape"]:
            size *= length
        span = Span(self._file.tell(), size)
        self._file.seek(span.start + size)
        return span


def has_objects(dtype: Made) -> bool:
    return bool(dtype.states[0][7] & 1)


def item_size(dtype: Made) -> int:
    stated: int = dtype.states[0][5]
    return stated if stated >= 0 else int(dtype.arguments[0][1:])
