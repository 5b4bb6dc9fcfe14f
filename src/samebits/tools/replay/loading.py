"""Turns a snapshot's trees back into values, and puts them in the place of the script's."""

import copy
from collections.abc import Callable, Iterator, MutableMapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from samebits.formats import snapshot as stored
from samebits.formats.snapshot import ABSENT, Reference, Tree
from samebits.tools.record.snapshots.trees import dense, key_of, members_of
from samebits.values.bits import equal_bytes


def _key(text: str) -> str | int:
    return text[1:] if text[0] == "." else int(text[1:])


def _reference(tree: Tree) -> Reference | None:
    return msgspec.convert(tree, Reference) if isinstance(tree, dict) and "tensor" in tree else None


class Tensors:
    """A snapshot's file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file = safe_open(path, framework="pt")
        except SafetensorError as error:
            raise stored.unusable(path, f"safetensors refuses it ({error}).") from None

    def values(self, reference: Reference) -> Tensor:
        tensor: Tensor = self._file.get_tensor(reference.tensor).clone()
        return torch.view_as_complex(tensor) if reference.complex else tensor

    def laid_out(self, reference: Reference, device: torch.device | str) -> Tensor:
        """With the strides and the alignment that it had."""
        values = self.values(reference)
        if not values.numel() or (reference.strides is None and not reference.offset):
            return values.to(device)
        strides = reference.strides or values.stride()
        span = 1 + sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True))
        try:
            memory = torch.empty(span + reference.offset, dtype=values.dtype, device=device)
        except RuntimeError:
            # It was a slice of something that there is no room for.
            return values.to(device)
        tensor = memory.as_strided(values.shape, strides, reference.offset)
        once = tuple(slice(None) if stride else slice(1) for stride in strides)
        tensor[once].copy_(values[once])
        return tensor

    def built(self, tree: Tree, device: torch.device | str = "cpu") -> Any:
        """Where the script has no value to go by. What was not kept is left out of a mapping, and else is None."""
        if (reference := _reference(tree)) is not None:
            return self.values(reference).numpy() if reference.numpy else self.laid_out(reference, device)
        if isinstance(tree, list):
            return [self.built(item, device) for item in tree]
        if isinstance(tree, dict):
            items = {_key(key): item for key, item in tree.items() if tree != ABSENT and item != ABSENT}
            return None if tree == ABSENT else {key: self.built(item, device) for key, item in items.items()}
        return tree


class Putting:
    """For one attempt. A tensor of the script's keeps its identity where it can, so that all its holders see it."""

    def __init__(self, tensors: Tensors, seen: Callable[[Tensor], object]) -> None:
        """`seen` is shown each tensor of a tree once it is in place."""
        self.tensors, self._seen = tensors, seen
        self.device = torch.device("cpu")
        # The script's weights, by their names in the snapshot.
        self.weights: dict[str, Tensor] = {}
        self._placed: dict[int, tuple[Tensor, str]] = {}

    def fits(self, live: Tensor, reference: Reference) -> bool:
        plain, values = dense(live), self.tensors.values(reference)
        return plain is not None and (plain.shape, plain.dtype) == (values.shape, values.dtype)

    def state(self, live: Tensor, reference: Reference) -> None:
        """A weight or a buffer, once in each attempt. Its memory stays, since DDP and compiled code may hold that."""
        self.weights.setdefault(reference.tensor, live)
        if id(live) in self._placed:
            return
        self._placed[id(live)] = live, reference.tensor
        values = self.tensors.values(reference)
        if torch.nn.parameter.is_lazy(live):
            live.materialize(values.shape)  # type: ignore[attr-defined]
        plain = dense(live)
        if plain is not None and (plain.shape, plain.dtype) == (values.shape, values.dtype):
            # An expanded buffer can't be written to, and mostly needn't be.
            if not equal_bytes(plain, values):
                plain.data.copy_(values)
        else:
            live.data = values.to(live.device)

    def tree(self, live: Any, tree: Tree, plain: bool) -> Any:
        """The value to use. Without `plain`, only the tensors that `live` has are replaced."""
        if (reference := _reference(tree)) is not None:
            return self._tensor(live, reference, plain)
        if isinstance(tree, list):
            if isinstance(live, list | tuple) and (len(live) == len(tree) or plain):
                return self._sequence(live, tree, plain)
            return tuple(self.tree(None, item, plain) for item in tree) if live is None and plain else live
        if isinstance(tree, dict):
            return live if tree == ABSENT else self._mapping(live, tree, plain)
        return tree if plain else live

    def _sequence(self, live: Any, tree: list[Tree], plain: bool) -> Any:
        more = [copy.deepcopy(live[-1]) if live else None for _ in tree[len(live) :]]
        items = [self.tree(item, saved, plain) for item, saved in zip([*live, *more], tree, strict=False)]
        if len(items) == len(live) and all(new is old for new, old in zip(items, live, strict=True)):
            return live
        if isinstance(live, list):
            live[:] = items
            return live
        return type(live)(*items) if hasattr(live, "_fields") else type(live)(items)

    def _mapping(self, live: Any, tree: dict[str, Tree], plain: bool) -> Any:
        live = {} if live is None and plain else live
        if isinstance(members := members_of(live), MutableMapping):
            for text, saved in tree.items():
                old = members.get(key := _key(text))
                if saved != ABSENT and (key in members or plain):
                    new = self.tree(old, saved, plain)
                    if new is not old or key not in members:
                        members[key] = new
        return live

    def _tensor(self, live: Any, reference: Reference, plain: bool) -> Any:
        if reference.numpy:
            return self.tensors.values(reference).numpy() if plain or isinstance(live, np.ndarray) else live
        if not isinstance(live, Tensor):
            live = self.tensors.laid_out(reference, self.device) if plain else live
        elif live.grad_fn is not None or dense(live) is not live:
            return live
        elif live.requires_grad:
            self.state(live, reference)
        else:
            live = self._data(live, reference)
        if isinstance(live, Tensor):
            self._seen(live)
        return live

    def _data(self, live: Tensor, reference: Reference) -> Tensor:
        saved = self.tensors.laid_out(reference, live.device)
        taken = id(live) in self._placed
        self._placed[id(live)] = live, reference.tensor
        if equal_bytes(live, saved) and live.stride() == saved.stride():
            return live
        if taken or live.is_inference():
            return saved
        # It may be a view of the data set, which stays as it is.
        live.data = saved
        return live


def numbers_in(live: Any, tree: Tree) -> Iterator[tuple[object, object]]:
    """The pairs of a recorded number and the script's, where they differ."""
    if isinstance(tree, list) and isinstance(live, list | tuple):
        for item, saved in zip(live, tree, strict=False):
            yield from numbers_in(item, saved)
    elif isinstance(tree, dict) and isinstance(live, dict):
        for key, item in live.items():
            yield from numbers_in(item, tree.get(key_of(key) or "", ABSENT))
    elif isinstance(tree, int | float) and isinstance(live, int | float | np.number):
        now = live.item() if isinstance(live, np.number) else live
        if repr(tree) != repr(now):
            yield tree, now
