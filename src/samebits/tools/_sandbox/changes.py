"""What a process is about to do to a file, and which file that is."""

import os
from typing import Literal, NamedTuple

# "write" changes or creates the contents, "create" fails if the name exists, and "attributes" are mode, owner, times.
Action = Literal["write", "create", "remove", "attributes", "move", "swap", "link"]

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MOST_LINKS = 40


class Change(NamedTuple):
    action: Action
    path: str
    # The new name, for "move", "swap" and "link".
    to: str | None = None


def resolve(path: str, follow: bool, pid: int) -> str:
    """Like `os.path.realpath`, but in the mounts of another process and with its /proc/self."""
    done, left, links = "", path.rstrip("/").split("/")[::-1], 0
    while left:
        name = left.pop()
        if name == "..":
            done = done.rpartition("/")[0]
        elif done == "/proc" and name in ("self", "thread-self"):
            done = f"/proc/{pid}"
        elif name not in ("", "."):
            try:
                target = os.readlink(f"/proc/{pid}/root{done}/{name}") if left or follow else None
            except OSError:
                target = None
            if target is None or links == _MOST_LINKS:
                done = f"{done}/{name}"
            else:
                done, links = "" if target.startswith("/") else done, links + 1
                left += target.split("/")[::-1]
    return done or "/"
