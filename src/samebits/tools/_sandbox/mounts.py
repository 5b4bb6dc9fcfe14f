"""Chooses the folders to put overlays on."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from samebits.tools._sandbox.files import within

# Other file systems get an overlay only if the run is sure to use them, since a network mount may hang.
_LOCAL = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "overlay", "tmpfs", "ramfs")
_MOST_FOLDERS = 64


class Layout(NamedTuple):
    # Folders with no mount below them, and whether each is in memory.
    folders: dict[str, bool]
    # Writable places that no overlay can cover.
    gaps: list[str]
    mount_points: list[str]


def is_system(path: str) -> bool:
    """Whether it holds devices and kernel settings, and no files."""
    return within(path, ("/proc", "/sys", "/dev")) is not None and within(path, ("/dev/shm",)) is None


def _mounts() -> dict[str, tuple[str, bool]]:
    """The type of each mount point's file system, and whether it is writable."""
    found = {}
    with open("/proc/self/mountinfo", "rb") as table:
        for fields in map(bytes.split, table):
            point = os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), fields[4]))
            found[point] = fields[fields.index(b"-") + 1].decode(), fields[5].startswith(b"rw")
    return found


def layout(needed: Sequence[str]) -> Layout:
    """In a user namespace the kernel refuses an overlay on a folder with a mount below, so its subfolders get one."""
    mounts = _mounts()
    found = Layout({}, [], sorted(mounts, reverse=True))

    def is_needed(folder: str) -> bool:
        return any(within(path, [folder]) for path in needed)

    def cover(folder: str, in_memory: bool) -> None:
        if not any(point != folder and within(point, [folder]) for point in mounts):
            found.folders[folder] = in_memory
            return
        found.gaps.append(folder)
        inside = [path for path in _subfolders(folder) if path not in mounts and not is_system(path)]
        for path in inside if len(inside) <= _MOST_FOLDERS else filter(is_needed, inside):
            cover(path, in_memory)

    for point, (kind, writable) in mounts.items():
        if not writable or is_system(point):
            continue
        # /run is for sockets and locks, which must be shared with the processes outside.
        usual = kind in _LOCAL and not (kind == "tmpfs" and within(point, ["/run"]))
        if (usual or is_needed(point)) and kind != "autofs" and os.path.isdir(point):
            cover(point, kind == "tmpfs")
        else:
            found.gaps.append(point)
    return found


def _subfolders(folder: str) -> Iterator[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        yield from (entry.path for entry in entries if entry.is_dir(follow_symlinks=False))


def sockets() -> set[str]:
    """The paths at which servers listen."""
    with suppress(OSError), open("/proc/net/unix", "rb") as table:
        rows = (line.rstrip(b"\n").split(None, 7) for line in table)
        return {os.path.realpath(os.fsdecode(row[7])) for row in rows if len(row) == 8 and row[7].startswith(b"/")}
    return set()
