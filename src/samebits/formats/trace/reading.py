"""Opens a trace: a folder with a stream for each process. Events are loaded only as they are asked for."""

import math
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from samebits.errors import FormatError
from samebits.formats.results.fields import Summary
from samebits.formats.schemas import checked
from samebits.formats.trace import frames, measures, upgrading
from samebits.formats.trace.measures import Measure, losses_in
from samebits.formats.trace.model import Event, Form, Note, Site, Tally, Value, Written
from samebits.formats.trace.schema import Facts

_MOST_BRANCHES = 100


def _checked_branch(branch: Site | None) -> Site | None:
    above = branch
    for _ in range(_MOST_BRANCHES + 1):
        if above is None:
            return branch
        above = above.branch
    raise ValueError(f"a line is under more than the limit of {_MOST_BRANCHES} branches")


class Measured(NamedTuple):
    """An event, with a measure for each of its inputs and outputs."""

    event: Event
    measures: list[Measure]
    # In a frame that ends a step: a hash of the optimizers' hyperparameters, if they are PyTorch's own.
    optimizer: int
    # A hash of the reductions and roots of the step's collectives, until the frame's end.
    collectives: int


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
                raise frames.damaged(path, f"frame {self._frames} is malformed ({str(error).rstrip('.')})") from None
            self._frames += 1

    def _take(self, frame: frames.Frame) -> None:
        self.version = frame.version
        facts = checked(upgrading.from_version_1(frame.facts, self.events) if self.version == 1 else frame.facts, Facts)
        if not self.steps <= facts.step <= self.steps + 1:
            raise ValueError(f"step {facts.step} follows step {self.steps}")
        self.steps = facts.step + facts.ends_step
        self.events += len(frame.forms)
        if facts.time is not None:
            self._times.append((self.events, facts.time))
        if (process := facts.process) is not None:
            self.rank, self.depth = process.rank, process.depth
            self.helper, self.started = process.helper, process.started
        if facts.environment is not None:
            self.environment = facts.environment
        if facts.settings is not None:
            self.settings.append((facts.step, facts.settings))
        if facts.with_ops is not None:
            self.with_ops.append((facts.step, facts.with_ops))
        if facts.busy is not None:
            self.busy = facts.busy
        if facts.end is not None:
            self.end = facts.end
        for file, line, text, via, first, context, branch in facts.sites:
            self._sites.append(Site(file, line, text, via, first, context, _checked_branch(self._site(branch))))
        for kind, order, origin, site, label in facts.values:
            self._values.append(Value(kind, order, origin, self._site(site), label))
        for kind, name, phase, module, site, *sides in facts.forms:
            inputs, outputs = (tuple(self._values[at] for at in side) for side in sides)
            self.forms.append(Form(kind, name, phase, module, self._site(site), inputs, outputs))
        for kind, site, step, time, subject, value, after in facts.notes:
            self.notes.append(Note(kind, self._site(site), step, time, subject, value, after))
        for form, count, total, in_task in facts.tallies:
            self.tallies.append(Tally(self.forms[form], count, total, in_task))
        if facts.files is not None:
            self.files = self.files or {}
            for path, site, summary, read_back in facts.files:
                self.files[path] = Written(Summary.from_json(summary), self._site(site), read_back)
        for file, marks in facts.sources:
            self.sources[file] = marks.split(",")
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

    def measured(self, first: int = 0, kinds: tuple[str, ...] = ()) -> Iterator[Measured]:
        """The events from step `first`, with their own step numbers: all, or those of some kinds."""
        total = 0
        for _, frame in zip(range(self._frames), frames.read(self.path), strict=False):
            step, at, total = frame.facts["step"], 0, total + len(frame.forms)
            if step < first or (kinds and not any(self.forms[index].kind in kinds for index in frame.forms)):
                continue
            try:
                found = measures.decode(frame.measures, len(frame.digests))
            except ValueError as error:
                raise frames.damaged(self.path, f"a frame of step {step} is malformed ({error})") from None
            digests, hashes = frame.digests.tobytes(), [frame.facts.get(x, 0) for x in ("optimizer", "collectives")]
            for number, index in enumerate(frame.forms, total - len(frame.forms)):
                form = self.forms[index]
                end = at + form.size
                if not kinds or form.kind in kinds:
                    yield Measured(Event(form, step, digests[8 * at : 8 * end], number), found[at:end], *hashes)
                at = end

    def losses(self) -> dict[int, list[float]]:
        """By step, each single number that a backward pass began from. Traces before version 3 have none."""
        found: dict[int, list[float]] = {}
        for event, values, *_ in self.measured(kinds=("loss",)):
            if numbers := losses_in(values):
                found.setdefault(event.step, []).extend(numbers)
        return found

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
