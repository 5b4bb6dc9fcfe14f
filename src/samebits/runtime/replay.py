"""Repeats a call's allocations and launches without the Python that chose them.

For a short op, validating and reshaping on the host takes longer than the GPU's work. The second time that a function
meets one signature (shapes, strides, dtypes, alignment and other arguments) it is watched. If all it did was take
views, allocate, call a few plain ops and launch our kernels, later calls do just those steps, for the same bits.
"""

from collections.abc import Callable, Iterable, Sequence
from threading import local
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.runtime.dispatch import DispatchMode, allocator, current_device, current_stream, shares_storage
from samebits.runtime.inspection import is_dense, stored_arrays

# Takes a stream and the addresses of a kernel's tensors.
Launch = Callable[[int, list[int | None]], None]
_Step = Callable[[list[Tensor], int], None]
# A result and the mechanism that made it. Only a call whose result is a tensor or a tuple of them can be replayed.
Served = tuple[Any, str] | None

_MOST_SIGNATURES = 512  # for each function
_MOST_HELD = 512 << 20  # bytes: a replay keeps all that it allocates to the end, and a call this large doesn't need one
_ALLOCATES = {"new_empty", "empty_like"}
_FILLS = {"new_full", "new_zeros"}
# Calling these by method is quicker.
_METHODS = {*_FILLS, "clone", "sort"}
# Their results' shapes don't depend on values.
_PLAIN = {*_METHODS, "contiguous", "reshape", "flatten", "to", "_to_copy", "copy_", "zero_"}
# So too with `out`, which keeps autocast away.
_PLAIN_WITH_OUT = {"sum", "mm", "bmm"}
_ASKS = {"dense_dim", "is_coalesced"}


class _Watching(local):
    watcher: "_Watcher | None" = None


watching = _Watching()


def note_launch(tensors: Iterable[Tensor | None], launch: Launch | None) -> None:
    """Kernels report each launch, with None if it cannot be repeated from addresses alone."""
    if watching.watcher is not None:
        watching.watcher.launched(tensors, launch)


class _Place:
    """Finds a tensor, or a view of it, in a replay's list."""

    def __init__(self, at: int, tensor: Tensor, whole: Tensor) -> None:
        self.at, self.dtype = at, None if tensor.dtype == whole.dtype else tensor.dtype
        self.view = None if _same_view(tensor, whole) else (tensor.shape, tensor.stride())
        self.offset = tensor.storage_offset() - whole.storage_offset()

    def __call__(self, tensors: list[Tensor]) -> Tensor:
        whole = tensors[self.at]
        if self.view is None:
            return whole
        found = whole.as_strided(*self.view, whole.storage_offset() + self.offset)
        return found if self.dtype is None else found.view(self.dtype)


class _Recipe(NamedTuple):
    """Steps on a list of tensors, which starts as the call's arguments and grows with what the steps make."""

    steps: list[_Step]
    result: _Place | list[_Place | None]
    label: str


def _allocating(like: Tensor) -> _Step:
    allocate = allocator(like)
    return lambda tensors, stream: tensors.append(allocate())


def _calling(func: Any, args: list[Any], options: dict[str, Any], makes: bool) -> _Step:
    def step(tensors: list[Tensor], stream: int) -> None:
        made = func(
            *[x(tensors) if type(x) is _Place else x for x in args],
            **{key: x(tensors) if type(x) is _Place else x for key, x in options.items()},
        )
        if makes:
            tensors += _several(made)

    return step


def _several(result: Any) -> Sequence[Any]:
    return result if isinstance(result, list | tuple) else (result,)


def _launching(launch: Launch, places: list[tuple[int, int] | None]) -> _Step:
    def step(tensors: list[Tensor], stream: int) -> None:
        launch(stream, [place and tensors[place[0]].data_ptr() + place[1] for place in places])

    return step


