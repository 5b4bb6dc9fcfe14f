"""An audit as lines for a terminal."""

from samebits.tools._text import counted, printable
from samebits.tools.precision.advice import SWITCH, duration, saved_by, where
from samebits.tools.precision.measurements import Measurements, Row

_MOST_ROWS = 15
_MOST_ADVICE = 12
HEADER = ("error", "TF32", "with", "without", "saves", "calls", "what", "where")


def headline(audit: Measurements) -> str:
    if not audit.rows:
        return "No float32 matmul, convolution, RNN or attention call was seen."
    used = [row for row in audit.rows if row.used]
    calls = f"{sum(row.calls for row in used):,} of {counted(sum(row.calls for row in audit.rows), 'float32 call')}"
    if audit.device is None:
        return f"EMULATED: on an Ampere or later GPU, TF32 would be used in {calls}."
    return f"On {audit.device}, TF32 was used in {calls}{f', and saved {duration(saved_by(used))}' if used else ''}."


def switches(audit: Measurements) -> list[str]:
    reasons = dict.fromkeys((SWITCH[row.kind], row.allowed_by) for row in audit.rows if row.allowed_by)
    return [f"TF32 is allowed for {switch} by {reason}." for switch, reason in reasons]


def state_of(row: Row) -> str:
    return "used" if row.used else "allowed, not used" if row.allowed else "off"


def cells(row: Row) -> tuple[str, ...]:
    saved = "-" if row.seconds_saved is None else duration(row.seconds_saved)
    what = row.kind + " backward" * (row.phase == "backward")
    errors = [f"{error:.1e}" for error in (row.error, row.error_tf32, row.error_ieee)]
    return errors[0], state_of(row), *errors[1:], saved, f"{row.calls:,}", what, where(row)


def closing(audit: Measurements) -> str | None:
    if audit.advice or not audit.rows:
        return None
    if any(row.used for row in audit.rows):
        return "Nothing to change: where TF32 is used, its error is the usual one, inside a network."
    return "Nothing to change: TF32 is not used, and would save little or cost too much."


def as_text(audit: Measurements) -> str:
    lines = [headline(audit), *switches(audit)]
    if audit.rows:
        table = [HEADER, *map(cells, audit.rows[:_MOST_ROWS])]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)]
        if len(audit.rows) > _MOST_ROWS:
            lines.append(f"and {len(audit.rows) - _MOST_ROWS} more, which the JSON and the page list")
        lines.append("")
    lines += audit.notes
    for advice in audit.advice[:_MOST_ADVICE]:
        lines += [advice.summary, f"    {advice.code}"]
    if len(audit.advice) > _MOST_ADVICE:
        lines.append(f"and {len(audit.advice) - _MOST_ADVICE} more pieces of advice, which the JSON and the page list")
    return printable("\n".join([*lines, *filter(None, [closing(audit)])]))
