"""What a process inherits from the Python above it, or from the launcher, to make its own key from."""

import json
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from samebits.formats.variables import ARRAY_VARIABLES
from samebits.launcher import handover
from samebits.mode.rng import streams
from samebits.mode.settings import rank_from_environment

_MOST_WORDS = 256

# Replaced once this process has imported torch, and so entered the mode.
current_level: Callable[[], str | None] = lambda: None  # noqa: E731


class Lineage(NamedTuple):
    # None from the launcher, where the run's seed gives it.
    key: int | None
    # The parent's rank.
    rank: str
    # Digests of the command that the parent started, whole and word by word. The words themselves may be secret.
    command: int
    words: list[int]
    # The level in force in the parent, which the script may have chosen. None leaves that of the launcher.
    across: str | None = None

    def dump(self) -> str:
        return json.dumps(self, separators=(",", ":"))


def of(key: int | None, argv: Sequence[str]) -> Lineage:
    across = None if key is None else current_level() or inherited().across
    return Lineage(key, rank_label(), streams.derive(*argv), [digest(word) for word in split(argv)], across)


def inherited() -> Lineage:
    text = os.environ.get(handover.LINEAGE)
    return of(None, ()) if text is None else Lineage(*json.loads(text))


def split(argv: Sequence[str]) -> list[str]:
    """A command's last words. One argument may hold many, as after `sh -c`."""
    return " ".join(argv).split()[-_MOST_WORDS:]


def digest(word: str) -> int:
    # A program is named now with its folder, now without.
    return streams.derive(os.path.basename(word.rstrip("/"))) % 2**32


def rank_label() -> str:
    """Tells torchrun, which has no rank, from its rank 0."""
    return str(rank_from_environment()) + ("r" if "RANK" in os.environ else "")


def array_task() -> list[str]:
    """This job's number in its array, or nothing. Grid Engine and LSF say "undefined" and "0" outside one."""
    values = ((name, os.environ.get(name, "")) for name in ARRAY_VARIABLES)
    return [value for name, value in values if value.isdecimal() and (name, value) != ("LSB_JOBINDEX", "0")][:1]


def process_key(key: int) -> int:
    """Ranks on different machines have the same lineage, as an array's tasks do, so their numbers go in too."""
    places = (os.environ.get(name, "0") for name in ("NODE_RANK", "LOCAL_RANK"))
    return streams.derive(key, rank_from_environment(), *places, *array_task())
