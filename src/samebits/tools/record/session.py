"""One process's stream: its tables, its notes and its file. It needs no torch, so notes can come before the import."""

import json
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Queue
from typing import Any

from samebits.formats.results.evidence import Evidence
from samebits.formats.trace import frames
from samebits.formats.trace.redacting import Arguments
from samebits.mode.settings import current_rank
from samebits.tools.record import places, source, state
from samebits.tools.record.places import Place
from samebits.tools.record.plan import Plan

# type, order, origin, place, label
ValueRow = tuple[str, str, str, Place | None, str]
# kind, name, phase, module, place, inputs, outputs
FormRow = tuple[str, str, str, str, Place | None, tuple[ValueRow, ...], tuple[ValueRow, ...]]

_MOST_FRAMES_WAITING = 8
EVIDENCE = ".evidence"


@dataclass
class Writing:
    # The line that last wrote the file, and its size before the run added to it.
    place: Place
    start: int
    appends: bool
    read_back: bool = False


class Session:
    def __init__(self, plan: Plan, depth: int = 0, helper: bool = False, name: str | None = None) -> None:
        """A `helper` is a worker process. Timing orders its events, so they are only tallied."""
        self.plan, self.depth, self.helper = plan, depth, helper
        self.step = self.rank = self.events = 0
        self.started = time.time()
        self.noted: dict[Hashable, int] = {}
        self.forms: list[FormRow] = []
        self.arguments = Arguments(sys.orig_argv[1:])
        self.evidence = Evidence()
        self.evidence.names.add(str(os.getpid()))
        self.reads_clock = False
        # What the main thread is doing: its phase, and the line that called `backward` while that runs.
        self.phase = "forward"
        self.backward_place: Place | None = None
        # The files that the run wrote, and the folders that it made or saved in.
        self.written: dict[str, Writing] = {}
        self.folders: dict[str, None] = {}
        self.forked: set[int] = set()
        self.closed = False
        self.lock = threading.RLock()
        self._path = os.path.join(plan.path, name or f"{os.getpid()}-{os.urandom(4).hex()}{frames.SUFFIX}")
        self._file: int | None = None
        self._failed = False
        self._numbers: dict[str, dict[Hashable, int]] = {"sites": {}, "values": {}, "forms": {}, "sources": {}}
        self._unwritten: dict[str, list[Any]] = {}
        self._last_facts: dict[str, Any] = {}
        self._waiting: Queue[Callable[[], bytes] | None] | None = None

    @property
    def path(self) -> Path:
        return Path(self._path)

    def _number(self, table: str, key: Hashable, describe: Callable[[], Any]) -> int:
        numbers = self._numbers[table]
        with self.lock:
            if key not in numbers:
                row = describe()
                numbers[key] = len(numbers)
                self._unwritten.setdefault(table, []).append(row)
            return numbers[key]

    def site(self, place: Place | None) -> int | None:
        if place is None:
            return None

        def describe() -> list[Any]:
            with state.unwatched():
                line = source.branch(place)
                self.source(place.file)
                above = None if line is None else self._number("sites", (place.file, line), lambda: branch(line))
                return [*_shown(place), above]

        def branch(line: int) -> list[Any]:
            return [*_shown(places.at(place.file, line)), None]

        return self._number("sites", place, describe)

    def source(self, file: str) -> None:
        if (file not in self._numbers["sources"]) and places.is_users(file):
            self._number("sources", file, lambda: [file, source.marks(file)])

    def form(self, row: FormRow) -> int:
        def value(value: ValueRow) -> int:
            return self._number("values", value, lambda: [*value[:3], self.site(value[3]), value[4]])

        def describe() -> list[Any]:
            self.forms.append(row)
            return [*row[:4], self.site(row[4]), [*map(value, row[5])], [*map(value, row[6])]]

        return self._number("forms", row, describe)

    def note(self, kind: str, place: Place, subject: str, value: str) -> None:
        with self.lock:
            row = [kind, self.site(place), None if self.helper else self.step, time.time(), subject, value, self.events]
            self._unwritten.setdefault("notes", []).append(row)
            # A worker may be ended at any moment.
            if self.helper:
                self.write({})

    def begin(self) -> None:
        if not self._last_facts:
            self.write({})

    def set_busy(self) -> None:
        """Show that this process has tallies to come, so that they are missed if it is killed."""
        if not self._last_facts.get("busy"):
            self.write({"busy": True})

    def write(
        self,
        facts: dict[str, Any],
        forms: list[int] | None = None,
        digests: Callable[[], tuple[list[int], bytes]] = lambda: ([], b""),
        later: bool = False,
    ) -> None:
        """Append a frame. `digests` gives its measures too. With `later` it waits for a GPU, on another thread."""
        with self.lock:
            if self.closed:
                return
            self.rank = max(self.rank, current_rank())
            process = {"rank": self.rank, "depth": self.depth, "helper": self.helper, "started": self.started}
            facts = {"step": self.step, "process": process, "time": time.time(), **facts, **self._unwritten}
            self._unwritten = {}
            for name in ("process", "settings", "with_ops", "busy"):
                if name in facts and self._last_facts.get(name) == facts[name]:
                    del facts[name]
                elif name in facts:
                    self._last_facts[name] = facts[name]
            if later and self._waiting is None:
                self._start_writer()
            if self._waiting is None:
                self._append(frames.encode(facts, forms or [], *digests()))
            else:
                self._waiting.put(lambda: frames.encode(facts, forms or [], *digests()))

    def _start_writer(self) -> None:
        waiting = self._waiting = Queue(_MOST_FRAMES_WAITING)

        def serve() -> None:
            while (frame := waiting.get()) is not None:
                try:
                    self._append(frame())
                except RuntimeError as error:
                    self._fail(str(error))
                # The frame holds GPU memory, which must not be freed while the interpreter shuts down.
                del frame
                waiting.task_done()
            waiting.task_done()

        with state.unwatched():
            threading.Thread(target=serve, name="samebits writer", daemon=True).start()

    def _append(self, data: bytes) -> None:
        if self._failed:
            return
        try:
            if self._file is None:
                with state.unwatched():
                    self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
                data = frames.HEADER + data
            while data:
                data = data[os.write(self._file, data) :]
        except OSError as error:
            self._fail(str(error.strerror))

    def _fail(self, why: str) -> None:
        # The run is worth more than its trace.
        if not self._failed:
            self._failed = True
            with suppress(OSError):
                print(f"samebits: the trace {self._path} ends here, and the run goes on: {why}.", file=sys.stderr)

    def close(self, end: str, facts: dict[str, Any] | None = None) -> None:
        with self.lock:
            if self._last_facts or self._unwritten or facts:
                self.write({**(facts or {}), "end": end})
            if self.plan.files == "evidence":
                with state.unwatched(), suppress(OSError):
                    Path(self._path).with_suffix(EVIDENCE).write_text(json.dumps(self.evidence.dump()))
            self.closed = True
            if self._waiting is not None:
                self._waiting.put(None)
                self._waiting.join()
                self._waiting = None
            if self._file is not None:
                os.close(self._file)
                self._file = None


def _shown(place: Place) -> list[Any]:
    return [place.file, place.line, source.text(place.file, place.line).strip(), place.via, *source.context(place)]
