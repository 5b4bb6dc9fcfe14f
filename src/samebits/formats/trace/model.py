"""What a trace holds, once read."""

from dataclasses import dataclass, field
from typing import NamedTuple

from samebits.formats.results.fields import Summary

# Origins of values that have no digest: a kernel's workspace, and memory that can't be read.
UNCOMPARED = ("scratch", "unreadable")
# Origins of values that may hold bytes which nothing wrote. They count as different only if a result differs too.
LOOSE = ("unwritten", "unwritten pointer")
# The origin of a value that was seen to hold a reading of the clock or a run's name, or was computed from one.
CLOCK = "clock"
# Types of entries that describe a value: a digest that ignores the order of its rows, and one of all but its times.
ROWS, REST = "rows", "rest"
# Types of what a result holds besides arrays.
PLAIN = ("numbers", "text", "structure")
# Names of the events that record what the script saves, and what it asks to have compared.
SAVES = ("torch.save", "safetensors.save")
MARKS = ("samebits.digest", "samebits.mark_step")
# Ops that only copy or cast. Their results have no sketch of their own.
COPIES = ("clone", "_to_copy", "copy", "_pin_memory")
LINK = "os.symlink"
COMPILED = "compiled.graph"
ENTRY = "aten.lift_fresh.default"


class Site(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int
    # With no comment, and with its strings emptied.
    text: str
    # The line in a library, other than torch, that made the call.
    via: str | None = None
    # The lines around it, from number `first`.
    first: int = 0
    context: tuple[str, ...] = ()
    # The `if`, `while` or `for` that it stands under or holds.
    branch: "Site | None" = None

    @property
    def package(self) -> str | None:
        return self.via and self.via.partition("/")[0].partition(".py")[0]


class Value(NamedTuple):
    """An input or output, less its digest."""

    # Such as `float32[8,16]`; or `scalars`, `generator` and the like for what isn't a tensor.
    type: str
    # The order in memory, where that was hashed and is not row-major.
    order: str
    origin: str
    site: Site | None
    # A weight's name. For an op's tensor, "gpu" if it is on one.
    label: str


@dataclass(eq=False, slots=True)
class Form:
    """All that events of one kind at one place share."""

    kind: str
    name: str
    phase: str
    module: str
    site: Site | None
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    size: int = field(init=False)
    # What two events must share to be the same point of the program. No path or line number: the code may have moved.
    key: str = field(init=False)
    # With equal digests, equal signatures make equal events.
    signature: str = field(init=False)
    # The positions of the values that must be equal in two runs, or None if all must.
    strict: tuple[int, ...] | None = field(init=False)

    def __post_init__(self) -> None:
        values = self.inputs + self.outputs
        self.size = len(values)
        self.key = "\0".join((self.kind, self.name, self.phase, self.module, self.site.text if self.site else ""))
        self.signature = "\0".join((self.kind, self.name, *(value.type + value.order for value in values)))
        excused = (*UNCOMPARED, *LOOSE, CLOCK)
        strict = tuple(at for at, value in enumerate(values) if value.origin not in excused and value.type != ROWS)
        self.strict = None if len(strict) == self.size else strict

    @property
    def draws(self) -> bool:
        return any(value.type == "generator" for value in self.inputs)


class Event(NamedTuple):
    form: Form
    step: int
    # The inputs', then the outputs', 8 bytes each.
    digests: bytes
    # Its place in the stream.
    number: int

    def values(self, side: str) -> list[tuple[Value, bytes]]:
        """The "inputs" or "outputs", each with its digest."""
        first, values = (0, self.form.inputs) if side == "inputs" else (len(self.form.inputs), self.form.outputs)
        return [(value, self.digests[8 * at : 8 * at + 8]) for at, value in enumerate(values, first)]


class Note(NamedTuple):
    """Something that the process did which may explain a difference, and is never one itself."""

    kind: str
    site: Site | None
    # None in a helper process.
    step: int | None
    time: float
    subject: str
    value: str
    # How many events of its stream came before it.
    after: int


class Tally(NamedTuple):
    """Events of one form that ran in no fixed order: in other threads, or in helper processes."""

    form: Form
    events: int
    # The sum of their results' digests.
    total: int
    # Whether a pool of threads ran them for the script.
    in_task: bool


class Written(NamedTuple):
    """A file as the run left it, and the line that last wrote it."""

    summary: Summary
    site: Site | None
    # Whether the run then read it, as it does a download or a cache.
    read_back: bool = False
