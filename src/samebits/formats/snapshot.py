"""A snapshot: what one rank's step began with, in a safetensors file. docs/reference/formats.md describes it."""

import errno
import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from xxhash import xxh3_128

from samebits.errors import FormatError
from samebits.formats import documents
from samebits.formats.schemas import Natural, Text, checked

FORMAT = "samebits-snapshot"
FORMAT_VERSION = 1
MAX_HEADER_BYTES = 32 * 2**20
MAX_SPAN = 2**40
# Stands in a tree for a value that was not kept.
ABSENT = {"absent": True}
# PyTorch's names, with safetensors' and the bytes of an element.
DTYPES = {
    "float64": ("F64", 8),
    "float32": ("F32", 4),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    **{f"int{bits}": (f"I{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (f"U{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    "bool": ("BOOL", 1),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
}
_CHECKSUM, _CHECKSUM_BYTES = "checksum", 16
_NAME = re.compile(r"[^.].*\.step(\d{1,18})\.safetensors")
# The run must still have room for its trace and its logs.
_SPARE_BYTES = 16 * 2**20

# JSON's own values, in which an object is a mapping, a reference to a tensor, or `ABSENT`.
Tree = Any
Reason = Literal["nonfinite", "spike", "step"]
# What followed the gradients: an optimizer's step, one that a scaler skipped, `mark_step`, or the script's end.
Ending = Literal["optimizer", "skipped", "mark", "exit"]


class Reference(msgspec.Struct, omit_defaults=True):
    tensor: str
    # How it lay in memory, which may choose a kernel: in elements, and the offset from a multiple of 64 bytes.
    strides: list[Annotated[int, msgspec.Meta(ge=0, le=MAX_SPAN)]] | None = None
    offset: Annotated[int, msgspec.Meta(ge=0, lt=64)] = 0
    # It is stored as pairs of real numbers.
    complex: bool = False
    numpy: bool = False


class Model(msgspec.Struct):
    name: str
    weights: dict[str, Reference]
    buffers: dict[str, Reference]
    # The modules that were not training, and the weights that needed no gradient.
    evaluating: list[str]
    frozen: list[str]
    # Weights and buffers that the step changed before they could be copied.
    late: list[str]
    # The modules' plain numbers, and digests of their other tensors, once the gradients were known.
    attributes: dict[str, bool | int | float | str]
    # The root mean square of each module's output in an earlier step.
    usual: dict[str, float]


class Call(msgspec.Struct):
    name: str
    file: str
    line: int
    # The code on that line, and on the line that led there, with no strings or comments.
    text: str
    caller: str
    # None for a function of torch's that was called outside any module.
    model: Natural | None
    arguments: Tree
    generators: Tree


class Batch(msgspec.Struct):
    loader: str
    value: Tree
    generators: Tree


class Optimizer(msgspec.Struct):
    name: str
    groups: list[list[Reference]]
    options: list[dict[str, Tree]]
    # By the name of the weight's tensor.
    state: dict[str, dict[str, Tree]]


class Launcher(msgspec.Struct):
    seed: int
    across: str | None
    warn_only: bool
    fill_memory: bool
    precision: str | None
    reductions: str | None
    tuning: Text | None
    packages: list[str]


class Snapshot(msgspec.Struct):
    step: Natural
    rank: Natural
    ranks: Annotated[int, msgspec.Meta(ge=1, le=2**20)]
    # When its stream began, and which of that stream's events it covers.
    started: float
    events: tuple[Natural, Natural]
    reason: Reason
    ending: Ending
    launcher: Launcher | None
    across: str | None
    threads: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    hash_seed: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] | None
    variables: dict[str, Text]
    models: list[Model]
    calls: list[Call]
    # Whether functions were also followed before the first module's call.
    early: bool
    batches: list[Batch]
    generators: Tree
    optimizer: Optimizer | None
    scaler: dict[str, int | float] | None
    losses: list[str]
    # Of a sample of each model's output, by the number of the call, if the loss is not finite and so says little.
    outputs: dict[str, str]
    gradients: dict[str, str]
    usual_loss: float | None
    usual_gradients: dict[str, float]

    def trees(self) -> Iterator[Tree]:
        yield self.generators
        yield from (tree for call in self.calls for tree in (call.arguments, call.generators))
        yield from (tree for batch in self.batches for tree in (batch.value, batch.generators))
        if self.optimizer is not None:
            yield from (*self.optimizer.options, *self.optimizer.state.values())

    def references(self) -> Iterator[Reference]:
        for model in self.models:
            yield from (*model.weights.values(), *model.buffers.values())
        if self.optimizer is not None:
            yield from (weight for group in self.optimizer.groups for weight in group)
        yield from (reference for tree in self.trees() for reference in _references_in(tree))


def _references_in(tree: Tree) -> Iterator[Reference]:
    if isinstance(tree, dict) and "tensor" in tree:
        yield checked(tree, Reference)
    elif isinstance(tree, dict | list) and tree != ABSENT:
        for key in tree if isinstance(tree, dict) else ():
            if not re.fullmatch(r"(?s)\..*|#-?[0-9]{1,19}", key):
                raise ValueError(f"it holds the key {key!r:.40}, which no samebits writes.")
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from _references_in(item)


class Stored(NamedTuple):
    """A tensor to write. `parts` gives its bytes a piece at a time, so that no copy of a whole model is needed."""

    dtype: str
    shape: list[int]
    parts: Callable[[], Iterable[bytes]]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype][1]


def path_for(stream: Path, step: int) -> Path:
    return stream.with_name(f"{stream.stem}.step{step}.safetensors")


def files_in(folder: Path) -> list[tuple[int, Path]]:
    """Each with its step."""
    return sorted((int(found[1]), path) for path in folder.iterdir() if (found := _NAME.fullmatch(path.name)))


def write(path: Path, snapshot: Snapshot, tensors: Mapping[str, Stored]) -> None:
    """Only its owner can read the file, which appears whole or not at all. Raises `OSError` or `ValueError`."""
    document = {"format": FORMAT, "format_version": FORMAT_VERSION, **msgspec.to_builtins(snapshot)}
    header: dict[str, Any] = {"__metadata__": {"samebits": json.dumps(document, separators=(",", ":"))}}
    # The widest elements first, so that each tensor is aligned.
    ordered, end = sorted(tensors.items(), key=lambda item: -DTYPES[item[1].dtype][1]), 0
    for name, stored in (*ordered, (_CHECKSUM, Stored("uint8", [_CHECKSUM_BYTES], list))):
        start, end = end, end + stored.size
        header[name] = {"dtype": DTYPES[stored.dtype][0], "shape": stored.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"its description is larger than the limit of {MAX_HEADER_BYTES // 2**20} MiB")
    if os.path.lexists(path):
        raise OSError(errno.EEXIST, f"{path} exists")
    if shutil.disk_usage(path.parent).free < len(text) + end + _SPARE_BYTES:
        raise OSError(errno.ENOSPC, f"the disk has no room for {math.ceil((len(text) + end) / 2**20):,} MiB")
    scratch, checksum = path.with_name(f".{path.name}.{os.urandom(6).hex()}.tmp"), xxh3_128()
    try:
        with open(scratch, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            for parts in (lambda: [len(text).to_bytes(8, "little"), text], *(stored.parts for _, stored in ordered)):
                for part in parts():
                    checksum.update(part)
                    file.write(part)
            file.write(checksum.digest())
            file.flush()
            os.fsync(file.fileno())
        os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def read(path: Path, whole: bool = True) -> Snapshot:
    """All but the tensors. With `whole`, it holds every byte of the file against the checksum."""
    try:
        with path.open("rb") as file:
            size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
            if length > min(size - 8, MAX_HEADER_BYTES):
                limit = f"{MAX_HEADER_BYTES // 2**20} MiB"
                raise ValueError(f"it is cut short, is no safetensors file, or has a header over the limit of {limit}.")
            header = _parsed(file.read(length))
            metadata = header.pop("__metadata__", None)
            found = _parsed(metadata.get("samebits", "{}") if isinstance(metadata, dict) else "{}")
            if found.get("format") != FORMAT:
                raise ValueError(f'it lacks "format": "{FORMAT}".')
            documents.check_version(found, FORMAT_VERSION)
            if whole:
                file.seek(0)
                checksum, left = xxh3_128(), size - _CHECKSUM_BYTES
                while part := file.read(max(min(left, 2**20), 0)):
                    checksum.update(part)
                    left -= len(part)
                if file.read() != checksum.digest():
                    raise ValueError("it is damaged or cut short, and fails its checksum.")
        snapshot = checked(found, Snapshot)
        _check_references(snapshot, checked(header, dict[str, _Entry]))
        return snapshot
    except OSError as error:
        raise FormatError(f"Can't read the snapshot {path}: {error.strerror}.") from None
    except ValueError as error:
        raise unusable(path, str(error)) from None


def unusable(path: Path, why: str) -> FormatError:
    return FormatError(f"Can't use {path} as a snapshot: {why} Copy it again, as binary, or record the step again.")


class _Entry(msgspec.Struct):
    dtype: str
    shape: list[Natural]


def _parsed(text: object) -> dict[str, Any]:
    try:
        found = json.loads(text) if isinstance(text, str | bytes) else None
    except RecursionError:
        raise ValueError(f"it {documents.TOO_DEEP}.") from None
    except ValueError:
        found = None
    if not isinstance(found, dict):
        raise ValueError("its header is damaged, or it is no safetensors file.")
    if documents.is_too_deep(found):
        raise ValueError(f"it {documents.TOO_DEEP}.")
    return found


def _check_references(snapshot: Snapshot, entries: dict[str, _Entry]) -> None:
    for call in snapshot.calls:
        if call.model is not None and call.model >= len(snapshot.models):
            raise ValueError(f"a call is of model {call.model}, which it lacks.")
        if not isinstance(call.arguments, list) or [*map(type, call.arguments)] != [list, dict]:
            raise ValueError(f"the arguments of {call.name!r:.40} are malformed.")
    if snapshot.optimizer is not None and len(snapshot.optimizer.groups) != len(snapshot.optimizer.options):
        raise ValueError("its optimizer's groups and options don't fit each other.")
    for reference in snapshot.references():
        if (entry := entries.get(reference.tensor)) is None:
            raise ValueError(f"it lacks the tensor {reference.tensor!r:.80}.")
        shape = entry.shape[:-1] if reference.complex else entry.shape
        strides = reference.strides or [0] * len(shape)
        fits = len(strides) == len(shape) and sum(map(int.__mul__, shape, strides)) <= MAX_SPAN
        fits &= not (reference.numpy and entry.dtype.startswith(("BF", "F8")))
        if not fits or (reference.complex and (entry.shape[-1:] != [2] or entry.dtype not in ("F32", "F64"))):
            raise ValueError(f"the layout of {reference.tensor!r:.80} doesn't fit its shape.")
