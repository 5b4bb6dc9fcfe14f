"""Suspects for a generator that is in another state, and for what a checkpoint lost."""

import re
from collections.abc import Iterator

from samebits.formats.trace.model import Event, Note, Site
from samebits.tools.diff.clues import LIBRARIES, Clues, generator_of, place_of
from samebits.tools.diff.streams import Difference
from samebits.tools.diff.suspect import Kind, Suspect

_OWN_GENERATOR = re.compile(r"\b(default_rng|Generator|Random)\(")
_LOADS = ("load", "load_state_dict")
_OWN = "Save that generator's state with each checkpoint, and restore it after loading."
_OPTIONAL = "Give that code a generator of its own, or run it inside `torch.random.fork_rng()`."


class Resume:
    """A run that loaded a checkpoint when the other didn't, if there is one."""

    def __init__(self, clues: Clues) -> None:
        self.clues = clues
        self.notes: list[Note] = []
        # Its loads in the step of its last one, first to last.
        self.loads: list[Note] = []
        for notes, other in (clues.runs, clues.runs[::-1]):
            loads, others = ([note for note in each if note.kind in _LOADS] for each in (notes, other))
            if len(loads) > len(others):
                known = {(*place_of(note), note.kind, note.step) for note in others}
                last = [note for note in loads if note.step == loads[-1].step]
                self.notes = notes
                self.loads = [note for note in last if (*place_of(note), note.kind, note.step) not in known] or last

    def leaves_out(self, kind: Kind, what: str, advice: str | None = None) -> Iterator[Suspect]:
        for load in self.loads[:1]:
            # The resumed run's own, if it saved before it loaded.
            known = [note for note in self.notes if note.time < load.time] + self.clues.everything
            # A library asks for a state dict for other ends too.
            made = [note for note in known if note.kind == "state_dict" and not (note.site and note.site.via)]
            saves = made + [note for note in known if note.kind == "save"]
            summary = f"{'made' if saves else 'loaded'} a checkpoint that {what}"
            yield Suspect(kind, (saves or [load])[0].site, summary, advice=advice)

    def _restored(self, kind: str, subject: str) -> bool:
        step = self.loads[0].step
        return any((note.kind, note.subject, note.step) == (kind, subject, step) for note in self.notes)

    def generator(self, name: str, described: str = "") -> Iterator[Suspect]:
        """For a run that loaded weights, and not this generator's state."""
        if not self.loads or self._restored("restore", name):
            return
        described = described or f"{LIBRARIES.get(name.removesuffix(' gpu'))}'s generator"
        if any(note.kind == "save" and name in note.value.split(",") for note in self.clues.everything):
            summary = f"loaded a checkpoint that was saved with the state of {described}, and didn't restore it"
            yield Suspect(Kind.RNG_STATE, self.loads[0].site, summary, advice="Restore that state on every resume.")
        else:
            advice = _OWN if "generator" in name else None
            yield from self.leaves_out(Kind.RNG_STATE, f"leaves out the state of {described}", advice)

    def update(self, numbers: bool) -> Iterator[Suspect]:
        """For an optimizer's step that differs, in its `numbers` or its tensors."""
        parts = ["optimizer", "scheduler"] if numbers else ["optimizer"]
        for part in [part for part in parts if self.loads and not self._restored("load_state_dict", part)][:1]:
            if any((note.kind, note.subject) == ("state_dict", part) for note in self.clues.everything):
                load = next((note for note in self.loads if note.kind == "load_state_dict"), self.loads[0])
                yield Suspect(Kind.CHECKPOINT, load.site, f"loaded a checkpoint, but not the {part}'s state")
            else:
                yield from self.leaves_out(Kind.CHECKPOINT, f"leaves out the {part}'s state")

    def draws(self) -> Iterator[Suspect]:
        """Global generators that the run drew from, and neither restored nor seeded again."""
        later = [note for note in self.notes if note.time > self.loads[0].time]
        seeded = {note.subject for note in later if note.kind == "seed" and note.step is not None}
        for library in LIBRARIES:
            if library not in seeded and any((note.kind, note.subject) == ("draw", library) for note in later):
                yield from self.generator(library)

    def data(self) -> Iterator[Suspect]:
        """For data that differs, with no other sign of why."""
        if any(note.site and _OWN_GENERATOR.search(note.site.text) for note in self.clues.notes("seed")):
            yield from self.leaves_out(Kind.RNG_STATE, "may leave out the state of a generator of your own", _OWN)
        yield from self.leaves_out(Kind.CHECKPOINT, "may leave out the place in the data, or other state")


