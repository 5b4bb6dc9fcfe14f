"""`samebits check --vary batch`, inside the script: before a model is called, it is tried on other batches.

The script's own call then goes ahead as written. Ops outside such a model, or inside one whose batch can't be taken
apart, are tried one by one.
"""

import os
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from samebits.errors import SettingError
from samebits.mode.settings import current_rank
from samebits.runtime import generators, graphs, inspection, watching
from samebits.runtime.dispatch import untraced
from samebits.tools.record import hooks, places, schemas, state
from samebits.tools.record.batch import module_calls, rows
from samebits.tools.record.batch.culprits import Culprit
from samebits.tools.record.batch.experiment import AGAIN, Experiment, finding, site_of
from samebits.tools.record.batch.findings import SUFFIX, Finding, Findings
from samebits.tools.record.batch.isolation import Communicates, Isolation, storage_of
from samebits.tools.record.batch.rows import Batch
from samebits.tools.record.watch.modules import Names

# How many shapes of input to try for each model, in training and out of it, and for each op at each line.
_MOST_SHAPES = 4
_MOST_CALLS, _MOST_OPS = 64, 2000
# Their forward only calls the model, and talks to other ranks or devices.
_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
# The argument with the rows, where the others are weights whatever their shape.
_DATA = {"mm": 0, "mv": 0, "linear": 0, "addmm": 1, "addmv": 1, "convolution": 0, "conv1d": 0, "conv2d": 0, "conv3d": 0}


class _Thread(threading.local):
    # For each module that is running, its path and whether it lies in one that was tried as a whole.
    modules: tuple[tuple[str, bool | None], ...] = ()
    busy = False


