"""Sampling in which a row's draws depend on its own key and position, and not on its batch or on any generator."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samebits._patching import Patcher, ignore
from samebits.errors import SettingError, UnsupportedError
from samebits.mode import findings
from samebits.mode.data import seed_or_default
from samebits.mode.rng import streams
from samebits.mode.settings import checked_integer
from samebits.ops._core import backend
from samebits.ops._core.native import native
from samebits.ops.random.choices import keyed_block
from samebits.ops.random.reference import keyed as reference
from samebits.runtime import dispatch, generators, usage
from samebits.runtime.flags import uncompiled

Keys = Sequence[int | str] | Tensor
Positions = int | Sequence[int] | Tensor

_INVALID = "samebits can't draw from a row of weights that has a NaN, an infinity or a negative entry, or only zeros."


@uncompiled
def keyed_sample(weights: Tensor, keys: Keys, positions: Positions, *, seed: int | None = None) -> Tensor:
    """Draw one index for each row of `weights`, which depends only on that row, its key, its position and the seed.

    It is distributed as `torch.multinomial(weights, 1)[:, 0]`, uses no generator, and doesn't wait for the GPU.

    Args:
        weights: Probabilities of shape [rows, categories]. They need not add up to 1.
        keys: An integer or a string for each row, such as a request's id. Rows with one key get the same draws.
        positions: The number of the draw, for all rows or for each, such as the count of tokens generated so far.
        seed: The default is the mode's.
    """
    if not isinstance(weights, Tensor) or weights.dim() != 2 or not weights.is_floating_point():
        found = f"{weights.dtype} of shape {list(weights.shape)}" if isinstance(weights, Tensor) else repr(weights)
        raise TypeError(f"weights must be a floating-point tensor of shape [rows, categories], not {found:.80}.")
    keys = _as_keys(keys)
    if len(keys) != len(weights):
        raise SettingError(f"There are {len(keys)} keys for {len(weights)} rows of weights. Give one for each row.")
    keys = _moved(keys, weights.device)
    positions = _as_positions("positions", positions, keys)
    return _draw(weights, keys, positions, 0, seed_or_default(seed, "keyed_sample()"), 0)


@contextmanager
def keyed_sampling(keys: Keys, *, repeats: int = 1, start: Positions = 0, seed: int | None = None) -> Iterator[None]:
    """Give `torch.multinomial` keyed draws in this block, as for one call of transformers' `generate`.

    The block's n-th call draws what `keyed_sample(weights, keys, start + n)` does. So left padding changes nothing,
    and temperature, top-k and top-p act as they do without it.

    Args:
        keys: An integer or a string for each prompt.
        repeats: Adjacent rows for each key, as `num_return_sequences` makes them. Each gets draws of its own.
        start: The first position, for all keys or for each. To go on with a text, give the count of tokens drawn.
        seed: The default is the mode's.
    """
    repeats, keys = checked_integer("repeats", repeats, 1, 2**31), _as_keys(keys)
    starts = _as_positions("start", start, keys).repeat_interleave(repeats)
    # A key's first row keeps the key itself, so more repeats only add samples.
    shifts = _as_keys([_signed(streams.derive("repeat", n)) if n else 0 for n in range(repeats)])
    keys = (keys[:, None] ^ _moved(shifts, keys.device)).flatten()
    block = _Block(keys, starts, repeats, seed_or_default(seed, "keyed_sampling()"))
    _install()
    outer = keyed_block.get()
    keyed_block.set(block)
    try:
        yield
    finally:
        keyed_block.set(outer)
    if not block.calls:
        findings.warn(
            "samebits.keyed_sampling() did nothing, since this thread never called torch.multinomial in it. Pass "
            "do_sample=True to generate, and open the block in the thread that calls it."
        )


@dataclass
class _Block:
    keys: Tensor
    starts: Tensor
    repeats: int
    seed: int
    calls: int = 0
    generating: bool = False

    def multinomial(self, weights: Tensor, count: int, replacement: bool) -> Tensor:
        rows = weights if weights.dim() == 2 else weights[None]
        if len(rows) != len(self.keys):
            raise SettingError(
                f"torch.multinomial got {len(rows)} rows, and keyed_sampling has {len(self.keys) // self.repeats} keys "
                f"with repeats={self.repeats}. Give a key for each prompt, and `num_return_sequences` as `repeats`."
            )
        if generators.capturing():
            raise UnsupportedError(
                "A CUDA graph would replay one position of keyed_sampling. Capture keyed_sample with a tensor of "
                "positions instead."
            )
        self.keys, self.starts = _moved(self.keys, rows.device), _moved(self.starts, rows.device)
        drawn = [_draw(rows, self.keys, self.starts, self.calls, self.seed, 0)[:, None]]
        free = None if replacement or count == 1 else torch.ones_like(rows)
        for number in range(1, count):
            if free is not None:
                rows = rows * free.scatter_(1, drawn[-1], 0)
                # PyTorch too goes on to the categories of weight zero once no others are left.
                rows = torch.where(rows.amax(1, keepdim=True) > 0, rows, free)
            drawn.append(_draw(rows, self.keys, self.starts, self.calls, self.seed, number)[:, None])
        self.calls += 1
        return (drawn[0] if count == 1 else torch.cat(drawn, 1)).view(*weights.shape[:-1], count)


def _draw(weights: Tensor, keys: Tensor, positions: Tensor, offset: int, seed: int, number: int) -> Tensor:
    """`number` tells apart several draws at one position."""
    if not 0 < weights.size(1) <= reference.MOST_CATEGORIES:
        raise SettingError(f"weights has {weights.size(1)} categories; give from 1 to 2**24.")
    if not len(weights):
        return keys.new_empty(0)
    weights = weights.detach()
    if weights.dtype == torch.float64:
        weights = (weights / weights.abs().amax(1, keepdim=True)).float()
    hashed = _signed(streams.derive("keyed", seed, number))
    chosen, valid = backend.pick(reference.draw, weights)(weights.contiguous(), keys, positions, offset, hashed)
    # As in `torch.multinomial`, a GPU reports the error later, so that the host need not wait.
    torch._assert_async(valid.all(), _INVALID)
    usage.count("keyed_sample", "integer")
    return chosen


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _moved(x: Tensor, device: torch.device) -> Tensor:
    return x.to(device, non_blocking=device.type == "cuda")


def _integers(name: str, x: Tensor) -> Tensor:
    if x.dim() > 1 or x.is_floating_point() or x.is_complex() or x.dtype == torch.bool:
        raise TypeError(f"{name} must hold an integer for each row, and is {x.dtype} of shape {list(x.shape)}.")
    return x.long().contiguous()


def _as_keys(keys: Keys) -> Tensor:
    if isinstance(keys, Tensor) and keys.dim():
        return _integers("keys", keys)
    if isinstance(keys, str | bytes | set | frozenset | Tensor) or not hasattr(keys, "__iter__"):
        raise TypeError(f"keys must be a list or a tensor with a key for each row, not {keys!r:.80}.")
    return torch.tensor([_as_key(key) for key in keys], dtype=torch.int64, device="cpu")


def _as_key(key: Any) -> int:
    if isinstance(key, str):
        return _signed(streams.derive("key", str(key)))
    if isinstance(key, bool) or not hasattr(key, "__index__"):
        raise TypeError(f"A key must be an integer or a string, not {key!r:.80}.")
    number = operator.index(key)
    # Cutting a long one, such as a UUID's, to 64 bits could make two keys one.
    return _signed(number if -(2**63) <= number < 2**63 else streams.derive("key", number))


def _as_positions(name: str, positions: Positions, keys: Tensor) -> Tensor:
    if not isinstance(positions, Tensor):
        if not hasattr(positions, "__len__"):
            return torch.full_like(keys, checked_integer(name, positions, 0, 2**62))
        listed = [checked_integer(name, each, 0, 2**62) for each in positions]  # type: ignore[union-attr]
        positions = torch.tensor(listed, dtype=torch.int64, device="cpu")
    if positions.dim() and len(positions) != len(keys):
        raise SettingError(
            f"{name} has {len(positions)} entries for {len(keys)} keys. Give one number, or one for each."
        )
    return _moved(_integers(name, positions), keys.device).expand_as(keys).contiguous()


@functools.cache
def _install() -> None:
    for device in ("CPU", "CUDA"):
        for schema in ("multinomial", "multinomial.out"):
            dispatch.override(schema, device, _keyed_multinomial)
    patch = Patcher("mode", "hold a keyed_sampling block to one call of generate", ignore)
    patch.wrap("transformers.generation.utils", "GenerationMixin.generate", _generate)


def _keyed_multinomial(below: dispatch.Kernel) -> dispatch.Kernel:
    def kernel(dispatch_keys: Any, weights: Tensor, count: int, replacement: bool = False, **options: Any) -> Any:
        block = keyed_block.get()
        sound = weights.dim() in (1, 2) and weights.is_floating_point() and count > 0
        # PyTorch raises for bad arguments, and a generator of the caller's own is still honoured.
        if block is None or options.get("generator") is not None or not sound:
            return below(dispatch_keys, weights, count, replacement, **options)
        if count > weights.size(-1) and not replacement:
            return below(dispatch_keys, weights, count, replacement, **options)
        drawn = native(block.multinomial, weights, count, replacement)
        return options["out"].resize_(drawn.shape).copy_(drawn) if "out" in options else drawn

    return kernel


def _generate(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    block = keyed_block.get()
    if block is None or block.generating:
        return original(*args, **kwargs)
    if block.calls:
        raise SettingError(
            "This keyed_sampling block has drawn already, so generate's positions would depend on the longest text "
            "of the earlier batch. Open a block for each call of generate."
        )
    block.generating = True
    try:
        return original(*args, **kwargs)
    finally:
        block.generating = False
