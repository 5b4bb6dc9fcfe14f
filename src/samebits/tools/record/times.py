"""Finds clock readings and run names, such as a uuid, among values: only those that this run was seen to make."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.formats.results.summary import masked
from samebits.formats.trace.redacting import relative
from samebits.runtime.watching import as_list
from samebits.tools.record.session import Session

# The size of a tensor that may hold a few times among other numbers.
FEW = 16
_MOST_VALUES = 1 << 16
_DTYPES = (torch.float32, torch.float64, torch.int64)
# Smaller whole numbers are counts and constants, and match a reading only by chance.
_LEAST_WHOLE = 10**6


def is_time(session: Session, value: Any, float32: bool = False) -> bool:
    if type(value) not in (int, float) or not 0 < value < 2**64 or (value < _LEAST_WHOLE and value == int(value)):
        return False
    with session.lock:
        return session.evidence.is_time(value, float32=float32)


def others_in(session: Session, values: Sequence[Any], float32: bool = False) -> str | None:
    """A text that stands for the values that are no times. None if none of them is one."""
    others = [None if is_time(session, value, float32) else value for value in values]
    return repr(others) if None in others else None


def could_hold_times(tensor: Tensor) -> bool:
    return tensor.dim() < 2 or tensor.numel() <= FEW


def others_in_tensor(session: Session, tensor: Tensor) -> str | None:
    """As `others_in`. It must be called unwatched."""
    size, float32 = tensor.numel(), tensor.dtype == torch.float32
    if tensor.dtype not in _DTYPES or not could_hold_times(tensor) or size > (_MOST_VALUES if tensor.is_cpu else FEW):
        return None
    flat = tensor.detach().reshape(-1)
    if size > FEW and not is_time(session, as_list(flat[-1]), float32):
        return None
    return others_in(session, as_list(flat), float32)


def without_names(session: Session, text: str) -> str:
    """Quoted strings, less this run's times and names and the folders that it made or saved in."""
    folders = {name for folder in list(session.folders) for name in (folder, relative(folder))}
    if folders:
        choice = "|".join(map(re.escape, sorted(folders, key=len, reverse=True)))
        text = re.sub(rf"""(?<=['"])(\./)?({choice})/?(?=['"/])""", "*", text)
    with session.lock:
        return masked(text, session.evidence)
