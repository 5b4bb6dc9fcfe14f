"""Other packages' backward passes that add with atomics, which PyTorch's flag never hears of.

Each is caught as it is called. A package that is merely imported, or that runs forward only, is left alone.
"""

import functools
import sys
from typing import Any, NamedTuple

from samebits._patching import Function, Patcher, ignore
from samebits.mode import alerts
from samebits.runtime import level, libraries

_patch = Patcher("mode", "make a backward pass with atomics repeat, or refuse it", if_missing=ignore)


class Hazard(NamedTuple):
    package: str
    what: str
    # Every backward pass of it goes through these functions of this module.
    module: str
    functions: tuple[str, ...]
    # The first release with a deterministic path; None if there is none.
    fixed_in: tuple[int, ...] | None
    instead: str = ""
    # Where that path is chosen by an argument and not by PyTorch's flag, its position.
    argument: int | None = None


HAZARDS = (
    Hazard("causal_conv1d", "convolution", "causal_conv1d_cuda", ("causal_conv1d_bwd",), (1, 6, 0)),
    Hazard(
        "mamba_ssm", "Mamba-2 scan", "mamba_ssm.ops.triton.ssd_combined", ("_mamba_chunk_scan_combined_bwd",), (2, 3, 0)
    ),
    Hazard("mamba_ssm", "Mamba-1 selective scan", "selective_scan_cuda", ("bwd",), None, "Use selective_scan_ref."),
    Hazard("flash_attn", "attention", "flash_attn_2_cuda", ("bwd", "varlen_bwd"), (2, 4, 1), argument=-3),
)


@functools.cache
def install() -> None:
    """Once for the life of the process. It does nothing until the mode is entered."""
    for hazard in HAZARDS:
        _patch.when_imported(hazard.module, functools.partial(guard, hazard))


def guard(hazard: Hazard, module: Any) -> None:
    for name in hazard.functions:
        _patch.wrap(module, name, functools.partial(_call, hazard))


def _call(hazard: Hazard, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not level.current:
        return original(*args, **kwargs)
    version = str(getattr(sys.modules.get(hazard.package), "__version__", "of an unknown version"))
    release, at = libraries.numbers(version), hazard.argument
    what = f"The backward pass of the {hazard.what} in {hazard.package} {version}"
    if hazard.fixed_in is None:
        alerts.refuse(what, hazard.instead)
    elif release is None or (*release, 0, 0) < hazard.fixed_in:
        alerts.refuse(what, f"Upgrade {hazard.package} to {'.'.join(map(str, hazard.fixed_in))} or later.")
    elif at is not None and len(args) >= -at and isinstance(args[at], bool):
        args = (*args[:at], True, *args[at + 1 :])
    elif at is not None:
        alerts.refuse(what, "samebits can't find its `deterministic` argument. Use scaled_dot_product_attention.")
    return original(*args, **kwargs)
