"""Sums up one file of one run as digests, which can be stored and compared elsewhere."""

import os
import stat
from collections.abc import Collection
from pathlib import Path

from samebits.formats.results.columns import Collector
from samebits.formats.results.evidence import Evidence
from samebits.formats.results.fields import Field, Summary, digest_of
from samebits.formats.results.masking import Masker
from samebits.formats.results.text import read_string


def summarise(stored: Path, evidence: Evidence, written: Collection[str] = (), *, path: str | None = None) -> Summary:
    """A file's values. A file that is damaged, or of no known format, counts by its bytes.

    Args:
        stored: Where the file is now. It is only read.
        written: All the paths that the run wrote. Pass one `frozenset` for all files, if there are many.
        path: The one of them under which `compare` will get this file. By default, the one that `stored` ends in.

    Raises:
        OSError: If the file can't be opened.
    """
    # The recorder needs `masked` in every process, and the readers only in one that wrote files.
    from samebits.formats.results import formats

    written = frozenset(written)
    out, mode = Collector(evidence, written), os.lstat(stored).st_mode
    if stat.S_ISLNK(mode):
        name = "link"
        out.column("target", "text").add(os.readlink(stored))
    elif not stat.S_ISREG(mode):
        name = "special"
        out.structure.add(stat.filemode(mode)[0])
    else:
        with open(stored, "rb") as file:
            try:
                name = formats.read(file, out, "")
            except Exception:
                # Whatever a reader or its library makes of a damaged file.
                out = Collector(evidence, written)
                name = formats.read_bytes(file, out, "")
    masker = Masker(evidence)
    plain = masker.mask(_own_path(stored, written) if path is None else path)
    return Summary(name, out.fields(), digest_of(plain) if masker.marks else None, tuple(sorted(masker.marks)))


def _own_path(stored: Path, written: Collection[str]) -> str:
    whole = os.fspath(stored)
    tails = [whole, *(whole[at + skip :] for at, char in enumerate(whole) if char == "/" for skip in (0, 1))]
    return next((tail for tail in tails if tail in written), "")


def summarise_text(text: str, evidence: Evidence, written: Collection[str] = ()) -> tuple[Field, ...]:
    """The fields of a file that held this string."""
    out = Collector(evidence, written)
    try:
        read_string(text, out, "")
    except Exception:
        out = Collector(evidence, written)
        out.column("text", "text").add(text)
    return out.fields()


def masked(value: str, evidence: Evidence) -> str:
    """The string with this run's times and names replaced by `<time>` and `<name>`."""
    return Masker(evidence).mask(value)
