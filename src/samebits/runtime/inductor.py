"""Closes the places where Inductor makes code that varies although PyTorch's flag is on."""

import os
from importlib.machinery import PathFinder
from typing import Any

import torch

from samebits.runtime import cudnn, libraries, refusals, switch

# (module, function) that every graph for Inductor goes through.
ENTRY = ("torch._inductor.compile_fx", "compile_fx")
# (module, the names in it) for each patch below.
SCANS = ("torch._inductor.ir", "Scan.create Scan.num_splits")
FLEX = ("torch._inductor.kernel.flex.common", "zeros_and_scatter_lowering")
CACHES = ("torch._inductor.codecache", "FxGraphHashDetails")


def has_entry() -> bool:
    """Without importing the compiler."""
    folders = [os.path.join(folder, *ENTRY[0].split(".")[1:-1]) for folder in torch.__path__]
    return PathFinder.find_spec(ENTRY[0], folders) is not None


def splits_scans() -> bool:
    """Whether this release does so under PyTorch's flag."""
    return (libraries.numbers(torch.__version__) or ()) < (2, 14)


class _WouldSplitError(Exception):
    pass


def avoid_split_scans(ir: Any) -> None:
    """Takes `SCANS`. The blocks of a split scan pass totals on as they happen to finish.

    Such a scan goes to ATen instead, as it does from torch 2.14 on by itself.
    """
    create, count_splits = ir.Scan.create.__func__, ir.Scan.num_splits.__func__

    def guarded(cls: Any, *args: Any, **options: Any) -> Any:
        dtypes = options["dtypes"] if "dtypes" in options else args[1]
        if not (switch.on and any(dtype.is_floating_point for dtype in dtypes)):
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

    ir.Scan.create = classmethod(guarded)


def refuse_atomic_gradients(flex: Any) -> None:
    """Takes `FLEX`."""
    lower = flex.zeros_and_scatter_lowering

    def guarded(*args: Any, **options: Any) -> Any:
        if switch.on:
            refusals.refuse("flex_attention's gradient for a tensor that score_mod captures")
        return lower(*args, **options)

    flex.zeros_and_scatter_lowering = guarded


def separate_caches(codecache: Any) -> None:
    """Takes `CACHES`. Code that was compiled under the flag alone may hold either."""
    describe = codecache.FxGraphHashDetails.__init__

    def described(self: Any, *args: Any, **options: Any) -> None:
        describe(self, *args, **options)
        if switch.on:
            # Which op attention with dropout was traced to depends on that package.
            self.samebits = ("repeatable", cudnn.frontend_release())

    codecache.FxGraphHashDetails.__init__ = described
