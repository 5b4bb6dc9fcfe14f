import gzip
import io
import json
import os
import pickle
import random
import sqlite3
import struct
import subprocess
import sys
import tarfile
import time
import uuid
import zipfile
from argparse import Namespace
from collections import OrderedDict, defaultdict, deque
from datetime import datetime

import joblib
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import torch
from safetensors.torch import save_file

from samebits.formats.results.evidence import Evidence
from samebits.formats.results.fields import MOST_FIELDS
from samebits.formats.results.summary import Summary, summarise
from tests.formats.results.runs import alarms, compared, summaries

pytestmark = pytest.mark.filterwarnings("ignore")


def table(v):
    nested = [{"a": [1, 2]}, None, {"a": [v]}]
    return pa.table({"at": [time.time()] * 3, "when": [datetime.now()] * 3, "x": nested, "s": ["a", None, "b"]})


def arrow_stream(path, v):
    with pa.ipc.new_stream(str(path), table(v).schema) as writer:
        writer.write_table(table(v), max_chunksize=random.choice([1, 2]))


def database(path, v):
    with sqlite3.connect(path) as db:
        db.execute("create table t (at, x, blob)")
        db.executemany("insert into t values (?, ?, ?)", [(time.time(), 0.5, b"a"), (time.time(), v, None)])
    db.close()


def npy(path, *arrays, save=np.save):
    with open(path, "wb") as file:
        for array in arrays:
            save(file, array)


def tar(path, v):
    with tarfile.open(path, "w:gz") as archive:
        info = tarfile.TarInfo("a.txt")
        info.size, info.mtime = 1, random.randrange(10**9)
        archive.addfile(info, io.BytesIO(b"%d" % v))


def zipped(path, v):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(zipfile.ZipInfo("a.json", (random.randrange(1990, 2020), 1, 1, 0, 0, 0)), f"[{v}]")


def hdf5(path, v):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file.create_dataset("g/x", data=[1, v], track_times=True)
        file["s"], file.attrs["at"], file["g"].attrs["name"] = ["a", "b"], time.time(), "c"


