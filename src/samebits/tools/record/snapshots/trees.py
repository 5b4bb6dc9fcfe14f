"""Keeps nests of tensors and plain values as they are at one moment, and later turns them into a snapshot's trees."""

import math
from collections.abc import Iterator, Mapping, MutableMapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from samebits.formats.snapshot import ABSENT, DTYPES, Reference, Stored, Tree
from samebits.runtime import inspection, snapshots
from samebits.runtime.watching import address_of, as_list
from samebits.tools.record.digesting import digest
from samebits.values.bits import as_integers, packed

# A larger tensor is not copied, unless the script has been seen to change it.
_SMALL_BYTES = 4 * 2**20
_DEEPEST, _MOST_PARTS = 8, 20_000
_PART_BYTES = 64 * 2**20
_NO_DATA = (nn.Module, type, ModuleType, FunctionType, MethodType, torch.optim.Optimizer, Dataset, DataLoader)
_STORED = {getattr(torch, name) for name in DTYPES} | {torch.complex64, torch.complex128}


def dense(tensor: object) -> Tensor | None:
    """The tensor, or this rank's part of it. None if it has no plain array that a snapshot can hold."""
    if not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor):
        return None
    if inspection.is_wrapper(tensor):
        parts = [part for part in (inspection.wrapped_parts(tensor) or {}).values() if isinstance(part, Tensor)]
        return dense(parts[0]) if len(parts) == 1 else None
    plain = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
    return tensor if plain and tensor.dtype in _STORED else None


def values_of(tensor: Tensor) -> Tensor | None:
    """As `dense`, and the stored values of a sparse tensor."""
    return inspection.stored_arrays(tensor.detach())[-1] if inspection.is_sparse(tensor) else dense(tensor)


def is_finite(tensor: Tensor) -> bool:
    values = values_of(tensor)
    return values is None or values.element_size() == 1 or bool(values.isfinite().all())


def digest_of(tensor: Tensor) -> str:
    """All NaNs count as one, since devices don't agree on their bits."""
    if (values := values_of(tensor)) is None:
        return type(tensor).__name__
    flat = packed(torch.view_as_real(values.detach().resolve_conj()) if values.is_complex() else values)
    bits = as_integers(flat)
    if flat.is_floating_point() and flat.element_size() > 1 and bool((nan := flat.isnan()).any()):
        bits = bits.masked_fill(nan, -1)
    return f"{str(values.dtype).removeprefix('torch.')}{list(values.shape)} {digest(bits)}"


def numbers_of(scalars: list[Tensor]) -> list[float]:
    """With one transfer for each device and dtype."""
    groups: dict[tuple[object, object], list[int]] = {}
    for at, scalar in enumerate(scalars):
        groups.setdefault((scalar.device, scalar.dtype), []).append(at)
    found = [math.nan] * len(scalars)
    for group in groups.values():
        for at, number in zip(group, as_list(torch.stack([scalars[at] for at in group])), strict=True):
            found[at] = number
    return found


def to_host(tensor: Tensor, wait: bool = False) -> Tensor:
    """A copy. Without `wait` it takes pinned memory, and needs `wait_for` on the original's device to be read."""
    return tensor.detach().to("cpu", non_blocking=tensor.is_cuda and not wait, copy=True)


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class Kept:
    """A tensor's values: a copy, or else the tensor itself with the count of its changes."""

    __slots__ = ("_device", "_version", "numpy", "offset", "strides", "tensor", "weight")

    def __init__(self, tensor: Tensor, copy: bool, numpy: bool = False) -> None:
        self.numpy, self._device = numpy, tensor.device
        self.weight = tensor if tensor.requires_grad else None
        self.strides = None if tensor.is_contiguous() and 1 not in tensor.shape else list(tensor.stride())
        self.offset = address_of(tensor) % 64 // tensor.element_size()
        self._version = None if copy else snapshots.version_of(tensor)
        if self._version is not None:
            self.tensor = tensor.detach()
        else:
            self.tensor = tensor.detach().clone() if tensor.nbytes <= _SMALL_BYTES else to_host(tensor)

    @property
    def is_lost(self) -> bool:
        return self._version is not None and snapshots.version_of(self.tensor) != self._version

    def leave_device(self) -> None:
        if not (self.tensor.is_cpu or self.is_lost):
            self.tensor, self._version = to_host(self.tensor), None

    def read(self) -> Tensor:
        wait_for(self._device)
        return self.tensor


def key_of(key: object) -> str | None:
    return f".{key}" if isinstance(key, str) else f"#{key}" if type(key) is int and abs(key) < 2**63 else None


def members_of(value: Any) -> Mapping[Any, Any] | None:
    """Of a mapping, or of an object that may hold a batch. A read-only mapping may compute or draw what it gives."""
    if isinstance(value, MutableMapping):
        return value
    return None if isinstance(value, _NO_DATA) else getattr(value, "__dict__", None)


