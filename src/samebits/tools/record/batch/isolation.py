"""Undoes what a call changes in a model, so that each call meets the same one and the user's stays as it was."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samebits.errors import SamebitsError
from samebits.mode.rng.checkpoint import rng_state, set_rng_state
from samebits.runtime import graphs, inspection, watching
from samebits.runtime.dispatch import untraced
from samebits.tools.record import schemas
from samebits.tools.record.batch import module_calls
from samebits.tools.record.event_log import flatten

_Undo = Callable[[], object]


class Communicates(SamebitsError):
    """A call would exchange data with other ranks, which are not making it."""


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    plain = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta or inspection.is_wrapper(tensor))
    return tensor.untyped_storage() if plain and not watching.is_transformed(tensor) else None


def written_by(schema: schemas.Schema, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    given = dict(enumerate(args)) | {schema.positions.get(name): value for name, value in kwargs.items()}
    return flatten([given.get(at) for at in schema.written], [])


class Isolation:
    """The first call is watched, to learn what it writes to. Later ones are not: watching can change an op's path."""

    def __init__(self, collectives: bool) -> None:
        """Without `collectives`, a first call that comes to one raises."""
        self._collectives, self._rng = collectives, rng_state()
        # By the id of what each restores, which it keeps alive.
        self._undo: dict[int, _Undo] = {}
        self._rehearsed = False

    @contextmanager
    def __call__(self) -> Iterator[None]:
        guard = nullcontext() if self._rehearsed else _Guard(self)
        try:
            with module_calls.listening(self._meet), watching.always_compiling(), guard:
                yield
            self._rehearsed = True
        finally:
            for undo in self._undo.values():
                undo()
            set_rng_state(self._rng)
            # Autocast would reuse a weight's cast from this call, with its graph or its lack of one.
            torch.clear_autocast_cache()

    def _meet(self, module: nn.Module, _: Any) -> None:
        # Or the guard would take the copies for the call's own writes.
        with graphs.modes_off():
            self.save_module(module)

    def save_module(self, module: nn.Module) -> None:
        for each in module.modules() if id(module) not in self._undo else ():
            own = [*each.parameters(recurse=False), *each.buffers(recurse=False)]
            # A lazy module is completed by its first call, as by any other.
            if id(each) in self._undo or any(map(nn.parameter.is_lazy, own)):
                continue
            held = [vars(each), *(x for x in vars(each).values() if isinstance(x, dict | list | set))]
            self._undo[id(each)] = partial(_refill, each, [(x, x.copy()) for x in held])
            for tensor in own:
                if storage_of(tensor) is not None and id(tensor) not in self._undo:
                    grad = tensor.grad if tensor.is_leaf else None
                    self._undo[id(tensor)] = partial(_rebind, tensor, tensor.data, grad)
            # Compiled code writes to these with no op that could be watched.
            for buffer in each.buffers(recurse=False) if each.training else ():
                self.save_bytes(storage_of(buffer))

    def save_bytes(self, storage: torch.UntypedStorage | None) -> None:
        """Through the storage, so that autograd doesn't count the restoring as a change."""
        if storage is not None and id(storage) not in self._undo:
            self._undo[id(storage)] = partial(_rewrite, storage, storage.clone())

    def save_generator(self, generator: torch.Generator) -> None:
        self._undo.setdefault(id(generator), partial(generator.set_state, generator.get_state()))

    def allow(self, schema: schemas.Schema) -> None:
        if schema.role == schemas.COLLECTIVE and not self._collectives:
            raise Communicates(f"it calls {schema.name}")


class _Guard(watching.Watcher):
    def __init__(self, isolation: Isolation) -> None:
        super().__init__()
        self._isolation = isolation
        # The addresses of the storages that the call itself made.
        self._made: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = schemas.schema_of(op), kwargs or {}
        self._isolation.allow(schema)
        for storage in map(storage_of, written_by(schema, args, kwargs)):
            if storage is not None and storage.data_ptr() not in self._made:
                self._isolation.save_bytes(storage)
        for value in (*args, *kwargs.values()) if schema.random else ():
            if isinstance(value, torch.Generator):
                self._isolation.save_generator(value)
        result = op(*args, **kwargs)
        if schema.role in (schemas.PLAIN, schemas.ALLOCATES) and not schema.written:
            self._made |= addresses([result]) - addresses(args)
        return result


untraced(_Guard.__torch_dispatch__)


def addresses(values: Any) -> set[int]:
    return {storage.data_ptr() for storage in map(storage_of, flatten(values, [])) if storage is not None}


def _refill(_owner: nn.Module, containers: list[tuple[Any, Any]]) -> None:
    for container, before in containers:
        if isinstance(container, list):
            container[:] = before
        elif isinstance(container, set):
            container.intersection_update(before)
            container.update(before)
        elif list(container) != list(before) or any(container[key] is not before[key] for key in before):
            container.clear()
            container.update(before)


def _rebind(tensor: Tensor, data: Tensor, grad: Tensor | None) -> None:
    if tensor.untyped_storage() is not data.untyped_storage() or tensor.shape != data.shape:
        tensor.data = data
    if tensor.is_leaf and tensor.grad is not grad:
        tensor.grad = grad


def _rewrite(storage: torch.UntypedStorage, saved: torch.UntypedStorage) -> None:
    # It may have grown since.
    storage[: saved.nbytes()].copy_(saved)
