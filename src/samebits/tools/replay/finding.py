"""Finds a step's snapshots in a trace, and the streams that they belong to."""

import shlex
from pathlib import Path
from typing import NamedTuple

from samebits.errors import FormatError
from samebits.formats import snapshot as stored
from samebits.formats.snapshot import Snapshot
from samebits.formats.trace.reading import Stream, Trace
from samebits.tools._text import listed


class Recorded(NamedTuple):
    path: Path
    snapshot: Snapshot
    stream: Stream


def _is_ours(file: Path, trace: Trace) -> bool:
    """The script may keep its own `model.step100.safetensors` in the same folder."""
    if any(Path(file.stem).stem == stream.path.stem for stream in trace.streams):
        return True
    try:
        stored.read(file, whole=False)
    except FormatError:
        return False
    return True


def find(path: Path, step: int | None) -> tuple[dict[int, Recorded], list[int]]:
    """By rank, and the other steps that have one. With no step, the first that is not finite, or else the first."""
    trace = Trace(path)
    files = [each for each in stored.files_in(path) if _is_ours(each[1], trace)] if path.is_dir() else []
    steps = sorted({number for number, _ in files})
    if step not in steps and (step is not None or not steps):
        held = f"It has step {listed(map(str, steps))}. For another, record" if steps else "Record the run"
        when = "nonfinite,spike" if step is None else step
        raise FormatError(
            f"The trace {path} has no snapshot{'' if step is None else f' of step {step}'}. {held} with "
            f"`samebits record --snapshot {when} -o {shlex.quote(str(path))} ...`."
        )
    if step is None:
        faulty = (number for number, file in files if stored.read(file, whole=False).reason == "nonfinite")
        step = next(faulty, steps[0])
    found: dict[int, Recorded] = {}
    for file in (file for number, file in files if number == step):
        snapshot = stored.read(file)
        own = (each for each in trace.streams if (each.rank, each.started) == (snapshot.rank, snapshot.started))
        if (stream := next(own, None)) is None:
            raise FormatError(
                f"The snapshot {file} is from another recording than the trace in {path}. Put it back beside its own "
                "trace, or record the step again."
            )
        if snapshot.step != step:
            raise stored.unusable(file, f"it holds step {snapshot.step}, and has been renamed.")
        if snapshot.rank in found:
            raise FormatError(
                f"Two trainings in {path} have a snapshot of step {step}: {found[snapshot.rank].path.name} and "
                f"{file.name}. Move one away, and give the script of the other."
            )
        found[snapshot.rank] = Recorded(file, snapshot, stream)
    first = next(iter(found.values())).snapshot
    # A rank that ends the job by itself leaves the others no time.
    if len(found) < first.ranks and first.ending != "exit":
        missing = listed(str(rank) for rank in range(min(first.ranks, len(found) + 16)) if rank not in found)
        raise FormatError(f"The snapshot of step {step} lacks rank {missing}. Copy each rank's files into {path}.")
    return dict(sorted(found.items())), [number for number in steps if number != step]
