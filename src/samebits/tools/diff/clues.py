"""The notes that two runs took before their first difference."""

from collections import defaultdict
from collections.abc import Iterator

from samebits.formats.trace.model import Note, Site
from samebits.formats.trace.reading import Stream, Trace
from samebits.tools.diff.traces import Comparison

LIBRARIES = {"numpy": "NumPy", "random": "Python", "torch": "torch", "numba": "Numba"}


def place_of(note: Note) -> tuple[str, ...]:
    """The same in a copy of the script in another folder."""
    return (note.site.file.rpartition("/")[2], note.site.text) if note.site else ()


def generator_of(note: Note) -> str:
    library = LIBRARIES.get(note.subject.partition(" ")[0], "a")
    return f"a {library} generator" if "generator" in note.subject else f"{library}'s global generator"


def _before(trace: Trace, stream: Stream, step: int, reach: int) -> list[Note]:
    notes = [note for note in stream.notes if note.after <= reach and (note.step or 0) <= step]
    # Other ranks' notes can't explain what began on this one. A parent's and a worker's have no rank to trust.
    others = (each for each in trace.streams if each is not stream and (each.rank == stream.rank or not each.steps))
    latest = stream.time_by(reach)
    notes += [note for other in others for note in other.notes if note.time <= latest]
    return sorted(notes, key=lambda note: note.time)


class Clues:
    """With `whole`, or with no difference at a known point, all notes count."""

    def __init__(self, found: Comparison, whole: bool = False) -> None:
        self.everything = found.a.notes + found.b.notes
        self.runs = [found.a.notes, found.b.notes]
        # The step of the difference, as each run counts.
        self.steps: tuple[int, int] | None = None
        self.skipped = 0, 0
        at = found.difference
        if not whole and at is not None and at.step is not None and at.reach is not None:
            self.skipped = next(pair.skipped for pair in found.pairs if pair.a is at.a)
            self.steps = at.step, at.step - self.skipped[0] + self.skipped[1]
            sides = zip((found.a, found.b), (at.a, at.b), self.steps, at.reach, strict=True)
            self.runs = [_before(*side) for side in sides]

    def notes(self, kind: str) -> list[Note]:
        """Those nearest to the difference come first."""
        return [note for notes in self.runs for note in reversed(notes) if note.kind == kind]

    def changed(self, kind: str) -> Iterator[tuple[Note, Note]]:
        """Notes from one line, about one subject, whose values differ."""
        groups: dict[tuple[str, ...], tuple[dict[str, Note], dict[str, Note]]] = defaultdict(lambda: ({}, {}))
        for run, notes in enumerate(self.runs):
            for note in notes:
                if note.kind == kind:
                    groups[*place_of(note), note.subject][run][note.value] = note
        for x, y in reversed(groups.values()):
            # Workers run ahead by different amounts, so one run may just have more notes.
            if x.keys() - y.keys() and y.keys() - x.keys():
                yield next(x[v] for v in x if v not in y), next(y[v] for v in y if v not in x)

    def is_mixed(self, note: Note) -> bool:
        """Whether its line also left a note that is the same in both runs."""
        ours, theirs = (
            {(each.subject, each.value) for each in notes if (each.kind, each.site) == (note.kind, note.site)}
            for notes in self.runs
        )
        return bool(ours & theirs)

    def settings(self, kind: str) -> tuple[Note, Note] | None:
        """The first notes of a kind whose values differ, wherever they were taken."""
        ours, theirs = ([note for note in notes if note.kind == kind] for notes in self.runs)
        return next(((a, b) for a, b in zip(ours, theirs, strict=False) if a.value != b.value), None)

    def by_moment(self, *kinds: str) -> list[dict[tuple[object, ...], Note]]:
        """Each run's first note for each line, generator and step, with the steps counted alike."""
        firsts: list[dict[tuple[object, ...], Note]] = [{}, {}]
        for run, notes in enumerate(self.runs):
            for note in notes:
                if note.kind in kinds and note.step is not None and note.step >= self.skipped[run]:
                    generator = note.subject.partition(" at ")[0].partition(" with ")[0]
                    key = *place_of(note), note.kind, generator, note.step - self.skipped[run]
                    firsts[run].setdefault(key, note)
        return firsts

    def setter(self, subject: str) -> Site | None:
        """The line that last chose a setting."""
        return next((note.site for note in self.notes("setting") if note.subject == subject), None)
