"""What an audit found. It needs no torch. docs/reference/json.md describes its JSON."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Row:
    """The products of one kind that one line and module make in one phase. Errors are the worst of the samples."""

    file: str | None
    line: int | None
    text: str
    module: str
    kind: str
    """One of matmul, conv, rnn and attention."""
    phase: str
    calls: int
    samples: int
    emulated: bool
    allowed: bool
    """Whether the switches let it use TF32."""
    capable: bool
    """Whether its kernel uses TF32 when let."""
    used: bool
    allowed_by: str | None
    error: float
    """As it ran: the norm of its difference from float64, over the norm of the result."""
    error_tf32: float
    error_ieee: float
    seconds_tf32: float | None
    """Of all its calls. None if emulated."""
    seconds_ieee: float | None
    role: str
    """It is a `layer` inside a network, `geometry` for sums of a few terms, and otherwise `plain`."""

    @property
    def seconds_saved(self) -> float | None:
        if self.seconds_tf32 is None or self.seconds_ieee is None:
            return None
        return max(self.seconds_ieee - self.seconds_tf32, 0) if self.capable else 0


@dataclass(frozen=True, kw_only=True)
class Advice:
    """To `pin` a line or module to full precision, or to `allow` TF32 for a kind of product."""

    action: str
    summary: str
    code: str
    file: str | None = None
    line: int | None = None
    module: str | None = None
    """The module to pin. None if only the line is to be."""
    now: bool = True
    """False for a pin that is needed only once TF32 is allowed."""


@dataclass(kw_only=True)
class Measurements:
    """The fields of a `PrecisionAudit`, from which its text and its page are made."""

    device: str | None = None
    """The GPU that was measured. None if TF32 was emulated."""
    rows: list[Row] = field(default_factory=list)
    """The largest error first."""
    advice: list[Advice] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
