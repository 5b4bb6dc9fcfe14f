"""Tells a file's format by its first bytes, and opens archives."""

import os
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from importlib import import_module
from typing import IO, Any

from samebits.formats.results import arrays, events, pickles, tables, text
from samebits.formats.results.columns import BLOCK, Collector, blocks

_DEEPEST = 4
# Members after these share their columns.
_MOST_MEMBERS = 200
# Their modules are imported when needed, since Python can be built without them.
_COMPRESSED = {b"\x1f\x8b\x08": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}
_WAL = (b"\x37\x7f\x06\x82", b"\x37\x7f\x06\x83")
_WAL_INDEX = (3007000).to_bytes(4, "little") + bytes(4)


def read(file: IO[bytes], out: Collector, path: str, depth: int = 0) -> str:
    """Returns the format's name. `path` says where in an archive the file is. A damaged file raises anything."""
    head = file.read(4096)
    file.seek(0)
    if not head or depth > _DEEPEST:
        return read_bytes(file, out, path)
    if head.startswith(b"\x93NUMPY"):
        return arrays.read_npy(file, out, path, pickles.read)
    if head[257:262] == b"ustar":
        return _read_tar(file, out, path, depth)
    if head.startswith(b"PK\3\4"):
        return _read_zip(file, out, path, depth)
    if head.startswith(b"\x89HDF\r\n"):
        return arrays.read_hdf5(file, out, path)
    if head.startswith(tables.SQLITE):
        return tables.read_sqlite(file, out, path)
    if head.startswith((*_WAL, _WAL_INDEX)) and not depth:
        return _read_beside_database(file, out, head)
    if head.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        return tables.read_arrow(file, out, path)
    if events.is_events(head):
        return events.read(file, out, path)
    if arrays.is_safetensors(head):
        return arrays.read_safetensors(file, out, path)
    if re.match(rb"\x80[\x02-\x05]", head):
        return pickles.read(file, out, path)
    for magic, module in _COMPRESSED.items():
        if head.startswith(magic):
            with import_module(module).open(file, "rb") as inner:
                return _read_member(inner, out, path, depth)
    if head.startswith((b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")):
        return _read_zlib(file, out, path, depth)
    return read_bytes(file, out, path) if b"\0" in head else text.read(file, out, path)


def read_bytes(file: IO[bytes], out: Collector, path: str) -> str:
    file.seek(0)
    out.column(path or "contents", "bytes").add_bytes(blocks(file))
    return "bytes"


def _read_member(member: IO[bytes], out: Collector, path: str, depth: int) -> str:
    # Readers jump about, and a compressed stream starts over at each jump back.
    with tempfile.SpooledTemporaryFile(16 * BLOCK, prefix="samebits-") as copy:
        head = member.read(6)
        member.seek(0)
        file: Any = member
        if head != b"\x93NUMPY":
            shutil.copyfileobj(member, copy, BLOCK)
            copy.seek(0)
            file = copy
        try:
            name = read(file, out, path, depth + 1)
        except Exception:
            name = read_bytes(file, out, path)
    out.structure.add(name)
    return name


def _label(path: str, name: str, at: int) -> str:
    return f"{path}/{name if at < _MOST_MEMBERS else '*'}".lstrip("/")


def _read_zip(file: IO[bytes], out: Collector, path: str, depth: int) -> str:
    with zipfile.ZipFile(file) as archive:
        torch = pickles.is_torch(archive)
        if torch:
            members = sorted(pickles.read_torch(archive, file, out, path).items())
        else:
            members = [(info.filename, info) for info in archive.infolist()]
        out.structure.add(archive.comment.decode("latin1"))
        for at, (name, info) in enumerate(members):
            out.structure.add(name)
            with archive.open(info) as member:
                _read_member(member, out, _label(path, name, at), depth)
    return "torch" if torch else "zip"


def _read_tar(file: IO[bytes], out: Collector, path: str, depth: int) -> str:
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for at, info in enumerate(archive):
            out.structure.extend([info.name, info.type.decode("latin1"), info.linkname])
            if info.isfile() and (member := archive.extractfile(info)):
                _read_member(member, out, _label(path, info.name, at), depth)
        file.seek(archive.offset)
    if any(block.strip(b"\0") for block in blocks(file)):
        raise ValueError("something else follows the archive")
    return "tar"


def _read_zlib(file: IO[bytes], out: Collector, path: str, depth: int) -> str:
    """What joblib writes with `compress`."""
    inflater = zlib.decompressobj()
    with tempfile.SpooledTemporaryFile(16 * BLOCK, prefix="samebits-") as copy:
        for block in blocks(file, piece=2**14):
            copy.write(inflater.decompress(block))
        if not inflater.eof or inflater.unused_data:
            raise ValueError("it is not one whole stream")
        copy.seek(0)
        return read(copy, out, path, depth + 1)


def _read_beside_database(file: IO[bytes], out: Collector, head: bytes) -> str:
    """sqlite's log and its index hold random salts. The log stands for the database that it completes."""
    database, _, suffix = os.fspath(file.name).rpartition("-")
    if suffix == "shm" and head.startswith(_WAL_INDEX):
        return "sqlite_index"
    if suffix != "wal":
        raise ValueError("it is no log of a database")
    with open(database, "rb") as main:
        return tables.read_sqlite(main, out, "")
