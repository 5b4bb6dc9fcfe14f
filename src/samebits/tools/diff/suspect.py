"""A possible cause, with the experiment that would confirm it."""

from typing import NamedTuple

from samebits.formats.trace.model import Form, Site
from samebits.tools.diff.kinds import Kind


class Intervention(NamedTuple):
    """A change to a run that removes one source of variation, such as seeding a generator or sorting a listing."""

    kind: str
    # A file, or the name of a global generator. With neither, it applies everywhere.
    target: str = ""
    line: int = 0


class Suspect(NamedTuple):
    kind: Kind
    site: Site | None
    # Completes a sentence that begins with the site.
    summary: str
    intervention: Intervention | None = None
    # Replaces the usual advice for its kind.
    advice: str | None = None
    # The op to replay on its saved inputs: its form, step, and number among such ops in that step.
    replay: tuple[Form, int, int] | None = None
    # The run, 0 or 1, whose behaviour the intervention would change, and so the one to test it in.
    run: int = 1
    # Whether its line also did something that didn't vary, which its intervention changes too.
    mixed: bool = False


def intervention_at(what: str, site: Site | None) -> Intervention | None:
    return site and Intervention(what, site.file, site.line)


def line_of(site: Site | None) -> tuple[str, int] | None:
    return site and (site.file, site.line)
