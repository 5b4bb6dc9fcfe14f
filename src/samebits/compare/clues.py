"""Suspects among the notes of two runs: seeds, orders and files that may have led to different values."""

from collections import defaultdict
from collections.abc import Iterator

from samebits.compare.suspect import Suspect
from samebits.compare.text import short_path
from samebits.trace.model import Note, Site

_LIBRARIES = {"numpy": "NumPy", "random": "Python", "torch": "torch"}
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
            if a.step is not None or "DataLoader" not in (a.site.text if a.site else ""):
                summary = f"seeded {_LIBRARIES.get(a.subject)} with {a.value} in one run and {b.value} in the other"
                yield Suspect("seed", a.site, summary, "seed")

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

    def states(self) -> Iterator[Suspect]:
        """The first draw that found its generator in another state."""
        firsts: list[dict[tuple[object, ...], Note]] = [{}, {}]
        for run, notes in enumerate(self.runs):
            for note in notes:
                if note.kind == "draw" and note.step is not None and note.subject.startswith(self.library):
                    firsts[run].setdefault((*_place(note), note.subject.partition(" at ")[0], note.step), note)
        for key, a in firsts[0].items():
            if key in firsts[1] and a.value.split()[0] != firsts[1][key].value.split()[0]:
                yield from self.checkpoint(a.subject.partition(" ")[0])
                yield Suspect("rng_state", a.site, f"found {_generator(a)} in another state")
                return

    def checkpoint(self, library: str) -> Iterator[Suspect]:
        """A run that loaded weights, and not this library's generator state."""
        for notes, other in (self.runs, self.runs[::-1]):
            loads, others = ([note for note in each if note.kind == "load_state_dict"] for each in (notes, other))
            restored = {note.step for note in notes if note.kind == "restore" and note.subject == library}
            if len(loads) <= len(others) or loads[-1].step in restored:
                continue
            what = f"a checkpoint that leaves out the state of {_LIBRARIES.get(library)}'s generator"
            # The resumed run's own, if it saved before it loaded.
            known = [note for note in notes if note.time < loads[-1].time] + self.everything
            saves = [note for kind in ("state_dict", "save") for note in known if note.kind == kind]
            yield Suspect("rng_state", (saves or loads)[0].site, f"{'made' if saves else 'loaded'} {what}")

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
