"""Holds a replay against the recording: whether it is the same step, and if not, what that shows."""

import os
from collections.abc import Iterator
from itertools import takewhile
from operator import attrgetter

from samebits.formats.snapshot import Snapshot
from samebits.formats.trace.model import Event
from samebits.formats.trace.reading import Stream
from samebits.tools._text import counted, listed
from samebits.tools.replay.finding import Recorded
from samebits.tools.replay.messages import Attempt, Line, Suspect
from samebits.tools.replay.result import Cause
from samebits.tools.replay.runs import Run

_OF_THE_MACHINE = (
    "device_name",
    "cpu_model",
    "cpu_instruction_set",
    "pytorch_version",
    "cuda_version",
    "cudnn_version",
)
_OF_THE_SOFTWARE = ("numerics_version", "python_version")
_KEEP_STATE = (
    "Keep such state in a buffer, pass it to the model as an argument, or give it to the loss as a tensor. A snapshot "
    "holds all three."
)
Attempts = dict[int, Attempt] | None


def differences(snapshot: Snapshot, attempt: Attempt) -> Iterator[str]:
    if len(attempt.losses) != len(snapshot.losses):
        yield f"the number of backward passes, which was {len(snapshot.losses)} and is {len(attempt.losses)}"
    elif wrong := [at for at, pair in enumerate(zip(attempt.losses, snapshot.losses, strict=True)) if len({*pair}) > 1]:
        yield "the loss" + f" of batch {listed(map(str, wrong))}" * (len(snapshot.losses) > 1)
    if any(snapshot.outputs[call] != digest for call, digest in attempt.outputs.items()):
        yield "the model's output"
    names = {**snapshot.gradients, **attempt.gradients}
    if other := [
        name.partition("/")[2] for name in names if snapshot.gradients.get(name) != attempt.gradients.get(name)
    ]:
        yield f"{len(other)} of {counted(len(names), 'gradient')} ({listed(other)})"


def is_recorded_step(recorded: dict[int, Recorded], attempts: Attempts) -> bool:
    return attempts is not None and not any(any(differences(recorded[r].snapshot, x)) for r, x in attempts.items())


def _agree(first: Attempts, second: Attempts) -> bool | None:
    if first is None or second is None:
        return None
    digests = attrgetter("losses", "outputs", "gradients")
    return all(digests(each) == digests(second[rank]) for rank, each in first.items())


def _events(recorded: Recorded) -> Iterator[Event]:
    first, last = recorded.snapshot.events
    return (event for event in takewhile(lambda event: event.number < last, recorded.stream) if event.number >= first)


def same_update(recorded: dict[int, Recorded], run: Run, at: int) -> bool | None:
    """Whether the optimizer left the recorded weights. None if one of the traces doesn't say."""
    for rank, each in recorded.items():
        later = (event for event in each.stream if event.number >= each.snapshot.events[1])
        then = next((event for event in later if event.form.kind == "weights"), None)
        attempt = run.attempts[rank][at]
        later = (event for event in run.streams.get(rank, ()) if event.number >= attempt.events)
        now = next((event for event in later if event.form.kind == "weights"), None)
        if then is None or now is None or {each.snapshot.ending, attempt.ending} != {"optimizer"}:
            return None
        if then.digests != now.digests:
            return False
    return True


def surroundings(recorded: dict[int, Recorded], run: Run) -> list[str]:
    """The settings that differ, of those that the recorded level's bits depend on."""
    found: dict[str, None] = {}
    for rank, stream in run.streams.items():
        if (each := recorded.get(rank)) is not None:
            portable = each.snapshot.across == "hardware"
            names = _OF_THE_SOFTWARE if portable else _OF_THE_SOFTWARE + _OF_THE_MACHINE
            then, now = (
                {name: one.environment.get(name) for name in names}
                | ({"across": settings.get("across")} if portable else settings)
                for one, settings in (
                    (each.stream, each.stream.settings_at(each.snapshot.step)),
                    (stream, stream.settings_at(stream.steps)),
                )
            )
            # A run that was killed in its first step has described nothing.
            if each.stream.environment and stream.environment:
                changed = (name for name in then if then[name] != now.get(name))
                found |= {f"{name} was {then[name]!r:.80} and is {now.get(name)!r:.80}": None for name in changed}
    return list(found)


def edited(recorded: dict[int, Recorded], run: Run) -> list[str]:
    """The user's files whose code differs. Comments and blank lines don't count."""

    def code(stream: Stream) -> dict[str, list[list[str]]]:
        found: dict[str, list[list[str]]] = {}
        for file, marks in stream.sources.items():
            found.setdefault(os.path.basename(file), []).append([mark for mark in marks if mark])
        return found

    pairs = [(code(recorded[rank].stream), code(stream)) for rank, stream in run.streams.items() if rank in recorded]
    names = (
        name for then, now in pairs for name in now if name in then and all(x not in then[name] for x in now[name])
    )
    return sorted(set(names))


