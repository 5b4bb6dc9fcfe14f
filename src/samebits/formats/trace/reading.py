"""Opens a trace: a folder with a stream for each process. Events are loaded only as they are asked for."""

import math
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from samebits.errors import FormatError
from samebits.formats.results.fields import Summary
from samebits.formats.trace import frames, upgrading
from samebits.formats.trace.model import Event, Form, Note, Site, Tally, Value, Written

_T = TypeVar("_T")
_MOST_BRANCHES = 100
_MOST_CHARACTERS = 4096


def _is(kind: type[_T], value: object) -> _T:
    if not isinstance(value, kind):
        raise TypeError(f"{value!r:.40} is no {kind.__name__}")
    return value


def _short(value: object) -> str:
    """A text that each form which refers to it copies."""
    text = _is(str, value)
    if len(text) > _MOST_CHARACTERS:
        raise ValueError(f"{text!r:.40} is over the limit of {_MOST_CHARACTERS:,} characters")
    return text


def _free_form(facts: dict[str, Any], name: str) -> dict[str, Any]:
    level = [facts[name]]
    for _ in range(frames.MAX_DEPTH - 1):
        members = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [item for items in members for item in items if isinstance(item, dict | list)]
        if not level:
            return _is(dict, facts[name])
    raise ValueError(f"{name} {frames.TOO_DEEP}")


def _checked_branch(branch: Site | None) -> Site | None:
    above = branch
    for _ in range(_MOST_BRANCHES + 1):
        if above is None:
            return branch
        above = above.branch
    raise ValueError(f"a line is under more than the limit of {_MOST_BRANCHES} branches")


