"""Undoes what a journal lists, last entry first. It can be repeated if it is cut short."""

import errno
import os
import stat
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

from samebits.formats.documents import locked
from samebits.tools._sandbox import files, journal
from samebits.tools._sandbox.journal import Entry, inode_of, is_inode

_MOST_BYTES_TO_COPY = 1 << 28


def finish(kept: journal.Journal, store: str | None) -> tuple[dict[str, str | None], list[str]]:
    """Put what the run wrote in `store`, and undo it. Returns those files, and what went wrong."""
    if kept.folder is None:
        return {}, []
    entries = [entry for entry, _ in journal.read(kept.folder)]
    written: dict[str, str | None] = {}
    problems = []
    present = _touched_files(entries)
    try:
        if store is not None:
            written = {path: store + path for path in _store(kept.folder, entries, present, store)}
    except OSError as error:
        problems.append(f"Can't keep what the run wrote: {error}.")
    with locked(os.path.dirname(kept.folder)):
        problems += retire(kept.folder, undo(kept.folder, held=kept.held))
    try:
        _copy_linked_files(written)
    except OSError as error:
        problems.append(f"Can't keep what the run wrote: {error}.")
    return written | dict.fromkeys(_touched_files(entries) - present), problems


def _copy_linked_files(written: dict[str, str | None]) -> None:
    """The files of a moved folder were stored as links to the real ones. Copy them, up to a limit that spares data."""
    room = _MOST_BYTES_TO_COPY
    for path, stored in list(written.items()):
        if stored is None or (found := os.lstat(stored)).st_nlink == 1:
            continue
        if inode_of(found) == inode_of(files.look(path)):
            # The move failed, or the run moved the folder back.
            os.unlink(stored)
            del written[path]
        elif (cost := max(found.st_blocks * 512, 1 << 16)) <= room:
            room -= cost
            files.copy(stored, part := f"{stored}.{os.getpid()}")
            os.replace(part, stored)


def _touched_files(entries: list[Entry]) -> set[str]:
    moved = {path for entry in entries if entry.moved_to for path in (entry.path, entry.moved_to)}
    paths = {entry.path for entry in entries}
    return {*filter(files.is_file, paths), *(path for folder in moved for path in files.below(folder))}


def _store(folder: str, entries: list[Entry], present: set[str], store: str) -> list[str]:
    moved = {entry.moved_to for entry in entries if entry.moved_to}
    first = {entry.path: entry for entry in reversed(entries)}
    inodes = {entry.inode for entry in entries}
    changed = []
    for path in present:
        found, before = os.lstat(path), first.get(path, Entry(path))
        saved = f"{folder}/{before.inode}.copy"
        same = inode_of(found) == before.inode and found.st_mtime_ns == before.times[1]
        if same and not files.within(path, moved) and (not os.path.exists(saved) or files.same_bytes(path, saved)):
            continue
        os.makedirs(os.path.dirname(store + path), exist_ok=True)
        # An inode that is listed is about to get its old bytes back.
        (files.copy if inode_of(found) in inodes else files.link_or_copy)(path, store + path)
        changed.append(path)
    return changed


def undo(
    folder: str,
    held: Mapping[str, int] = {},
    leave: Collection[str] = (),
    set_aside: Callable[[str], None] = lambda _: None,
) -> dict[Entry, str]:
    """Returns the entries that could not be undone, and why.

    `held` is `Journal.held`. Paths in `leave` stay as they are. `set_aside` gets each file before it loses its bytes.
    """
    rows = list(journal.read(folder))
    failed: dict[tuple[str, str], tuple[Entry, str]] = {}
    moved = {entry.inode for entry, _ in rows if entry.moved_to}
    for entry, _ in rows:
        if entry.inode in held and inode_of(files.look(entry.path)) != entry.inode:
            with suppress(OSError):
                files.copy(f"{folder}/{entry.inode}.copy", f"/dev/fd/{held[entry.inode]}")
    for index in reversed(range(len(rows))):
        entry = rows[index][0]
        key, renewed = (entry.path, entry.moved_to), Path(folder, f"{entry.inode}.renewed")
        try:
            if entry.moved_to:
                _move_back(entry, renewed.read_text() if renewed.exists() else entry.inode)
                # These entries would mislead once earlier ones are undone.
                if not failed:
                    os.truncate(f"{folder}/entries", rows[index - 1][1] if index else 0)
            elif entry.path not in leave:
                _restore(entry, f"{folder}/{entry.inode}", set_aside)
                # A folder that the run removed comes back with another inode.
                if entry.inode in moved:
                    renewed.write_text(inode_of(files.look(entry.path)))
                # Only the earliest entry of a path says how the user had it.
                failed.pop(key, None)
            elif stat.S_ISREG(entry.mode):
                failed[key] = entry, "it has been changed since"
        except OSError as error:
            failed[key] = entry, str(error.strerror)
    return dict(failed.values())