def _first_other_result(recorded: Recorded, stream: Stream) -> Event | None:
    """The replay's first op that got the inputs of a recorded one, and gave another result."""

    def split(event: Event) -> tuple[tuple[str, str, bytes], bytes] | None:
        form, cut = event.form, 8 * len(event.form.inputs)
        # Only PyTorch's ops and ours are known to depend on nothing but their inputs.
        if form.kind != "op" or form.strict is not None or not cut or not form.name.startswith(("aten.", "samebits.")):
            return None
        is_data = form.name.startswith("aten.lift_fresh")
        return None if is_data else ((form.key, form.signature, event.digests[:cut]), event.digests[cut:])

    results: dict[tuple[str, str, bytes], set[bytes]] = {}
    for event in _events(recorded):
        if (found := split(event)) is not None:
            results.setdefault(found[0], set()).add(found[1])
    for event in stream:
        if (found := split(event)) is not None and results.get(found[0], {found[1]}) != {found[1]}:
            return event
    return None


def _listing(suspects: list[Suspect]) -> list[str]:
    texts = (f"{each.at.file}:{each.at.line}: {each.text}" if each.at else each.text for each in suspects)
    return list(dict.fromkeys(texts))[:8]


def cause(recorded: dict[int, Recorded], plain: Run, forced: Run) -> Cause:
    """Both runs put the snapshot into two steps. In its second, `forced` also put back the numbers that differed."""
    first, second = plain.attempt(0), plain.attempt(1)
    suspects = [suspect for attempt in (first or {}).values() for suspect in attempt.suspects]
    numbers = [each for each in suspects if each.forceable]
    changes, files = surroundings(recorded, plain), edited(recorded, plain)

    def made(
        kind: str, confirmed: bool, summary: str, advice: str, evidence: list[str], at: Line | None = None
    ) -> Cause:
        return Cause(kind, confirmed, summary, advice, evidence, at.file if at else None, at.line if at else None)

    def first_line(suspects: list[Suspect]) -> Line | None:
        return next((each.at for each in suspects if each.at), None)

    if _agree(first, forced.attempt(0)) is False:
        summary = "The step does not repeat here: two replays from the same snapshot differ from each other."
        return made("unrepeatable", True, summary, "`samebits check` finds the reason.", [])
    if files:
        summary = f"The code of {listed(files)} has changed since the recording."
        advice = "Replay with the recorded code."
        return made("changed_code", False, summary, advice, _listing(suspects), first_line(suspects))
    if numbers and is_recorded_step(recorded, forced.attempt(1)):
        summary = "The step depends on state that the snapshot lacks. With these numbers put back, it is the same step."
        return made("missing_state", True, summary, _KEEP_STATE, _listing(numbers), first_line(numbers))
    for rank, stream in plain.streams.items():
        if rank in recorded and (event := _first_other_result(recorded[rank], stream)) is not None:
            site, name = event.form.site, event.form.name + f" on rank {rank}" * (len(recorded) > 1)
            at = site and Line(site.file, site.line, site.text)
            if changes:
                summary = f"{name} gives another result for the recorded inputs, and this is not the recorded setup."
                return made("environment", False, summary, _elsewhere(), changes, at)
            summary = (
                f"The recorded run got a one-off result: {name} had the same inputs there, and gives another result "
                "in every replay."
            )
            return made("one_off", True, summary, _one_off(recorded[rank].snapshot), [], at)
    if _agree(second, forced.attempt(1)):
        # They were put back, and changed nothing.
        suspects = [each for each in suspects if not each.forceable]
    if _agree(first, second) is False:
        summary = (
            "The step depends on state that the snapshot lacks, such as a counter or a schedule: from the same "
            "snapshot, the script's first and second steps give different results."
        )
        return made("missing_state", True, summary, _KEEP_STATE, _listing(suspects) + changes, first_line(suspects))
    if suspects:
        summary = "The step may depend on state that the snapshot lacks."
        return made("missing_state", False, summary, _KEEP_STATE, _listing(suspects) + changes, first_line(suspects))
    if changes:
        return made("environment", False, "This is not the recorded setup.", _elsewhere(), changes)
    steps = "in the script's first step and in its second" if second else "in the script's only step"
    summary = (
        f"Every replay gives one result, {steps}, and no missing state was found. So the recorded run may have got a "
        "one-off wrong result, as from faulty hardware. Repeating can't rule out state that changes only later."
    )
    advice = "Record the run again with `--steps` around this step. If its digests differ now, it was a one-off."
    return made("one_off", False, summary, advice, [])


def _elsewhere() -> str:
    return 'Replay where it was recorded. A step that is recorded with across="hardware" replays on any device.'


def _one_off(snapshot: Snapshot) -> str:
    if snapshot.across is None:
        return "Outside the mode some ops vary by themselves, which `samebits probe` shows. Else suspect the hardware."
    return "Suspect the hardware: run `samebits doctor` on the machine that recorded it."