class Stream:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.rank = self.depth = self.steps = self.events = 0
        self.helper = False
        self.started = 0.0
        self.version = frames.FORMAT_VERSION
        self.environment: dict[str, Any] = {}
        # From each step at which they changed.
        self.settings: list[tuple[int, dict[str, Any]]] = []
        self.with_ops: list[tuple[int, bool]] = []
        self.notes: list[Note] = []
        self.tallies: list[Tally] = []
        # Whether ops ran that no tally holds yet, as in a worker that was killed at work.
        self.busy = False
        # By path. None if the recording didn't look at files.
        self.files: dict[str, Written] | None = None
        # For each of the user's files, a mark for each line, which tells whether it was edited.
        self.sources: dict[str, list[str]] = {}
        # When each frame was written, and how many events there had been by then.
        self._times: list[tuple[int, float]] = []
        # "finished", "stopped" or "crashed". None if the stream was cut short.
        self.end: str | None = None
        self.forms: list[Form] = []
        self._sites: list[Site] = []
        self._values: list[Value] = []
        self._frames = 0
        for frame in frames.read(path):
            try:
                self._take(frame)
            except (TypeError, ValueError, LookupError, AttributeError) as error:
                raise frames.damaged(path, f"frame {self._frames} is malformed ({error})") from None
            self._frames += 1

    def _take(self, frame: frames.Frame) -> None:
        facts = _is(dict, frame.facts)
        step = _is(int, facts["step"])
        self.version = frame.version
        if self.version == 1:
            facts = upgrading.from_version_1(facts, self.events)
        if not self.steps <= step <= self.steps + 1:
            raise ValueError(f"step {step} follows step {self.steps}")
        self.steps = step + bool(facts.get("ends_step"))
        self.events += len(frame.forms)
        if "time" in facts:
            self._times.append((self.events, _is(float, facts["time"])))
        if "process" in facts:
            process = _is(dict, facts["process"])
            self.rank, self.depth = _is(int, process["rank"]), _is(int, process["depth"])
            self.helper, self.started = _is(bool, process["helper"]), _is(float, process["started"])
        if "environment" in facts:
            self.environment = _free_form(facts, "environment")
        if "settings" in facts:
            self.settings.append((step, _free_form(facts, "settings")))
        if "with_ops" in facts:
            self.with_ops.append((step, _is(bool, facts["with_ops"])))
        for file, line, text, via, first, context, branch in facts.get("sites", ()):
            lines = tuple(_is(str, item) for item in context)
            place = _is(str, file), _is(int, line), _short(text), None if via is None else _is(str, via)
            self._sites.append(Site(*place, _is(int, first), lines, _checked_branch(self._site(branch))))
        for kind, order, origin, site, label in facts.get("values", ()):
            texts = _short(kind), _short(order), _is(str, origin)
            self._values.append(Value(*texts, self._site(site), _is(str, label)))
        for kind, name, phase, module, site, *sides in facts.get("forms", ()):
            inputs, outputs = (tuple(self._values[at] for at in side) for side in sides)
            names = _is(str, kind), _is(str, name), _is(str, phase), _is(str, module)
            self.forms.append(Form(*names, self._site(site), inputs, outputs))
        for kind, site, at, time, subject, value, after in facts.get("notes", ()):
            said = _is(float, time), _is(str, subject), _is(str, value), _is(int, after)
            self.notes.append(Note(_is(str, kind), self._site(site), None if at is None else _is(int, at), *said))
        for form, count, total, in_task in facts.get("tallies", ()):
            self.tallies.append(Tally(self.forms[form], _is(int, count), _is(int, total), _is(bool, in_task)))
        self.busy = _is(bool, facts.get("busy", self.busy))
        if "files" in facts:
            self.files = self.files or {}
            for path, site, summary, read_back in facts["files"]:
                self.files[_short(path)] = Written(Summary.from_json(summary), self._site(site), _is(bool, read_back))
        for file, marks in facts.get("sources", ()):
            self.sources[_is(str, file)] = _is(str, marks).split(",")
        if "end" in facts:
            self.end = _is(str, facts["end"])
        if sum(self.forms[form].size for form in frame.forms) != len(frame.digests):
            raise ValueError("its digests don't fit its events")

    def _site(self, index: int | None) -> Site | None:
        return None if index is None else self._sites[index]

    def __iter__(self) -> Iterator[Event]:
        return self.events_from(0)

    def events_from(self, first: int) -> Iterator[Event]:
        """Steps are counted from `first`."""
        forms, total = self.forms, 0
        # A run that is still going may have added frames since.
        for _, frame in zip(range(self._frames), frames.read(self.path), strict=False):
            step, digests, at = frame.facts["step"] - first, frame.digests.tobytes(), 0
            for number, index in enumerate(frame.forms if step >= 0 else (), total):
                form = forms[index]
                end = at + 8 * form.size
                yield Event(form, step, digests[at:end], number)
                at = end
            total += len(frame.forms)

    def time_by(self, number: int) -> float:
        """A time at which an event had taken place."""
        noted = (note.time for note in self.notes if note.after > number)
        written = (time for events, time in self._times if events > number)
        return min(next(noted, math.inf), next(written, math.inf))

    def has_ops(self, step: int) -> bool:
        return next((on for first, on in reversed(self.with_ops) if first <= step), False)

    def settings_at(self, step: int) -> dict[str, Any]:
        return next((settings for first, settings in reversed(self.settings) if first <= step), {})


class Trace:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        if not self.path.exists():
            command = f"samebits record -o {shlex.quote(str(self.path))} ..."
            raise FormatError(f"There is no trace {self.path}. Write one with `{command}`.")
        files = stream_files(self.path) if self.path.is_dir() else [self.path]
        self.streams = sorted(map(Stream, files), key=lambda stream: (stream.rank, stream.depth, stream.started))
        # Those whose events have a fixed order.
        self.ordered = [stream for stream in self.streams if stream.events]
        self.notes = sorted((note for stream in self.streams for note in stream.notes), key=lambda note: note.time)
        looked = [stream.files for stream in self.streams if stream.files is not None]
        # Where several processes wrote one file, the first to start is the last to end.
        self.files = {path: file for files in reversed(looked) for path, file in files.items()} if looked else None

    @property
    def environment(self) -> dict[str, Any]:
        return next((stream.environment for stream in self.ordered + self.streams if stream.environment), {})


def stream_files(folder: Path) -> list[Path]:
    # Copies made on macOS gain a hidden twin for each file.
    return sorted(path for path in folder.glob(f"*{frames.SUFFIX}") if not path.name.startswith("."))


def is_stream(path: Path) -> bool:
    """Whether a file starts as ours do, as far as it goes."""
    try:
        with path.open("rb") as file:
            return frames.MAGIC.startswith(file.read(len(frames.MAGIC)))
    except OSError:
        return False
