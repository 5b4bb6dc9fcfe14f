"""Reads NumPy's format, safetensors and HDF5."""

import ast
import io
import json
import math
from collections.abc import Callable, Iterator
from typing import IO, Any

from samebits.formats.results.columns import BLOCK, Buffer, Collector, blocks
from samebits.formats.results.nests import Walker

_CODES = {"<f4": "f", "<f8": "d", "<i8": "q", "F32": "f", "F64": "d", "I64": "q"}
_LARGEST_HEADER = 100 * 2**20


def strided(
    file: IO[bytes], start: int, size: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Iterator[Buffer]:
    """A view's elements in row-major order. Strides are in elements, of `size` bytes each."""
    if all(length == 1 or strides[at] == math.prod(shape[at + 1 :]) for at, length in enumerate(shape)):
        file.seek(start)
        yield from blocks(file, math.prod(shape) * size)
        return
    import numpy as np

    reach = size * (1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True)))
    data: Any
    if reach > 64 * BLOCK and type(file) is io.BufferedReader and isinstance(file.raw, io.FileIO):
        data = np.memmap(file, np.uint8, "r", start, (reach,))
    else:
        file.seek(start)
        data = file.read(reach)
    dtype = f"u{size}" if size <= 8 else f"V{size}"
    view = np.ndarray(shape, dtype, data, 0, [stride * size for stride in strides])
    yield from (part.tobytes() for part in _slices(view))


def _slices(array: Any, index: tuple[int, ...] = ()) -> Iterator[Any]:
    """An array or an HDF5 data set, as arrays of a few megabytes in row-major order."""
    shape = array.shape[len(index) :]
    row = math.prod(shape[1:]) * array.dtype.itemsize
    if not shape:
        yield array[(*index, ...)]
    elif row > 8 * BLOCK:
        for at in range(shape[0]):
            yield from _slices(array, (*index, at))
    elif row:
        for at in range(0, shape[0], step := 8 * BLOCK // row):
            yield array[(*index, slice(at, at + step))]


def _read_array(array: Any, out: Collector, path: str) -> None:
    """Field by field, since the padding between a record's fields is arbitrary."""
    out.structure.add(f"{array.dtype} {array.shape}")
    for part in _slices(array):
        _read_values(part, out, path)


def _read_values(part: Any, out: Collector, path: str) -> None:
    if part.dtype.names:
        for name in part.dtype.names:
            _read_values(part[name], out, f"{path}[{name!r}]")
    elif part.dtype.kind == "U":
        out.column(path, "text").extend(part.ravel().tolist())
    elif part.dtype.hasobject:
        for item in part.ravel():
            if isinstance(item, str | bytes):
                out.column(path, "text").add(item if isinstance(item, str) else item.decode("utf-8", "surrogateescape"))
            else:
                _read_array(item, out, path)
    else:
        out.column(path, "array").add_array([part.tobytes()], part.size, _CODES.get(part.dtype.str, ""))


def read_npy(file: IO[bytes], out: Collector, path: str, read_pickle: Callable[..., str]) -> str:
    """`np.save` may have been called on one file several times."""
    import numpy as np

    path = path or "array"
    while magic := file.read(8):
        if not magic.startswith(b"\x93NUMPY"):
            raise ValueError("something else follows the array")
        size = int.from_bytes(file.read(2 if magic[6] == 1 else 4), "little")
        header = ast.literal_eval(file.read(min(size, BLOCK)).decode())
        dtype, shape = np.lib.format.descr_to_dtype(header["descr"]), header["shape"]
        out.structure.add(f"{dtype} {shape}")
        if dtype.hasobject:
            read_pickle(file, out, path)
            continue
        end = file.tell() + math.prod(shape) * dtype.itemsize
        if header["fortran_order"]:
            strides = tuple(math.prod(shape[:at]) for at in range(len(shape)))
            pieces = strided(file, file.tell(), dtype.itemsize, shape, strides)
        else:
            pieces = blocks(file, end - file.tell(), max(1, BLOCK // max(1, dtype.itemsize)) * dtype.itemsize)
        if end - file.tell() <= BLOCK:
            whole = b"".join(pieces)
            pieces = iter(() if not whole or out.table(path, whole, shape, _CODES.get(dtype.str, "")) else [whole])
        for piece in pieces:
            _read_values(np.frombuffer(piece, dtype), out, path)
        file.seek(end)
    return "npy"


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and 2 <= int.from_bytes(head[:8], "little") <= _LARGEST_HEADER


def read_safetensors(file: IO[bytes], out: Collector, path: str) -> str:
    size = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(size))
    # The library writes the metadata in an order that changes from process to process.
    Walker(out).visit(dict(sorted((header.pop("__metadata__", None) or {}).items())), f"{path} metadata".lstrip())
    covered = 8 + size
    for name, tensor in sorted(header.items()):
        start, end = tensor["data_offsets"]
        file.seek(8 + size + start)
        covered += end - start
        out.structure.add(name)
        layout, code = f"{tensor['dtype']} {tensor['shape']}", _CODES.get(tensor["dtype"], "")
        out.array(f"{path}[{name!r}]", layout, blocks(file, end - start), math.prod(tensor["shape"]), code)
    if covered != file.seek(0, io.SEEK_END):
        raise ValueError("the tensors don't fill the file")
    return "safetensors"


def read_hdf5(file: IO[bytes], out: Collector, path: str) -> str:
    import h5py
    import numpy as np

    seen: dict[Any, int] = {}

    def visit(node: Any, where: str) -> None:
        if node.id in seen:
            out.structure.add(f"link {seen[node.id]}")
            return
        seen[node.id] = len(seen)
        out.structure.extend([type(node).__name__, str(len(node.attrs)), *sorted(node.attrs)])
        for name in sorted(node.attrs):
            if isinstance(value := node.attrs[name], h5py.Empty):
                out.structure.add(repr(value))
            else:
                _read_array(np.asarray(value), out, f"{where}.attrs[{name!r}]")
        if isinstance(node, h5py.Dataset):
            if node.is_virtual or node.external:
                raise ValueError("the values are in other files")
            if node.shape is not None:
                _read_array(node, out, where)
        elif isinstance(node, h5py.Group):
            out.structure.extend([str(len(node)), *sorted(node)])
            for name in sorted(node):
                if isinstance(link := node.get(name, getlink=True), h5py.HardLink):
                    visit(node[name], f"{where}/{name}")
                else:
                    out.structure.add(repr((getattr(link, "filename", ""), link.path)))
        else:
            out.structure.add(str(node.dtype))

    with h5py.File(file, "r") as root:
        visit(root, path)
    return "hdf5"
