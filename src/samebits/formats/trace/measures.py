"""What a frame holds beside its digests, to tell how large a difference is: where each value lies, and sketches."""

import math
import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

_WIDE, _SAMPLED, _COUNT = 64, 128, 15
# The low bit of a view that covers only a part of its storage.
PART = 1


class Sketch(NamedTuple):
    """A tensor's norm, and 1, 2, 4 or 8 sums of its elements under fixed signs. A loss's one sum is its value."""

    norm: float
    sums: Sequence[float]
    # Whether it is of a fixed sample of the elements.
    sampled: bool = False
    # Whether it is stored in float64.
    wide: bool = False


class Measure(NamedTuple):
    """For an op's `scalars`, the two numbers are hashes instead: of its constants, and of its epsilons and limits."""

    # The number of a tensor's storage, or 0.
    storage: int = 0
    # 0 for all of the storage in row-major order, and else a hash of the offset and strides.
    view: int = 0
    sketch: Sketch | None = None


NOTHING = Measure()


def folded(sums: Sequence[float], count: int) -> Sequence[float]:
    """The sketch with fewer buckets."""
    return sums if len(sums) <= count else [sum(sums[at::count]) for at in range(count)]


def distance(a: Sketch | None, b: Sketch | None) -> float | None:
    """An estimate of |a - b| / max(|a|, |b|). It is infinite if only one holds a NaN, and None if it can't be told."""
    if a is None or b is None or a.sampled != b.sampled:
        return None
    if not (math.isfinite(a.norm) and math.isfinite(b.norm)):
        return math.inf if math.isfinite(a.norm) or math.isfinite(b.norm) else None
    count = min(len(a.sums), len(b.sums))
    apart = max(math.dist(folded(a.sums, count), folded(b.sums, count)), abs(a.norm - b.norm))
    return min(2.0, apart / (max(a.norm, b.norm) or 1))


def losses_in(measures: Sequence[Measure]) -> list[float]:
    """For the measures of a `loss` event, where only a single number has a sketch of one sum."""
    return [each.sketch.sums[0] for each in measures if each.sketch is not None and len(each.sketch.sums) == 1]


def encode(measures: Sequence[Measure]) -> bytes:
    """One for each digest of the frame."""
    if all(measure is NOTHING for measure in measures):
        return b""
    storages, views, sketches = zip(*measures, strict=True)
    kinds = bytes(0 if x is None else len(x.sums) | _WIDE * x.wide | _SAMPLED * x.sampled for x in sketches)
    table = zlib.compress(struct.pack(f"<{2 * len(kinds)}I", *storages, *views) + kinds, 1)
    return b"".join((struct.pack("<I", len(table)), table, *(_packed(x) for x in sketches if x is not None)))


def _packed(sketch: Sketch) -> bytes:
    count = 1 + len(sketch.sums)
    try:
        return struct.pack(f"<{count}{'d' if sketch.wide else 'f'}", sketch.norm, *sketch.sums)
    except OverflowError:
        return struct.pack(f"<{count}f", *[math.inf] * count)


def decode(data: bytes, count: int) -> list[Measure]:
    """Raises ValueError if the data isn't that of `count` values."""
    if not data:
        return [NOTHING] * count
    try:
        at = 4 + int.from_bytes(data[:4], "little")
        table = zlib.decompressobj().decompress(data[4:at], 9 * count + 1)
        *numbers, kinds = struct.unpack(f"<{2 * count}I{count}s", table)
        sketches: list[Sketch | None] = [None] * count
        for index, kind in enumerate(kinds):
            if kind:
                if kind & _COUNT not in (1, 2, 4, 8):
                    raise ValueError(f"a sketch has {kind & _COUNT} sums")
                wide = bool(kind & _WIDE)
                row = struct.unpack_from(f"<{1 + (kind & _COUNT)}{'d' if wide else 'f'}", data, at)
                at += len(row) * (8 if wide else 4)
                sketches[index] = Sketch(abs(row[0]), row[1:], bool(kind & _SAMPLED), wide)
    except (zlib.error, struct.error):
        raise ValueError("its measures don't fit its events") from None
    return list(map(Measure, numbers[:count], numbers[count:], sketches))
