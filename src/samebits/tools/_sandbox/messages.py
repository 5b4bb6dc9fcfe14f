"""What the caller, the supervisor and the command tell each other. Each message is one line of JSON."""

import os
from typing import Literal, NamedTuple

# "write" changes or creates the contents, "create" fails if the name exists, and "attributes" are mode, owner, times.
Action = Literal["write", "create", "remove", "attributes", "move", "swap", "link"]

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class Change(NamedTuple):
    """What the command is about to do to a file."""

    action: Action
    path: str
    # The new name, for "move", "swap" and "link".
    to: str | None = None


class Request(NamedTuple):
    # None only tries the overlays and the filter out.
    argv: list[str] | None
    environ: dict[str, str]
    # Files for stdout and stderr. None shares the caller's, and its place in the terminal.
    logs: tuple[str, str] | None
    # Folders: for the files that the command writes, for the overlays, and those whose changes are not undone.
    store: str
    scratch: str
    passing: list[str]
    # An earlier run's `written`, to start from.
    on_top_of: dict[str, str | None]
    overlay: bool
    seccomp: bool
    mark: str
    # The process group of a command that has no logs. 0 gives it one of its own.
    group: int


class Answer(NamedTuple):
    status: int
    written: dict[str, str | None]
    problems: list[str]
    # The folders that had an overlay, and the writable places that had none.
    covered: list[str]
    gaps: list[str]
    # The run was ended, because it did something that would go otherwise under an overlay.
    needs_journal: bool
