"""Patches to modules that are imported later, if ever, and what happens when a release has no place for one.

The import then goes ahead, since the process may never use that module under the mode. Using it is never silent.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from samebits._patching import Patcher
from samebits.mode import alerts, findings
from samebits.runtime import inductor, level, private

Action = Callable[[Patcher, Any], None]

# Warnings about patches that found no place and whose use can't be seen. Each scope lists them.
gaps: list[str] = []
_compiler_needs: dict[str, str] = {}
_compiler_checks: list[Callable[[], None]] = []


def patch(reason: str, module: str, names: str, action: Action) -> None:
    """Call `action(patcher, module)` once the module is imported, if it has these names."""
    patch_or_warn(reason, module, {module: names}, action, consequence=None)


def patch_compiler(reason: str, module: str, names: str, action: Action) -> None:
    """As `patch`, for one without which compiled code may vary. Compiling under the mode is then refused."""
    patch(reason, module, names, action)
    need_to_compile({module: names})


def patch_or_warn(reason: str, package: str, needs: private.Names, action: Action, consequence: str | None) -> None:
    """Once `package` is imported, call `action` with the first module of `needs`, or warn of the `consequence`."""
    patcher = Patcher("mode", reason)

    def place(_: Any) -> None:
        if gone := private.missing(needs):
            _note_gap(patcher, gone, consequence)
        else:
            action(patcher, sys.modules[next(iter(needs))])

    patcher.when_imported(package, place, needs[package].split()[0] if package in needs else None)


def need_to_compile(names: private.Names) -> None:
    if not _compiler_needs:
        before_compiling(_refuse_unpatched)
    _compiler_needs.update(names)


def before_compiling(check: Callable[[], None]) -> None:
    _compiler_checks.append(check)
    _watch_compiler()


@functools.cache
def _watch_compiler() -> None:
    module, name = inductor.ENTRY
    reason, consequence = "check that the compiler is patched before it runs", "code from torch.compile may not repeat"
    if inductor.has_entry():
        patch_or_warn(
            reason, module, {module: name}, lambda patch, found: patch.wrap(found, name, _compile), consequence
        )
    else:
        _note_gap(Patcher("mode", reason), [module], consequence)


def _compile(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for check in _compiler_checks:
        check()
    if not level.current:
        return original(*args, **kwargs)
    with _graph_passes():
        return inductor.compile_as_now(original, *args, **kwargs)


def _graph_passes() -> AbstractContextManager[Any]:
    """Without them compiled code is slower or refused, and never varies."""
    if private.missing(private.PASSES):
        return nullcontext()
    from samebits.mode.compat import passes

    return passes.added()


def _refuse_unpatched() -> None:
    if level.current and (gone := private.missing(_compiler_needs)):
        remedy = f"samebits needs {', '.join(gone)}, which this release lacks. {private.REMEDY} Or don't compile."
        alerts.refuse(f"torch.compile in torch {torch.__version__}", remedy)


def _note_gap(patcher: Patcher, gone: list[str], consequence: str | None) -> None:
    patcher.no_place(gone[0])
    if consequence is None:
        return
    lacking = f"{', '.join(gone)} with torch {torch.__version__}"
    gaps.append(f"samebits can't find {lacking}, so {consequence}. {private.REMEDY}")
    if level.current:
        findings.warn_once(gaps[-1])
