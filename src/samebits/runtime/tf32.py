"""PyTorch's two sets of TF32 switches, its half-precision reductions and Triton's default, kept in step."""

import functools
import os
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch

from samebits._patching import Patcher
from samebits.errors import SettingError
from samebits.runtime.flags import rebind_cudnn

KINDS = ("matmul", "conv", "rnn")
TRITON_VARIABLE = "TRITON_F32_DEFAULT"
# Parents come before their children. A child that is "none" follows its parent.
_KEYS = ["generic.all", *(f"{backend}.{op}" for backend in ("cuda", "mkldnn") for op in ("all", *KINDS))]
_PARENTS = [key for key in _KEYS if key.endswith(".all")]
_CUDNN = ("cuda.conv", "cuda.rnn")
_HALF = ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction", "allow_fp16_accumulation")
_SETTERS = ("_set_float32_matmul_precision", "_set_cublas_allow_tf32", "_set_cudnn_allow_tf32")
_C: Any = torch._C
_get_cudnn = _C._get_cudnn_allow_tf32
_put_unseen = _C._set_fp32_precision_setter
# Later releases can read and write a key as it is stored. For the others there is `_track_unset`.
_RAW = {"raw": True} if hasattr(torch.backends, "_get_fp32_precision_state") else {}

# The precisions of conv and rnn, while we hold them apart.
_split: tuple[str, str] | None = None
# Those of `_CUDNN` that the program has never set.
_unset: set[str] = set()
_patch = Patcher("mode", "keep the TF32 switches in step")


def _get(key: str, **options: bool) -> str:
    return str(_C._get_fp32_precision_getter(*key.split("."), **options))


def _put(key: str, value: str, **options: bool) -> None:
    _C._set_fp32_precision_setter(*key.split("."), value, **options)


def allowed(kind: str) -> bool:
    return bool(_C._get_fp32_precision_getter("cuda", kind) == "tf32")


def settings() -> dict[str, Any]:
    """An old switch is None where its getter raises because the sets were mixed."""
    found: dict[str, Any] = {}
    for name, get in (
        ("float32_matmul_precision", torch.get_float32_matmul_precision),
        ("cudnn_allow_tf32", _get_cudnn),
    ):
        try:
            found[name] = get()
        except RuntimeError:
            found[name] = None
    found |= {key: _get(key) for key in _KEYS}
    return found | {name: getattr(torch.backends.cuda.matmul, name) for name in _HALF}


def apply(wanted: Mapping[str, Any]) -> None:
    """Bring back what `settings` returned: the old switches first, or their getters raise afterwards."""
    now = settings()
    if wanted == now:
        return
    # PyTorch only warns of another value, and a long one overruns its stack.
    if wanted.get("float32_matmul_precision") not in (None, "highest", "high", "medium"):
        raise SettingError(
            f"float32_matmul_precision is {wanted['float32_matmul_precision']!r:.40}; expected highest, high or medium."
        )
    if wanted.get("float32_matmul_precision") is not None:
        torch.set_float32_matmul_precision(wanted["float32_matmul_precision"])
    if wanted.get("cudnn_allow_tf32") is not None:
        _C._set_cudnn_allow_tf32(wanted["cudnn_allow_tf32"])
    for key in _KEYS:
        # One that only follows its parent must go on doing so.
        if key in wanted and _get(key) != wanted[key]:
            _put(key, wanted[key])
    _set_half({name: wanted[name] for name in _HALF if name in wanted})


def _set_half(wanted: Mapping[str, bool]) -> None:
    for name, value in wanted.items():
        if getattr(torch.backends.cuda.matmul, name) != value:
            setattr(torch.backends.cuda.matmul, name, value)


def _stored() -> dict[str, Any]:
    """`settings` as PyTorch stores them. Its getters answer with a parent's value, or raise, so look behind them."""
    found = settings()
    hidden = None in found.values()
    if not hidden and (_RAW or all(found[key] == "none" for key in _PARENTS)):
        return found | {key: _get(key, **_RAW) for key in _KEYS}
    for key in _KEYS:
        found[key] = _get(key, **_RAW)
        if key in _PARENTS:
            _put_unseen(*key.split("."), "none")
    if hidden:
        for key in ("cuda.matmul", "mkldnn.matmul", *_CUDNN):
            _put_unseen(*key.split("."), "ieee")
        found["float32_matmul_precision"] = torch.get_float32_matmul_precision()
        # Now it raises only if it is on.
        found["cudnn_allow_tf32"] = settings()["cudnn_allow_tf32"] is None
    for key in _KEYS:
        _put_unseen(*key.split("."), _as_if_unset() if key in _unset else found[key], **_RAW)
    return found


def _as_if_unset() -> str:
    return "tf32" if _get("cuda.all") == "none" else "none"


def _leave_unset(keys: Collection[str]) -> None:
    for key in keys:
        _put(key, _as_if_unset())
    _unset.update(keys)


