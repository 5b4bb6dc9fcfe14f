"""What a trace holds, once read."""

from dataclasses import dataclass, field
from typing import NamedTuple

# Origins of values that have no digest: a kernel's workspace, a reading of the clock, memory that can't be read.
UNCOMPARED = ("scratch", "clock", "unreadable")
# Origins of values that may hold bytes which nothing wrote. They differ in earnest only if a result does.
LOOSE = ("unwritten", "unwritten pointer")


class Site(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int
    text: str
    # The line in a library, other than torch, that made the call.
    via: str | None = None
    # The lines around it, from number `first`.
    first: int = 0
    context: tuple[str, ...] = ()
    # The `if`, `while` or `for` that it stands under.
    branch: "Site | None" = None


class Value(NamedTuple):
    """An input or output, less its digest."""

    # Such as `float32[8,16]`; or `scalars`, `generator` or `rows` for what an op reads besides tensors.
    type: str
    # The order in memory, where that was hashed and is not row-major.
    order: str
    origin: str
    site: Site | None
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
    # Whether it is missing from steps that are recorded at step level.
    needs_ops: bool = field(init=False)

    def __post_init__(self) -> None:
        self.size = len(self.inputs) + len(self.outputs)
        self.key = "\0".join((self.kind, self.name, self.phase, self.module, self.site.text if self.site else ""))
        types = (value.type + value.order for value in self.inputs + self.outputs)
        self.signature = "\0".join((self.kind, self.name, *types))
        self.needs_ops = self.phase != "step" or self.name.startswith("Tensor.")


class Event(NamedTuple):
    form: Form
    step: int
    # The inputs', then the outputs', 8 bytes each.
    digests: bytes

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
