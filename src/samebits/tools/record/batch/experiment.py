"""Runs a call on other batches of the same rows, and compares each row's results with those from the whole batch."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor

from samebits.errors import SamebitsError, SettingError
from samebits.formats.trace.model import Site
from samebits.runtime import level
from samebits.tools.record import source
from samebits.tools.record.batch import rows as batches
from samebits.tools.record.batch import slices
from samebits.tools.record.batch.culprits import Comparison, Culprit
from samebits.tools.record.batch.findings import Finding
from samebits.tools.record.batch.graph import Graph, Op, Where
from samebits.tools.record.batch.rows import Batch, Change
from samebits.tools.record.places import Place
from samebits.tools.record.watch.modules import Names
from samebits.values.bits import distance, equal_bytes
from samebits.values.contents import contents_of

AGAIN = "when the same batch is run again"


class Difference(NamedTuple):
    change: Change
    path: str
    text: str
    # Whether each row that changed is still equal up to rounding.
    near: bool


class Experiment:
    def __init__(
        self,
        call: Callable[[Any], object],
        batch: Batch,
        isolated: Callable[[], AbstractContextManager[object]] = nullcontext,
        strict: bool = False,
    ) -> None:
        """If `strict`, a part of the result that can't be compared is an error. Otherwise it is left out."""
        self._call, self._batch, self._isolated, self._strict = call, batch, isolated, strict
        self._everything = list(range(batch.count))
        self._whole: dict[str, Tensor] = {}
        # By path, the dimension in which each part of the result holds its rows.
        self._dims: dict[str, int] = {}
        # The first error from another batch. The rest are still tried, since a difference may explain it.
        self.error: Exception | None = None

    def _results(self, rows: list[int]) -> dict[str, Tensor]:
        with self._isolated():
            contents = contents_of(self._call(self._batch.take(rows)))
            if self._strict:
                contents.require_comparable()
            return {path: x.detach().clone() for path, x in contents.tensors.items()}

    def differences(self, rehearse: bool = True) -> Iterator[Difference]:
        """One for each change of the batch that changes a row. `rehearse` makes a first call that doesn't count."""
        for _ in range(1 + rehearse):
            self._whole = self._results(self._everything)
        if not self._whole:
            raise SamebitsError("fn returned no tensor, so there is nothing to compare. Return a result per row.")
        self._find_rows()
        for change in (Change(AGAIN, self._everything), *batches.changes(self._batch.count)):
            if (found := self._try(change)) is not None:
                yield found

    def _find_rows(self) -> None:
        """A result whose shape is the same for another size, such as a loss, belongs to no row."""
        count = self._batch.count
        rows = self._everything[1:] or [0, 0]
        try:
            other = self._results(rows)
        except Exception as error:
            # Batch norm in training refuses a single row.
            self.error, rows = error, [*self._everything, 0]
            other = self._results(rows)
        for path, x in self._whole.items():
            dim = batches.rows_dim(x.shape, count, other[path].shape, len(rows)) if path in other else None
            if dim is not None:
                self._dims[path] = dim
            elif self._strict and (path not in other or other[path].shape != x.shape):
                self.error = self.error or _misshapen(path, x, count, other.get(path), len(rows))
        if not self._dims:
            path, x = next(iter(self._whole.items()))
            raise self.error or SettingError(
                f"{path} has shape {list(x.shape)} for {count} rows; return a result per row."
            )

    def _try(self, change: Change) -> Difference | None:
        count, size = self._batch.count, len(change.rows)
        try:
            results = self._results(change.rows)
        except Exception as error:
            self.error = self.error or error
            return None
        first = None
        for path, dim in self._dims.items():
            whole, found = self._whole[path], results.get(path)
            shape = [length * size // count if at == dim else length for at, length in enumerate(whole.shape)]
            if found is None or list(found.shape) != shape:
                self.error = self.error or _misshapen(path, whole, count, found, size)
                continue
            for at, row in change.pairs():
                ours, theirs = batches.row_of(found, dim, size, at), batches.row_of(whole, dim, count, row)
                if any(map(equal_bytes, ours, theirs)):
                    continue
                near = any(slices.is_near(x, y, whole) for x, y in zip(ours, theirs, strict=True))
                gap = distance(ours[0], theirs[0])
                by = f", by up to {gap[0]:.6g} ulps ({gap[1]:.2g})" if gap else ""
                text = f"Row {row} of {path} changes {change.when}{by}. The batch has {count} row{'s' * (count > 1)}."
                first = first or Difference(change, path, text, near)
                if not near:
                    return first._replace(near=False)
                break
        return first

    def explain(self, found: Difference, names: Names) -> Finding:
        """Rounding may come first and hide that the model mixes rows or draws, so those are looked for as well."""
        if found.change.when == AGAIN:
            return finding(Culprit("unrepeatable"), found)
        count, whole = self._batch.count, self._graph(self._everything, names)[0]
        others = [batches.alone(count - 1), *batches.in_other_company(count)] if count > 1 else []
        findings = []
        for each in filter(None, [found, *(self._try(change) for change in others if change != found.change)]):
            ours, last = self._graph(each.change.rows, names, each.path)
            comparison = Comparison(ours, whole, each.change, count)
            culprit = comparison.culprit(last, lambda rows, where: self._graph(rows, names, keep=where)[0])
            findings.append((culprit, each))
        return finding(*min(findings, key=lambda pair: pair[0].rank))

    def _graph(
        self, rows: list[int], names: Names, path: str = "", keep: Where | None = None
    ) -> tuple[Graph, list[Op]]:
        """And the ops that wrote one part of the result."""
        graph = Graph(names, keep and keep.__eq__)
        with self._isolated():
            batch = self._batch.take(rows)
            with graph.recording():
                result = self._call(batch)
            tensor = contents_of(result).tensors.get(path)
            return graph, [] if tensor is None else graph.writers_of(tensor)


def finding(culprit: Culprit, found: Difference) -> Finding:
    place, module = culprit.op.where if culprit.op else (None, "")
    return Finding(
        reason=culprit.reason,
        change=found.text,
        op=culprit.op.schema.name if culprit.op else None,
        module=module,
        site=site_of(place),
        confirmed=culprit.confirmed,
        under_level=level.current >= level.Level.BATCHES,
    )


def site_of(place: Place | None) -> Site | None:
    if place is None:
        return None
    first, context = source.context(place)
    return Site(place.file, place.line, source.text(place.file, place.line).strip(), place.via, first, tuple(context))


def _misshapen(path: str, whole: Tensor, count: int, other: Tensor | None, size: int) -> SettingError:
    then = "is missing" if other is None else f"has shape {list(other.shape)}"
    return SettingError(
        f"{path} has shape {list(whole.shape)} for {count} rows, and {then} for {size}; "
        "return a result per row, in a tensor whose other sizes are fixed."
    )
