"""The mode's arguments, checked. It needs no torch, so the launcher can use it before the script starts."""

import operator
import os
import sys
from typing import Any, NamedTuple

from samebits.errors import SettingError

MAX_SEED = 2**64 - 1
MAX_THREADS = 4096
PRECISIONS = ("ieee", "tf32")
LEVELS = ("runs", "batches", "hardware")
REDUCTIONS = ("exact", "native")
NO_TF32 = (
    'The precision "tf32" is a tensor core\'s rounding, which across="hardware" never uses: there float32 is IEEE on '
    'every device. Choose "ieee" or no precision, or use across="batches" or "runs".'
)
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


class Settings(NamedTuple):
    seed: int = 0
    deterministic: bool = True
    warn_only: bool = False
    fill_memory: bool = False
    threads: int | None = None
    run_dir: str | None = None
    precision: str | None = None
    tuning: str | None = None
    # Time what the table at `tuning` lacks, and add it. Only `samebits run` offers this.
    save_tuning: bool = False
    # Who sums floats across ranks, one of REDUCTIONS. Only `samebits run` sets it, for the whole process.
    reductions: str | None = None
    # The level, one of LEVELS. None keeps that of the enclosing scope.
    across: str | None = None

    def checked(self) -> "Settings":
        for name in ("deterministic", "warn_only", "fill_memory"):
            value = getattr(self, name)
            if value not in (True, False):
                raise TypeError(f"{name} must be True or False, not {value!r}.")
        if self.run_dir is not None and not isinstance(self.run_dir, str | os.PathLike):
            raise TypeError(f"run_dir must be a directory's path or None, not {self.run_dir!r}.")
        if self.tuning is not None and not isinstance(self.tuning, str | os.PathLike):
            raise TypeError(f"tuning must be a tuning table's path or None, not {self.tuning!r}.")
        if self.reductions not in (None, *REDUCTIONS):
            raise SettingError(f'reductions is {self.reductions!r}; give "exact" or "native".')
        if checked_level(self.across) is not None and not self.deterministic:
            raise SettingError(f"across={self.across!r} needs the mode, which deterministic=False turns off. Give one.")
        if self.across == "hardware" and self.precision == "tf32":
            raise SettingError(NO_TF32)
        return self._replace(
            seed=checked_seed(self.seed),
            deterministic=bool(self.deterministic),
            warn_only=bool(self.warn_only),
            fill_memory=bool(self.fill_memory),
            threads=None if self.threads is None else checked_integer("threads", self.threads, 1, MAX_THREADS),
            run_dir=None if self.run_dir is None else os.fspath(self.run_dir),
            precision=checked_precision("precision", self.precision),
            tuning=None if self.tuning is None else os.fspath(self.tuning),
        )


def checked_level(across: object) -> str | None:
    if across is None or (isinstance(across, str) and across in LEVELS):
        return across
    raise SettingError(f'across is {across!r}; give "runs", "batches" or "hardware".')


def checked_precision(name: str, value: object) -> str | None:
    if value is None or (isinstance(value, str) and value in PRECISIONS):
        return value
    raise SettingError(f'{name} is {value!r}; give "ieee" for full float32, or "tf32".')


def checked_seed(seed: object) -> int:
    return checked_integer("seed", seed, 0, MAX_SEED)


def checked_integer(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer from {least} to {most}, not {value!r}.")
    if not least <= operator.index(value) <= most:
        raise SettingError(f"{name} must be from {least} to {most}, not {value}.")
    return operator.index(value)


def current_rank() -> int:
    """This process's rank, from its process group or else from its job launcher's variables; 0 if it has none."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and hasattr(distributed, "is_initialized") and distributed.is_initialized():
        return int(distributed.get_rank())
    return rank_from_environment()


def rank_from_environment() -> int:
    values = (os.environ.get(name, "") for name in _RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), 0)


def seed_for_rank(seed: int, rank: int) -> int:
    """Rank 0 keeps the seed. An odd step makes ranks differ in the low 32 bits, all that torch uses on the CPU."""
    return seed & ~0xFFFFFFFF | (seed + rank * 0x9E3779B9) & 0xFFFFFFFF


def seed_numpy(random: Any, seed: int) -> None:
    """Seed the global generator of `numpy.random`, which takes 32 bits or a list."""
    # With just the two words it would draw the very numbers of Python's `random`.
    random.seed(seed if seed < 2**32 else [seed & 0xFFFFFFFF, seed >> 32, 0])
    if seed >= 2**32 and type(generator := random.get_bit_generator()) is random.MT19937:
        import ctypes

        # A list leaves a constant in the state's first word, which `datasets` and many scripts take as their seed.
        # Its low 31 bits enter no draw. They are set in place, since assigning `state` is too slow for each sample.
        words = (ctypes.c_uint32 * 2).from_address(generator.ctypes.state_address)
        words[0] |= words[1] & 0x7FFFFFFF
