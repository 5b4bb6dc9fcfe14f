"""Autograd inside a custom op."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_KEYS = torch._C.DispatchKey


@contextmanager
def recording_gradients() -> Iterator[None]:
    """The dispatcher runs an op's body with autograd's keys masked, which `torch.enable_grad` does not undo."""
    with (
        torch._C._SetExcludeDispatchKeyGuard(_KEYS.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(_KEYS.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield
