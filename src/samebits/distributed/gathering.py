"""Results that finish in any order, on any rank, put in the order of their keys."""

import pickle
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from numbers import Integral
from typing import Any, TypeVar

import torch.distributed as dist

from samebits.distributed.layout import Group, group_if_any, named_ranks
from samebits.errors import SamebitsError
from samebits.runtime.flags import uncompiled

_T = TypeVar("_T")


def all_gather_objects(value: _T, group: Group) -> list[_T]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values


@uncompiled
def gather_by_key(
    results: Mapping[Any, Any] | Iterable[Any], group: Group | None = None, *, local: bool = False
) -> dict[Any, Any]:
    """Every rank's results, in a dict sorted by key: the same whenever and wherever each one finished.

    Args:
        results: `(key, value)` pairs or a mapping. A `concurrent.futures.Future` may stand for a pair or a value, and
            is waited for. Keys are unique, and are integers, strings, bytes or tuples of those.
        group: The ranks to gather from. The default is all, or this process alone if there is no group.
        local: Gather this process's results only, with no other rank taking part.
    """
    group = None if local else group_if_any(group, "gather_by_key")
    if group is None:
        return _ordered(_pairs(results))
    try:
        mine: bytes | str = pickle.dumps(_pairs(results))
    except Exception as error:
        # The other ranks would wait for this one until the timeout.
        all_gather_objects(f"{type(error).__name__}: {error}", group)
        raise
    pairs = []
    for member, theirs in enumerate(all_gather_objects(mine, group)):
        if isinstance(theirs, str):
            raise SamebitsError(f"gather_by_key has no results from {named_ranks(group, [member])}: {theirs}")
        pairs += pickle.loads(theirs)
    return _ordered(pairs)


def _pairs(results: Mapping[Any, Any] | Iterable[Any]) -> list[tuple[Any, Any]]:
    pairs = []
    # A generator may be what submits the work, so all of it is taken before any is waited for.
    for item in list(results.items() if isinstance(results, Mapping) else results):
        pair = _finished(item)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"gather_by_key got {pair!r:.80}. Give each result as a pair (key, value).")
        _sort_key(pair[0])
        pairs.append((pair[0], _finished(pair[1])))
    return pairs


def _finished(value: Any) -> Any:
    return value.result() if isinstance(value, Future) else value


def _sort_key(key: Any) -> tuple[int, Any]:
    """An order among keys of mixed types. Floats and other objects have none that holds from run to run."""
    if isinstance(key, tuple):
        return 3, [_sort_key(item) for item in key]
    if isinstance(key, str | bytes):
        return 1 + isinstance(key, bytes), key
    if isinstance(key, Integral):
        return 0, int(key)
    raise TypeError(
        f"gather_by_key can't order by the key {key!r:.80}. Use integers, strings, bytes or tuples of them."
    )


def _ordered(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    ordered = {}
    for key, value in sorted(pairs, key=lambda pair: _sort_key(pair[0])):
        if key in ordered:
            raise ValueError(
                f"Two results have the key {key!r}. Add to it what tells them apart, as in (prompt, sample)."
            )
        ordered[key] = value
    return ordered