class _Watcher(DispatchMode):
    """Sees every ATen op, so that nothing a call does on the device can be left out unnoticed."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self.tensors = list(tensors)
        self.steps: list[_Step] = []
        self.allocated: dict[int, int] = {}  # the step that made a tensor, while only kernels have used it
        self.held = 0
        self.saw_ops = False  # a caller may have switched dispatch modes off
        self.complete = not any(shares_storage(a, b) for at, a in enumerate(tensors) for b in tensors[:at])

    def find(self, tensor: Tensor) -> int | None:
        strided = tensor.layout == torch.strided
        return next((at for at, known in enumerate(self.tensors) if strided and shares_storage(tensor, known)), None)

    def place(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        at = self.find(value)
        if at is None or value.element_size() != self.tensors[at].element_size() or value.is_conj() or value.is_neg():
            self.complete = False
            return None
        self.allocated.pop(at, None)
        return _Place(at, value, self.tensors[at])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.saw_ops, name = True, func.overloadpacket.__name__
        if not self.complete or name in _ASKS:
            return result
        # Some views, like reshape, may have copied.
        new = [x for x in _several(result) if isinstance(x, Tensor) and self.find(x) is None]
        if name in _ALLOCATES:
            self.allocated[len(self.tensors)] = len(self.steps)
            self.steps.append(_allocating(result))
        elif new or not (func.is_view or name == "_unsafe_view"):
            self.complete &= name in _PLAIN or (name in _PLAIN_WITH_OUT and "out" in (kwargs or {}))
            if name in _FILLS:
                # Of their first argument these read only the dtype and the device.
                args, kwargs = (self.tensors[0], *args[1:]), {"dtype": result.dtype}
            options = {key: self.place(value) for key, value in (kwargs or {}).items()}
            func = getattr(Tensor, name) if name in _METHODS and new else func
            self.steps.append(_calling(func, [*map(self.place, args)], options, bool(new)))
        self.tensors += new
        self.complete &= all(x.layout == torch.strided and x.device == self.tensors[0].device for x in new)
        self.held += sum(x.nbytes for x in new) if self.complete else 0
        if self.held > _MOST_HELD:
            self.complete, self.tensors = False, []
        return result

    def launched(self, tensors: Iterable[Tensor | None], launch: Launch | None) -> None:
        found = [(x, None if x is None else self.find(x)) for x in tensors]
        if launch is None or any(x is not None and at is None for x, at in found):
            self.complete = False
            return
        places = [
            None if x is None or at is None else (at, x.data_ptr() - self.tensors[at].data_ptr()) for x, at in found
        ]
        self.steps.append(_launching(launch, places))

    def deliver(self, result: Any) -> Any:
        if result is None:
            return None
        at = self.find(result) if isinstance(result, Tensor) else None
        if at is None:
            self.complete = False
            return None
        whole = self.tensors[at]
        if (
            at in self.allocated
            and (result.data_ptr(), result.nbytes) == (whole.data_ptr(), whole.nbytes)
            and is_dense(result)
        ):
            # It can be made in its final shape.
            self.steps[self.allocated[at]], self.tensors[at] = _allocating(result), result
        return self.place(result)

    def recipe(self, served: Served) -> _Recipe | None:
        if served is None or not (self.complete and self.saw_ops):
            return None
        result = [*map(self.deliver, served[0])] if type(served[0]) is tuple else self.deliver(served[0])
        return _Recipe(self.steps, result, served[1]) if self.complete and result else None


def _same_view(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.dtype, a.shape, a.stride()) == (b.data_ptr(), b.dtype, b.shape, b.stride())


def _describe(values: Iterable[Any], signature: list[Any], tensors: list[Tensor]) -> None:
    for value in values:
        if not isinstance(value, Tensor):
            if type(value) is list:
                signature.append(len(value))
                _describe(value, signature, tensors)
            else:
                signature.append(repr(value))  # tells 1 from 1.0 and True, and 0.0 from -0.0
        elif value.layout is torch.strided:
            tensors.append(value)
            signature += (value.shape, value.stride(), value.dtype, value.get_device(), value.data_ptr() % 16)
        else:
            signature += (value.layout, value.shape, value.is_sparse and value.is_coalesced())
            _describe(stored_arrays(value), signature, tensors)


def replayed(fn: Callable[..., Served], patience: int = 1) -> Callable[..., Served]:
    """`fn`, quicker on signatures that it has met. It may write to its first tensor, and to `out` if that is its last.

    Watching a call takes as long as several, so where signatures often recur by chance, give more `patience`.
    """
    # A number: how often it was met. None: cannot be replayed.
    recipes: dict[tuple[Any, ...], _Recipe | int | None] = {}

    def call(*args: Any, **options: Any) -> Served:
        parts: list[Any] = [*options]
        tensors: list[Tensor] = []
        _describe((*args, *options.values()) if options else args, parts, tensors)
        first, signature = tensors[0], tuple(parts)
        device = first.get_device()
        if device != current_device():
            return fn(*args, **options)
        for other in tensors[1:]:
            if shares_storage(first, other):
                return fn(*args, **options)
        if "out" in options and any(shares_storage(tensors[-1], other) for other in tensors[:-1]):
            return fn(*args, **options)

        recipe = recipes.get(signature, 0)
        if type(recipe) is _Recipe:
            stream = current_stream(device)
            for step in recipe.steps:
                step(tensors, stream)
            result = recipe.result
            return result(tensors) if isinstance(result, _Place) else tuple(
                x and x(tensors) for x in result
            ), recipe.label
        if recipe == patience and watching.watcher is None:
            watcher = watching.watcher = _Watcher(tensors)
            try:
                with watcher:
                    served = fn(*args, **options)
            finally:
                watching.watcher = None
            recipes[signature] = watcher.recipe(served)
            return served
        if isinstance(recipe, int) and recipe < patience:
            if len(recipes) >= _MOST_SIGNATURES:
                recipes.clear()
            recipes[signature] = recipe + 1
        return fn(*args, **options)

    return call
