"""Compares the files that two runs wrote."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from samebits.formats.results import comparing
from samebits.formats.results.comparing import Mismatch
from samebits.formats.trace.model import Site, Written
from samebits.tools._text import listed

Files = Mapping[str, Written]


@dataclass
class FileChanges:
    # The first file whose values differ, the line that wrote it, and whether only one run did.
    path: str | None = None
    site: Site | None = None
    lone: bool = False
    paths: tuple[str, ...] = ()
    # Each file and field that differs.
    keys: frozenset[tuple[str, int]] = frozenset()
    # The kinds of those fields, and whether any changed in place, as opposed to growing or going.
    kinds: frozenset[str] = frozenset()
    in_place: bool = False
    # On the files that were left out.
    notes: list[str] = field(default_factory=list)

    @property
    def unreadable(self) -> bool:
        """A library's own format, which may hold anything from times to results."""
        return self.kinds == {"bytes"} and (self.site is None or self.site.via is not None)


def compare(
    a: Files, b: Files, *, on_top: bool = False, resumed: bool = False, no_sandbox: bool = False
) -> FileChanges:
    """A run that started `on_top` of the other's files, or `resumed` from its checkpoint, extends or skips some.

    With `no_sandbox`, one run may have found what the other had to download or compute.
    """
    summaries = [{path: file.summary for path, file in files.items()} for files in (a, b)]
    alarms: list[Mismatch] = []
    aside, skipped, cached = [], [], []
    mismatches = comparing.compare(*summaries)
    one_sided = all(found.a for found in mismatches) or all(found.b for found in mismatches)
    for found in mismatches:
        path = found.a or found.b or ""
        file = a[path] if found.a else b[path]
        library = file.site is None or file.site.via is not None
        if no_sandbox and one_sided and not resumed and not (found.a and found.b) and (library or file.read_back):
            cached.append(path)
            continue
        if on_top or resumed:
            even = [(x, y) for x, y in found.differing if x and y and x.count == y.count]
            grew = len(even) < len(found.differing)
            kept = tuple((x, y) for x, y in even if (x.kind == "array" and not library) or not (resumed or grew))
            if found.alarming and not kept:
                skipped.append(path)
                continue
            found = found._replace(differing=kept)
        if not found.alarming or not (found.differing or any(each.count for each in file.summary.fields)):
            aside.append(path)
        else:
            alarms.append(found)
    notes = [f"Files that differ only by time or a run's name: {listed(aside)}."] * bool(aside)
    if resumed and skipped:
        notes.append(f"Not compared, since a resumed run skips them or writes a part: {listed(skipped)}.")
    notes += [f"Only one run wrote these, as with a download or a cache: {listed(cached)}."] * bool(cached)
    if not alarms:
        return FileChanges(notes=notes)
    paths = [found.a or found.b or "" for found in alarms]
    fields = [(path, pair) for path, found in zip(paths, alarms, strict=True) for pair in found.differing]
    lone = [path for path, found in zip(paths, alarms, strict=True) if not (found.a and found.b)]
    return FileChanges(
        paths[0],
        (a if alarms[0].a else b)[paths[0]].site,
        paths[0] in lone,
        tuple(paths),
        frozenset([(path, each.key) for path, pair in fields for each in pair if each] + [(path, 0) for path in lone]),
        frozenset([each.kind for _, pair in fields for each in pair if each] + ["file"] * bool(lone)),
        any(x and y and x.count == y.count and x.kind != "structure" for _, (x, y) in fields),
        notes,
    )
