"""A possible cause, with the experiment that would confirm it."""

from typing import NamedTuple

from samebits.formats.trace.model import Form, Site
from samebits.tools.diff.kinds import Kind

# What the recorder is to make harmless, and where: at a file's line, by a name and 0, or with "" everywhere.
Pin = tuple[str, str, int]


class Suspect(NamedTuple):
    kind: Kind
    site: Site | None
    # Completes a sentence that begins with the site.
    summary: str
    pin: Pin | None = None
    # In place of its kind's.
    advice: str | None = None
    # The op to replay on its saved inputs: its form, step, and number among its like in that step.
    replay: tuple[Form, int, int] | None = None
    # The run, 0 or 1, in which it does something other than what its pin would make it do.
    run: int = 1
    # Whether its line also did something that didn't vary, which its pin changes too.
    mixed: bool = False


def pin_at(what: str, site: Site | None) -> Pin | None:
    return site and (what, site.file, site.line)


def line_of(site: Site | None) -> tuple[str, int] | None:
    return site and (site.file, site.line)
