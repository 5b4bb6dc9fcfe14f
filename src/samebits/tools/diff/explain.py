"""From the first difference to its suspects, likeliest first. Each rests on something that the traces show."""

from collections.abc import Iterator
from itertools import chain

from samebits.catalog.lookup import entry_for
from samebits.formats.trace.model import ENTRY, MARKS, SAVES, Form
from samebits.tools.diff import paths, provenance, setups, sources, states
from samebits.tools.diff.changes import Changes
from samebits.tools.diff.clues import Clues
from samebits.tools.diff.suspect import Intervention, Kind, Suspect, line_of
from samebits.tools.diff.traces import Comparison

_OUT_OF_REACH = "Give that kernel a fixed order of writes and additions. The mode can't reach inside it."


def suspects_of(found: Comparison) -> list[Suspect]:
    distinct: dict[object, Suspect] = {}
    for suspect in _Explanation(found).suspects():
        distinct.setdefault((suspect.kind, line_of(suspect.site), suspect.intervention), suspect)
    return list(distinct.values())


class _Explanation:
    def __init__(self, found: Comparison) -> None:
        self.found, self.difference, self.clues = found, found.known_difference, Clues(found)
        self.form, self.resume = self.difference.form, states.Resume(self.clues)
        self.direct_edits, self.other_edits = paths.edits(self.difference)

    def suspects(self) -> Iterator[Suspect]:
        found, difference, clues, form = self.found, self.difference, self.clues, self.form
        changes = difference.changes
        yield from setups.sizes(found, difference, clues)
        if form.kind != "batch" and form.name != ENTRY:
            yield from paths.compiled(found, difference, clues)
        yield from states.recomputed(difference)
        if changes is None:
            yield from self._other_ops()
            return
        for event, number in reversed(difference.raw_kernels if changes.loose_inputs else []):
            yield self._kernel(event.form, event.step, number)
        if any(value.type == "generator" for value in changes.inputs):
            yield from self._generator_state()
        elif form.kind == "file":
            yield from self._file()
        elif form.kind == "received":
            yield from chain(self._settings(), [self._kernel(form, None, 0)])
        elif form.name == ENTRY or form.kind != "op" or changes.inputs:
            yield from self._arrived(changes)
        elif changes.loose_inputs:
            yield from chain((sources.unwritten(value.site) for value in changes.loose_inputs), self._sources())
        elif changes.times:
            yield Suspect(Kind.CLOCK, changes.times[0].site or form.site, "computed with a reading of the clock")
        elif difference.step is None:
            # A tally holds no inputs.
            yield from chain(self._sources(), self._settings())
            if entry_for(form.name, False) is None:
                yield Suspect(Kind.DATA, form.site, f"ran {form.name}, of which only the results are recorded here")
            yield self._kernel(form, None, 0)
        else:
            yield from chain(self.direct_edits, self._settings())
            yield self._kernel(form, difference.step, difference.number)

    def _sources(self, orders_first: bool = False) -> Iterator[Suspect]:
        return chain(sources.seen_to_vary(self.clues), sources.of_values(self.clues, orders_first))

    def _settings(self) -> Iterator[Suspect]:
        return setups.settings(self.found, self.difference, self.clues)

    def _branches(self, forms: list[tuple[int, Form]] | None = None) -> list[Suspect]:
        """A test that was seen to differ is better evidence, above all the one over the ops in question."""
        traced, tested = list(paths.branch(self.difference, forms)), list(paths.tested(self.clues))
        lines = {line_of(suspect.site) for suspect in traced}
        return sorted(tested, key=lambda suspect: line_of(suspect.site) not in lines) + traced

    def _other_ops(self, forms: list[tuple[int, Form]] | None = None) -> Iterator[Suspect]:
        yield from chain(self.direct_edits, self._sources(orders_first=True), self.other_edits)
        yield from chain(self._branches(forms), states.moved(self.clues), self._settings())

    def _file(self) -> Iterator[Suspect]:
        yield from chain(self._sources(), sources.uninitialised(self.clues), self.other_edits)
        extra = [(run, event.form) for gap in self.difference.gaps for run in (0, 1) for event in gap[run]]
        yield from self._branches([(run, form) for run, form in extra if form.name in SAVES])
        yield from states.moved(self.clues)
        # A file that no line of Python wrote may be another program's.
        site = self.form.site or next((note.site for note in self.clues.notes("program")), None)
        advice = "Compare the two runs' copies, which `samebits check --keep DIR` keeps, to see which values differ."
        yield Suspect(Kind.DATA, site, "led to a file with other values, and the traces don't show why", advice=advice)

    def _arrived(self, changes: Changes) -> Iterator[Suspect]:
        """The values differed before this event saw them."""
        difference, clues, form, resume = self.difference, self.clues, self.form, self.resume
        value = (changes.inputs or changes.outputs)[0]
        yield from self.direct_edits
        if value.origin in ("allocated", "pointer") and form.kind == "result":
            yield sources.unwritten(value.site)
        if value.origin == "timed":
            yield Suspect(Kind.CLOCK, value.site, "computed with a reading of the clock")
        if form.phase == "optimizer" or form.kind == "weights":
            yield from resume.update(numbers=value.type == "scalars" or not difference.with_ops)
        if difference.with_ops and form.kind != "batch" and (readings := provenance.first_changed(difference)):
            if makers := provenance.made_in_one_run(difference, readings):
                yield from self._other_ops(makers)
                return
            if provenance.written_unseen(difference, readings):
                summary = "has a tensor that code outside PyTorch's view then wrote to"
                yield from chain([Suspect(Kind.KERNEL, value.site, summary, advice=_OUT_OF_REACH)], self._sources())
                return
        computed = not difference.with_ops and form.kind != "batch"
        if computed:
            yield from self._settings()
        if computed and form.kind == "loss" and resume.loads:
            yield from chain(resume.draws(), resume.generator("torch"))
        yield from chain(self._sources(orders_first=changes.reordered), setups.rows(difference), states.moved(clues))
        yield from chain(resume.draws(), resume.data()) if resume.loads else ()
        yield from chain(self.other_edits, sources.uninitialised(clues))
        site = value.site if value.origin in ("python", "numpy", "loaded") and value.site else form.site
        if any(line_of(note.site) == line_of(site) for note in clues.notes("clock")):
            yield Suspect(Kind.CLOCK, site, "computed with a reading of the clock")
        if changes.reordered:
            yield Suspect(Kind.ORDER, site, "got the same items in another order")
        elif value.origin == "loaded":
            yield Suspect(Kind.DATA, site, "loaded other values", advice="Give both runs the same file.")
        elif not computed or form.name in (*MARKS, *SAVES):
            # A data set's own ops are not recorded, and run at the level too.
            yield from setups.levels(self.found, difference, "got its data") if form.kind == "batch" else ()
            yield Suspect(Kind.DATA, site, "got other values from outside torch, and the traces don't show why")

    def _generator_state(self) -> Iterator[Suspect]:
        clues, difference = self.clues, self.difference
        for find in (sources.seen_to_vary, sources.unseeded, sources.shared):
            yield from find(clues, "torch")
        shifts = list(states.moved(clues, "torch"))
        yield from shifts[:-1] if self.resume.loads else ()
        yield from self.resume.generator("torch")
        # What decided on an extra draw.
        yield from chain(self._sources(), paths.tested(clues)) if difference.gaps else ()
        extra = [event.form for gap in difference.gaps for event in gap.a + gap.b if event.form.draws]
        yield from chain((states.extra_draw(form.site) for form in extra), shifts[:-1], self.other_edits)
        yield Suspect(Kind.RNG_STATE, self.form.site, "found torch's generator in another state")

    def _kernel(self, form: Form, step: int | None, number: int) -> Suspect:
        phase = " in its backward pass" if form.phase == "backward" else ""
        summary = f"ran {form.name}{phase}, which gives different results for equal inputs"
        replay = None if step is None else (form, step, number)
        if not form.name.startswith(("aten.", "compiled.", "higher_order.", "c10d.", "torchvision.")):
            return Suspect(Kind.KERNEL, form.site, summary, advice=_OUT_OF_REACH, replay=replay)
        if all(trace.environment.get("launcher") for trace in (self.found.a, self.found.b)):
            advice = "Both runs were under `samebits run`. Test the call with `samebits.probe`, and report it."
            return Suspect(Kind.KERNEL, form.site, summary, advice=advice, replay=replay)
        return Suspect(Kind.KERNEL, form.site, summary, Intervention("kernel"), replay=replay)
