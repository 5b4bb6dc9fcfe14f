"""Suspects for runs that ran other code: an edited line, compiled code, a branch that went another way."""

from collections import defaultdict
from collections.abc import Iterator
from difflib import SequenceMatcher

from samebits.formats.trace.model import Form, Site
from samebits.formats.trace.reading import Stream
from samebits.tools.diff.clues import Clues
from samebits.tools.diff.streams import Difference
from samebits.tools.diff.suspect import Kind, Suspect, line_of
from samebits.tools.diff.traces import Comparison, is_compiled


def _forms(difference: Difference, run: int) -> list[Form]:
    """Those of one run where the runs first differ, and just before."""
    events = [*(difference.events or ())[run : run + 1], *(event for gap in difference.gaps[-1:] for event in gap[run])]
    return [event.form for event in events]


def _edited(difference: Difference) -> list[list[tuple[str, int]]]:
    """For each run, the lines that the other doesn't have. Files are paired by name, and a renamed one by its role."""
    by_name = {file.rpartition("/")[2]: file for file in difference.b.sources}
    files = {
        file: file if file in difference.b.sources else by_name.get(file.rpartition("/")[2])
        for file in difference.a.sources
    }
    first, second = (next(iter(stream.sources), None) for stream in (difference.a, difference.b))
    if first is not None and files[first] is None and second not in files.values():
        files[first] = second
    edited: list[list[tuple[str, int]]] = [[], []]
    for ours, theirs in files.items():
        if theirs is not None and (x := difference.a.sources[ours]) != (y := difference.b.sources[theirs]):
            code = [[line for line, mark in enumerate(marks, 1) if mark] for marks in (x, y)]
            old, new = ([marks[line - 1][1:] for line in lines] for marks, lines in zip((x, y), code, strict=True))
            for change, i, j, k, m in SequenceMatcher(None, old, new).get_opcodes():
                if change != "equal":
                    edited[0] += [(ours, line) for line in code[0][i:j]]
                    edited[1] += [(theirs, line) for line in code[1][k:m]]
    return edited


def _site_at(stream: Stream, file: str, line: int) -> Site:
    for site in (site for form in stream.forms if (site := form.site) and site.file == file):
        if 0 <= line - site.first < len(site.context):
            return Site(file, line, site.context[line - site.first].strip(), None, site.first, site.context)
    return Site(file, line, "")


def _may_precede(difference: Difference, stream: Stream, file: str, line: int, site: Site | None) -> bool:
    """Whether a line can have run before the difference. A file's top level runs downwards, except in loops."""
    if site is None or site.file != file or line <= site.line:
        return True
    here, there = ("".join(stream.sources[file][at - 1 : at])[:1] for at in (site.line, line))
    return "f" in (here, there) or (here == there == "b" and difference.step != 0)


def edits(difference: Difference) -> tuple[list[Suspect], list[Suspect]]:
    """Edits to the lines where the runs first differ, and edits elsewhere."""
    direct, others = [], []
    edited = _edited(difference)
    summary = "was edited between the runs"
    # The second run's text is likelier to be the one at hand.
    for run, stream in ((1, difference.b), (0, difference.a)):
        sites = [form.site for form in _forms(difference, run)]
        direct += [Suspect(Kind.EDITED, site, summary) for site in sites if line_of(site) in edited[run]]
        here = next(iter(sites), difference.form.site)
        earlier = [line for line in edited[run] if _may_precede(difference, stream, *line, here)]
        more = f", as were {len(earlier) - 1} more lines" if len(earlier) > 1 else ""
        earlier.sort(key=lambda line: abs(line[1] - here.line) if here and here.file == line[0] else 2**31)
        others += [Suspect(Kind.EDITED, _site_at(stream, *line), summary + more) for line in earlier[:1]]
    return direct[:1], others[:1]


def compiled(found: Comparison, difference: Difference, clues: Clues) -> Iterator[Suspect]:
    runs = [is_compiled(trace) for trace in (found.a, found.b)]
    if runs[0] == runs[1] or not (notes := clues.notes("compiled")):
        return
    which = "first" if runs[0] else "second"
    for form in [form for form in _forms(difference, runs.index(False)) if form.draws][:1]:
        summary = f"drew random numbers, and was compiled in the {which} run, where Inductor has a stream of its own"
        advice = "Set `torch._inductor.config.fallback_random = True`, or compile in both runs."
        yield Suspect(Kind.COMPILED, form.site, summary, advice=advice)
    yield Suspect(Kind.COMPILED, notes[0].site, f"ran compiled code in the {which} run, and eager code in the other")


def tested(clues: Clues) -> Iterator[Suspect]:
    """Tests that were seen to come out another way, in the step that differs or the one before."""
    ways: dict[tuple[int, Site | None], tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
    for run, notes in enumerate(clues.runs):
        last = 0 if clues.steps is None else clues.steps[run]
        for note in notes:
            if note.kind == "test" and note.step is not None and note.step >= last - 1:
                ways[note.step - last, note.site][run].add(note.subject)
    for (_, site), (ours, theirs) in reversed(ways.items()):
        if ours and theirs and ours != theirs:
            yield Suspect(Kind.CONTROL_FLOW, site, "went another way")


def branch(difference: Difference, forms: list[tuple[int, Form]] | None = None) -> Iterator[Suspect]:
    """The statement that decided on ops which only one run made, given with that run; by default the last such."""
    if forms is None:
        forms = [(run, event.form) for gap in difference.gaps[-1:] for run in (0, 1) for event in gap[run]]
    streams = difference.a, difference.b
    keys = [{form.key for form in stream.forms} for stream in streams]
    texts = [{form.site.text for form in stream.forms if form.site} for stream in streams]
    decided: list[Site] = []
    for run, form in forms:
        site = form.site
        if site is None or form.phase == "backward":
            continue
        inline = site.branch is not None and site.branch.line == site.line
        # A line that both runs reached may have run other ops inside, which no branch above it decided on.
        if site.text not in texts[1 - run] or (not (form.module or site.via) and (inline or form.key in keys[1 - run])):
            decided.append(site)
    firsts = decided[:1] + [site for site in decided if site.branch][:1]
    if branches := [site.branch for site in firsts if site.branch]:
        yield Suspect(Kind.CONTROL_FLOW, branches[0], "went another way")
    elif decided:
        yield Suspect(Kind.CONTROL_FLOW, decided[0], "ran in one run, or more often, and not in the other")
    elif any(form.kind == "weights" for _, form in forms):
        yield Suspect(Kind.CONTROL_FLOW, forms[0][1].site, "trained for more steps in one run")
