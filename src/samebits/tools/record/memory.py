"""What is known of each tensor's memory: where its values came from, and their digests."""

import ctypes
import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from xxhash import xxh3_64_intdigest

from samebits.formats.trace.measures import PART
from samebits.formats.trace.model import CLOCK, LOOSE, REST, ROWS, UNCOMPARED
from samebits.runtime import inspection
from samebits.runtime.watching import address_of
from samebits.tools.record import state
from samebits.tools.record.hashing import Digest, Hasher, Placed
from samebits.tools.record.places import Place
from samebits.tools.record.session import ValueRow
from samebits.tools.record.sketching import Role, Sketcher
from samebits.values.bits import packed
from samebits.values.contents import Contents, contents_of

# Smaller CPU tensors are hashed at each use: that costs no more than looking them up.
_WORTH_KEEPING = 16384
_MOST_ROWS = 4096
_ATTRIBUTE = "_samebits"
_DENSE = (Tensor, nn.Parameter)
# The digest of a value, with its row in the trace.
Reading = tuple[ValueRow, Digest | Placed]
_storages = itertools.count()


@dataclass(eq=False, slots=True)
class Block:
    """One storage. It is an attribute of the storage's object, so it can't outlive it or keep it alive."""

    window: object
    origin: str = "outside"
    place: Place | None = None
    digests: dict[tuple[int, int], Digest] = field(default_factory=dict)
    # The views of an unwritten storage that have been written since, and their total size.
    filled: tuple[set[object], int] | None = None
    # The collective whose result has not been read yet.
    sender: str | None = None
    number: int = field(default_factory=lambda: next(_storages) % (2**32 - 1) + 1)
    size: int = 0

    def set(self, origin: str, place: Place | None) -> None:
        self.origin, self.place, self.digests, self.filled = origin, place, {}, None


class Layout(NamedTuple):
    type: str
    order: str
    # The bytes that the elements cover, or None if there are gaps between them.
    size: int | None
    # Empty if they are row-major. Those of dimensions of one element mean nothing, and are left out.
    strides: tuple[int, ...] = ()


_layouts: dict[tuple[Any, ...], Layout] = {}


def type_of(dtype: torch.dtype, shape: Any) -> str:
    return f"{str(dtype).removeprefix('torch.')}[{','.join(map(str, shape))}]"


def _layout(dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]) -> Layout:
    real = [dim for dim, size in enumerate(shape) if size != 1]
    order = sorted((dim for dim in real if strides[dim]), key=lambda dim: -strides[dim])
    span, steps = 1, tuple(strides[dim] for dim in real)
    for dim in reversed(order):
        if strides[dim] != span:
            return Layout(type_of(dtype, shape), "", None, steps)
        span *= shape[dim]
    if 0 in shape or order == real:
        return Layout(type_of(dtype, shape), "", shape.numel() * dtype.itemsize)
    return Layout(type_of(dtype, shape), f"({','.join(map(str, order))})", span * dtype.itemsize, steps)


def _layout_of(tensor: Tensor) -> Layout:
    key = tensor.dtype, tensor.shape, tensor.stride()
    return _layouts.get(key) or _layouts.setdefault(key, _layout(*key))


def _view(tensor: Tensor, layout: Layout, block: Block) -> int:
    whole = layout.size == block.size
    if whole and not layout.strides:
        return 0
    return hash((int(tensor.storage_offset()), *layout.strides)) & 0xFFFFFFFC | 2 | (0 if whole else PART)


def hash_text(text: str) -> int:
    return xxh3_64_intdigest(text.encode(errors="backslashreplace"))


def plain(kind: str, text: str) -> Reading:
    return (kind, "", "op", None, ""), hash_text(text)


def always_compared(reading: Reading, times: bool = True) -> Reading:
    """Make a value count even if it holds unwritten bytes or, with `times`, readings of the clock."""
    row, digest = reading
    origin = "allocated" if row[2] in LOOSE else "timed" if times and row[2] == CLOCK else row[2]
    return (*row[:2], origin, *row[3:]), digest


def marked(reading: Reading, rest: str | None) -> list[Reading]:
    """`rest` is the value without its times, if it has any. Then it is marked as a time, and `rest` is compared."""
    row, digest = reading
    return [reading] if rest is None else [((*row[:2], CLOCK, *row[3:]), digest), plain(REST, rest)]


