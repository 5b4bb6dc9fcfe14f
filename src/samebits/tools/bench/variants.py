"""The settings under which a workload is timed."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib import import_module

import torch

from samebits.mode.scope import reproducible
from samebits.runtime import tf32
from samebits.runtime.dispatch import overrides_removed
from samebits.runtime.flags import Flags
from samebits.tools.bench.results import PEER, REPDL


@contextmanager
def _pytorch(deterministic: bool, fill_memory: bool) -> Iterator[None]:
    before = Flags.current()
    try:
        torch.use_deterministic_algorithms(deterministic)
        torch.utils.deterministic.fill_uninitialized_memory = fill_memory  # type: ignore[attr-defined]
        with overrides_removed():
            yield
    finally:
        before.apply()


@contextmanager
def _calling_thread() -> Iterator[None]:
    """PyTorch's default with one of the mode's settings: the backward pass stays on the thread that calls it."""
    with CONTEXTS["default"](), torch.autograd.set_multithreading_enabled(False):
        yield


@contextmanager
def _peer() -> Iterator[None]:
    peer = import_module(PEER)
    with CONTEXTS["default"](), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        peer.enable_batch_invariant_mode()
        try:
            yield
        finally:
            peer.disable_batch_invariant_mode()


@contextmanager
def _in_precision(choice: str) -> Iterator[None]:
    """For float32 products and convolutions. PyTorch's default is IEEE for the first, and TF32 for the second."""
    before = tf32.State.current()
    try:
        with _with_cudnn_benchmark("default"):
            tf32.choose(dict.fromkeys(tf32.KINDS, choice), before)
            yield
    finally:
        before.restore()


@contextmanager
def _with_cudnn_benchmark(variant: str) -> Iterator[None]:
    with CONTEXTS[variant]():  # It puts the flags back.
        Flags.current()._replace(cudnn_benchmark=True).apply()
        yield


# The level of the samebits variant. `jobs` sets it for each workload.
across = "runs"

CONTEXTS: dict[str, Callable[[], AbstractContextManager[object]]] = {
    "default": partial(_pytorch, deterministic=False, fill_memory=True),
    "ieee": partial(_in_precision, "ieee"),
    "tf32": partial(_in_precision, "tf32"),
    "calling_thread": _calling_thread,
    "flag": partial(_pytorch, deterministic=True, fill_memory=True),
    "flag_nofill": partial(_pytorch, deterministic=True, fill_memory=False),
    PEER: _peer,
    REPDL: partial(_in_precision, "ieee"),
    "samebits": lambda: reproducible(0, across=across),
}
# Those who don't need repeatable results let cuDNN choose its convolutions by timing.
ORDINARY_CONTEXTS = CONTEXTS | {name: partial(_with_cudnn_benchmark, name) for name in ("default", "calling_thread")}