class Varying(watching.Watcher):
    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder, self._thread, self._names, self._lock = folder, _Thread(), Names(), threading.RLock()
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        module_calls.add(module_calls.Listener(self._enter_module, self._leave_module))
        self.__enter__()

    def _forget(self) -> None:
        self._found, self._file = Findings(), Path(self._folder, f"{os.getpid()}{SUFFIX}")
        self._shapes: set[Hashable] = set()
        self._counts: Counter[Hashable] = Counter()
        # The models that were tried as a whole at their last try.
        self._covered: dict[Hashable, bool] = {}

    def _idle(self) -> bool:
        thread = state.thread
        return bool(hooks.session is None or thread.muted or thread.loading) or graphs.in_backward()

    def _is_new(self, what: Hashable, shapes: Hashable) -> bool:
        if self._counts[what] >= _MOST_SHAPES or (what, shapes) in self._shapes or generators.capturing():
            return False
        self._counts[what] += 1
        self._shapes.add((what, shapes))
        return True

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Our own calls, which neither the recorder nor this mode may see. The process may be killed after any."""
        with self._lock, state.unwatched(), graphs.modes_off(), torch.no_grad():
            self._thread.busy = True
            try:
                yield
            finally:
                self._thread.busy = False
                self._file.with_suffix(".part").write_bytes(msgspec.json.encode(self._found))
                self._file.with_suffix(".part").replace(self._file)

    def _enter_module(self, module: nn.Module, given: Any) -> None:
        if self._thread.busy:
            return
        outer = self._thread.modules
        path = self._names.path(module, tuple(path for path, _ in outer))
        covered = outer[-1][1] if outer else None
        if covered is None and not isinstance(module, _WRAPPERS) and not self._idle():
            what = id(module), module.training
            tensors = [x for x in rows.parts(given) if isinstance(x, Tensor) and storage_of(x) is not None]
            if self._found.calls < _MOST_CALLS and self._is_new(what, tuple(x.shape for x in tensors)):
                with self._aside():
                    self._covered[what] = self._try_module(module, path, given, tensors)
            covered = self._covered.get(what, False)
        self._thread.modules = (*outer, (path, covered))

    def _leave_module(self) -> None:
        if not self._thread.busy:
            self._thread.modules = self._thread.modules[:-1]

    def _try_module(self, module: nn.Module, path: str, given: Any, tensors: list[Tensor]) -> bool:
        """Whether its rows could be compared."""
        first = next((x for x in tensors if x.dim() and x.numel()), None)
        sharded = any(map(inspection.is_wrapper, module.parameters())) or ".fsdp." in type(module).__module__
        if first is None or sharded:
            self._found.skipped.setdefault(path, "is sharded" if sharded else "got no tensor with rows")
            return False
        isolation = Isolation(collectives=False)
        isolation.save_module(module)

        def attempt(dim: int) -> Finding | str | None:
            batch = Batch(given, first.shape[dim], _rows_in(dim, first.shape[dim]))
            return self._examine(Experiment(lambda x: module(*x[0], **x[1]), batch, isolation), batch.count)

        outcome = attempt(0)
        # Sequences may come first, as torch's recurrent and attention layers have them by default.
        if not _is_plain(outcome) and first.dim() > 1:
            declared = any(getattr(each, "batch_first", None) is False for each in module.modules())
            if declared and _is_plain(second := attempt(1)):
                outcome = second
            elif not declared and isinstance(outcome, Finding) and _may_be_sequences(first) and _is_plain(attempt(1)):
                _add(self._found.doubts, outcome)
                return False
        if isinstance(outcome, Finding) and outcome.reason == "unknown":
            outcome.module = path
            _add(self._found.doubts, outcome)
            return False
        if isinstance(outcome, str):
            self._found.skipped.setdefault(path, outcome)
            return False
        self._found.calls += 1
        if outcome is not None:
            outcome.module = outcome.module or path
            outcome.site = outcome.site or site_of(places.here())
            _add(self._found.in_modules, outcome)
        return True

    def _examine(self, experiment: Experiment, count: int) -> Finding | str | None:
        """A text says why nothing was shown."""
        try:
            differences = list(experiment.differences())
            if differences and differences[0].change.when == AGAIN:
                return "gave two results for one batch"
            found = experiment.explain(differences[0], self._names) if differences else None
        except Communicates:
            return "exchanges data with other ranks"
        except Exception as error:
            return _why_not(error)
        if found is not None and (found.is_batch_norm or (found.reason == "draws" and experiment.error is None)):
            return found
        # The rows were a guess. With a graph's nodes, say, a wrong one fails on a part of them.
        if experiment.error is not None:
            return _why_not(experiment.error)
        if found is not None and found.reason == "unknown" and all(each.near for each in differences):
            found.reason = "rounding"
        if found is not None and found.reason != "rounding" and count == 1:
            # A dimension of size 1 may be no batch at all.
            found.reason = "unknown"
        return found

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (path, covered) = kwargs or {}, self._thread.modules[-1] if self._thread.modules else ("", False)
        if any(hasattr(kind, "__tensor_flatten__") for kind in types) and watching.is_plain_op(op):
            return NotImplemented
        found = self._found
        if not (covered or found.in_ops or found.in_modules or found.ops >= _MOST_OPS or self._idle()):
            self._try_op(schemas.schema_of(op), args, kwargs, path)
        return op(*args, **kwargs)

    def _try_op(self, schema: schemas.Schema, args: Any, kwargs: dict[str, Any], path: str) -> None:
        """Only rounding counts here. A larger change shows that the op's first dimension holds no rows."""
        pure = schema.role == schemas.PLAIN and not (schema.written or schema.unread or schema.moves)
        pure = pure and schema.name.startswith("aten.") and (not schema.random or schema.dropout is not None)
        name = schema.name.split(".")[1]
        at = 0 if name == "matmul" and args[1].dim() <= 2 else _DATA.get(name)
        data = args[at or 0] if pure and args else None
        if not isinstance(data, Tensor) or isinstance(data, nn.Parameter) or storage_of(data) is None:
            return
        if not (data.is_floating_point() and data.dim() > 1 and data.numel()) or places.called_by_samebits():
            return
        assert hooks.session is not None
        place = places.here(stop_at_import=True)
        if place is None or hooks.session.phase != "forward" or not self._is_new((schema, place, path), data.shape):
            return
        alike = [x for x in args if isinstance(x, Tensor) and x.dim() == data.dim() and len(x) == len(data)]
        sliced = {id(x) for x in (alike if at is None else [data])}

        def call(parts: list[Tensor]) -> Any:
            taken = iter(parts)
            result = schema.op(*(next(taken) if id(x) in sliced else x for x in args), **kwargs)
            return result[: schema.results] if isinstance(result, tuple) else result

        batch = Batch([x for x in args if id(x) in sliced], len(data), lambda x: 0 if isinstance(x, Tensor) else None)
        experiment = Experiment(call, batch, Isolation(collectives=False) if schema.random else nullcontext)
        with self._aside(), suppress(Exception):
            differences = list(experiment.differences(rehearse=False))
            if experiment.error is None and all(x.near and x.change.when != AGAIN for x in differences):
                self._found.ops += 1
                for each in differences[:1]:
                    found = finding(Culprit("rounding", confirmed=True), each)
                    found.op, found.module, found.site = schema.name, path, site_of(place)
                    _add(self._found.in_ops, found)


untraced(Varying.__torch_dispatch__)


def _why_not(error: Exception) -> str:
    """An error's text may hold a secret."""
    if isinstance(error, SettingError):
        return "returned no result per row"
    return f"raised {type(error).__name__} on another batch"


def _rows_in(dim: int, count: int) -> Callable[[Any], int | None]:
    """Guesses from their shapes which of a model's inputs hold the rows."""

    def dim_of(x: Any) -> int | None:
        if not isinstance(x, Tensor) or isinstance(x, nn.Parameter):
            return None
        if x.dim() > dim and x.shape[dim] == count and (count > 1 or x.dim() > 1):
            return dim
        # Where sequences come first, lengths and padding masks still have the batch first.
        return 0 if dim and 0 < x.dim() <= 2 and len(x) == count else None

    return dim_of


def _may_be_sequences(x: Tensor) -> bool:
    """Of tokens, or of their vectors."""
    return x.dim() == (3 if x.is_floating_point() else 2)


def _is_plain(outcome: Finding | str | None) -> bool:
    """Whether it holds whichever dimension the batch is."""
    if isinstance(outcome, Finding):
        return outcome.reason not in ("mixing", "unknown") or outcome.is_batch_norm
    return outcome is None


def _add(findings: list[Finding], new: Finding) -> None:
    if all(each.reason != new.reason for each in findings):
        new.step, new.rank = hooks.session.step if hooks.session else None, current_rank()
        findings.append(new)
