"""What the calling thread is doing, which decides whether the recorder looks at it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _Thread(threading.local):
    # Inside samebits' own work, or a call whose inner ops are no part of the run.
    muted = 0
    # Inside a DataLoader: its ops are not recorded, but its random draws are noted.
    loading = 0
    # The modules being run, innermost last.
    modules: tuple[str, ...] = ()


thread = _Thread()
# Whether the compiler is tracing the caller. It becomes `torch.compiler.is_compiling` once torch is imported.
is_compiling: Callable[[], bool] = bool


@contextmanager
def unwatched() -> Iterator[None]:
    thread.muted += 1
    try:
        yield
    finally:
        thread.muted -= 1
