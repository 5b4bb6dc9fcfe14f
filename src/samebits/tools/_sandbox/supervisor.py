"""The process that looks after one run. It outlives a caller that is killed, to end the run and undo its changes."""

import errno
import json
import os
import select
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress

from samebits.tools._sandbox import child, files, hooks, linux, mounts, overlay, processes, rollback, seccomp
from samebits.tools._sandbox.journal import Journal
from samebits.tools._sandbox.messages import Answer, Change, Request


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    caller = socket.socket(fileno=descriptor)
    if line := _read_line(caller):
        request = Request(*json.loads(line))
        answer = Supervisor(request, caller).run()
        try:
            caller.sendall(json.dumps(answer).encode() + b"\n")
        except OSError:
            files.remove_tree(request.scratch)
            sys.stderr.writelines(f"samebits: {problem}\n" for problem in answer.problems)


def _read_line(source: socket.socket) -> bytes:
    """Reads no further than the line's end, since the next message may be for another reader."""
    line = b""
    while not line.endswith(b"\n"):
        if not (ahead := source.recv(child.MOST_BYTES, socket.MSG_PEEK)):
            return b""
        line += source.recv(ahead.find(b"\n") + 1 or len(ahead))
    return line


class Supervisor:
    def __init__(self, request: Request, caller: socket.socket) -> None:
        self.request, self.caller = request, caller
        self.overlays = overlay.Overlays(request.scratch, request.passing, request.overlay)
        self.journal = Journal(request.mark)
        self.problems: list[str] = []
        self.status: int | None = None
        # "stop" gives the run time to end, and "kill" gives it none.
        self.ending: str | None = None
        self.needs_journal = False
        # What the run created in the folders whose changes are not undone.
        self._passed: list[str] = []
        self._poll = select.poll()
        # For Python's hooks, where there is no seccomp.
        self._server: socket.socket | None = None

    def run(self) -> Answer:
        # Signals to the caller's group, such as Ctrl-C or a shell's `kill -9 %1`, must not end this process.
        os.setpgid(0, 0)
        if sys.platform == "linux":
            linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
        if not self.request.seccomp:
            self._server = socket.socket(socket.AF_UNIX)
            # A socket's path must be short.
            self.request.environ[hooks.ADDRESS] = f"{tempfile.mkdtemp(prefix='samebits-', dir='/tmp')}/socket"
            self._server.bind(self.request.environ[hooks.ADDRESS])
            self._server.listen(socket.SOMAXCONN)
            self._poll.register(self._server, select.POLLIN)
        line, other_end = socket.socketpair()
        self.pid = os.fork()
        if not self.pid:
            line.close()
            child.become(self.request, self.overlays, other_end)
        other_end.close()
        self._listen()
        try:
            self._start(line)
            while self.status is None and self.ending is None:
                self._serve(None)
        except OSError as error:
            self.problems.append(f"Can't run in a sandbox: {error}.")
            self.ending = "kill"
        finally:
            self._end_all()
            written = self._undo()
        with suppress(OSError):
            if failure := _read_line(line):
                self._failed(json.loads(failure)[1])
        layout, covered = self.overlays.layout, self.overlays.mounted
        gaps = [*layout.gaps, *(each for each in layout.folders if each not in covered)]
        return Answer(self.status or 0, written, self.problems, covered, gaps, self.needs_journal)

    def _listen(self) -> None:
        self._signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, self._interrupted)
        self._poll.register(self._signals, select.POLLIN)
        self._poll.register(self.caller, select.POLLIN)

    def _interrupted(self, number: int, _: object) -> None:
        if self.ending is None:
            self.problems.append(f"The run was ended, because its supervisor got signal {number}.")
            self.ending = "stop"

    def _start(self, line: socket.socket) -> None:
        self._reap()
        while True:
            message, descriptors, _, _ = socket.recv_fds(line, child.MOST_BYTES, 1)
            if message and not message.endswith(b"\n"):
                message += _read_line(line)
            what, value = json.loads(message or b'["error", "its process died"]')
            if what == "error":
                self._failed(value)
                return
            if what == "ready":
                break
            overlay.map_ids(self.pid)
            line.sendall(b".")
        self.overlays.attach(self.pid, value)
        for listener in descriptors:
            self._poll.register(listener, select.POLLIN)
        self._put_in_place()
        if self.ending is None:
            line.sendall(b".")

    def _failed(self, why: str) -> None:
        self.problems.append(f"Can't start {(self.request.argv or ['a sandbox'])[0]!r}: {why}.")
        self.ending = "kill"

    def _put_in_place(self) -> None:
        """Make an earlier run's changes, as the run itself would."""
        root = f"/proc/{self.pid}/root" if self.overlays.mounted else ""

        def remove(path: str) -> None:
            if files.is_folder(root + path):
                for name in os.listdir(root + path):
                    remove(f"{path}/{name}")
            if files.look(root + path) is not None and not self._before(Change("remove", path)):
                (os.rmdir if files.is_folder(root + path) else os.unlink)(root + path)

        def make(folder: str) -> None:
            if folder != "/":
                make(os.path.dirname(folder))
                # If it is a symbolic link, the file would land in another folder.
                if not files.is_folder(root + folder):
                    remove(folder)
                    if not self._before(Change("create", folder)):
                        os.mkdir(root + folder)

        for path, source in sorted(self.request.on_top_of.items(), key=lambda item: item[1] is not None):
            if source is None:
                if files.is_file(path):
                    remove(path)
                continue
            make(os.path.dirname(path))
            if not (files.is_file(path) and os.access(path, os.W_OK)):
                remove(path)
            if not self._before(Change("write", path)):
                files.copy(source, root + path)

    def _serve(self, seconds: float | None) -> None:
        for descriptor, events in self._poll.poll(None if seconds is None else seconds * 1000):
            if descriptor == self._signals:
                os.read(descriptor, 4096)
                self._reap()
            elif descriptor == self.caller.fileno():
                self._hear_caller()
            elif self._server is not None:
                with suppress(OSError, ValueError), self._server.accept()[0] as line:
                    line.sendall(bytes([self._before(Change(*json.loads(_read_line(line))))]))
            elif events & select.POLLIN:
                seccomp.serve(descriptor, self._before)
            else:
                self._poll.unregister(descriptor)

    def _hear_caller(self) -> None:
        """It sends 0 to stop the run, or a signal's number to pass on."""
        try:
            word = self.caller.recv(1)
        except OSError:
            word = b""
        if not word:
            self._poll.unregister(self.caller)
            self.ending = "kill"
        elif not word[0]:
            self.ending = self.ending or "stop"
        elif self.status is None:
            # Ctrl-C is for all of a command's processes.
            everyone = word[0] == signal.SIGINT and os.getpgid(self.pid) == self.pid
            (os.killpg if everyone else os.kill)(self.pid, word[0])

    def _reap(self) -> bool:
        """Whether any child is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.pid:
                    self.status = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def _before(self, change: Change) -> int:
        """0 if the change may be made, or an error number."""
        if self.ending == "kill":
            return errno.EIO
        names = [path for path in change[1:] if path is not None and not mounts.is_system(path)]
        if not names:
            return 0
        if self.request.seccomp and self.overlays.differs(change):
            self.needs_journal, self.ending = True, "kill"
            return errno.EIO
        passing = [path for path in names if files.within(path, self.request.passing)]
        if self.overlays.mounted:
            self._passed += [path for path in passing if files.look(path) is None]
        if any(path not in passing and not self.overlays.covering(path) for path in names):
            # The kernel refuses to move or link between mounts.
            if any(map(self.overlays.covering, names)):
                return errno.EXDEV
            if error := next(filter(None, map(_out_of_reach, names)), 0):
                return error
            try:
                if self.journal.is_threatened_by(change):
                    return errno.EACCES
                self.journal.before(change)
            except OSError as error:
                self.problems.append(
                    f"The run was ended before it changed {change.path}, which can't be saved: {error}."
                )
                self.ending = "kill"
                return errno.EIO
        return 0

    def _end_all(self) -> None:
        # On Linux orphans become children of this process. Elsewhere only the mark finds them.
        mark = None if sys.platform == "linux" else self.request.mark
        deadline, asked = time.monotonic() + processes.GRACE_SECONDS, False
        while self._reap() or (mark is not None and processes.family(mark)):
            if self.ending == "kill" or time.monotonic() > deadline:
                processes.send(processes.family(mark), signal.SIGKILL)
            elif not asked:
                processes.send(processes.family(mark), signal.SIGTERM)
                asked = True
            self._serve(0.02)

    def _undo(self) -> dict[str, str | None]:
        store = None if self.ending else self.request.store
        written, problems = rollback.finish(self.journal, store)
        self.journal.close()
        self.problems += problems
        try:
            if store is not None:
                written |= self.overlays.written(store)
        except OSError as error:
            self.problems.append(f"Can't keep what the run wrote: {error}.")
        # The run will be made again, and must not find its own trace.
        for path in reversed(self._passed) if self.needs_journal else ():
            with suppress(OSError):
                (os.rmdir if files.is_folder(path) else os.unlink)(path)
        if self._server is not None:
            files.remove_tree(os.path.dirname(self.request.environ[hooks.ADDRESS]))
        return {path: file for path, file in written.items() if not files.within(path, self.request.passing)}


def _out_of_reach(path: str) -> int:
    """A relative path may lead to a file that its full path doesn't, and which therefore can't be saved."""
    try:
        os.lstat(path)
    except OSError as error:
        return error.errno if error.errno in (errno.EACCES, errno.ENAMETOOLONG) else 0
    return 0
