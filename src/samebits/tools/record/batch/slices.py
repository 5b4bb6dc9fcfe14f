"""Whether a tensor from one batch holds only values that its counterpart from the whole batch has.

Inside a model the rows may lie in any dimension, merged with tokens or heads, or sorted by expert. So no row is looked
up by its index: each slice along the dimension whose size changed must occur among the counterpart's.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from samebits.tools.record.batch.rows import Change, row_of
from samebits.values.bits import as_integers

# Stands for the slices that are vectors of the last dimension, such as tokens. They outlast a change of padding.
VECTORS = -1
_CHUNK = 1 << 22
_MOST_MEASURED = 16


def _weights(size: int, dim: int) -> Tensor:
    """Odd, and the same for an index whatever the size."""
    return torch.from_numpy(np.random.PCG64(dim).random_raw(size).view(np.int64)) | 1


class Hashes(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    # Weighted sums of the bits: over the last dimension, and over all the others.
    vectors: Tensor
    columns: Tensor

    @classmethod
    def of(cls, tensor: Tensor) -> "Hashes":
        shape = tuple(tensor.shape) or (1,)
        words = as_integers(tensor).view(-1, shape[-1])
        across, down = (_weights(words.shape[dim], dim).to(tensor.device) for dim in (1, 0))
        step, vectors, columns = max(_CHUNK // shape[-1], 1), [], torch.zeros_like(across)
        for part, weights in zip(words.split(step), down.split(step), strict=True):
            vectors.append((part * across).sum(1))
            columns += (part * weights[:, None]).sum(0)
        return cls(shape, tensor.dtype, torch.cat(vectors).cpu(), columns.cpu())

    def along(self, dim: int) -> Tensor:
        if dim == VECTORS:
            return self.vectors
        if dim == len(self.shape) - 1:
            return self.columns
        rest = self.vectors.view(self.shape[:-1]).movedim(dim, 0).reshape(self.shape[dim], -1)
        return (rest * _weights(rest.shape[1], 0)).sum(1)


def _dims(ours: tuple[int, ...], whole: tuple[int, ...], change: Change, count: int) -> list[int]:
    """The ways to slice both that could show the same rows."""
    if ours == whole:
        return [dim for dim, size in enumerate(ours) if size % count == 0 and len(change.rows) == count] + [VECTORS]
    differing = [dim for dim, (a, b) in enumerate(zip(ours, whole, strict=False)) if a != b]
    if len(ours) == len(whole) and len(differing) == 1:
        return differing + [VECTORS] * (ours[-1] == whole[-1])
    return [VECTORS] if ours[-1] == whole[-1] else []


def occurs(ours: Hashes, whole: Hashes, change: Change, count: int) -> bool | None:
    """None if they can't be compared."""
    dims = _dims(ours.shape, whole.shape, change, count)
    if ours.dtype != whole.dtype or not dims:
        return None
    for dim in dims:
        a, b = ours.along(dim), whole.along(dim)
        if change.held is not None and ours.shape == whole.shape and len(a) % count == 0:
            if any(map(torch.equal, row_of(a, 0, count, change.held), row_of(b, 0, count, change.held))):
                return True
        elif bool(np.isin(a.numpy(), b.numpy()).all()):
            return True
    return False


def _numbers(tensor: Tensor) -> np.ndarray:
    """NumPy computes with them, since the level may refuse torch's ops. A mask's infinities must not swamp the rest."""
    values = torch.atleast_1d(tensor.detach()).cpu().double().numpy()
    return np.where(np.abs(values) < 1e30, values, 0)


def _tolerance(tensor: Tensor) -> float:
    """The largest relative error that passes for rounding. A GPU may use TF32 at some sizes only."""
    if not tensor.is_floating_point():
        return 0.0
    return max(torch.finfo(tensor.dtype).eps ** 0.5, 4e-3 if tensor.is_cuda and tensor.dtype == torch.float32 else 0)


def is_rounding(ours: Tensor, whole: Tensor, change: Change, count: int) -> bool:
    """Whether each of our slices has one in the counterpart that is equal up to rounding."""
    a, b = _numbers(ours), _numbers(whole)
    for dim in _dims(a.shape, b.shape, change, count):
        left, right = (
            x.reshape(-1, x.shape[-1]) if dim == VECTORS else np.moveaxis(x, dim, 0).reshape(x.shape[dim], -1)
            for x in (a, b)
        )
        known = {each.tobytes() for each in right}
        new = [each for each in left if each.tobytes() not in known]
        if change.held is not None and not new:
            # The row's place holds another row's exact values, as after `flip` or `roll`.
            return False
        # A slice may be near zero by cancellation, so a typical one's size counts too.
        typical = np.linalg.norm(right) / len(right) ** 0.5
        if all(
            np.linalg.norm(right - each, axis=1).min() <= _tolerance(ours) * max(np.linalg.norm(each), typical)
            for each in new[:: -(-len(new) // _MOST_MEASURED) or 1]
        ):
            return True
    return False


def is_near(ours: Tensor, theirs: Tensor, whole: Tensor) -> bool:
    """Whether two results for one row of `whole` are equal up to rounding."""
    typical = np.linalg.norm(_numbers(whole)) * (ours.numel() / whole.numel()) ** 0.5
    a, b = _numbers(ours), _numbers(theirs)
    return bool(np.linalg.norm(a - b) <= _tolerance(ours) * max(np.linalg.norm(b), typical))
