"""The bits of `reference.exact`, at the speed of float64 for the columns where that provably gives them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from samebits.ops._core.reference.exact import FORMATS, carry_bits, exact_sum

# Elements at a time, so that the temporaries stay in a CPU's cache.
_BLOCK = 1 << 18
# Of a float64's fraction, what lies below the 13 bits from which either half type can be rounded.
BELOW_HALF = (1 << 40) - 1


def column_sum(out: Tensor, rows: Tensor, divisor: int) -> None:
    """Set `out` to the exact sum of the rows over the divisor, rounded once. The two may not overlap."""
    if not out.numel():
        return
    if not (divisor <= len(rows) <= 2 and _add_pair(out, rows, divisor)):
        step = _step(rows)
        add = _add_doubles if rows.dtype == torch.float64 else _add_narrow
        doubtful = [
            columns + start
            for start in range(0, len(out), step)
            if (columns := add(out[start : start + step], rows[:, start : start + step], divisor)) is not None
        ]
        if doubtful:
            settle(out, rows, torch.cat(doubtful), divisor)
    settle_nans(out)


def settle_nans(values: Tensor) -> Tensor:
    """Make every NaN the same one. Which of several an addition passes on depends on their order."""
    return values.nan_to_num_(math.nan, math.inf, -math.inf)


def exact_spread(dtype: torch.dtype, terms: int) -> int:
    """By how much the exponents of a column may differ, for every partial sum to be exact in float64."""
    return 52 - FORMATS[dtype].fraction - carry_bits(terms)


def grid_room(terms: int, divisor: int) -> int:
    """The bits left free above a column of float64, so that its upper parts add up and divide exactly."""
    return carry_bits(max(terms, divisor) + 2)


def _step(rows: Tensor) -> int:
    return max((_BLOCK if rows.is_cpu else _BLOCK << 6) // len(rows), 1)


def _add_pair(out: Tensor, rows: Tensor, divisor: int) -> bool:
    """One addition rounds once as it is. Halving rounds only where it didn't, but can't undo an overflow."""
    if len(rows) == 1:
        out.copy_(rows[0])
        return True
    torch.add(rows[0], rows[1], out=out)
    return divisor == 1 or all(map(math.isfinite, out.mul_(0.5).aminmax()))


def _extremes(magnitudes: Tensor, mask: int) -> tuple[Tensor, Tensor]:
    """From the bits of magnitudes: each column's largest, and one less than its smallest that is not zero."""
    largest = magnitudes.amax(0)
    # The addition wraps round for all but zero. PyTorch's `amin` is ten times slower on int64.
    return largest, _fold(magnitudes.add_(mask), torch.minimum) & mask


def _fold(rows: Tensor, join: Callable[..., Tensor] = torch.add) -> Tensor:
    """Join rows in place. Unlike `sum`, this keeps a total of -0."""
    count = len(rows)
    while count > 3:
        kept = rows[: count // 2]
        join(kept, rows[count - len(kept) : count], out=kept)
        count -= len(kept)
    first = rows[0]
    for row in range(1, count):
        join(first, rows[row], out=first)
    return first


def _round_into(out: Tensor, total: Tensor, divisor: int) -> Tensor:
    """A quotient in float64 lands halfway between two narrower floats only if it is exact, so this rounds once."""
    if divisor & (divisor - 1):
        # Given a number, a GPU would multiply by its reciprocal.
        total.div_(total.new_full((), divisor))
    elif divisor > 1:
        total.mul_(1 / divisor)
    if out.dtype != torch.float32:
        # The conversion goes by way of float32. Rounding to odd first leaves that step nothing to round.
        bits = total.view(torch.int64)
        bits.bitwise_or_((bits & BELOW_HALF).add_(BELOW_HALF)).bitwise_and_(~BELOW_HALF)
        total = total.float()
    return out.copy_(total)


def _add_narrow(out: Tensor, rows: Tensor, divisor: int) -> Tensor | None:
    """Add in float64, and return the columns where that may have rounded."""
    form, allowed = FORMATS[rows.dtype], exact_spread(rows.dtype, len(rows))
    _round_into(out, _fold(rows.double()), divisor)
    if allowed >= form.top:
        return None
    magnitudes, limit = rows.abs().view(form.integer), allowed << form.fraction
    least, most = map(int, magnitudes.aminmax())
    if most - least <= limit:
        return None
    largest, smallest = _extremes(magnitudes, form.magnitude)
    spread = largest.sub_(smallest)
    return (spread > limit).nonzero()[:, 0] if int(spread.max()) > limit else None


def _add_doubles(out: Tensor, rows: Tensor, divisor: int) -> Tensor | None:
    """Cut each term at a grid that suits its column, so that both parts add up exactly. Return where they may not."""
    room = grid_room(len(rows), divisor)
    largest, smallest = _extremes(rows.abs().view(torch.int64), FORMATS[rows.dtype].magnitude)
    # Adding this power of two and taking it away again rounds to the grid, which is 2**53 times finer.
    cutter = (largest & (2047 << 52)).view(torch.float64).mul_(2.0 ** (room + 1))
    upper = (rows + cutter).sub_(cutter)
    low, high = _fold(rows - upper), _fold(upper)
    if divisor > 1:
        share = (high / divisor).add_(cutter).sub_(cutter)
        low, high = high.sub_(share * divisor).add_(low).div_(low.new_full((), divisor)), share
    torch.add(high, low, out=out)
    # Beside a result near zero, the second part's own rounding would show. NaN and overflow fail this test too.
    sure = out.abs() > cutter.mul_(2.0 ** (room - 47)).clamp_(min=2.0**-900)
    sure &= (largest - smallest) <= (48 - 2 * room) << 52
    return None if sure.all() else (~sure).nonzero()[:, 0]


def settle(out: Tensor, rows: Tensor, columns: Tensor, divisor: int) -> None:
    """Put right the columns whose first sum is in doubt."""
    for some in columns.split(_step(rows)):
        _settle(out, rows, some, divisor)


def _settle(out: Tensor, rows: Tensor, columns: Tensor, divisor: int) -> None:
    picked = rows[:, columns]
    if rows.dtype == torch.float64:
        doubtful = (picked != 0).any(0)
        out[columns] = _fold(picked)
    else:
        # Most are far from halfway between two floats: both ends of the error's range round alike.
        wide, integer = picked.double(), FORMATS[rows.dtype].integer
        error = wide.abs().amax(0).mul_(2.0 ** (2 * carry_bits(len(rows)) - 52))
        total = _fold(wide)
        least, most = (
            _round_into(picked.new_empty(len(total)), end, divisor) for end in (total - error, total + error)
        )
        doubtful = (least.view(integer) != most.view(integer)) & total.isfinite()
    columns = columns[doubtful]
    if len(columns):
        out[columns] = exact_sum(rows[:, columns], divisor)