class Keeping:
    """The tensors that are kept together, each of them once."""

    def __init__(self, copy_all: bool = False) -> None:
        self._copy_all = copy_all
        self.kept: list[Kept] = []
        self.bytes = 0
        # Whether a value came from earlier ops that autograd follows.
        self.saw_graph = False
        # With each tensor, so that no other can get its id.
        self._uncopied: dict[int, tuple[Tensor, Kept]] = {}
        self._left = self._moved = 0

    def tree(self, value: object, strings: bool = False, copy: bool = True) -> Tree:
        """With a `Kept` for each tensor. Outside a batch a string may be a secret, and is kept only with `strings`."""
        self._left = _MOST_PARTS
        return self._tree(value, strings, copy, _DEEPEST)

    def _tree(self, value: Any, strings: bool, copy: bool, depth: int) -> Tree:
        self._left -= 1
        if isinstance(value, Tensor):
            return self._tensor(value, copy)
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            value = value.item()
        if value is None or type(value) in (bool, int, float, str):
            return value if strings or type(value) is not str else ABSENT
        if isinstance(value, np.ndarray):
            if value.dtype.name not in DTYPES or not value.dtype.isnative:
                return ABSENT
            return self._add(Kept(torch.from_numpy(np.array(value, order="C")), False, numpy=True))
        items = value if isinstance(value, list | tuple) else members_of(value)
        if items is None or not depth or len(items) > self._left:
            return ABSENT
        if not isinstance(items, Mapping):
            return [self._tree(item, strings, copy, depth - 1) for item in items]
        named = ((key_of(key), item) for key, item in list(items.items()))
        tree = {key: self._tree(item, strings, copy, depth - 1) for key, item in named if key is not None}
        # An object with no tensor is more likely to be a configuration than a batch.
        return tree if items is value or any(kept_in(tree)) else ABSENT

    def _tensor(self, value: Tensor, copy: bool) -> Tree:
        if value.grad_fn is not None:
            self.saw_graph = True
            return ABSENT
        if inspection.is_wrapper(value) or dense(value) is None:
            return ABSENT
        if (known := self._uncopied.get(id(value))) is not None and not known[1].is_lost:
            return known[1]
        small = value.nbytes <= _SMALL_BYTES and not isinstance(value, nn.Parameter)
        kept = self._add(Kept(value, copy and (small or self._copy_all)))
        if not (small or self._copy_all):
            self._uncopied[id(value)] = value, kept
        return kept

    def _add(self, kept: Kept) -> Kept:
        self.kept.append(kept)
        self.bytes += kept.tensor.nbytes * (kept.weight is None)
        return kept

    def leave_device(self) -> None:
        """Move to the host what only we may still hold: with accumulation, the earlier batches."""
        for kept in self.kept[self._moved :]:
            if kept.weight is None and kept.tensor.nbytes > _SMALL_BYTES // 4:
                kept.leave_device()
        self._uncopied, self._moved = {}, len(self.kept)


def kept_in(tree: Tree) -> Iterator[Kept]:
    if isinstance(tree, Kept):
        yield tree
    elif isinstance(tree, list | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from kept_in(item)


class Table:
    """The tensors of a snapshot that is being written."""

    def __init__(self) -> None:
        self.tensors: dict[str, Stored] = {}
        self._known: dict[int, tuple[object, Reference]] = {}

    def add(self, name: str, tensor: Tensor, owner: object) -> Reference:
        """`owner` is what the values are of. One that comes again keeps its first name."""
        if id(owner) not in self._known:
            tensor = tensor.detach()
            real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor

            def parts() -> Iterator[bytes]:
                for part in packed(real).view(torch.uint8).split(_PART_BYTES):
                    # From a copy, since NumPy would make the storage impossible to resize.
                    yield part.to("cpu", copy=True).numpy().tobytes()

            while name in self.tensors:
                name += "'"
            self.tensors[name] = Stored(str(real.dtype).removeprefix("torch."), list(real.shape), parts)
            self._known[id(owner)] = owner, Reference(name, complex=tensor.is_complex())
        return self._known[id(owner)][1]

    def tree(self, name: str, tree: Tree) -> Tree:
        if isinstance(tree, Kept):
            owner = tree if tree.weight is None else tree.weight
            if tree.is_lost and id(owner) not in self._known:
                return ABSENT
            added = self.add(name, tree.read(), owner)
            return msgspec.to_builtins(Reference(added.tensor, tree.strides, tree.offset, added.complex, tree.numpy))
        if isinstance(tree, list):
            return [self.tree(f"{name}/{at}", item) for at, item in enumerate(tree)]
        if isinstance(tree, dict) and tree is not ABSENT:
            return {key: self.tree(f"{name}/{key[1:]}", item) for key, item in tree.items()}
        return tree

    def name_of(self, owner: object) -> str | None:
        return self._known[id(owner)][1].tensor if id(owner) in self._known else None

    def hold(self) -> None:
        """Read every tensor now, for a snapshot that is written after they have changed."""
        for name, each in self.tensors.items():
            self.tensors[name] = each._replace(parts=list(each.parts()).copy)
