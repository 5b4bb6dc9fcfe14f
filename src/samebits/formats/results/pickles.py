"""Reads pickles, and what `torch.save` and joblib write, without torch and without running pickled code."""

import io
import math
import re
import struct
import uuid
import zipfile
from collections.abc import Callable
from datetime import datetime
from typing import IO, Any

from samebits.formats.results import arrays
from samebits.formats.results.columns import Collector, blocks
from samebits.formats.results.nests import Walker
from samebits.formats.results.unpickling import LARGEST_PICKLE, Loader, Made, Persistent, Span

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "Bool": "bool8",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "QInt8": "qint8",
    "QUInt8": "quint8",
    "QInt32": "qint32",
    "QUInt4x2": "quint8",
    "QUInt2x4": "quint8",
}
_CODES = {"float32": "f", "float64": "d", "int64": "q", "f4": "f", "f8": "d", "i8": "q", "M8": "q"}
_TENSORS = {f"torch._utils._rebuild_{name}" for name in ("tensor", "tensor_v2", "tensor_v3", "qtensor")}


def _item_size(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return max(1, int(bits[0]) // 8) if bits else 1


def _storage_type(storage: Persistent) -> str:
    return _STORAGE_TYPES[storage.reference[1].name.rpartition(".")[2].removesuffix("Storage")]


class _Walker(Walker):
    """`locate` gives the bytes of a storage by its key. Keys are addresses or serial numbers, and don't count."""

    def __init__(self, out: Collector, file: IO[bytes], locate: Callable[[str], Span] | None = None) -> None:
        super().__init__(out)
        self._file, self._locate = file, locate

    def container(self, value: Any, path: str) -> None:
        if isinstance(value, Made):
            self._made(value, path)
        elif isinstance(value, type) and issubclass(value, Made):
            self.out.structure.add(f"global {value.name}")
        elif isinstance(value, Persistent) and self._locate is not None:
            dtype = _storage_type(value)
            count = self._locate(value.reference[2]).size // _item_size(dtype)
            self._tensor(value, dtype, 0, (count,), (1,), path)
        elif isinstance(value, Span):
            self._file.seek(value.start)
            self.out.array(path, "joblib", blocks(self._file, value.size), value.size)
        elif isinstance(value, set | frozenset):
            self._set(list(value), path)
        elif isinstance(value, memoryview):
            self.visit(bytes(value), path)
        else:
            super().container(value, path)

    def _set(self, members: list[Any], path: str) -> None:
        """A set's order follows the hash seed and addresses."""

        def order(member: Any) -> str:
            if member is None or isinstance(member, str | int | float | bytes):
                return repr(member)
            alone = Collector(self.out.evidence)
            _Walker(alone, self._file, self._locate).visit(member, "")
            return repr([field.digest for field in alone.fields()])

        self.out.structure.add("set")
        self.items(sorted(members, key=order), path)

    def _made(self, made: Made, path: str) -> None:
        name, arguments, states = made.name, made.arguments, made.states
        layout: Any = ()
        if name in _TENSORS and self._locate is not None:
            dtype = arguments[6].name.removeprefix("torch.") if name.endswith("v3") else _storage_type(arguments[0])
            self._tensor(arguments[0], dtype, *arguments[1:4], path)  # type: ignore[call-arg]
            # A quantized tensor's scales are values.
            layout, arguments = ((), arguments[4:]) if name.endswith("qtensor") else (arguments[4:], ())
        elif name == "torch.storage._load_from_bytes":
            read(io.BytesIO(_bytes(arguments[0])), self.out, path)
            arguments = ()
        elif name in _TENSORS and isinstance(arguments[0], Made):
            # Pickled by itself, a tensor brings its whole storage.
            self.visit(arguments[0], path)
            arguments = arguments[1:]
        elif name == "_codecs.encode":
            self.visit(_bytes(made), path)
            arguments = arguments[1:]
        elif name in ("builtins.set", "builtins.frozenset") and arguments:
            self._set(arguments[0], path)
            arguments = ()
        elif name == "datetime.datetime":
            self.visit(datetime(_bytes(arguments[0])).isoformat(), path)  # type: ignore[call-arg, arg-type]
            arguments = arguments[1:]
        elif name == "uuid.UUID" and states:
            self.visit(str(uuid.UUID(int=states[0]["int"])), path)
            states = []
        elif name == "numpy.core.multiarray._reconstruct" and len(states[0]) == 5 and type(states[0][4]) is not list:
            _, shape, dtype, fortran, data = states[0]
            self._array(data, dtype, shape[::-1] if fortran else shape, path)
            layout, arguments, states = (arguments, states[0][:4]), (), []
        elif name == "numpy.core.numeric._frombuffer":
            self._array(arguments[0], arguments[1], arguments[2][:: -1 if arguments[3] == "F" else 1], path)
            layout, arguments = arguments[1:], ()
        elif name == "numpy.core.multiarray.scalar" and arguments[0].arguments[0] in _CODES:
            self._array(arguments[1], arguments[0], (), path)
            layout, arguments = arguments[:1], ()
        lengths = [len(part) for part in (arguments, made.keywords, states, made.items, made.pairs)]
        self.out.structure.add(f"{name} {layout!r} {lengths}")
        for at, argument in enumerate(arguments):
            # A parameter is a tensor in a wrapper.
            self.visit(argument, path if at == 0 and name.startswith("torch.") else f"{path}.<{at}>")
        for part in (made.keywords, made.items):
            if part:
                self.visit(part, path)
        for state in states:
            self.visit(state, path)
        if made.pairs:
            self.pairs(made.pairs, path)

    def _array(self, data: Any, dtype: Made, shape: tuple[int, ...], path: str) -> None:
        code, data = _CODES.get(dtype.arguments[0], ""), _bytes(data)
        if not self.out.table(path, data, shape, code):
            self.out.array(path, str(len(data)), [data], len(data) // struct.calcsize(code or "B"), code)

    def _tensor(self, storage: Persistent, dtype: str, offset: int, shape: Any, strides: Any, path: str) -> None:
        assert self._locate is not None
        span, size = self._locate(storage.reference[2]), _item_size(dtype)
        # Very old files can hold a view of a storage.
        if any(storage.reference[5:]):
            raise ValueError("a view of a storage")
        count = math.prod(shape)
        reach = offset + 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        if count and not (min(offset, *strides, 0) >= 0 and reach * size <= span.size):
            raise ValueError("a tensor lies outside its storage")
        start = span.start + offset * size
        pieces = arrays.strided(self._file, start, size, tuple(shape), tuple(strides)) if count else ()
        self.out.array(path, f"{dtype} {tuple(shape)}", pieces, count, _CODES.get(dtype, ""))


def _bytes(value: Any) -> bytes:
    """Protocol 2 spells bytes as a call."""
    if isinstance(value, Made) and value.name == "_codecs.encode":
        value = value.arguments[0]
    elif isinstance(value, Made) and value.name == "builtins.bytes" and not value.arguments:
        return b""
    return value.encode("latin1") if isinstance(value, str) else bytes(memoryview(value))


def read(file: IO[bytes], out: Collector, path: str) -> str:
    """One pickle, several in a row, or torch's format from before zip files."""
    count = 0
    while file.read(1):
        file.seek(-1, io.SEEK_CUR)
        value = Loader(file).load()
        if type(value) is int and value == _LEGACY_MAGIC:
            _read_legacy(file, out, path)
        else:
            end = file.tell()
            _Walker(out, file).visit(value, f"{path}[*]" if count else path)
            file.seek(end)
        count += 1
    return "pickle"


def _read_legacy(file: IO[bytes], out: Collector, path: str) -> None:
    # The protocol's version, and facts about the machine.
    Loader(file).load(), Loader(file).load()
    sizes: dict[str, int] = {}

    class Noting(Loader):
        def persistent_load(self, reference: Any, /) -> Persistent:
            storage = Persistent(reference)
            if reference[0] != "storage":
                # A class with its source code.
                return reference[1]  # type: ignore[no-any-return]
            sizes[reference[2]] = _item_size(_storage_type(storage))
            return storage

    value = Noting(file).load()
    spans = {}
    for key in Loader(file).load():
        (count,) = struct.unpack("<q", file.read(8))
        spans[key] = Span(file.tell(), count * sizes[key])
        file.seek(spans[key].size, io.SEEK_CUR)
    end = file.tell()
    _Walker(out, file, spans.__getitem__).visit(value, path)
    file.seek(end)


def is_torch(archive: zipfile.ZipFile) -> bool:
    names = archive.namelist()
    top = names[0].partition("/")[0] if names else ""
    stored = all(info.compress_type == zipfile.ZIP_STORED for info in archive.infolist() if "/data/" in info.filename)
    return f"{top}/data.pkl" in names and stored and all(name.startswith(f"{top}/") for name in names)


def read_torch(archive: zipfile.ZipFile, file: IO[bytes], out: Collector, path: str) -> dict[str, zipfile.ZipInfo]:
    """Returns the members that are left to read, such as TorchScript's code."""
    # The folder is named after the file.
    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    # A hash of the members' names and checksums, which unused bytes of a storage go into.
    rest = {name: info for name, info in members.items() if name != ".data/serialization_id"}
    for folder in ("data", "constants"):

        def locate(key: str, folder: str = folder) -> Span:
            info = members[f"{folder}/{key}"]
            rest.pop(f"{folder}/{key}", None)
            if info.compress_type != zipfile.ZIP_STORED:
                raise ValueError("a storage is compressed")
            file.seek(info.header_offset + 26)
            return Span(info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))), info.file_size)

        if info := rest.pop(f"{folder}.pkl", None):
            if info.file_size > LARGEST_PICKLE:
                raise ValueError("the pickle is too large to load")
            value = Loader(io.BytesIO(archive.read(info))).load()
            _Walker(out, file, locate).visit(value, path if folder == "data" else f"{path} constants")
    return rest
