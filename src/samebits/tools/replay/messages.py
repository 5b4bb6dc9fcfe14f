"""What the command asks of a run, and what each rank answers. It needs no torch."""

from pathlib import Path
from typing import Literal

import msgspec


class Request(msgspec.Struct):
    # Each rank's snapshot, and the folder for the answers.
    snapshots: dict[int, str]
    folder: str
    # The snapshot is put in place in this many of the script's steps, one after the other.
    attempts: int = 1
    # For the last attempt: whether to look at each op, and whether to put back the numbers that differ.
    watch: bool = False
    force: bool = False
    # The rank that stops in the debugger, and at which op. With no op, it stops once the gradients are known.
    stop: tuple[int, int | None] | None = None

    def answer_of(self, rank: int) -> Path:
        return Path(self.folder, f"rank{rank}.json")


class Line(msgspec.Struct, frozen=True):
    file: str
    line: int
    text: str
    # The line in a library that made the call.
    via: str | None = None


class Origin(msgspec.Struct, frozen=True):
    """Where an infinity or a NaN began: the op that made it, or else the first that read it."""

    # "unseen" is what no op shows: a Triton kernel, an extension, another rank, or memory that nothing wrote.
    source: Literal["op", "batch", "weight", "buffer", "optimizer", "unseen"]
    value: Literal["nan", "inf", "-inf"]
    op: str
    module: str
    phase: str
    at: Line | None
    # Its place among the step's ops.
    number: int
    # The autograd node of a backward op, the tensor that it came in with, and the rows of that which hold it.
    node: str | None = None
    name: str | None = None
    rows: tuple[int, ...] = ()
    # Whether it was put there on purpose, as in a mask. And the line of the mask that this op turned into a fault.
    is_mask: bool = False
    mask: Line | None = None


class Suspect(msgspec.Struct):
    """Something outside the snapshot that is not as it was in the recorded step."""

    text: str
    at: Line | None = None
    # Whether `force` puts it back.
    forceable: bool = False


class Module(msgspec.Struct):
    module: str
    measure: Literal["output", "gradient"]
    ratio: float


class Row(msgspec.Struct):
    # Which of the step's backward passes it belongs to.
    batch: int
    row: int
    measure: Literal["loss", "gradient", "output"]
    # None if it is not finite.
    ratio: float | None


class Attempt(msgspec.Struct):
    ending: str = ""
    losses: list[str] = []
    outputs: dict[str, str] = {}
    gradients: dict[str, str] = {}
    # How many events the run's own trace had by then.
    events: int = 0
    # None if it is not finite.
    loss: float | None = None
    # Whether a loss, an output or a gradient holds a finite value, and so says something about the step.
    has_numbers: bool = False
    # The scale at which a scaler's gradients overflowed, if that is all that went wrong.
    overflow: float | None = None
    weights_finite: bool = True
    suspects: list[Suspect] = []
    origin: Origin | None = None
    # "loss", "gradient" or "weights".
    reached: str | None = None
    modules: list[Module] = []
    rows: list[Row] = []


class Answer(msgspec.Struct):
    attempts: list[Attempt] = []
    error: str | None = None