class Memory:
    """Reads tensors for one thread. A transposed or expanded tensor is hashed in memory order, which saves a copy."""

    def __init__(self, window: object, keep: bool) -> None:
        self.hasher, self.sketcher = Hasher(), Sketcher()
        # Blocks from another window of steps missed the ops in between.
        self.window = window
        self.keep = keep

    def block(self, tensor: Tensor) -> Block | None:
        """None unless the tensor is a plain array in memory that exists."""
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
            return None
        if type(tensor) not in _DENSE and (inspection.is_wrapper(tensor) or nn.parameter.is_lazy(tensor)):
            return None
        try:
            storage = tensor.untyped_storage()
        except (RuntimeError, NotImplementedError):
            return None
        block: Block | None = storage.__dict__.get(_ATTRIBUTE)
        if block is None or block.window is not self.window:
            block = storage.__dict__[_ATTRIBUTE] = Block(self.window)
        block.size = storage.nbytes()
        return block if block.size else None

    def read(self, tensor: Tensor, block: Block, role: Role | None = None) -> Reading:
        """With a `role`, it is sketched too."""
        layout, origin = _layout_of(tensor), block.origin
        row = layout.type, layout.order, origin, block.place, "" if tensor.is_cpu else "gpu"
        if origin in UNCOMPARED:
            return row, 0
        digest, sketch = self._digest(tensor, block, layout.size), role and self.sketcher.of(tensor, role)
        return row, Placed(digest, block.number, _view(tensor, layout, block), sketch)

    def read_values(self, tensor: Tensor, placed: bool, role: Role | None = None) -> Digest | Placed:
        """In row-major order. Where ops are not recorded, it needn't be `placed`."""
        digest, sketch = self.hasher.values(tensor), role and self.sketcher.of(tensor, role)
        if placed and (block := self.block(tensor)) is not None:
            return Placed(digest, block.number, _view(tensor, _layout_of(tensor), block), sketch)
        return digest if sketch is None else Placed(digest, 0, 0, sketch)

    def _digest(self, tensor: Tensor, block: Block, size: int | None) -> Digest:
        if size is None:
            return self.hasher.values(tensor)
        if not self.keep or block.origin != "op" or (size < _WORTH_KEEPING and tensor.is_cpu):
            return self.hasher.memory(tensor, size)
        span = int(tensor.storage_offset()) * tensor.element_size(), size
        digest = block.digests.get(span)
        if digest is None:
            digest = block.digests[span] = self.hasher.memory(tensor, size)
        return digest

    def contents(self, value: object) -> Contents:
        try:
            return contents_of(value, "")
        except (RuntimeError, TypeError, ValueError):
            return Contents(opaque={"": type(value).__name__})

    def arrays_in(self, value: object) -> tuple[dict[str, Tensor], dict[str, str]]:
        """The dense tensors that stand for all but the strings in a value, and the types of what can't be read."""
        if type(value) in _DENSE and self.block(value) is not None:  # type: ignore[arg-type]
            return {"": value}, {}  # type: ignore[dict-item]
        found = self.contents(value)
        return {path: t for path, t in found.tensors.items() if found.labels.get(path) != "str"}, found.opaque

    def read_contents(self, tensors: dict[str, Tensor], opaque: dict[str, str], trusted: str = "") -> list[Reading]:
        """In row-major order. A `trusted` weight, by its name, is compared whatever its origin."""
        found: list[Reading] = [((kind, "", "unreadable", None, trusted), 0) for kind in opaque.values()]
        for path, tensor in tensors.items():
            block = self.block(tensor)
            origin, place = ("op", None) if trusted or block is None else (block.origin, block.place)
            digest = 0 if origin in UNCOMPARED else self.read_values(tensor, True)
            # A path holds keys, which may be secrets.
            label = trusted or ("indices" if path.endswith("indices()") else "" if tensor.is_cpu else "gpu")
            found.append(((type_of(tensor.dtype, tensor.shape), "", origin, place, label), digest))
        return found

    def read_nest(self, value: object, trusted: str = "") -> list[Reading]:
        with state.unwatched():
            return self.read_contents(*self.arrays_in(value), trusted)

    def rows(self, tensor: Tensor) -> list[Reading]:
        """A digest that ignores the order of a tensor's rows, and adds up over tensors."""
        if not (tensor.is_cpu and tensor.dim() and 1 < len(tensor) <= _MOST_ROWS and self.block(tensor)):
            return []
        with state.unwatched():
            flat = packed(tensor)
        # Not through NumPy, which would make the storage impossible to resize.
        data = memoryview((ctypes.c_char * flat.nbytes).from_address(address_of(flat)))
        width = flat.nbytes // len(tensor)
        rows = (data[at : at + width] for at in range(0, flat.nbytes, width or 1))
        return [((ROWS, "", "op", None, ""), sum(map(xxh3_64_intdigest, rows)) % 2**64)]


def overwrite(tensor: Tensor, block: Block) -> bool:
    """Note that an op has written all of a view. Returns whether the storage now holds no unwritten bytes."""
    if block.origin not in LOOSE:
        return True
    views, size = block.filled or (set(), 0)
    if (view := (tensor.storage_offset(), tensor.shape, tensor.stride())) not in views:
        views.add(view)
        size += tensor.nbytes
    block.filled = views, size
    return size >= tensor.untyped_storage().nbytes()
