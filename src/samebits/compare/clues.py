"""Suspects among the notes of two runs: seeds, orders and files that may have led to different values."""

import re
from collections import defaultdict
from collections.abc import Iterator

from samebits.compare.suspect import Suspect
from samebits.compare.text import short_path
from samebits.trace.model import Note, Site

_LIBRARIES = {"numpy": "NumPy", "random": "Python", "torch": "torch"}
_OWN_GENERATOR = re.compile(r"\b(default_rng|Generator|Random)\(")
_ORDERS = {
    "listing": ("listing", "listed a folder, and got its entries in another order"),
    "set": ("hash_seed", "walked through a set, whose order changes with the hash seed"),
    "objects": ("object_set", "walked through a set of objects, whose order changes with their addresses"),
}


def _place(note: Note) -> tuple[str, ...]:
    """The same in a copy of the script in another folder."""
    return (note.site.file.rpartition("/")[2], note.site.text) if note.site else ()


def _generator(note: Note) -> str:
    library = _LIBRARIES.get(note.subject.partition(" ")[0], "a")
    return f"a {library} generator" if "generator" in note.subject else f"{library}'s global generator"


class Clues:
    """The notes that two runs took up to a step. Those nearest to it come first."""

    def __init__(self, a: list[Note], b: list[Note], steps: tuple[int, int] | None, library: str = "") -> None:
        self.everything = a + b
        self._steps = steps or (0, 0)
        self.runs = [
            [note for note in notes if steps is None or note.step is None or note.step <= steps[run]]
            for run, notes in enumerate((a, b))
        ]
        # If given, only this library's generators are suspects.
        self.library = library

    def notes(self, kind: str) -> list[Note]:
        return [note for notes in self.runs for note in reversed(notes) if note.kind == kind]

    def _by_place(self, kind: str) -> Iterator[tuple[list[Note], list[Note]]]:
        groups: dict[tuple[str, ...], tuple[list[Note], list[Note]]] = defaultdict(lambda: ([], []))
        for run, notes in enumerate(self.runs):
            for note in notes:
                if note.kind == kind:
                    groups[*_place(note), note.subject.partition(" at ")[0]][run].append(note)
        return reversed(groups.values())

    def changed(self, kind: str) -> Iterator[tuple[Note, Note]]:
        """Notes from one line, about one subject, whose values differ."""
        for ours, theirs in self._by_place(kind):
            # Workers run ahead by different amounts, so one run may just have more notes.
            x, y = ({note.value: note for note in notes} for notes in (ours, theirs))
            if x.keys() - y.keys() and y.keys() - x.keys():
                yield next(x[v] for v in x if v not in y), next(y[v] for v in y if v not in x)

    def leftovers(self) -> Iterator[Suspect]:
        for note in self.notes("leftover"):
            yield Suspect(
                "leftover_file", note.site, f"read {short_path(note.subject)}, which an earlier run wrote", "leftover"
            )

    def seeds(self) -> Iterator[Suspect]:
        for a, b in self.changed("seed"):
            # A loader seeds its workers from a number that it drew.
            text = a.site.text if a.site else ""
            if a.step is not None or not ("DataLoader" in text or self._moved("torch")):
                summary = f"seeded {_LIBRARIES.get(a.subject)} with {a.value} in one run and {b.value} in the other"
                yield Suspect("hash_seed" if re.search(r"\bhash\(", text) else "seed", a.site, summary, "seed")

    def orders(self) -> Iterator[Suspect]:
        for noted, (kind, summary) in _ORDERS.items():
            yield from (Suspect(kind, a.site, summary, noted) for a, _ in self.changed(noted))
        for a, _ in self.changed("hash"):
            yield Suspect("hash_seed", a.site, "called hash(), whose result changes with the hash seed", "hash")

    def completions(self) -> Iterator[Suspect]:
        for note in self.notes("completion"):
            yield Suspect(
                "completion_order", note.site, f"took results as they finished ({note.subject})", "completion"
            )

    def gatherings(self) -> Iterator[Suspect]:
        for note in self.notes("gathered"):
            yield Suspect("completion_order", note.site, f"collected results as they finished, in {note.subject}")

    def unseeded(self) -> Iterator[Suspect]:
        notes = [note for note in self.notes("unseeded") if note.subject.startswith(self.library)]
        # For a global generator the line to edit comes before its first draw.
        first = {note.subject: note for note in notes if "global" in note.subject}
        # One that a library made for its own ends is less likely than the user's.
        for note in sorted(notes, key=lambda note: bool(note.site and note.site.via)):
            if note.subject not in first:
                summary = f"made a {_LIBRARIES.get(note.subject)} generator with no seed"
                yield Suspect("unseeded", note.site, summary, "unseeded")
            elif note is first[note.subject]:
                yield Suspect(
                    "unseeded", note.site, f"drew from {_generator(note)}, which nothing had seeded", "unseeded"
                )

    def entropy(self) -> Iterator[Suspect]:
        for note in self.notes("entropy"):
            yield Suspect("entropy", note.site, "took random bytes from the operating system", "entropy")

    def shared(self) -> Iterator[Suspect]:
        for notes in self.runs:
            draws = [note for note in notes if note.kind == "draw" and note.step is not None]
            for name in dict.fromkeys(note.subject for note in draws if note.subject.startswith(self.library)):
                drawn = [(note.value.partition(" ")[2], note) for note in reversed(draws) if note.subject == name]
                if len({who.replace("loader", "main") for who, _ in drawn}) > 1:
                    for who, note in drawn:
                        if who not in ("main", "loader"):
                            summary = f"drew from {_generator(note)} in a thread, while another thread uses it too"
                            yield Suspect("shared_generator", note.site, summary, "shared")

    def uninitialised(self) -> Iterator[Suspect]:
        for note in self.notes("empty"):
            yield unwritten(note.site)

    def _moved(self, library: str) -> Note | None:
        """The first draw that found its generator in another state."""
        firsts: list[dict[tuple[object, ...], Note]] = [{}, {}]
        for run, notes in enumerate(self.runs):
            for note in notes:
                if note.kind == "draw" and note.step is not None and note.subject.startswith(library):
                    key = *_place(note), re.split(" at | with ", note.subject)[0], note.step - self._steps[run]
                    firsts[run].setdefault(key, note)
        pairs = ((a, firsts[1][key]) for key, a in firsts[0].items() if key in firsts[1])
        return next((a for a, b in pairs if a.value.split()[0] != b.value.split()[0]), None)

    def states(self) -> Iterator[Suspect]:
        if (draw := self._moved(self.library)) is not None:
            yield from self.checkpoint(draw.subject.partition(" ")[0])
            yield Suspect("rng_state", draw.site, f"found {_generator(draw)} in another state")

    def _resumed(self) -> tuple[list[Note], Note] | None:
        """The notes of the run that loaded a checkpoint when the other didn't, and its first load of that step."""
        for notes, other in (self.runs, self.runs[::-1]):
            loads, others = ([note for note in each if note.kind == "load_state_dict"] for each in (notes, other))
            if len(loads) > len(others):
                return notes, next(note for note in loads if note.step == loads[-1].step)
        return None

    def _leaves_out(self, kind: str, what: str) -> Iterator[Suspect]:
        if (resumed := self._resumed()) is not None:
            notes, load = resumed
            # The resumed run's own, if it saved before it loaded.
            known = [note for note in notes if note.time < load.time] + self.everything
            saves = [note for wanted in ("state_dict", "save") for note in known if note.kind == wanted]
            yield Suspect(kind, (saves or [load])[0].site, f"{'made' if saves else 'loaded'} a checkpoint that {what}")

    def _restored(self, kind: str, subject: str) -> bool:
        notes, load = self._resumed() or ([], None)
        return any(load and (note.kind, note.subject, note.step) == (kind, subject, load.step) for note in notes)

    def checkpoint(self, library: str) -> Iterator[Suspect]:
        """A run that loaded weights, and not this library's generator state."""
        if not self._restored("restore", library):
            yield from self._leaves_out("rng_state", f"leaves out the state of {_LIBRARIES.get(library)}'s generator")

    def lost_update(self, numbers: bool) -> Iterator[Suspect]:
        """For an optimizer's step that differs, in its `numbers` or its tensors, after a resume."""
        if (resumed := self._resumed()) is None:
            return
        parts = ["optimizer", "scheduler"] if numbers else ["optimizer"]
        for part in [part for part in parts if not self._restored("load_state_dict", part)][:1]:
            if any((note.kind, note.subject) == ("state_dict", part) for note in self.everything):
                yield Suspect("checkpoint", resumed[1].site, f"loaded a checkpoint, but not the {part}'s state")
            else:
                yield from self._leaves_out("checkpoint", f"leaves out the {part}'s state")

    def lost_draws(self) -> Iterator[Suspect]:
        """Global generators that a resumed run drew from, and neither restored nor seeded again."""
        notes, load = self._resumed() or ([], None)
        later = [note for note in notes if load and note.time > load.time]
        seeded = {note.subject for note in later if note.kind == "seed" and note.step is not None}
        for library in _LIBRARIES:
            if library not in seeded and any((note.kind, note.subject) == ("draw", library) for note in later):
                yield from self.checkpoint(library)

    def lost_data(self) -> Iterator[Suspect]:
        """For data that differs after a resume, with no other sign of why."""
        if any(note.site and _OWN_GENERATOR.search(note.site.text) for note in self.notes("seed")):
            yield from self._leaves_out("rng_state", "may leave out the state of a generator of your own")
        yield from self._leaves_out("checkpoint", "may leave out the place in the data, or other state")

    def branches(self) -> Iterator[Suspect]:
        """Tests that came out another way in the step that differs, or in the one before."""
        ways: dict[tuple[int, Site | None], tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
        for run, notes in enumerate(self.runs):
            for note in notes:
                if note.kind == "test" and note.step is not None and note.step >= self._steps[run] - 1:
                    ways[note.step - self._steps[run], note.site][run].add(note.subject)
        for (_, site), (ours, theirs) in reversed(ways.items()):
            if ours and theirs and ours != theirs:
                yield Suspect("control_flow", site, "went another way")

    def setter(self, subject: str) -> Site | None:
        """The line that last chose a setting."""
        return next((note.site for note in self.notes("setting") if note.subject == subject), None)

    def loader_line(self) -> tuple[Site | None, bool]:
        """The line that makes data depend on the workers, and whether it draws random numbers."""
        draws = [n for n in self.notes("draw") if n.step is None and n.value.endswith(" loader")]
        return next(((note.site, note in draws) for note in draws + self.notes("loader")), (None, False))


def unwritten(site: Site | None) -> Suspect:
    return Suspect(
        "uninitialised", site, "allocated memory that was read before all of it was written", "uninitialised"
    )
