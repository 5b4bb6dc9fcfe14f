"""Repeats a call's allocations and launches without the Python that chose them.

For a short op, validating and reshaping on the host takes longer than the GPU's work. The second time that a function
meets one signature (shapes, strides, dtypes, alignment and other arguments) it is watched. If all it did was take
views, allocate, convert, sort and launch our kernels, later calls do just those steps, and so give the same bits.
"""

from collections.abc import Callable, Iterable
from threading import local
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.runtime.dispatch import DispatchMode, current_device, current_stream, shares_storage
from samebits.runtime.inspection import stored_arrays

# Takes a stream and the addresses of a kernel's tensors.
Launch = Callable[[int, list[int | None]], None]
_Step = Callable[[list[Tensor], int], None]
# A result and the mechanism that made it. Only a call whose result is one tensor can be replayed.
Served = tuple[Any, str] | None

_MOST_SIGNATURES = 512  # for each function
_ALLOCATES = {"new_empty", "new_full"}
_READS = {"clone", "sort"}
_CONVERTS = {"to", "_to_copy"}
_IMPLIED = {"device", "layout", "pin_memory"}
_ASKS = {"dense_dim", "is_coalesced"}


class _Watching(local):
    watcher: "_Watcher | None" = None


_watching = _Watching()


def note_launch(tensors: Iterable[Tensor | None], launch: Launch | None) -> None:
    """Kernels report each launch, with None if it cannot be repeated from addresses alone."""
    if _watching.watcher is not None:
        _watching.watcher.launched(tensors, launch)


class _Recipe(NamedTuple):
    """Steps on a list of tensors, which starts as the call's arguments and grows with what the steps make."""

    steps: list[_Step]
    result: int
    view: tuple[torch.dtype, torch.Size, tuple[int, ...]] | None  # where the result is a view of that tensor
    label: str


def _making(method: str, source: int, args: tuple[Any, ...], options: dict[str, Any]) -> _Step:
    make = getattr(Tensor, method)

    def step(tensors: list[Tensor], stream: int) -> None:
        made = make(tensors[source], *args, **options)
        tensors += made if method == "sort" else (made,)

    return step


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
        self.saw_ops = False  # a caller may have switched dispatch modes off
        self.complete = not any(shares_storage(a, b) for at, a in enumerate(tensors) for b in tensors[:at])

    def find(self, tensor: Tensor) -> int:
        for at, known in enumerate(self.tensors):
            if tensor.layout == torch.strided and shares_storage(tensor, known):
                return at
        self.complete = False
        return 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.saw_ops, name = True, func.overloadpacket.__name__
        if name in _ALLOCATES or name in _READS:
            source = self.find(args[0])
            options = {key: value for key, value in (kwargs or {}).items() if key not in _IMPLIED}
            if name in _ALLOCATES:
                options["dtype"] = result.dtype
                self.complete &= result.device == args[0].device
            else:
                self.complete &= _same_view(args[0], self.tensors[source])
            self.steps.append(_making(name, source, args[1:], options))
            self.tensors += result if name == "sort" else (result,)
        elif name in _CONVERTS and result.dtype != args[0].dtype:
            source = self.find(args[0])
            self.complete &= _same_view(args[0], self.tensors[source]) and result.device == args[0].device
            self.complete &= args[0].is_contiguous() and result.stride() == args[0].stride()
            self.steps.append(_making("to", source, (result.dtype,), {}))
            self.tensors.append(result)
        elif func.is_view:
            # Some, like reshape, may have copied.
            for view in result if isinstance(result, list | tuple) else (result,):
                self.find(view)
        elif name not in _ASKS:
            self.complete = False
        return result

    def launched(self, tensors: Iterable[Tensor | None], launch: Launch | None) -> None:
        if launch is None:
            self.complete = False
            return
        places = [
            None if x is None else (at := self.find(x), x.data_ptr() - self.tensors[at].data_ptr()) for x in tensors
        ]
        self.steps.append(_launching(launch, places))

    def recipe(self, served: Served) -> _Recipe | None:
        if served is None:
            return None
        result, at = served[0], self.find(served[0])
        whole = self.tensors[at]
        alike = (result.data_ptr(), result.element_size()) == (whole.data_ptr(), whole.element_size())
        if not (self.complete and self.saw_ops and alike):
            return None
        view = None if _same_view(result, whole) else (result.dtype, result.shape, result.stride())
        return _Recipe(self.steps, at, view, served[1])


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


def replayed(fn: Callable[..., Served]) -> Callable[..., Served]:
    """`fn`, quicker on signatures that it has met. Of the tensors that it is given it may write to the first only."""
    # False: met once. None: cannot be replayed.
    recipes: dict[tuple[Any, ...], _Recipe | bool | None] = {}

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

        recipe = recipes.get(signature, True)
        if type(recipe) is _Recipe:
            stream = current_stream(device)
            for step in recipe.steps:
                step(tensors, stream)
            result = tensors[recipe.result]
            if recipe.view is not None:
                dtype, shape, strides = recipe.view
                result = (result if dtype is result.dtype else result.view(dtype)).as_strided(shape, strides)
            return result, recipe.label
        if recipe is False and _watching.watcher is None:
            watcher = _watching.watcher = _Watcher(tensors)
            try:
                with watcher:
                    served = fn(*args, **options)
            finally:
                _watching.watcher = None
            recipes[signature] = watcher.recipe(served)
            return served
        if recipe:
            if len(recipes) >= _MOST_SIGNATURES:
                recipes.clear()
            recipes[signature] = False
        return fn(*args, **options)

    return call
