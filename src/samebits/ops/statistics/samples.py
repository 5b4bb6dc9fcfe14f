"""Samples of counts, ranks and scans."""

from typing import Any

import torch

from samebits.ops._core.calls import Axis, Call, forward
from samebits.ops._core.draws import BF16, F32, F64, Draw
from samebits.ops._core.samples import Sample, any_shape, by_row, probed, racing, small, timed, typical, upto


def _bincount(draw: Draw, terms: int, bins: int) -> Call:
    terms = draw.scaled(terms)
    return forward(torch.bincount, draw.index(terms, size=bins, skewed=False), draw.values(terms))


def _byte_bins(draw: Draw, terms: int, dtype: torch.dtype) -> Call:
    return forward(torch.bincount, draw.index(terms, size=40, dtype=torch.uint8), draw.values(terms, dtype=dtype), 45)


def _histc(draw: Draw, /, count: int, bins: int, low: float, high: float, factor: int = 1, **kind: Any) -> Call:
    x = draw.values(draw.scaled(count), **kind) * factor
    return forward(torch.histc, x, bins, low, high, cpu_control=len(x) < 2**24)


def _median(draw: Draw, op: Any) -> Call:
    return forward(lambda x: op(x, 1).values, draw.values(5, 20, 3, special=40), signed_zeros=False)


def _median_places(draw: Draw, /, op: Any, *shape: int, **kind: Any) -> Call:
    x = draw.values(*shape, **kind)
    return forward(lambda x: x.gather(1, op(x, 1, keepdim=True).indices), x, signed_zeros=False)


def _ties(draw: Draw, op: Any, rows: int, width: int, *args: int) -> Call:
    return forward(lambda x: tuple(op(x, *args, 1)), draw.values(draw.scaled(rows), width).round())


def _best(draw: Draw, op: Any, width: int) -> Call:
    def best(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        values, places = op(x)
        # Counted from the end of the padding in front.
        return values, places - x.isfinite().byte().argmax(1, keepdim=True)

    return forward(best, draw.values(6, width).round(), rows=Axis((0,), 0), padded=Axis((1,), None, -torch.inf))


def _top(x: torch.Tensor) -> Any:
    return x.topk(20)


def _top_values(draw: Draw) -> Call:
    return forward(lambda x: _top(x).values, draw.values(6, 30))


def _sorted(x: torch.Tensor) -> Any:
    return [each[:, :20] for each in x.sort(descending=True)]


def _scan(draw: Draw, op: Any, rows: int, *width: int, dtype: torch.dtype = F32) -> Call:
    return forward(op, draw.values(draw.scaled(rows), *width, dtype=dtype, near_one=op is torch.cumprod), -1)


def _infinite_logs(draw: Draw) -> Call:
    x = draw.values(4101) * 3
    x[:3], x[-2:] = -torch.inf, x.new_tensor([torch.inf, torch.nan])
    return forward(torch.logcumsumexp, x, 0)


def _compiled_cumsum(draw: Draw) -> Call:
    return forward(lambda x: (x * 2).cumsum(0), draw.values(draw.scaled(1_000_003)), compiled=True)


SAMPLES: dict[str, list[Sample]] = {
    "bincount": [
        small("fixed_point: weighted counts", _byte_bins, 17000, F32),
        small("small: weighted counts f64", _byte_bins, 60, F64),
        racing("weights", _bincount, 2_000_003, 999),
        timed("bincount weights 8M", _bincount, 2**23, 1000),
    ],
    "histc": [
        typical("integer: histogram", _histc, 17000, 48, -2.03125, 1, 2, special=50),
        small("integer: histogram f64, many bins", _histc, 17000, 1500, -2.03125, 1, 2, dtype=F64),
        any_shape("bins", _histc, upto(20_000), upto(2000), -1, 1),
        # Past 2**24 in one bin, float32 can't count exactly.
        probed("full bin", _histc, 2**25, 3, -4, 4),
        timed("histc 8M", _histc, 2**23, 100, -4, 4),
    ],
    "median": [
        *(small(f"first: {op.__name__}", _median, op) for op in (torch.median, torch.nanmedian)),
        typical("first: median's places, long rows", _median_places, torch.median, 2, 2050, special=9000),
        small("first: nanmedian's places bf16", _median_places, torch.nanmedian, 9, 4, 5, special=18, dtype=BF16),
        any_shape("ties", _ties, torch.median, upto(9), upto(2000)),
        racing("ties", _ties, torch.median, 2048, 2049),
        probed("nanmedian", _ties, torch.nanmedian, 512, 2048),
        timed("median indices", _ties, torch.median, 2048, 2048),
    ],
    "cumprod": [
        typical("scan: running product", _scan, torch.cumprod, 1, 4101),
        small("scan: running product bf16", _scan, torch.cumprod, 1, 17, dtype=BF16),
        any_shape("row", _scan, torch.cumprod, upto(20_000, 2)),
        racing("row", _scan, torch.cumprod, 8_000_003),
        timed("cumprod 1d 8M", _scan, torch.cumprod, 2**23),
    ],
    "logcumsumexp": [
        typical("scan: running log of sums", _infinite_logs),
        racing("row", _scan, torch.logcumsumexp, 8_000_003),
        timed("logcumsumexp 1d 8M", _scan, torch.logcumsumexp, 2**23),
    ],
    "cumsum": [
        probed("row", _scan, torch.cumsum, 2**22 + 3),
        timed("cumsum 1d 32M", _scan, torch.cumsum, 2**25),
        timed("cumsum 4096x8192", _scan, torch.cumsum, 4096, 8192),
        timed("compiled cumsum 1M", _compiled_cumsum),
    ],
    "kthvalue": [
        probed("ties", _ties, torch.kthvalue, 2048, 515, 200),
        timed("kthvalue", _ties, torch.kthvalue, 2048, 2048, 700),
    ],
}

BATCHES = {
    "ties": [
        small("earliest: values", _top_values),
        by_row("earliest: topk", _best, _top, 1000),
        by_row("earliest: sort", _best, _sorted, 30),
    ],
}

HARDWARE = {
    "ties": [small("earliest: values", _top_values), by_row("earliest: topk", _best, _top, 100)],
    "median": [small("first: values", _median, torch.median)],
    "quantile": [small("sorted: rows", lambda draw: forward(torch.quantile, draw.values(5, 12), 0.3, 1))],
    "unique": [small("earliest: values", lambda draw: forward(torch.unique, draw.ranked(60)))],
    "bincount": [small("weighted counts", _byte_bins, 60, F32)],
    "histc": [small("integer: histogram", _histc, 200, 12, -2.03125, 1, 2)],
}
