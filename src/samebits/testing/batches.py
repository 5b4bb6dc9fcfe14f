"""`assert_batch_invariant`."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from samebits.errors import SettingError
from samebits.tools.check.batches import cause_of
from samebits.tools.diff.result import cause_text
from samebits.tools.record.batch import rows
from samebits.tools.record.batch.experiment import Experiment
from samebits.tools.record.batch.findings import Finding
from samebits.tools.record.batch.isolation import Isolation
from samebits.tools.record.watch.modules import Names


def assert_batch_invariant(fn: Callable[..., object], batch: Any, /, *, dim: int = 0) -> None:
    """Fail unless each row's result has the same bits in other batches, and name the first op where it doesn't.

    Rows are run alone, in smaller batches, at another place and beside other rows. Models, the batch and the
    generators are left as they were.

    Args:
        fn: Takes a batch, and returns tensors or arrays in any nest. Those with a row for each of the batch's are
            compared, so a loss is not. A module that takes several arguments gets a dict or a tuple spread over them.
        batch: A tensor, an array or a list of strings; or a tuple, list, dict or dataclass of them.
        dim: The dimension of the inputs that holds the rows.
    """
    __tracebackhide__ = True
    isolation = Isolation(collectives=True)
    if isinstance(fn, nn.Module):
        isolation.save_module(fn)
    experiment = Experiment(_caller(fn, batch), _batch(batch, dim), isolation, strict=True)
    if (found := next(experiment.differences(), None)) is not None:
        raise AssertionError(_message(found.text, experiment.explain(found, Names())))
    if experiment.error is not None:
        raise experiment.error


def _batch(value: Any, dim: int) -> rows.Batch:
    def size(part: Any) -> int:
        if isinstance(part, list | tuple):
            return len(part)
        return int(part.shape[dim]) if -part.ndim <= dim < part.ndim else 0

    parts = rows.parts(value)
    # Beside tensors, an array or a list of another length is no part of the rows.
    sizes = {size(part) for part in [part for part in parts if isinstance(part, Tensor)] or parts}
    if len(sizes) != 1 or min(sizes) < 2:
        raise SettingError(f"The batch has sizes {sorted(sizes)} in dim {dim}; give tensors of one size, 2 or more.")
    count = sizes.pop()
    sliced = {id(part) for part in parts if size(part) == count}
    return rows.Batch(value, count, lambda item: dim if id(item) in sliced else None)


def _caller(fn: Callable[..., object], batch: Any) -> Callable[[Any], object]:
    module = getattr(fn, "_orig_mod", fn)
    if not isinstance(module, nn.Module) or not inspect.ismethod(module.forward):
        return fn
    signature = inspect.signature(module.forward)
    parameters = signature.parameters
    if isinstance(batch, Mapping) and len(parameters) > 1 and batch.keys() & parameters.keys():
        return (lambda part: fn(**part)) if _takes(signature, **batch) or not _takes(signature, batch) else fn
    named = [each for each in parameters.values() if each.kind == each.POSITIONAL_OR_KEYWORD]
    if not (isinstance(batch, tuple | list) and 1 < len(batch) <= len(named)) or isinstance(batch[0], str):
        return fn
    if _takes(signature, batch) and _runs(fn, batch, module):
        return fn
    return lambda part: fn(*part)


def _takes(signature: inspect.Signature, /, *args: Any, **options: Any) -> bool:
    try:
        signature.bind(*args, **options)
    except TypeError:
        return False
    return True


def _runs(fn: Callable[..., object], batch: Any, module: nn.Module) -> bool:
    """Only a call tells `forward(pair, scale=1)` from `forward(x, mask=None)`."""
    isolation = Isolation(collectives=True)
    isolation.save_module(module)
    try:
        with isolation():
            fn(rows.Batch(batch, 0, lambda _: None).take([]))
    except Exception:
        return False
    return True


def _message(first: str, found: Finding) -> str:
    if found.reason == "unrepeatable":
        return f"{first}\n  So the batch is not to blame. `assert_reproducible` names the op that varies."
    cause = cause_of(found)
    if found.op is None:
        return f"{first}\n  No op could be named, as in compiled code or NumPy's.\n  Fix: {cause.advice}"
    return f"{first}\n  {cause_text(replace(cause, evidence=tuple(x for x in cause.evidence if x != first)))}"
