"""Entering and leaving the mode."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from samebits.mode import overrides
from samebits.runtime import switch
from samebits.runtime.flags import Flags


@contextmanager
def reproducible(
    seed: int = 0, deterministic: bool = True, *, warn_only: bool = False, fill_memory: bool = False
) -> Iterator[None]:
    """Make the enclosed code repeat bit for bit."""
    flags, on, python, numpy = Flags.current(), switch.on, random.getstate(), np.random.get_state()
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        try:
            random.seed(seed)
            np.random.seed(seed)
            torch.manual_seed(seed)
            if deterministic:
                overrides.install()
                Flags(True, warn_only, fill_memory, True, False).apply()
                switch.on = True
            yield
        finally:
            switch.on = on
            flags.apply()
            random.setstate(python)
            np.random.set_state(numpy)
