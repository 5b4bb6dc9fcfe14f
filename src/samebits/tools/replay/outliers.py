"""The modules and the rows of the batch that stand out in a step."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from samebits.runtime.watching import as_list
from samebits.tools.record.event_log import flatten
from samebits.tools.record.schemas import Schema
from samebits.tools.record.snapshots import boundary, models
from samebits.tools.record.snapshots.trees import dense
from samebits.tools.replay.messages import Module, Row

_LEAST_MODULE_RATIO, _LEAST_ROW_RATIO = 3, 5
_MOST_MODULES, _MOST_ROWS = 3, 16
_TOTALS = ("aten.mean", "aten.sum")
_NO_REDUCTION = 0


def _by_row(tensor: Tensor, rows: int) -> Tensor | None:
    """On the host, with a line for each row of the batch. A model may have joined the rows with their positions."""
    if (
        not (rows and tensor.dim() and tensor.numel())
        or len(tensor) % rows
        or (tensor.dim() > 2 and len(tensor) > rows)
    ):
        return None
    return tensor.detach().cpu().float().reshape(rows, -1)


def _norms(tensor: Tensor, rows: int) -> list[float] | None:
    lines = _by_row(tensor, rows)
    if lines is None:
        return None
    norms: list[float] = as_list(torch.linalg.vector_norm(lines, dim=1) / math.sqrt(lines.shape[1]))
    return norms


class Outliers:
    """For one attempt. A row is a place along the first dimension of what the step's first module is given."""

    def __init__(self) -> None:
        self.batch = 0
        self.weight_shapes: set[tuple[int, ...]] = set()
        self._rows: dict[int, int] = {}
        # For each batch: how sure we are that it is the loss, how large it is, and its rows.
        self._losses: dict[int, tuple[bool, float, list[float]]] = {}
        self._measures: dict[Any, dict[str, dict[int, list[float]]]] = {"gradient": {}, "output": {}}
        # In the order in which the modules return.
        self._ratios: dict[str, float] = {}

    def given(self, tensor: Tensor) -> None:
        if tensor.dim() and not tensor.requires_grad:
            self._rows.setdefault(self.batch, len(tensor))

    def output(self, name: str, output: object, usual: float | None) -> None:
        if (tensor := models.first_output(output)) is None:
            return
        if usual:
            self._ratios[name] = max(as_list(models.size_of(tensor)) / usual, self._ratios.get(name, 0.0))
        batch, rows = self.batch, self._rows.get(self.batch, 0)

        def measure(kind: str, values: Tensor | None) -> None:
            with boundary.aside():
                if values is not None and dense(values) is values and (norms := _norms(values, rows)) is not None:
                    self._measures[kind].setdefault(name, {}).setdefault(batch, norms)

        measure("output", tensor)
        if tensor.grad_fn is not None:
            tensor.register_hook(lambda gradient: measure("gradient", gradient))

    def op(self, schema: Schema, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """Take the terms of a forward op that adds up to one number."""
        at = schema.positions.get("reduction")
        if (at is None and not schema.name.startswith(_TOTALS)) or not args or (terms := dense(args[0])) is None:
            return
        total = next(iter(flatten([result], [])), None)
        if total is None or total.numel() != 1 or not total.is_floating_point() or not args[0].requires_grad:
            return
        if at is not None:
            rest = kwargs if at < len(args) else kwargs | {"reduction": _NO_REDUCTION}
            with suppress(RuntimeError, TypeError):
                each = [_NO_REDUCTION if n == at else value for n, value in enumerate(args)]
                self._terms(True, total, flatten([schema.op(*each, **rest)], [])[0])
        elif tuple(terms.shape) not in self.weight_shapes or terms.shape == (self._rows.get(self.batch),):
            # Else it is a penalty on a weight.
            self._terms(False, total, terms)

    def _terms(self, sure: bool, total: Tensor, terms: Tensor) -> None:
        size = abs(as_list(total.reshape(())))
        rank = sure, math.inf if math.isnan(size) else size
        lines = _by_row(terms, self._rows.get(self.batch, 0))
        if lines is not None and (self.batch not in self._losses or rank > self._losses[self.batch][:2]):
            # Padding adds nothing to a row, and is not counted.
            counts = as_list((lines != 0).sum(1)) if sure else [lines.shape[1]] * len(lines)
            means = [value / max(count, 1) for value, count in zip(as_list(lines.sum(1)), counts, strict=True)]
            self._losses[self.batch] = *rank, means

    def rows(self) -> list[Row]:
        """By their own loss. If that shows none, by the module in which rows differ the most."""
        found = list(_above("loss", {batch: rows for batch, (_, _, rows) in self._losses.items()}, 1.5))
        for kind, modules in self._measures.items():
            tried = (list(_above(kind, batches, _LEAST_ROW_RATIO)) for batches in modules.values())
            found = found or max(tried, key=lambda rows: max(map(_size, rows), default=0), default=[])
        return sorted(found, key=_size, reverse=True)[:_MOST_ROWS]

    def modules(self, gradients: dict[str, tuple[float, float]]) -> list[Module]:
        """`gradients` has each weight's norm, now and in the step before."""
        found, highest = [], 1.0
        for name, ratio in self._ratios.items():
            # Those that come after it only pass it on.
            if math.isfinite(ratio) and ratio >= max(_LEAST_MODULE_RATIO, 2 * highest):
                found.append(Module(name, "output", ratio))
            highest = max(highest, ratio)
        grouped: dict[str, list[tuple[float, float]]] = defaultdict(list)
        for name, norms in gradients.items():
            grouped[name.rpartition(".")[0] or name].append(norms)
        sizes = {name: [math.hypot(*each) for each in zip(*pairs, strict=True)] for name, pairs in grouped.items()}
        ratios = [Module(name, "gradient", now / usual) for name, (now, usual) in sizes.items() if usual > 0]
        large = sorted(
            (each for each in ratios if _LEAST_MODULE_RATIO <= each.ratio < math.inf), key=lambda x: -x.ratio
        )
        return found[:_MOST_MODULES] + large[:_MOST_MODULES]


def _size(row: Row) -> float:
    return math.inf if row.ratio is None else row.ratio


def _above(measure: Any, batches: dict[int, list[float]], least: float) -> Iterator[Row]:
    """Far above the median row, by its size and by the spread of the others. And with a real share of the excess."""
    values = {(batch, row): value for batch, rows in batches.items() for row, value in enumerate(rows)}
    finite = [value for value in values.values() if math.isfinite(value)]
    if 0 < len(finite) < len(values):
        yield from (Row(*place, measure, None) for place, value in values.items() if not math.isfinite(value))
    elif len(finite) > 1:
        median = statistics.median_low(finite)
        spread = 6 * 1.4826 * statistics.median_low(abs(value - median) for value in finite)
        limit = median + max(spread, (least - 1) * abs(median), (max(finite) - median) / 20)
        # The median says nothing of the size of values that lie around zero.
        scale = statistics.median_low(map(abs, finite)) or statistics.fmean(map(abs, finite))
        yield from (Row(*place, measure, value / scale) for place, value in values.items() if value > limit)
