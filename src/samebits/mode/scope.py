"""The public ways into the mode."""

import functools
import inspect
import os
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar, cast

from samebits.mode import alerts, findings, stack, stepping
from samebits.mode.settings import Settings
from samebits.runtime.flags import uncompiled

_F = TypeVar("_F", bound=Callable[..., Any])


class reproducible:
    """Make a block or a function repeat bit for bit. On leaving, every generator, flag and variable is put back.

    The mode belongs to the process, not to a thread. It nests, and one object can be entered any number of times.
    A decorated generator or coroutine has the mode and its random numbers only while it runs, and not between steps.
    Under `@contextmanager` or `@pytest.fixture`, the mode also covers the code that its `yield` stands for.

    Args:
        seed: Seeds Python, NumPy, torch's CPU generator and every GPU. From 0 to 2**64 - 1.
        deterministic: False only seeds, and suspends the mode of an enclosing block.
        across: The level. With "batches", a row's forward result doesn't depend on its batch, its padding or a cache.
            With "hardware", a whole training also has the same bits on any CPU or NVIDIA GPU.
            None keeps the level of an enclosing block or of `samebits run`, and is "runs" without one.
        warn_only: An op with no deterministic path warns once and is listed in the report, instead of raising.
        fill_memory: Fill `torch.empty` and its kin with NaN, to expose reads of uninitialised memory. It costs time.
        threads: torch's CPU thread count, which some CPU results depend on. None leaves it.
        run_dir: Where to write `reproducibility_report.json`.
        precision: "ieee" or "tf32", as in `samebits.precision`. None leaves it, since both repeat.
            Across hardware float32 is always IEEE, and "tf32" raises.
        tuning: A table of Triton configs from `samebits run --save-tuning`. None keeps that of an enclosing block.
    """

    _used = True

    def __init__(
        self,
        seed: int = 0,
        deterministic: bool = True,
        *,
        across: str | None = None,
        warn_only: bool = False,
        fill_memory: bool = False,
        threads: int | None = None,
        run_dir: str | os.PathLike[str] | None = None,
        precision: str | None = None,
        tuning: str | os.PathLike[str] | None = None,
    ) -> None:
        if callable(seed):
            raise TypeError("As a decorator, reproducible needs its parentheses: write @samebits.reproducible().")
        given = Settings(seed, deterministic, warn_only, fill_memory, threads, cast(str, run_dir), precision)
        self._settings = given._replace(tuning=cast(str, tuning), across=across).checked()
        self._scopes: list[tuple[int, stack.Scope]] = []
        self._used = False

    @uncompiled
    def __enter__(self) -> None:
        self._used = True
        self._scopes.append((threading.get_ident(), stack.enter(self._settings)))

    @uncompiled
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        alerts.add_remedy(error)
        scopes = self._scopes[:]
        # A generator may be finished by another thread than the one that started it.
        mine = next((pair for pair in reversed(scopes) if pair[0] == threading.get_ident()), scopes[-1])
        self._scopes.remove(mine)
        stack.leave(mine[1])

    def __call__(self, function: _F) -> _F:
        self._used = True
        if inspect.isclass(function) or not callable(function):
            raise TypeError(f"reproducible can't decorate {function!r}. Use `with samebits.reproducible():` inside it.")

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return cast(_F, stepping.decorate(function, self._settings) or call)

    def __del__(self) -> None:
        if not self._used:
            findings.warn(
                "samebits.reproducible() did nothing, since it was never entered. "
                "Write `with samebits.reproducible():`, or call samebits.set_seed()."
            )


@uncompiled
def set_seed(
    seed: int, deterministic: bool = True, *, across: str | None = None, tuning: str | os.PathLike[str] | None = None
) -> None:
    """Enter the mode for the rest of the process, or of the `reproducible` block around the call.

    `warn_only` and `fill_memory` stay as that block, or `samebits run`, set them. So do `across` and `tuning`, if they
    are None.
    """
    outer = stack.settings() or Settings()
    given = Settings(seed, deterministic, outer.warn_only, outer.fill_memory, tuning=cast(str, tuning), across=across)
    stack.enter(given.checked(), lasting=True)


def is_enabled() -> bool:
    """Whether the mode is on, with `deterministic=True`."""
    settings = stack.settings()
    return settings is not None and settings.deterministic
