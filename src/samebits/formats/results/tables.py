"""Reads sqlite databases, and Arrow, Feather and Parquet tables."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import IO, Any

from samebits.formats.results.columns import Collector
from samebits.formats.results.nests import Walker
from samebits.formats.results.text import read_string

_ROWS = 4096
SQLITE = b"SQLite format 3\0"


def read_sqlite(file: IO[bytes], out: Collector, path: str) -> str:
    import sqlite3

    stored = Path(file.name) if isinstance(getattr(file, "name", None), str) and not path else None
    logs = [log for suffix in ("-wal", "-journal") if stored and (log := Path(f"{stored}{suffix}")).exists()]
    with tempfile.TemporaryDirectory(prefix="samebits-") as folder:
        if stored and not logs:
            address = f"{stored.absolute().as_uri()}?immutable=1"
        else:
            # To open a database is to apply its log, so that happens to a copy.
            copy = Path(folder, "db")
            with copy.open("wb") as target:
                shutil.copyfileobj(file, target)
            for log in logs:
                shutil.copyfile(log, f"{copy}-{log.name.rpartition('-')[2]}")
            address = copy.as_uri()
        with closing(sqlite3.connect(address, uri=True)) as database:
            database.text_factory = lambda data: data.decode("utf-8", "surrogateescape")
            _read_database(database, out, path)
    return "sqlite"


def _read_database(database: Any, out: Collector, path: str) -> None:
    out.structure.add(repr(database.execute("pragma user_version").fetchall()))
    for kind, name, sql in database.execute("select type, name, sql from sqlite_master order by 1, 2").fetchall():
        out.structure.add(repr((kind, name, sql)))
        # A virtual table keeps its rows in ordinary ones.
        if kind != "table" or sql.upper().startswith("CREATE VIRTUAL"):
            continue
        quoted = name.replace('"', '""')
        rows = database.execute(f'select * from "{quoted}" not indexed')
        while batch := rows.fetchmany(_ROWS):
            for (title, *_), cells in zip(rows.description, zip(*batch, strict=True), strict=True):
                out.structure.add("".join([type(cell).__name__[0] for cell in cells]))
                spelled = ["" if cell is None else cell.hex() if type(cell) is bytes else str(cell) for cell in cells]
                out.column(f"{path} {name}.{title}".lstrip(), "text").extend(spelled)


def read_arrow(file: IO[bytes], out: Collector, path: str) -> str:
    import pyarrow as pa

    head = file.read(6)
    file.seek(0)
    # The library closes what it is given.
    source = pa.PythonFile(_Unclosed(file), "r")
    batches: Iterator[Any]
    if head.startswith(b"PAR1"):
        import pyarrow.parquet as pq

        table = pq.ParquetFile(source, pre_buffer=False)
        schema, batches = table.schema_arrow, table.iter_batches(_ROWS, use_threads=False)
    elif head == b"ARROW1":
        table = pa.ipc.open_file(source)
        schema, batches = table.schema, map(table.get_batch, range(table.num_record_batches))
    else:
        table = pa.ipc.open_stream(source)
        schema, batches = table.schema, iter(table)
    for field in schema:
        described = [field.name, str(field.type), sorted((field.metadata or {}).items())]
        Walker(out).visit(described, f"{path} schema".lstrip())
    for key, value in sorted((schema.metadata or {}).items()):
        out.structure.add(repr(key))
        read_string(value.decode("utf-8", "surrogateescape"), out, f"{path} metadata {key!r}".lstrip())
    for batch in batches:
        for at, column in enumerate(batch.columns):
            name = schema.names[at]
            label = repr(name) if schema.names.count(name) == 1 else f"{at + 1}"
            _read_column(column, out, f"{path} column {label}".lstrip())
    if head.startswith(b"\xff") and file.read(1):
        raise ValueError("something else follows the table")
    return "table"


class _Unclosed:
    closed = False

    def __init__(self, file: IO[bytes]) -> None:
        self.read, self.seek, self.tell = file.read, file.seek, file.tell

    def close(self) -> None:
        pass


def _read_column(array: Any, out: Collector, path: str) -> None:
    """How the rows are cut into batches or encoded doesn't count."""
    import pyarrow as pa

    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    kind = array.type
    valid = array.is_valid().to_numpy(zero_copy_only=False).tobytes()
    out.column(f"{path} (which are null)", "structure").add_array([valid], len(array))
    if array.null_count:
        array = array.drop_null()
    if pa.types.is_struct(kind):
        for at, child in enumerate(array.flatten()):
            _read_column(child, out, f"{path}.{at}:{kind.field(at).name}")
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        lengths = array.value_lengths().to_numpy().tobytes()
        out.column(f"{path} (lengths)", "structure").add_array([lengths], len(array))
        _read_column(array.flatten(), out, f"{path}[*]")
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        values = array.to_numpy(zero_copy_only=False)
        code = {"float32": "f", "float64": "d", "int64": "q"}.get(values.dtype.name, "")
        out.column(path, "array").add_array([values.tobytes()], len(array), code)
    elif pa.types.is_temporal(kind) and not pa.types.is_interval(kind) and not pa.types.is_duration(kind):
        out.column(path, "text").extend(array.cast(pa.string()).to_pylist())
    elif pa.types.is_duration(kind):
        out.column(path, "array").add_array([array.cast(pa.int64()).to_numpy().tobytes()], len(array), "q")
    else:
        for at in range(0, len(array), _ROWS):
            cells = array.slice(at, _ROWS).to_pylist()
            if cells and type(cells[0]) is bytes:
                pieces = (piece for cell in cells for piece in (len(cell).to_bytes(8), cell))
                out.column(path, "array").add_array(pieces, len(cells))
            else:
                out.column(path, "text").extend([cell if type(cell) is str else repr(cell) for cell in cells])
