"""What the supervisor is asked, and what it answers. Each is one line of JSON."""

from typing import NamedTuple


class Request(NamedTuple):
    # None only tries the overlays and the filter out.
    argv: list[str] | None
    environ: dict[str, str]
    # Files for stdout and stderr. None shares the caller's, and its place in the terminal.
    logs: tuple[str, str] | None
    store: str
    scratch: str
    passing: list[str]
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