@functools.cache
def _track_unset() -> None:
    """Since torch 2.13, conv and rnn start as "TF32 unless a parent is set". No setter brings that back, so we do."""
    if _RAW:
        return
    parents = {}
    for key in _PARENTS[:2]:
        parents[key] = _get(key)
        _put_unseen(*key.split("."), "none")
    on = [key for key in _CUDNN if _get(key) == "tf32"]
    _put_unseen("cuda", "all", "ieee")
    _unset.update(key for key in on if _get(key) == "ieee")
    for key, value in parents.items():
        _put_unseen(*key.split("."), value)
    if not _unset:
        return

    def new(original: Callable[[str, str, str], None], backend: str, op: str, value: str) -> None:
        original(backend, op, value)
        _unset.discard(f"{backend}.{op}")
        if op == "all":
            _leave_unset(tuple(_unset))

    def old(original: Callable[[bool], None], value: bool) -> None:
        original(value)
        _unset.clear()

    _patch.wrap(_C, "_set_fp32_precision_setter", new)
    _wrap_cudnn_switch("set", old)


class State(NamedTuple):
    switches: dict[str, Any]
    triton: str | None
    split: tuple[str, str] | None

    @classmethod
    def current(cls) -> "State":
        _track_unset()
        return cls(_stored() | dict.fromkeys(_unset, "unset"), os.environ.get(TRITON_VARIABLE), _split)

    def restore(self) -> None:
        global _split
        _split = None
        wanted, now = self.switches, self.current().switches
        if wanted != now:
            # The old switches first, since they overwrite the new ones.
            if wanted["float32_matmul_precision"] != now["float32_matmul_precision"]:
                torch.set_float32_matmul_precision(wanted["float32_matmul_precision"])
            if wanted["cudnn_allow_tf32"] != now["cudnn_allow_tf32"]:
                _C._set_cudnn_allow_tf32(wanted["cudnn_allow_tf32"])
            for key in _KEYS:
                if wanted[key] == "unset":
                    _leave_unset([key])
                else:
                    _put(key, wanted[key], **_RAW)
            _set_half({name: wanted[name] for name in _HALF})
        _split = self.split
        _set_triton(self.triton)


def choose(choice: Mapping[str, str], outermost: State) -> None:
    """Set "ieee" or "tf32" for some of `KINDS`. With "tf32", half reductions are as they were in `outermost`."""
    global _split
    if "matmul" in choice:
        full = choice["matmul"] == "ieee"
        torch.set_float32_matmul_precision("highest" if full else "high")
        _set_half({name: not full and outermost.switches[name] for name in _HALF})
        _set_triton(choice["matmul"])
    if "conv" in choice or "rnn" in choice:
        conv, rnn = (choice.get(kind, "tf32" if allowed(kind) else "ieee") for kind in ("conv", "rnn"))
        _split = None
        if conv == rnn:
            _C._set_cudnn_allow_tf32(conv == "tf32")
        else:
            _answer_for_split()
            _split = conv, rnn
        for kind, value in (("conv", conv), ("rnn", rnn)):
            _C._set_fp32_precision_setter("cuda", kind, value)
            # oneDNN has reduced precisions of its own on a CPU.
            if choice.get(kind) == "ieee" and _C._get_fp32_precision_getter("mkldnn", kind) != "none":
                _C._set_fp32_precision_setter("mkldnn", kind, "ieee")


def _wrap_cudnn_switch(part: str, replacement: Callable[..., Any]) -> None:
    _patch.wrap(_C, f"_{part}_cudnn_allow_tf32", replacement)
    rebind_cudnn(_patch, part, "allow_tf32")


@functools.cache
def _answer_for_split() -> None:
    """cuDNN's one old switch raises when conv and rnn differ. While we hold them apart, it stands for conv."""

    def get(original: Callable[[], bool]) -> bool:
        return original() if _split is None else allowed("conv")

    def put(original: Callable[[bool], None], value: bool) -> None:
        original(value)
        # As when `cudnn.flags()` ends.
        if _split is not None and value == (_split[0] == "tf32"):
            for kind, precision in zip(("conv", "rnn"), _split, strict=True):
                _C._set_fp32_precision_setter("cuda", kind, precision)

    _wrap_cudnn_switch("get", get)
    _wrap_cudnn_switch("set", put)


def _set_triton(value: str | None) -> None:
    if value == os.environ.get(TRITON_VARIABLE):
        return
    if "triton.runtime.jit" in sys.modules:
        _key_triton_kernels_by_precision()
    if value is None:
        del os.environ[TRITON_VARIABLE]
    else:
        os.environ[TRITON_VARIABLE] = value


@functools.cache
def _key_triton_kernels_by_precision() -> None:
    """Triton's cache in memory ignores the variable, so a kernel would keep the precision of its first launch."""
    first = os.environ.get(TRITON_VARIABLE)

    def keyed(original: Callable[..., object]) -> Callable[..., str]:
        def key(*args: Any) -> str:
            now = os.environ.get(TRITON_VARIABLE)
            return str(original(*args) if now == first else f"{original(*args)}{now}")

        return key

    Patcher("mode", "key Triton's cache by precision").replace("triton.runtime.jit", "compute_cache_key", keyed)


def after_each_change(listener: Callable[[], None]) -> None:
    """From now on, call `listener` after any of the switches is set from Python."""

    def told(original: Callable[..., None]) -> Callable[..., None]:
        def setter(*args: Any, **options: Any) -> None:
            original(*args, **options)
            listener()

        return setter

    patch = Patcher("audit", "note where the TF32 switches are set")
    for name in (*_SETTERS, "_set_fp32_precision_setter"):
        patch.replace(_C, name, told)
    rebind_cudnn(patch, "set", "allow_tf32")