def events(path, v):
    def sized(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    scalar = b"\x10\x01" + sized(5, sized(1, sized(1, b"loss") + b"\x15" + struct.pack("<f", v)))
    records = [b"\x09" + struct.pack("<d", time.time()) + rest for rest in (sized(3, b"brain.Event:2"), scalar)]
    path.write_bytes(b"".join(struct.pack("<Q4x", len(record)) + record + os.urandom(4) for record in records))


def state(v):
    return {"w": torch.tensor([[1.0, 2], [3, v]]).T, "at": time.time(), "when": datetime.now(), "set": {"a", "b", (1,)}}


def scripted(path, v):
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(layer.weight, v)
    torch.jit.script(layer).save(str(path))


# Each writes a value, with times or other noise around it.
WRITERS = {
    "torch": lambda path, v: torch.save(state(v), path),
    "torch script": scripted,
    "pickle by torch": lambda path, v: torch.save(state(v), path, _use_new_zipfile_serialization=False),
    "pickle": lambda path, v: path.write_bytes(pickle.dumps(state(v))),
    "pickle twice": lambda path, v: path.write_bytes(pickle.dumps(time.time(), 2) + pickle.dumps(np.ones(2) * v, 5)),
    "pickle by joblib": lambda path, v: joblib.dump([np.array([None]), np.ones(3) * v, time.time()], path),
    "pickle compressed": lambda path, v: joblib.dump([np.ones(3) * v, time.time()], path, compress=3),
    "safetensors": lambda path, v: save_file(
        {"w": torch.ones(2) * v}, path, dict.fromkeys(random.sample("abc", 3), "")
    ),
    "npy": lambda path, v: npy(path, np.array([(time.time(), v)], np.dtype("f8,i1", align=True))),
    "npy twice": lambda path, v: npy(path, np.ones(2), np.array([[1, 2], [v, 4]], order=random.choice("CF"))),
    "npy of objects": lambda path, v: npy(path, np.array({"v": v, "at": time.time()})),
    "npy of strings": lambda path, v: npy(path, np.array([str(datetime.now()), "a" * v])),
    "zip by numpy": lambda path, v: npy(path, np.ones(2) * v, save=np.savez_compressed),
    "zip": zipped,
    "tar": tar,
    "json": lambda path, v: path.write_text(json.dumps({"log": [{"at": time.time(), "x": v}]}, indent=1)),
    "json in gzip": lambda path, v: path.write_bytes(gzip.compress(b"[%d]" % v, mtime=random.randrange(10**9))),
    "text of json lines": lambda path, v: path.write_text(f'{{"at": {time.time()}, "x": {v}}}\n' * 2),
    "csv": lambda path, v: path.write_text(f"at,when,x\n{time.time()},{datetime.now()},{v}\n"),
    "text": lambda path, v: path.write_text(f"{datetime.now():%Y-%m-%d %H:%M:%S,%f} x is {v}\n" * 3),
    "sqlite": database,
    "table in parquet": lambda path, v: pa.parquet.write_table(table(v), path, row_group_size=random.choice([1, 2])),
    "table in feather": lambda path, v: pa.feather.write_feather(table(v), path),
    "table in a stream": arrow_stream,
    "hdf5": hdf5,
    "events": events,
    "bytes": lambda path, v: path.write_bytes(b"\0%c (D:%s) \0" % (v, f"{datetime.now():%Y%m%d%H%M%S.%f}".encode())),
}


def written(tmp_path, write, value):
    return summaries(tmp_path, lambda run: write(run.file(), value))


@pytest.mark.parametrize("name", WRITERS)
def test_values_count_and_times_do_not(tmp_path, name):
    random.seed(0)
    first, same, other = (written(tmp_path, WRITERS[name], v) for v in (1, 1, 2))
    assert first["file"].format == name.split()[0]
    assert alarms(first, same) == []
    assert [len(mismatch.differing) for mismatch in alarms(first, other)] == [1]


@pytest.mark.parametrize("name", WRITERS)
def test_a_damaged_file_raises_nothing(tmp_path, name):
    WRITERS[name](tmp_path / "file", 1)
    data, evidence, rng = (tmp_path / "file").read_bytes(), Evidence(), random.Random(0)
    whole = summarise(tmp_path / "file", evidence)
    (tmp_path / "file").write_bytes(data[: len(data) // 2])
    assert summarise(tmp_path / "file", evidence) != whole
    for at in rng.sample(range(len(data)), 5):
        (tmp_path / "file").write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        assert summarise(tmp_path / "file", evidence).fields


def linear(v):
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(layer.weight, v)
    return layer


VALUES = {
    "array": lambda v: np.arange(3.0) * v,
    "empty array": lambda v: np.zeros((0, v)),
    "array of strings": lambda v: np.array(["a" * v]),
    "array of objects": lambda v: np.array([None, v]),
    "numpy scalar": np.float32,
    "float": lambda v: 0.1 + v * 2e-17,
    "signed zero": lambda v: 0.0 * (1.5 - v),
    "type": lambda v: [1, 1.0, True][v],
    "string": lambda v: ["cat", "dog"][v - 1],
    "where a string ends": lambda v: [["a\0b", "c"], ["a", "b\0c"]][v - 1],
    "key": lambda v: {f"k{v}": 1},
    "number as key": lambda v: {v: 1},
    "order of keys": lambda v: OrderedDict.fromkeys("ab" if v == 1 else "ba"),
    "nesting": lambda v: [[[1], [2, 3]], [[1, 2], [3]]][v - 1],
    "bytes": lambda v: bytes([v]),
    "set": lambda v: {"a", v},
    "deque": lambda v: deque([v]),
    "defaultdict": lambda v: defaultdict(list, a=v),
    "object": lambda v: Namespace(v=v),
    "function": lambda v: [min, max][v - 1],
    "uuid": lambda v: uuid.UUID(int=v),
    "date": lambda v: datetime(2020, 1, v),
    "time of another day": lambda v: 1.7e9 + v,
    "module": linear,
    "shape": lambda v: torch.zeros(2).view(v, -1),
    "dtype": lambda v: torch.zeros(2, dtype=[torch.float16, torch.bfloat16][v - 1]),
    "offset": lambda v: torch.arange(4)[v : v + 1],
    "stride": lambda v: torch.arange(4)[::v][:2],
    "uint8": lambda v: torch.tensor(v, dtype=torch.uint8),
    "float8": lambda v: torch.tensor([0, v]).to(torch.float8_e4m3fn),
    "complex": lambda v: torch.tensor([[1j, 2], [3, v]], dtype=torch.complex128).T,
    "conjugate": lambda v: torch.tensor(1j).conj() if v == 1 else torch.tensor(1j),
    "sparse": lambda v: (torch.eye(2) * v).to_sparse(),
    "scale": lambda v: torch.quantize_per_tensor(torch.zeros(2), v / 10, 0, torch.qint8),
    "storage": lambda v: torch.tensor([v]).untyped_storage(),
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("name", VALUES)
def test_all_that_a_checkpoint_holds_counts(tmp_path, name, zipped):
    def write(path, v):
        torch.save({"w": torch.ones(2), "more": VALUES[name](v)}, path, _use_new_zipfile_serialization=zipped)

    first, same, other = (written(tmp_path, write, v) for v in (1, 1, 2))
    assert first["file"].format == ("torch" if zipped else "pickle")
    assert compared(first, same) == [] and alarms(first, other)


def test_a_view_counts_by_its_own_elements(tmp_path):
    base = torch.randn(4, 5, 6)
    view = base.permute(2, 0, 1)[1:, ::2]
    first, second = (written(tmp_path, lambda path, x: torch.save(x, path), x) for x in (view, view.contiguous()))
    assert compared(first, second) == []


class Harmful:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_reading_runs_no_pickled_code_and_imports_no_torch(tmp_path):
    torch.save([torch.ones(2), Harmful(tmp_path / "made")], tmp_path / "file")
    code = """if True:
        import sys
        from samebits.formats.results import comparing, evidence, summary
        print(summary.summarise(sys.argv[1], evidence.Evidence()).format, {"torch", "numpy"} & set(sys.modules))
    """
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "file"], text=True) == "torch set()\n"
    assert not (tmp_path / "made").exists()


def test_a_database_counts_with_its_log_and_is_not_changed(tmp_path):
    connections = []

    def write(run, v):
        connections.append(db := sqlite3.connect(run.file("db"), isolation_level=None))
        db.executescript(f"pragma journal_mode=wal; create table t (x); insert into t values ({v})")
        before = {path: path.read_bytes() for path in run.folder.iterdir()}
        assert len(before) == 3 and run.summaries()
        assert {path: path.read_bytes() for path in run.folder.iterdir()} == before

    first, same, other = (summaries(tmp_path, write, v) for v in (1, 1, 2))
    assert compared(first, same) == []
    assert [mismatch.a for mismatch in alarms(first, other)] == ["db", "db-wal"]
    for db in connections:
        db.close()


def test_a_summary_is_small_and_holds_no_keys_or_contents(tmp_path):
    def write(path, v):
        tensors = {f"secret{at}": np.full(1, v if at == 1400 else 0) for at in range(1500)}
        path.write_bytes(pickle.dumps(tensors | {"secret": "secret", "at": time.time()}))

    first, same, other = (written(tmp_path, write, v) for v in (1, 1, 2))
    assert len(first["file"].fields) == MOST_FIELDS + 2 and "secret" not in json.dumps(first["file"].to_json())
    assert alarms(first, same) == [] and alarms(first, other)


@pytest.mark.parametrize(
    "fields", [None, [1], [[]], [["other", 1, 1, 1]], [["text", -1, 1, 1]], [["text", 1, 1, 1, 1, ["luck"], []]]]
)
def test_nonsense_is_no_summary(fields):
    with pytest.raises((ValueError, TypeError)):
        Summary.from_json({"format": "text", "fields": fields})


def test_a_link_is_not_followed_and_a_pipe_not_opened(tmp_path):
    def write(run, v):
        run.file("latest").symlink_to(v)
        os.mkfifo(run.file("pipe"))

    first, same, other = (summaries(tmp_path, write, v) for v in "aab")
    assert compared(first, same) == [] and [mismatch.a for mismatch in alarms(first, other)] == ["latest"]
