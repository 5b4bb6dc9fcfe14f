"""Holds each system call that changes a file until the supervisor has seen it: see seccomp_unotify(2).

The filter passes to every descendant, whatever its language. If the supervisor dies, those calls fail.
"""

import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Callable
from contextlib import suppress

from samebits.tools._sandbox import linux, syscalls
from samebits.tools._sandbox.messages import WRITING, Change

# The architecture's code in a filter, and the number of seccomp(2).
_MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}
_MACHINE = os.uname().machine
_CALLS = {number: call for call in syscalls.CALLS if (number := getattr(call, _MACHINE, None)) is not None}
_IO_URING_SETUP, _X32 = 425, 0x40000000

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY, _MISSING = 0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS
_SET_MODE_FILTER, _SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE_RECV = 1, 4, 8, 32
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
# id, pid, flags, number, architecture, instruction pointer, arguments
_NOTICE = struct.Struct("QIIiIQ6Q")


def _program(architecture: int) -> bytes:
    # Each is an operation, how many to skip if true and if false, and an operand.
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), (_RETURN, 0, 0, _MISSING), (_LOAD, 0, 0, 0)]
    # These would open files unseen. Libraries do without io_uring, since Docker refuses it too.
    steps += [(_IF_ANY_BIT, 1, 0, _X32), (_IF_EQUAL, 0, 1, _IO_URING_SETUP), (_RETURN, 0, 0, _MISSING)]
    for number, call in _CALLS.items():
        if call.name in ("open", "openat") and call.flags is not None:
            steps += [(_IF_EQUAL, 0, 4, number), (_LOAD, 0, 0, 16 + 8 * call.flags)]
            steps += [(_IF_ANY_BIT, 0, 1, WRITING), (_RETURN, 0, 0, _NOTIFY), (_RETURN, 0, 0, _ALLOW)]
        else:
            steps += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _NOTIFY)]
    return b"".join(struct.pack("HBBI", *step) for step in [*steps, (_RETURN, 0, 0, _ALLOW)])


def install() -> int:
    """Filter this process, and return the descriptor on which its calls arrive."""
    if _MACHINE not in _MACHINES:
        raise OSError(errno.ENOSYS, f"no table of system calls for {_MACHINE}")
    architecture, seccomp = _MACHINES[_MACHINE]
    code = _program(architecture)
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    # Since Linux 5.19, a signal need not interrupt a call that waits for its file to be saved.
    with suppress(OSError):
        return linux.syscall(seccomp, _SET_MODE_FILTER, _SPEC_ALLOW | _NEW_LISTENER | _WAIT_KILLABLE_RECV, program)
    return linux.syscall(seccomp, _SET_MODE_FILTER, _SPEC_ALLOW | _NEW_LISTENER, program)


def serve(listener: int, before: Callable[[Change], int]) -> None:
    """Answer one call. `before` returns 0 to let it go on, or the error number with which it is to fail."""
    notice = bytearray(_NOTICE.size)
    # The caller may be killed or interrupted at any moment.
    with suppress(FileNotFoundError, InterruptedError):
        fcntl.ioctl(listener, _RECEIVE, notice)
        key, pid, _, number, _, _, *arguments = _NOTICE.unpack(notice)
        try:
            change = syscalls.decode(_CALLS[number], pid, arguments)
        except OSError:
            # A process that hides its memory could change any file.
            error = errno.EACCES
        else:
            error = 0 if change is None else before(change)
        fcntl.ioctl(listener, _SEND, bytearray(struct.pack("QqiI", key, 0, -error, 0 if error else _CONTINUE)))