def _move_back(entry: Entry, inode: str) -> None:
    if files.look(entry.path) is None and files.is_folder(entry.moved_to):
        os.rename(entry.moved_to, entry.path)
        return
    if not is_inode(files.look(entry.moved_to), inode):
        # The move failed.
        return
    if not entry.swapped:
        raise OSError(errno.EEXIST, f"the run moved it to {entry.moved_to}, and its name has been taken since")
    os.rename(entry.path, aside := f"{entry.path}.{os.urandom(4).hex()}")
    os.rename(entry.moved_to, entry.path)
    os.rename(aside, entry.moved_to)


def _restore(entry: Entry, saved: str, set_aside: Callable[[str], None]) -> None:
    path, kind = entry.path, stat.S_IFMT(entry.mode)
    found = files.look(path)
    if found is None and not kind:
        return
    if os.path.realpath(parent := os.path.dirname(path)) != parent:
        if kind:
            raise OSError(errno.ELOOP, "its folder has become a link")
        return
    has_link, has_copy = os.path.exists(f"{saved}.link"), os.path.exists(f"{saved}.copy")
    if found is not None and not _is_still(entry, found):
        if stat.S_ISDIR(found.st_mode):
            try:
                os.rmdir(path)
            except OSError:
                # Another program has put files there.
                if kind:
                    raise
                return
        elif kind == stat.S_IFREG and not has_link and not os.path.exists(f"{saved}.gone"):
            # The run never removed this name, so another program replaced the file.
            return
        else:
            set_aside(path)
            os.unlink(path)
        found = None
    if not kind:
        return
    if found is None:
        if kind == stat.S_IFSOCK or (kind == stat.S_IFREG and not has_link and not has_copy):
            return
        os.makedirs(parent, exist_ok=True)
        if kind == stat.S_IFDIR:
            os.mkdir(path)
        elif kind == stat.S_IFLNK:
            os.symlink(entry.target, path)
        elif kind == stat.S_IFIFO:
            os.mkfifo(path)
        elif has_link:
            os.link(f"{saved}.link", path)
        elif has_copy:
            files.copy(f"{saved}.copy", path, durable=True)
    if kind == stat.S_IFREG and has_copy:
        with suppress(PermissionError):
            if not os.access(path, os.R_OK | os.W_OK):
                os.chmod(path, 0o600)
        if not files.same_bytes(path, f"{saved}.copy"):
            set_aside(path)
            files.copy(f"{saved}.copy", path, durable=True)
    _restore_attributes(entry)


def _is_still(entry: Entry, found: os.stat_result) -> bool:
    if stat.S_IFMT(found.st_mode) != stat.S_IFMT(entry.mode):
        return False
    if stat.S_ISLNK(found.st_mode):
        return os.readlink(entry.path) == entry.target
    return not stat.S_ISREG(found.st_mode) or is_inode(found, entry.inode)


def _restore_attributes(entry: Entry) -> None:
    found = os.lstat(entry.path)
    # Only a file's owner may set these.
    with suppress(PermissionError):
        if (found.st_uid, found.st_gid) != entry.owner:
            os.lchown(entry.path, *entry.owner)
    with suppress(PermissionError):
        if found.st_mode != entry.mode and not stat.S_ISLNK(entry.mode):
            os.chmod(entry.path, stat.S_IMODE(entry.mode))
        if found.st_mtime_ns != entry.times[1]:
            os.utime(entry.path, ns=entry.times, follow_symlinks=False)


def retire(folder: str, failed: Mapping[Entry, str]) -> list[str]:
    """Remove the journal, but keep the old bytes of what was not restored. Returns a sentence for each such path."""
    problems = []
    for entry, why in failed.items():
        problems.append(f"{entry.path} was not restored: {why}.")
        if saved := next(filter(os.path.exists, (f"{folder}/{entry.inode}.{end}" for end in ("copy", "link"))), None):
            files.link_or_copy(saved, kept := f"{kept_folder(folder)}/before{entry.path}")
            problems[-1] += f" Its earlier bytes are in {kept}."
    os.unlink(f"{folder}/entries")
    files.remove_tree(folder)
    return problems


def kept_folder(folder: str) -> str:
    """Where bytes go that can be neither put back nor discarded without asking the user."""
    parent, name = os.path.split(folder)
    return os.path.join(parent, name.replace("run-", "kept-", 1))
