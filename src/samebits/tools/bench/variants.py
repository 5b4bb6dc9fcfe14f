"""The settings under which a workload is timed."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch

from samebits.mode.scope import reproducible
from samebits.runtime.dispatch import overrides_removed
from samebits.runtime.flags import Flags


@contextmanager
def _pytorch(deterministic: bool, fill_memory: bool) -> Iterator[None]:
    before = Flags.current()
    try:
        torch.use_deterministic_algorithms(deterministic)
        torch.utils.deterministic.fill_uninitialized_memory = fill_memory  # type: ignore[attr-defined]
        with overrides_removed():
            yield
    finally:
        before.apply()


CONTEXTS: dict[str, Callable[[], AbstractContextManager[object]]] = {
    "default": partial(_pytorch, deterministic=False, fill_memory=True),
    "flag": partial(_pytorch, deterministic=True, fill_memory=True),
    "flag_nofill": partial(_pytorch, deterministic=True, fill_memory=False),
    "samebits": partial(reproducible, 0),
}
