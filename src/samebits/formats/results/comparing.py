"""Compares the summaries of the files that two runs wrote."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from samebits.formats.results.fields import WHOLE, Field, Summary, digest_of
from samebits.formats.results.masking import forms

Pairs = tuple[tuple[Field | None, Field | None], ...]
# A word with a digit in it may name a run. A fraction, as in "acc=0.91.pt", is a result.
_VARYING = re.compile(r"((?<![.\d])\d{1,3}\.\d+)|[^\W_]*\d[^\W_]*")


class Mismatch(NamedTuple):
    """A file that is not the same in both runs. A path is None if only the other run wrote the file."""

    a: str | None
    b: str | None
    differing: Pairs
    # What differs too, but is no alarm: "time", "name" or both.
    aside: tuple[str, ...]

    @property
    def alarming(self) -> bool:
        return self.a is None or self.b is None or bool(self.differing)


def compare(a: Mapping[str, Summary], b: Mapping[str, Summary]) -> list[Mismatch]:
    """The files that are not wholly equal, in the order of their paths."""
    renamed = _renamed(a, b)
    renames = {
        (digest_of(first), digest_of(second))
        for old, new in renamed.items()
        for before, after in zip(old.split("/"), new.split("/"), strict=False)
        if before != after
        for first, second in zip(forms(before), forms(after), strict=False)
    }
    found = []
    for path, summary in a.items():
        other = path if path in b else renamed.get(path)
        if other is None:
            found.append(Mismatch(path, None, (), ()))
            continue
        differing, aside = compare_fields(summary.fields, b[other].fields, renames)
        if summary.format != b[other].format and not differing:
            differing = ((_format(summary), _format(b[other])),)
        if other != path:
            shown = summary.masked_path is not None and summary.masked_path == b[other].masked_path
            aside = tuple(sorted({*aside, *(summary.path_marks if shown else ("name",))}))
        if differing or aside:
            found.append(Mismatch(path, other, differing, aside))
    taken = set(renamed.values())
    found += [Mismatch(None, path, (), ()) for path in b if path not in a and path not in taken]
    return sorted(found, key=lambda mismatch: mismatch.a or mismatch.b or "")


def _format(summary: Summary) -> Field:
    return Field(f"format ({summary.format})", "structure", 1, digest_of(summary.format))


def compare_fields(
    a: Sequence[Field], b: Sequence[Field], renames: Collection[tuple[int, int]] = ()
) -> tuple[Pairs, tuple[str, ...]]:
    """The fields that differ, and what was set aside. `renames` pairs the digests of parts of paths."""
    left, right = _by_key(a), _by_key(b)
    wholes = left.pop((WHOLE, 1), None), right.pop((WHOLE, 1), None)
    if wholes[0] and wholes[1] and wholes[0].digest == wholes[1].digest:
        return (), ()
    differing: list[tuple[Field | None, Field | None]] = []
    aside: set[str] = set()
    for key in left | right:
        x, y = left.get(key), right.get(key)
        if x is None or y is None:
            differing.append((x, y))
        elif (x.count, x.digest) == (y.count, y.digest):
            continue
        elif x.masked is not None and (x.count, x.masked, len(x.parts)) == (y.count, y.masked, len(y.parts)):
            moved = [pair for pair in zip(x.parts, y.parts, strict=True) if pair[0] != pair[1]]
            if all(pair in renames for pair in moved) and (moved or x.marks):
                aside.update(x.marks, ["name"] if moved else [])
            else:
                differing.append((x, y))
        else:
            differing.append((x, y))
    if wholes[0] and wholes[1] and not differing and not aside:
        differing.append(wholes)
    return tuple(differing), tuple(sorted(aside))


def _by_key(fields: Sequence[Field]) -> dict[tuple[int, int], Field]:
    seen: Counter[int] = Counter()
    keyed = {}
    for field in fields:
        seen[field.key] += 1
        keyed[field.key, seen[field.key]] = field
    return keyed


def _renamed(a: Mapping[str, Summary], b: Mapping[str, Summary]) -> dict[str, str]:
    """For paths that only `a` has, the path of the same file in `b`."""
    shared = _components(a) & _components(b)

    def outline(path: str, summary: Summary) -> Hashable:
        # A part that both runs have names neither: it is a label, or a step.
        parts = path.split("/")
        outlined = [part if part in shared else _VARYING.sub(lambda word: word[1] or "\0", part) for part in parts]
        # Its name is all that an empty file has to say.
        return (*outlined[:-1], outlined[-1] if any(field.count for field in summary.fields) else parts[-1])

    pairs: dict[str, str] = {}
    left, right = sorted(a.keys() - b.keys()), sorted(b.keys() - a.keys())
    for place in (lambda path, summary: summary.masked_path, outline):
        for contents in (_plain_contents, _masked_contents, lambda summary: None):
            waiting = defaultdict(list)
            for path in reversed(right):
                if (where := place(path, b[path])) is not None:
                    waiting[where, contents(b[path])].append(path)
            for path in left:
                if others := waiting.get((place(path, a[path]), contents(a[path]))):
                    pairs[path] = others.pop()
            taken = set(pairs.values())
            left, right = [path for path in left if path not in pairs], [path for path in right if path not in taken]
    old, new = _only_name(left, a, shared), _only_name(right, b, shared)
    if old is not None and new is not None:
        moved = {path: "/".join(new if part == old else part for part in path.split("/")) for path in left}
        pairs |= {path: other for path, other in moved.items() if other in right}
    return pairs


def _only_name(paths: list[str], files: Mapping[str, Summary], shared: set[str]) -> str | None:
    """A name with no digit, such as "brave-otter": the one part that sets apart a log, or a run's folder."""
    own = _components(paths) - shared
    named = [path for path in paths if own & set(path.split("/"))]
    timed = any(field.marks for path in named for field in files[path].fields)
    inside = [path for path in named if path.rpartition("/")[2] not in own]
    weights = any(field.kind == "array" for path in inside for field in files[path].fields)
    return own.pop() if len(own) == 1 and (timed or weights or len(named) > 1) else None


def _components(paths: Iterable[str]) -> set[str]:
    return {part for path in paths for part in path.split("/")}


def _plain_contents(summary: Summary) -> Hashable:
    return tuple(field.digest for field in summary.fields)


def _masked_contents(summary: Summary) -> Hashable:
    return tuple(
        field.digest if field.masked is None else field.masked for field in summary.fields if field.key != WHOLE
    )