def moved(clues: Clues, library: str = "") -> Iterator[Suspect]:
    """From the first draw, or pass of a loader, that found its generator in another state."""
    yield from _persistent_workers(clues)
    ours, theirs = clues.by_moment("draw", "pass")
    pairs = [(a, theirs[key]) for key, a in ours.items() if key in theirs and a.subject.startswith(library)]
    found = next(((a, b) for a, b in pairs if a.value.partition(" ")[0] != b.value.partition(" ")[0]), None)
    if found is None:
        return
    draw = found[0]
    name = draw.subject.partition(" at ")[0].partition(" with ")[0]
    described = "the loader's own generator" if name == "torch generator" and _by_loader(draw) else ""
    yield from Resume(clues).generator(name, described or ("generator" in name) * generator_of(draw))
    for mine, other, until in ((ours, theirs, found[0]), (theirs, ours, found[1])):
        lone = (note for key, note in mine.items() if key not in other and note.time < until.time)
        for note in [note for note in lone if note.subject.startswith(name) and not Resume(clues).loads][-1:]:
            yield extra_draw(note.site, _by_loader(note))
    yield Suspect(Kind.RNG_STATE, draw.site, f"found {described or generator_of(draw)} in another state")


def _by_loader(note: Note) -> bool:
    return note.kind == "pass" or note.value.endswith(" loader")


def extra_draw(site: Site | None, by_loader: bool = False) -> Suspect:
    if by_loader:
        summary = "went through a loader in one run only. Each pass draws a seed, which shifts later draws"
        return Suspect(Kind.RNG_STATE, site, summary, advice="Give that loader `generator=torch.Generator()`.")
    summary = "drew random numbers in one run only, which shifts later draws"
    return Suspect(Kind.RNG_STATE, site, summary, advice=_OPTIONAL)


def _persistent_workers(clues: Clues) -> Iterator[Suspect]:
    ours, theirs = clues.by_moment("pass")
    ways = ({a.value.split()[-1], theirs[key].value.split()[-1]} for key, a in ours.items() if key in theirs)
    if {"kept", "new"} in ways and (notes := clues.notes("persistent")):
        summary = (
            "made a loader with persistent workers, whose generators went on in one run and began anew in the other"
        )
        advice = "Set `persistent_workers=False`, so that each pass seeds its workers."
        yield Suspect(Kind.RNG_STATE, notes[0].site, summary, advice=advice)


def _state(event: Event) -> bytes:
    return next(digest for value, digest in event.values("inputs") if value.type == "generator")


def recomputed(difference: Difference) -> Iterator[Suspect]:
    """Draws in a backward pass that don't repeat those of the forward pass."""
    for run, stream in enumerate((difference.a, difference.b)):
        events = [event for gap in difference.gaps for event in gap[run]]
        events += (difference.events or ())[run : run + 1]
        draws = [event for event in events if event.form.draws and event.form.phase == "backward"]
        if draws:
            forward = {_state(event) for event in stream if event.form.draws and event.form.phase != "backward"}
            for event in [event for event in draws if _state(event) not in forward][:1]:
                summary = "drew other random numbers in a recomputation than in its forward pass"
                advice = "Leave `preserve_rng_state=True` in `torch.utils.checkpoint.checkpoint`."
                yield Suspect(Kind.RNG_STATE, event.form.site, summary, advice=advice)
