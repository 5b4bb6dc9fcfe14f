"""The Linux system calls that change files, and how to read their arguments.

Calls on a descriptor that is open for writing need no entry, because opening it was seen.
"""

import errno
import os
import socket
import struct
import sys
from collections.abc import Sequence
from typing import NamedTuple

from samebits.tools._sandbox.messages import WRITING, Action, Change

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_SYMLINK_FOLLOW, _RENAME_EXCHANGE = -100, 0x100, 0x400, 2
_PATH_MAX, _MOST_LINKS = 4096, 40

# Which arguments hold the descriptor that a path starts from, and the path.
_Name = tuple[int | None, int | None]


class Call(NamedTuple):
    name: str
    x86_64: int
    aarch64: int | None
    action: Action
    path: _Name
    # Whether a symbolic link at the path's end is followed, unless the flags say otherwise.
    follow: bool = False
    flags: int | None = None
    to: _Name | None = None


CALLS = (
    Call("open", 2, None, "write", (None, 0), True, flags=1),
    Call("openat", 257, 56, "write", (0, 1), True, flags=2),
    Call("openat2", 437, 437, "write", (0, 1), True, flags=2),
    Call("creat", 85, None, "write", (None, 0), True),
    Call("truncate", 76, 45, "write", (None, 0), True),
    Call("mkdir", 83, None, "create", (None, 0)),
    Call("mkdirat", 258, 34, "create", (0, 1)),
    Call("mknod", 133, None, "create", (None, 0)),
    Call("mknodat", 259, 33, "create", (0, 1)),
    Call("symlink", 88, None, "create", (None, 1)),
    Call("symlinkat", 266, 36, "create", (1, 2)),
    Call("bind", 49, 200, "create", (None, 1)),
    Call("unlink", 87, None, "remove", (None, 0)),
    Call("unlinkat", 263, 35, "remove", (0, 1)),
    Call("rmdir", 84, None, "remove", (None, 0)),
    Call("rename", 82, None, "move", (None, 0), to=(None, 1)),
    Call("renameat", 264, 38, "move", (0, 1), to=(2, 3)),
    Call("renameat2", 316, 276, "move", (0, 1), flags=4, to=(2, 3)),
    Call("link", 86, None, "link", (None, 0), to=(None, 1)),
    Call("linkat", 265, 37, "link", (0, 1), flags=4, to=(2, 3)),
    Call("chmod", 90, None, "attributes", (None, 0), True),
    Call("fchmod", 91, 52, "attributes", (0, None), True),
    Call("fchmodat", 268, 53, "attributes", (0, 1), True),
    Call("fchmodat2", 452, 452, "attributes", (0, 1), True, flags=3),
    Call("chown", 92, None, "attributes", (None, 0), True),
    Call("lchown", 94, None, "attributes", (None, 0)),
    Call("fchown", 93, 55, "attributes", (0, None), True),
    Call("fchownat", 260, 54, "attributes", (0, 1), True, flags=4),
    Call("utime", 132, None, "attributes", (None, 0), True),
    Call("utimes", 235, None, "attributes", (None, 0), True),
    Call("futimesat", 261, None, "attributes", (0, 1), True),
    Call("utimensat", 280, 88, "attributes", (0, 1), True, flags=3),
)


def decode(call: Call, pid: int, arguments: Sequence[int]) -> Change | None:
    """None if the call changes no file."""
    memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        return _decode(call, pid, arguments, memory)
    except (OverflowError, struct.error):
        return None
    except OSError as error:
        # The kernel will refuse a bad address or descriptor too.
        if error.errno in (errno.EIO, errno.ENOENT, errno.EINVAL):
            return None
        raise
    finally:
        os.close(memory)


def _decode(call: Call, pid: int, arguments: Sequence[int], memory: int) -> Change | None:
    def path(name: _Name, follow: bool, skip: int = 0) -> str:
        address = 0 if name[1] is None else arguments[name[1]]
        text = os.fsdecode(os.pread(memory, _PATH_MAX, address + skip).partition(b"\0")[0]) if address else ""
        if not text.startswith("/"):
            start = _AT_FDCWD if name[0] is None else struct.unpack("i4x", struct.pack("Q", arguments[name[0]]))[0]
            text = os.path.join(os.readlink(f"/proc/{pid}/{'cwd' if start == _AT_FDCWD else f'fd/{start}'}"), text)
        # A pipe or a socket has no path.
        return resolve(text, follow, pid) if text.startswith("/") else "/proc"

    action, follow = call.action, call.follow
    flags = 0 if call.flags is None else arguments[call.flags]
    if call.name == "bind":
        family, first = struct.unpack("HB", os.pread(memory, 3, arguments[1]))
        return Change(action, path(call.path, False, skip=2)) if family == socket.AF_UNIX and first else None
    if call.name == "openat2":
        flags = int.from_bytes(os.pread(memory, 8, flags), sys.byteorder)
    if action == "write" and call.flags is not None:
        if not flags & WRITING:
            return None
        if flags & os.O_CREAT and flags & os.O_EXCL:
            action = "create"
        follow = action == "write" and not flags & os.O_NOFOLLOW
    elif action == "attributes" and flags & _AT_SYMLINK_NOFOLLOW:
        follow = False
    elif action == "link" and flags & _AT_SYMLINK_FOLLOW:
        follow = True
    elif action == "move" and flags & _RENAME_EXCHANGE:
        action = "swap"
    return Change(action, path(call.path, follow), None if call.to is None else path(call.to, False))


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
