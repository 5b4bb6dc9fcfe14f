"""Tensors with symbolic sizes and no memory. What is not written here ends a dry run."""

from collections.abc import Callable, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from samebits.runtime.plans import strides as rules
from samebits.runtime.plans.sizes import Size, Unplannable

if TYPE_CHECKING:
    # The overrides' signatures are narrower than Tensor's.
    _Base: Any
else:
    _Base = Tensor
_LAST = (torch.channels_last, torch.channels_last_3d)


class Shape(tuple[int, ...]):
    def __getitem__(self, at: Any) -> Any:
        found = super().__getitem__(at)
        return Shape(found) if isinstance(at, slice) else found

    def numel(self) -> int:
        return prod(self)


class Memory(NamedTuple):
    """An argument's memory or an allocation, and where in the plan's list of tensors it is."""

    slot: int
    address: int
    storage: int
    device: torch.device
    steps: Any  # the recording


def _require(condition: object, what: str) -> None:
    if not condition:
        raise Unplannable(what)


def _listed(sizes: tuple[Any, ...]) -> list[int]:
    return list(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], list | tuple) else sizes)


def _dtype_says(name: str) -> Callable[[Any], bool]:
    return lambda self: bool(getattr(self.dtype, name))


class Described(_Base):  # type: ignore[misc]
    """What dense and sparse tensors have in common."""

    # They hide Tensor's properties.
    shape: Any = None
    dtype: Any = None
    device: Any = None
    layout: Any = torch.strided
    requires_grad = is_nested = is_quantized = is_mkldnn = is_meta = is_sparse = False

    def __new__(cls, **fields: Any) -> Any:
        made: Any = Tensor._make_subclass(cls, _NOTHING)
        vars(made).update(fields)
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:
        raise Unplannable(str(func))

    is_cuda = property(lambda self: self.device.type == "cuda")
    is_cpu = property(lambda self: self.device.type == "cpu")
    ndim = property(lambda self: len(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.numel() * self.dtype.itemsize)
    is_floating_point, is_complex = _dtype_says("is_floating_point"), _dtype_says("is_complex")

    def get_device(self) -> int:
        return self.device.index if self.is_cuda else -1  # type: ignore[no-any-return]

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return int(self.shape[0])

    def is_conj(self) -> bool:
        return False

    def detach(self) -> Any:
        return self

    is_neg, resolve_conj, resolve_neg = is_conj, detach, detach


class Sparse(Described):
    arrays: tuple["Dense", ...]
    coalesced: bool

    def crow_indices(self) -> Any:
        return self.arrays[0]

    def col_indices(self) -> Any:
        return self.arrays[1]

    def values(self) -> Any:
        return self.arrays[-1]

    def dense_dim(self) -> int:
        blocks = 2 * (self.layout in (torch.sparse_bsr, torch.sparse_bsc))
        return self.arrays[-1].dim() - blocks - (1 if self.is_sparse else self.arrays[0].dim())

    def is_coalesced(self) -> bool:
        return self.coalesced

    ccol_indices, row_indices, _indices, _values = crow_indices, col_indices, crow_indices, values


class Dense(Described):
    memory: Memory
    strides: tuple[int, ...]
    offset: int  # in bytes, from the memory's address
    whole = False  # the very tensor in the plan's list

    def _viewed(self, shape: Sequence[int], strides: Sequence[int], moved: int = 0, dtype: Any = None) -> "Dense":
        view: Dense = Dense(
            shape=Shape(shape), strides=tuple(strides), offset=self.offset + moved * self.dtype.itemsize,
            dtype=dtype or self.dtype, device=self.device, memory=self.memory, requires_grad=self.requires_grad,
        )  # fmt: skip
        return view

    def _dim(self, dim: int, more: int = 0) -> int:
        return range(len(self.shape) + more)[dim]

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def data_ptr(self) -> int:
        return self.memory.address + self.offset

    def is_contiguous(self, memory_format: Any = torch.contiguous_format) -> bool:
        if memory_format in _LAST:
            _require(self.numel(), "no elements")
            return self.dim() == 4 + _LAST.index(memory_format) and self.movedim(1, -1).is_contiguous()
        return rules.is_packed(self.shape, self.strides)

    def _reshaped(self, sizes: tuple[Any, ...]) -> tuple[list[int], tuple[int, ...] | None]:
        shape, count = _listed(sizes), self.numel()
        _require(count, "no elements")
        size: Any
        for at, size in enumerate(shape):
            if type(size) is not Size and size == -1:
                shape[at] = count // -prod(shape)
            _require(shape[at] > 0, "a shape that doesn't fit")
        _require(prod(shape) == count, "a shape that doesn't fit")
        return shape, rules.of_view(self.shape, self.strides, shape)

    def view(self, *sizes: Any) -> "Dense":
        if isinstance(sizes[0], torch.dtype):
            _require(sizes[0].itemsize == self.dtype.itemsize, "a view of another width")
            return self._viewed(self.shape, self.strides, dtype=sizes[0])
        shape, strides = self._reshaped(sizes)
        _require(strides is not None, "a view that takes a copy")
        return self._viewed(shape, strides or ())

    def reshape(self, *sizes: Any) -> "Dense":
        shape, strides = self._reshaped(sizes)
        if strides is None:
            return self.clone(memory_format=torch.contiguous_format).view(shape)
        return self._viewed(shape, strides)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "Dense":
        if not self.shape:
            return self.reshape(1)
        first, end = self._dim(start_dim), self._dim(end_dim) + 1
        merged = (*self.shape[:first], prod(self.shape[first:end]), *self.shape[end:])
        return self if end == first + 1 else self.reshape(merged)

    def unflatten(self, dim: int, sizes: Sequence[int]) -> "Dense":
        return self.view(*self.shape[: self._dim(dim)], *sizes, *self.shape[self._dim(dim) + 1 :])

    def as_strided(self, size: Sequence[int], stride: Sequence[int]) -> "Dense":
        return self._viewed(size, stride)

    def expand(self, *sizes: Any) -> "Dense":
        found = rules.of_expansion(self.shape, self.strides, _listed(sizes))
        _require(found, "a shape that doesn't fit")
        return self._viewed(*found or ((), ()))

    def permute(self, *dims: Any) -> "Dense":
        order = [*map(self._dim, _listed(dims))]
        return self._viewed([self.shape[dim] for dim in order], [self.strides[dim] for dim in order])

    def transpose(self, first: int, second: int) -> "Dense":
        order = [*range(self.dim())]
        order[first], order[second] = order[second], order[first]
        return self.permute(order)

    def movedim(self, source: int, destination: int) -> "Dense":
        order = [*range(self.dim())]
        order.insert(self._dim(destination), order.pop(source))
        return self.permute(order)

    def t(self) -> "Dense":
        return self.permute([*range(self.dim())][::-1])

    T = property(t)
    mT = property(lambda self: self.transpose(-2, -1))

    def unsqueeze(self, dim: int) -> "Dense":
        at, shape, strides = self._dim(dim, 1), self.shape, self.strides
        step = shape[at] * strides[at] if at < len(shape) else 1
        return self._viewed((*shape[:at], 1, *shape[at:]), (*strides[:at], step, *strides[at:]))

    def squeeze(self, dim: int) -> "Dense":
        return self.select(dim, 0) if self.shape[dim] == 1 else self._viewed(self.shape, self.strides)

    def narrow(self, dim: int, start: int, length: int) -> "Dense":
        shape = list(self.shape)
        _require(start >= 0 and length >= 0 and start + length <= shape[dim], "a part that doesn't fit")
        shape[dim] = length
        return self._viewed(shape, self.strides, start * self.strides[dim])

    def split(self, length: int) -> list["Dense"]:
        parts = range(-(-self.shape[0] // length))
        return [self[at * length : (at + 1) * length] for at in parts]

    def select(self, dim: int, index: int) -> "Dense":
        at, shape, strides = self._dim(dim), self.shape, self.strides
        moved = self.narrow(at, index + shape[at] if index < 0 else index, 1)
        return moved._viewed(shape[:at] + shape[at + 1 :], strides[:at] + strides[at + 1 :])

    def __getitem__(self, keys: Any) -> "Dense":
        keys = keys if type(keys) is tuple else (keys,)
        found, dim = self._viewed(self.shape, self.strides), 0
        for at, key in enumerate(keys):
            if key is ...:
                dim = found.dim() - sum(later is not None for later in keys[at + 1 :])
            elif key is None:
                found, dim = found.unsqueeze(dim), dim + 1
            elif isinstance(key, slice):
                _require(key.step is None, "a slice with a step")
                start, end = _clamped(key.start, 0, size := found.shape[dim]), _clamped(key.stop, size, size)
                found, dim = found.narrow(dim, start, max(end - start, 0)), dim + 1
            else:
                _require(isinstance(key, int) and type(key) is not bool, "an index that is no number")
                found = found.select(dim, key)
        return found

    def new_empty_strided(self, size: Sequence[int], stride: Sequence[int], dtype: Any = None) -> "Dense":
        return self.memory.steps.allocate(size, stride, dtype or self.dtype, self.device)  # type: ignore[no-any-return]

    def new_empty(self, *sizes: Any, dtype: Any = None) -> "Dense":
        return self.new_empty_strided(_listed(sizes), rules.packed(_listed(sizes)), dtype)

    def new_zeros(self, *sizes: Any, dtype: Any = None) -> "Dense":
        return self.new_empty(*sizes, dtype=dtype).zero_()

    def new_full(self, size: Sequence[int], fill_value: float, dtype: Any = None) -> "Dense":
        return self.new_empty(size, dtype=dtype).fill_(fill_value)

    def empty_like(self, dtype: Any = None, memory_format: Any = torch.preserve_format) -> "Dense":
        _require(self.numel(), "no elements")
        if memory_format == torch.preserve_format:
            return self.new_empty_strided(self.shape, rules.of_copy(self.shape, self.strides), dtype)
        if memory_format in _LAST:
            return self.new_empty(self.movedim(1, -1).shape, dtype=dtype).movedim(-1, 1)
        return self.new_empty(self.shape, dtype=dtype)

    def clone(self, memory_format: Any = torch.preserve_format) -> "Dense":
        return self.empty_like(None, memory_format).copy_(self)

    def contiguous(self, memory_format: Any = torch.contiguous_format) -> "Dense":
        return self if self.is_contiguous(memory_format) else self.clone(memory_format)

    def to(self, dtype: Any, *, copy: bool = False, memory_format: Any = torch.preserve_format) -> "Dense":
        """Or to the device that it is on."""
        if dtype in (self.dtype, self.device) and not copy:
            _require(memory_format == torch.preserve_format, "a format that PyTorch judges by its own rules")
            return self
        _require(isinstance(dtype, torch.dtype) and not self.is_complex(), "a move, or a cast that warns")
        return self.empty_like(dtype, memory_format).copy_(self)

    def copy_(self, source: Any) -> "Dense":
        self.memory.steps.call("copy_", "", self, source, False)
        return self

    def zero_(self) -> "Dense":
        self.memory.steps.call("zero_", "", self)
        return self

    def fill_(self, value: float) -> "Dense":
        _require(isinstance(value, int | float), "a fill with no real number")
        self.memory.steps.call("fill_", "Scalar", self, value)
        return self


def _clamped(bound: int | None, default: int, size: int) -> int:
    return default if bound is None else max(bound + size, 0) if bound < 0 else min(bound, size)


_CASTS = {"float": torch.float32, "double": torch.float64, "long": torch.int64, "int": torch.int32}
for _name, _dtype in _CASTS.items():
    setattr(Dense, _name, lambda self, dtype=_dtype: self.to(dtype))
with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode(False):
    _NOTHING = torch.empty(0, device="meta")


def shares_storage(a: Tensor, b: Tensor) -> bool:
    if isinstance(a, Dense) and isinstance(b, Dense):
        return a.memory.storage == b.memory.storage
    _require(not (isinstance(a, Described) or isinstance(b, Described)), "a tensor that is no argument")
    return bool(torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]
