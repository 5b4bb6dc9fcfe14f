"""Results that several threads or processes hand to one queue or list, in the order they finish."""

import threading
from typing import Any
from weakref import WeakKeyDictionary

from samebits._patching import Function, Patcher
from samebits.tools.record import hooks, places
from samebits.tools.record.places import Place

_patch = Patcher("recorder", "note results that are gathered in the order they finish")
# A thread may be waiting for one that starts later.
_PATIENCE_SECONDS = 1
_MOST_LISTS = 1024
_feeders: WeakKeyDictionary[object, set[str]] = WeakKeyDictionary()
# By id. Each list is held, so that no other gets its id.
_lists: dict[int, tuple[object, threading.Thread]] = {}


def install() -> None:
    _patch.wrap("queue", "Queue.put", _put)
    _patch.wrap("queue", "Queue.get", _get)
    _patch.wrap("multiprocessing.queues", "Queue.get", _get_from_processes)
    if hooks.intervenes("serial", ""):
        _patch.wrap(threading.Thread, "start", _start_alone)
        _patch.wrap("multiprocessing.process", "BaseProcess.start", _start_alone)
        _patch.wrap("concurrent.futures.thread", "ThreadPoolExecutor.submit", _submit)


def _put(original: Function, queue: object, /, *args: Any, **kwargs: Any) -> Any:
    thread = threading.current_thread()
    if hooks.session is not None and thread is not threading.main_thread() and places.users_call():
        _feeders.setdefault(queue, set()).add(thread.name)
    return original(queue, *args, **kwargs)


def _get(original: Function, queue: object, /, *args: Any, **kwargs: Any) -> Any:
    item = original(queue, *args, **kwargs)
    if hooks.session is not None and len(_feeders.get(queue, ())) > 1:
        hooks.note("gathered", hooks.users_line(), "a queue that several threads feed")
    return item


def _get_from_processes(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if hooks.session is not None and not hooks.session.helper and places.users_call():
        hooks.note("gathered", hooks.users_line(), "a queue that other processes feed")
    return original(*args, **kwargs)


def appending(owner: object, place: Place) -> None:
    thread = threading.current_thread()
    if thread is threading.main_thread():
        return
    if _lists.setdefault(id(owner), (owner, thread))[1] is not thread:
        hooks.note("gathered", place, "a list that several threads add to")
    if len(_lists) > _MOST_LISTS:
        _lists.clear()


def _start_alone(original: Function, worker: Any) -> None:
    original(worker)
    if places.users_call():
        worker.join(_PATIENCE_SECONDS)


def _submit(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    from concurrent.futures import wait

    future = original(*args, **kwargs)
    if hooks.users_line() is not None:
        wait([future], _PATIENCE_SECONDS)
    return future
