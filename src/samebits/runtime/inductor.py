"""Closes the places where Inductor makes code that varies although PyTorch's flag is on."""

import inspect
import os
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any

import torch

from samebits._patching import Patcher
from samebits.runtime import cudnn, level, libraries, private, recomputation, refusals

# (module, function) that every graph for Inductor goes through.
ENTRY = ("torch._inductor.compile_fx", "compile_fx")
# (module, the names in it) for each patch below.
SCANS = ("torch._inductor.ir", "Scan.create Scan.num_splits")
FLEX = ("torch._inductor.kernel.flex.common", "zeros_and_scatter_lowering")
CACHES = ("torch._inductor.codecache", "FxGraphHashDetails")
GUARDS = ("torch._dynamo.guards", "GuardBuilder.DETERMINISTIC_ALGORITHMS RootGuardManager.add_lambda_guard")


def has_entry() -> bool:
    """Without importing the compiler."""
    folders = [os.path.join(folder, *ENTRY[0].split(".")[1:-1]) for folder in torch.__path__]
    return PathFinder.find_spec(ENTRY[0], folders) is not None


def splits_scans() -> bool:
    """Whether this release does so under PyTorch's flag."""
    return (libraries.numbers(torch.__version__) or ()) < (2, 14)


class _WouldSplitError(Exception):
    pass


def avoid_split_scans(patch: Patcher, ir: Any) -> None:
    """Takes `SCANS`. The blocks of a split scan pass totals on as they happen to finish.

    Such a scan goes to ATen instead, as it does from torch 2.14 on by itself.
    """
    create, count_splits = ir.Scan.create.__func__, ir.Scan.num_splits.__func__

    def guarded(cls: Any, *args: Any, **options: Any) -> Any:
        dtypes = options["dtypes"] if "dtypes" in options else args[1]
        if not (level.current and any(dtype.is_floating_point for dtype in dtypes)):
            return create(cls, *args, **options)

        class Unsplit(cls):  # type: ignore[misc]
            @classmethod
            def num_splits(cls, *sizes: Any, **named: Any) -> tuple[Any, int]:
                hint, splits = count_splits(cls, *sizes, **named)
                if splits > 1 and options.get("can_fallback_to_aten", True):
                    raise _WouldSplitError
                return hint, 1

        try:
            return create(Unsplit, *args, **options)
        except _WouldSplitError:
            return [None] * len(dtypes)

    patch.set(ir.Scan, "create", classmethod(guarded))


def refuse_atomic_gradients(patch: Patcher, flex: Any) -> None:
    """Takes `FLEX`. Only a gradient that our pass has left in the kernel gets here."""

    def guarded(lower: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if level.current:
            refusals.refuse("flex_attention's gradient for a tensor that score_mod captures")
        return lower(*args, **options)

    patch.wrap(flex, "zeros_and_scatter_lowering", guarded)


def separate_caches(patch: Patcher, codecache: Any) -> None:
    """Takes `CACHES`. Code that was compiled under the flag alone may hold either."""

    def described(describe: Callable[..., None], self: Any, /, *args: Any, **options: Any) -> None:
        describe(self, *args, **options)
        if level.current:
            # Which op attention with dropout was traced to depends on that package.
            self.samebits = (level.current.name, cudnn.frontend_release())

    patch.wrap(codecache.FxGraphHashDetails, "__init__", described)


def guard_on_the_mode(patch: Patcher, guards: Any) -> None:
    """Takes `GUARDS`. A compiled function then keeps a version for each level, and one for outside the mode."""

    def add_both(add_guard: Callable[..., None], self: Any, guard: Any) -> None:
        add_guard(self, guard)
        then = level.current
        self.guard_manager.root.add_lambda_guard(
            lambda _: level.current is then, [f"samebits' level is {then.name}"], None
        )

    patch.wrap(guards.GuardBuilder, "DETERMINISTIC_ALGORITHMS", add_both)


def forget_compiled_code() -> None:
    """What was compiled before `guard_on_the_mode` has no such guard. The caches on disk stay."""
    # The compiler may be half imported, and has then compiled nothing.
    if not hasattr(sys.modules.get("torch._dynamo"), "reset"):
        return
    private.require("Entering the mode after torch.compile", private.COMPILED_CODE)
    if torch._dynamo.convert_frame.input_codes.seen:
        torch._dynamo.reset_code_caches()


def compile_as_now(compile_fx: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Takes `ENTRY`'s function. A backward graph is compiled at its first run, by when the mode may have ended."""
    call = inspect.signature(compile_fx).bind(*args, **kwargs)
    call.apply_defaults()
    if "inner_compile" in call.arguments:
        call.arguments["inner_compile"] = recomputation.at_current_level(call.arguments["inner_compile"])
    return compile_fx(*call.args, **call.kwargs)
