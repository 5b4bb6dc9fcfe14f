"""Suspects that make values differ outside torch: seeds, generators, orders and memory."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain

from samebits.formats.trace.model import Note, Site
from samebits.formats.trace.redacting import disguised
from samebits.launcher import libraries
from samebits.tools.diff.clues import LIBRARIES, Clues, generator_of
from samebits.tools.diff.suspect import Intervention, Kind, Suspect, intervention_at

_ORDERS = {
    "listing": (Kind.LISTING, "listed a folder, and got its entries in another order"),
    "set": (Kind.HASH_SEED, "walked through a set, whose order changes with the hash seed"),
    "objects": (Kind.OBJECT_SET, "walked through a set of objects, whose order changes with their addresses"),
    "hash": (Kind.HASH_SEED, "called hash(), whose result changes with the hash seed"),
}
_SEEDERS = {"random": "random.seed", "numpy": "np.random.seed", "torch": "torch.manual_seed"}


def seen_to_vary(clues: Clues, library: str = "") -> Iterator[Suspect]:
    """With `library`, the generators of no other are suspects."""
    for noted, (kind, summary) in _ORDERS.items():
        for a, b in clues.changed(noted):
            # A note's subject stands for the sorted items, so this is a run that sorting would change.
            run = int(b.value != b.subject)
            yield Suspect(kind, a.site, summary, intervention_at(noted, a.site), run=run, mixed=clues.is_mixed(a))
    yield from volatile_seeds(clues, library)
    derived = any(clues.changed("derived"))
    # The seeds in a worker follow the one that its loader drew.
    yield from (_seed(clues, a, b) for a, b in _seeds(clues, "seed", library) if a.step is not None or not derived)


def volatile_seeds(clues: Clues, library: str = "") -> Iterator[Suspect]:
    """Those taken from the clock or the process id, which no other suspect can have changed."""
    return (_seed(clues, a, b) for a, b in _seeds(clues, "volatile", library))


def _seeds(clues: Clues, kind: str, library: str) -> Iterator[tuple[Note, Note]]:
    for a, b in clues.changed(kind):
        if a.subject.startswith(library) and disguised(a.value) != b.value and disguised(b.value) != a.value:
            yield a, b


def _seed(clues: Clues, a: Note, b: Note) -> Suspect:
    hidden = "#" in a.value + b.value
    values = "another value in each run" if hidden else f"{a.value} in one run and {b.value} in the other"
    kind = Kind.HASH_SEED if a.site and re.search(r"\bhash\(", a.site.text) else Kind.SEED
    summary = f"seeded {LIBRARIES.get(a.subject)} with {values}"
    return Suspect(kind, a.site, summary, intervention_at("seed", a.site), mixed=clues.is_mixed(a))


def of_values(clues: Clues, orders_first: bool = False) -> Iterator[Suspect]:
    """Those that may have varied, of which the user's own come before a library's."""
    orders, draws = _orders(clues), unseeded(clues)
    found = chain(shared(clues), *((orders, draws) if orders_first else (draws, orders)), _entropy(clues))
    yield from sorted(found, key=lambda suspect: bool(suspect.site and suspect.site.via))
    for note in clues.notes("gathered"):
        summary = f"collected results as they finished, in {note.subject}"
        yield Suspect(Kind.COMPLETION_ORDER, note.site, summary, Intervention("serial"))


def _orders(clues: Clues) -> Iterator[Suspect]:
    for note in clues.notes("native"):
        summary = f"called {note.subject}' {note.value}, whose order changes from run to run"
        advice = libraries.order_advice_for(note.subject)
        yield Suspect(Kind.ORDER, note.site, summary, intervention_at("native", note.site), advice)
    for note in clues.notes("completion"):
        summary = f"took results as they finished ({note.subject})"
        yield Suspect(Kind.COMPLETION_ORDER, note.site, summary, intervention_at("completion", note.site))


def _entropy(clues: Clues) -> Iterator[Suspect]:
    for note in clues.notes("entropy"):
        summary = "took random bytes from the operating system"
        yield Suspect(Kind.ENTROPY, note.site, summary, intervention_at("entropy", note.site))


def unseeded(clues: Clues, library: str = "") -> Iterator[Suspect]:
    uses = [note for note in clues.notes("global") if note.subject.startswith(library)]
    only_saved = []
    for name in dict.fromkeys(note.subject for note in uses):
        states = [{n.value for n in notes if (n.kind, n.subject) == ("global", name)} for notes in clues.runs]
        if states[0] != states[1]:
            # The line to edit comes before the first draw.
            note = min((note for note in uses if note.subject == name), key=lambda n: ("saved" in n.value, n.time))
            how = "saved the state of" if "saved" in note.value else "drew from"
            summary = f"{how} {generator_of(note)}, which nothing had seeded"
            module = name.partition(" ")[0]
            launcher = _launcher(note.site if module == "random" else None)
            advice = f"Call {_SEEDERS.get(module)} before this line, or use {launcher}."
            suspect = Suspect(Kind.UNSEEDED, note.site, summary, Intervention("unseeded", name), advice)
            if "saved" in note.value:
                only_saved.append(suspect)
            else:
                yield suspect
    made = [note for note in clues.notes("unseeded") if note.subject.startswith(library)]
    left = Counter(note.site for note in made) - Counter(note.site for note in clues.notes("reseeded"))
    yield from (_made(note) for note in made if note.site in left)
    yield from only_saved


def _launcher(site: Site | None) -> str:
    """It leaves a library that it doesn't know to the operating system's entropy, unless it is told."""
    unknown = site is not None and site.package is not None and not libraries.launcher_seeds(site.package)
    return f"`samebits run --seed-package {site.package}`" if site and unknown else "`samebits run`"


def _made(note: Note) -> Suspect:
    summary = f"made a {LIBRARIES.get(note.subject)} generator with no seed"
    package = note.site and note.site.package
    if note.subject == "numba":
        summary, package = "drew from Numba's own generator, which no seed outside compiled code reaches", "numba"
    advice = package and (libraries.advice_for(package) or f"Pass a seed to {package}, or use {_launcher(note.site)}.")
    return Suspect(Kind.UNSEEDED, note.site, summary, intervention_at("unseeded", note.site), advice)


def shared(clues: Clues, library: str = "") -> Iterator[Suspect]:
    for notes in clues.runs:
        users: dict[str, list[tuple[str, Note]]] = {}
        for note in reversed(notes):
            if note.kind == "draw" and note.step is not None and note.subject.startswith(library):
                who = note.value.partition(" ")[2].replace("loader", "main")
                users.setdefault(note.subject, []).append((who, note))
        for drawn in users.values():
            for who, note in drawn if len({who for who, _ in drawn}) > 1 else ():
                if who != "main":
                    summary = f"drew from {generator_of(note)} in a thread, while another thread uses it too"
                    yield Suspect(Kind.SHARED_GENERATOR, note.site, summary, intervention_at("shared", note.site))


def uninitialised(clues: Clues) -> Iterator[Suspect]:
    return (unwritten(note.site) for note in clues.notes("empty"))


def unwritten(site: Site | None) -> Suspect:
    summary = "allocated memory that was read before all of it was written"
    return Suspect(Kind.UNINITIALISED, site, summary, intervention_at("uninitialised", site))


def loader_draw(clues: Clues) -> Suspect:
    """The line that makes data depend on the workers."""
    draws = [note for note in clues.notes("draw") if note.step is None and note.value.endswith(" loader")]
    note = next(iter(draws + clues.notes("loader")), None)
    how = "draws random numbers that depend" if draws else "made a loader whose data depends"
    return Suspect(Kind.WORKERS, note and note.site, f"{how} on the number of workers")
