"""From measured rows to advice, both ways."""

from collections.abc import Iterable, Iterator

from samebits.formats.trace.redacting import relative
from samebits.tools._text import counted
from samebits.tools.precision.measurements import Advice, Measurements, Row

# TF32's own error is about 3e-4. Far above that, a sum is cancelling. Gradients are noisy anyway.
_TOLERANCE = {"forward": 2e-3, "backward": 2e-2}
# A pin must shrink the error by this factor.
_WORTH_PINNING = 2
# Of the time of all products.
_WORTH_SAVING = 0.02
# The switch that each kind obeys.
SWITCH = {"matmul": "matmul", "attention": "matmul", "conv": "conv", "rnn": "rnn"}


def reason_to_pin(row: Row) -> str | None:
    if not row.capable or row.error_tf32 <= _WORTH_PINNING * row.error_ieee:
        return None
    if row.error_tf32 > _TOLERANCE[row.phase]:
        return "its sums cancel, which magnifies TF32's error"
    if row.role == "geometry":
        return "it looks like geometry, which needs every digit"
    return "it is no part of a network, so no training absorbs the error" if row.role == "plain" else None


def where(row: Row) -> str:
    line = f"{relative(row.file)}:{row.line}" if row.file else "an unknown line"
    return f"{line} {row.module}".strip()


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms" if seconds >= 1e-5 else "0 ms"


def saved_by(rows: Iterable[Row]) -> float:
    return sum(row.seconds_saved or 0 for row in rows)


def conclude(audit: Measurements, rows: list[Row]) -> None:
    audit.rows = sorted(rows, key=lambda row: (-row.error * row.used, -row.error_tf32))
    places: dict[tuple[object, ...], list[Row]] = {}
    for row in audit.rows:
        places.setdefault((row.file, row.line, row.module), []).append(row)
    pinned = [group for group in places.values() if any(map(reason_to_pin, group))]
    free = [row for group in places.values() if group not in pinned for row in group]
    allowing = list(_allow(free, sum((row.seconds_tf32 if row.used else row.seconds_ieee) or 0 for row in rows)))
    pins = [_pin(group, free) for group in pinned]
    audit.advice = [*(pin for pin in pins if pin.now), *allowing, *(pin for pin in pins if allowing and not pin.now)]


def _pin(group: list[Row], free: list[Row]) -> Advice:
    row = next(row for row in group if reason_to_pin(row))
    now = any(each.used for each in group)
    cost = "" if row.emulated else f", at a cost of {duration(saved_by(group))}"
    errors = f"The error falls from {row.error_tf32:.1e} to {row.error_ieee:.1e}{cost}."
    # Pinning a module would slow all the other products inside it too.
    shared = any(f"{other.module}.".startswith(f"{row.module}.") for other in free if other.capable)
    module = None if shared else row.module or None
    if module and "." in module:
        code = f'samebits.precision("ieee").pin(model.get_submodule({row.module.partition(".")[2]!r}))'
    elif module:
        code = f'samebits.precision("ieee").pin(module)  # the {row.module}'
    elif len({each.phase for each in group}) > 1:
        code = '@samebits.precision("ieee")  # on the function around that line'
    else:
        code = 'with samebits.precision("ieee"):  # around that line'
    summary = f"{'Pin' if now else 'Then pin'} {where(row)}: {reason_to_pin(row)}. {errors}"
    return Advice(action="pin", summary=summary, code=code, file=row.file, line=row.line, module=module, now=now)


def _allow(rows: list[Row], whole: float) -> Iterator[Advice]:
    for switch in dict.fromkeys(SWITCH.values()):
        idle = [row for row in rows if SWITCH[row.kind] == switch and row.capable and not row.allowed]
        # Where the program allows it for some products, it has chosen to leave it off for the others.
        if not idle or any(row.allowed for row in rows if SWITCH[row.kind] == switch):
            continue
        error = f"at errors up to {max(row.error_tf32 for row in idle):.1e}"
        if idle[0].emulated:
            gain = f"A GPU would use it in {counted(sum(row.calls for row in idle), 'call')}, {error}."
        elif saved_by(idle) >= _WORTH_SAVING * whole:
            gain = f"It would save {duration(saved_by(idle))} of the {duration(whole)} that products take, {error}."
        else:
            continue
        code = f'with samebits.precision({switch}="tf32"):'
        yield Advice(action="allow", summary=f"TF32 is off for {switch}. {gain}", code=code)
