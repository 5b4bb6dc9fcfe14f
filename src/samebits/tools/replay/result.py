"""What `samebits replay` found, as JSON and as text."""

import os
from dataclasses import asdict, dataclass, field
from typing import Any

from samebits.tools._text import listed, printable
from samebits.tools.replay.messages import Line, Module, Origin, Row

EXIT_STATUS = {"identical": 0, "different": 1}
_VALUES = {"nan": "a NaN", "inf": "an infinity", "-inf": "an infinity"}
_REACHED = {"loss": "the loss", "gradient": "a gradient", "weights": "the weights"}


@dataclass
class Cause:
    kind: str
    confirmed: bool
    summary: str
    advice: str
    evidence: list[str]
    file: str | None
    line: int | None


@dataclass
class Result:
    verdict: str
    step: int
    # Why the snapshot was taken.
    reason: str
    summary: str
    ranks: int
    # The mean over ranks, and the median of the steps before. None if it is not finite.
    loss: float | None = None
    usual_loss: float | None = None
    # Each with its rank.
    origin: tuple[int, Origin] | None = None
    reached: str | None = None
    modules: list[tuple[int, Module]] = field(default_factory=list)
    rows: list[tuple[int, Row]] = field(default_factory=list)
    several_batches: bool = False
    same_update: bool | None = None
    differences: list[str] = field(default_factory=list)
    cause: Cause | None = None
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        first = origin = None
        if self.origin is not None:
            rank, found = self.origin
            at = found.at
            first = {"file": at and at.file, "line": at and at.line, "op": found.op, "module": found.module}
            origin = {"summary": self._fault(), "source": found.source, "value": found.value, "phase": found.phase}
            origin |= {"node": found.node, "name": found.name, "reached": self.reached, "rank": rank}  # type: ignore[dict-item]
        return {
            "verdict": self.verdict,
            "step": self.step,
            "first_nonfinite": first,
            "origin": origin,
            **{name: getattr(self, name) for name in ("summary", "reason", "loss", "usual_loss")},
            "modules": [
                {"module": x.module, "measure": x.measure, "ratio": x.ratio, "rank": r} for r, x in self.modules
            ],
            "rows": [
                {"row": x.row, "batch": x.batch, "measure": x.measure, "ratio": x.ratio, "rank": r}
                for r, x in self.rows
            ],
            "same_update": self.same_update,
            "differences": self.differences,
            "cause": self.cause and asdict(self.cause),
            "notes": self.notes,
        }

    def _on(self, rank: int) -> str:
        return f" on rank {rank}" if self.ranks > 1 else ""

    def _fault(self) -> str:
        assert self.origin is not None and self.reached is not None
        rank, found = self.origin
        what = f"{_VALUES[found.value]} that reached {_REACHED[self.reached]}"
        op = found.op + f" ({found.node})" * bool(found.node) + f" in {found.module}" * bool(found.module)
        if found.source == "op":
            when = {"backward": ", in the backward pass of this line", "optimizer": ", in the optimizer's step"}
            return f"{op}{self._on(rank)} made {what}{when.get(found.phase, '')}."
        read = f" {op} is the first op that read it." if found.op else ""
        what = what[0].upper() + what[1:] + self._on(rank)
        if found.source == "unseen":
            return f"{what} came from no op of the step: from a kernel, another rank or a tensor outside it.{read}"
        if found.source == "batch":
            rows = f", in row {listed(map(str, found.rows))}" if found.rows else ""
            return f"{what} came in with {found.name}{rows}.{read}"
        return f"{what} was in {found.name} when the step began.{read}"

    def _findings(self) -> list[str]:
        lines = []
        if self.origin is not None:
            found = self.origin[1]
            lines += ["", self._fault(), *_quoted(found.at)]
            if found.mask is not None:
                lines += ["It made that from the -inf of a mask, which is no fault by itself:", *_quoted(found.mask)]
        elif self.verdict == "identical" and self.loss is not None:
            usual = "" if self.usual_loss is None else f", against {self.usual_loss:.4g} in the steps before"
            lines += ["", f"The loss is {self.loss:.4g}{usual}."]
        if self.modules:
            lines.append("Modules that stand out:")
            lines += [
                f"  {x.module}{self._on(r)}: its {x.measure} is {_times(x.ratio)} the usual" for r, x in self.modules
            ]
        if self.rows:
            lines.append("Rows that stand out:")
        for rank, row in self.rows:
            size = "not finite" if row.ratio is None else f"{_times(row.ratio)} the median row's"
            batch = f" of batch {row.batch}" * self.several_batches
            lines.append(f"  row {row.row}{batch}{self._on(rank)}: its {row.measure} is {size}")
        if self.verdict == "identical" and self.reason == "spike" and not (self.modules or self.rows):
            lines.append("No module and no row of the batch stands out.")
        return lines

    def __str__(self) -> str:
        lines = [self.summary, *(f"  {each}" for each in self.differences), *self._findings()]
        if (cause := self.cause) is not None:
            lines += ["", cause.summary, *(f"  {each}" for each in cause.evidence)]
            if cause.file is not None and not any(cause.file in each for each in cause.evidence):
                lines.append(f"  {cause.file}:{cause.line}")
            lines.append(cause.advice)
        lines += [""] * bool(self.notes) + self.notes
        return printable("\n".join(lines).replace(os.path.join(os.getcwd(), "") if os.getcwd() != "/" else "\0", ""))


def _times(ratio: float) -> str:
    return f"{ratio:,.0f} times" if 10 <= ratio < 1e6 else f"{ratio:.2g} times"


def _quoted(at: Line | None) -> list[str]:
    return [] if at is None else [f"  {at.file}:{at.line}: {at.text}", *[f"  through {at.via}"] * bool(at.via)]
