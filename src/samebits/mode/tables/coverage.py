"""Resizing, pooling, padding, scans, statistics and losses."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from samebits.mode.adapters import cumprod_, cumprod_out, with_outputs
from samebits.mode.tables.entry import Override, always
from samebits.ops.losses import ops as losses
from samebits.ops.pooling import ops as pooling
from samebits.ops.pooling import resizing
from samebits.ops.statistics import ops as statistics
from samebits.ops.statistics import scans
from samebits.runtime.replay import Served


def _forms(op: str, schema: str, serve: Callable[..., Served], out: str = "", **options: Any) -> Iterator[Override]:
    yield Override(op, schema, serve, **options)
    yield Override(op, out or f"{schema}.grad_input", with_outputs(serve), **{**options, "replay": False})


def _interpolation() -> Iterator[Override]:
    for name, kind, rank in (
        ("upsample_linear1d", "linear", 1),
        ("upsample_bilinear2d", "linear", 2),
        ("upsample_trilinear3d", "linear", 3),
        ("upsample_bicubic2d", "cubic", 2),
        ("_upsample_bilinear2d_aa", "smooth_linear", 2),
        ("_upsample_bicubic2d_aa", "smooth_cubic", 2),
    ):
        serve = partial(resizing.interpolate_backward, kind=kind, rank=rank)  # type: ignore[arg-type]
        yield from _forms("interpolate_backward", f"{name}_backward", serve)


def _padding() -> Iterator[Override]:
    for name, kind in (("reflection", "reflect"), ("replication", "replicate")):
        for rank in (1, 2, 3):
            serve = partial(resizing.pad_backward, kind=kind, rank=rank)  # type: ignore[arg-type]
            repeats = always if (kind, rank) == ("reflect", 2) else None
            yield from _forms("pad_backward", f"{name}_pad{rank}d_backward", serve, native_repeats=repeats)


def _pooling() -> Iterator[Override]:
    op, average = "adaptive_avg_pool_backward", pooling.adaptive_average_backward
    yield Override(op, "_adaptive_avg_pool2d_backward", partial(average, rank=2))
    yield from _forms(
        op, "_adaptive_avg_pool3d_backward", partial(average, rank=3), "adaptive_avg_pool3d_backward.grad_input"
    )
    yield from _forms("avg_pool3d_backward", "avg_pool3d_backward", pooling.average_3d_backward)
    yield from _forms("max_pool3d_backward", "max_pool3d_with_indices_backward", pooling.max_3d_backward)
    for rank in (2, 3):
        for name, serve in (
            ("adaptive", pooling.adaptive_max_backward),
            ("fractional", pooling.fractional_max_backward),
        ):
            yield from _forms(
                f"{name}_max_pool_backward", f"{name}_max_pool{rank}d_backward", partial(serve, rank=rank)
            )
        schema = f"max_unpool{rank}d"
        yield from _forms(
            "max_unpool", schema, partial(pooling.max_unpool, rank=rank), f"{schema}.out", on_cpu="always"
        )


_product, _log_sum = partial(scans.running, kind="product"), partial(scans.running, kind="log_sum")

ENTRIES = (
    *_interpolation(),
    *_padding(),
    *_pooling(),
    Override("cumprod", "cumprod", _product, only_if=scans.is_lone_row),
    Override("cumprod", "cumprod_", cumprod_, replay=False, only_if=scans.is_lone_row),
    Override("cumprod", "cumprod.out", cumprod_out, replay=False, only_if=scans.is_lone_row),
    *_forms("logcumsumexp", "_logcumsumexp", _log_sum, "_logcumsumexp.out", only_if=scans.is_lone_row),
    Override("bincount", "bincount", statistics.bincount, replay=False),
    *_forms("histc", "histc", statistics.histc, "histc.out"),
    *(
        Override("median", f"{name}.dim_values", with_outputs(partial(statistics.median, skip_nan=skip)), replay=False)
        for name, skip in (("median", False), ("nanmedian", True))
    ),
    *_forms("nll_loss2d", "nll_loss2d_forward", losses.nll_loss_2d, "nll_loss2d_forward.output"),
    *_forms(
        "nll_loss2d",
        "nll_loss2d_backward",
        losses.nll_loss_2d_backward,
        replay=False,
        only_if=losses.total_may_overflow,
    ),
    Override("ctc_loss_backward", "_ctc_loss_backward", losses.ctc_backward, replay=False),
)
