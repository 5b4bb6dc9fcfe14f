"""The private torch APIs that replacing ATen kernels and launching our own rely on."""

import bisect
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as is_wrapper

from samebits._patching import OWNERS, Patch
from samebits._patching.patcher import Owner
from samebits.runtime import numbers, private
from samebits.runtime.level import Level
from samebits.runtime.plans import launcher
from samebits.runtime.plans.sizes import needs_python
from samebits.runtime.plans.tensors import shares_storage

__all__ = ["DispatchMode", "is_wrapper", "shares_storage"]

Kernel = Callable[..., Any]


class _Layer(NamedTuple):
    owner: Owner
    wrap: Callable[[Kernel], Kernel]
    planned_from: Level | None


class _Stack(NamedTuple):
    """PyTorch's kernel for an op and key, and what wraps it, from the inside out."""

    native: Any
    layers: list[_Layer]


_stacks: dict[tuple[str, str], _Stack] = {}
_kernels: dict[tuple[str, str], Kernel | launcher.Front] = {}
# Dropping a Library removes its kernels, which can crash a thread that is running one.
_libraries: dict[str, torch.library.Library] = {}

active_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
_empty_on_gpu = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


class Mark:
    """A flag of the current thread that the native launcher sees too: an unused dispatch key, among the excluded.

    It must be a backend's key. Those above `Python` are all excluded while a dispatch mode or a tensor subclass runs.
    """

    def __init__(self, key: str) -> None:
        self._key = torch._C._dispatch_key_parse(key)
        self.is_set: Callable[[], bool] = partial(torch._C._dispatch_tls_is_dispatch_key_excluded, self._key)

    def set(self) -> AbstractContextManager[None]:
        return torch._C._SetExcludeDispatchKeyGuard(self._key, True)  # type: ignore[return-value]


def allocator(like: Tensor, device: torch.device | None = None, fills: bool = False) -> Callable[[], Tensor]:
    """Makes tensors of this one's shape, strides and dtype, on its device unless one is given.

    A GPU's skip the dispatcher and go on the current one, unless PyTorch is to fill new memory.
    """
    shape, device = tuple(like.shape), device or like.device
    if device.type == "cuda" and _empty_on_gpu is not None and not fills:
        return partial(_empty_on_gpu, shape, like.stride(), like.dtype)
    return partial(torch.empty_strided, shape, like.stride(), dtype=like.dtype, device=device)


def has_fake_tensors() -> bool:
    """Whether `torch.compile` or `torch.export` is working out shapes."""
    if found := torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
        needs_python("fake tensors")
    return found


def untraced(function: Callable[..., Any]) -> None:
    """Keep the compiler from starting on a function or on what it calls, at no cost per call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


untraced(launcher.Front.__call__)


def _qualified(name: str) -> str:
    return name if "::" in name else f"aten::{name}"


def has_kernel(name: str, key: str) -> bool:
    qualified = _qualified(name)
    return torch._C._dispatch_has_kernel(qualified) and torch._C._dispatch_has_computed_kernel_for_dispatch_key(
        qualified, key
    )


def has_own_kernel(name: str, key: str) -> bool:
    """As opposed to a composite one, which calls other ops."""
    qualified = _qualified(name)
    return torch._C._dispatch_has_kernel(qualified) and torch._C._dispatch_has_kernel_for_dispatch_key(qualified, key)


def _schemas(name: str) -> dict[str, torch.FunctionSchema]:
    """By name, the overloads of an op and of its in-place twin, with and without a leading underscore."""
    library, _, op = _qualified(name).partition("::")
    stem = op.partition(".")[0].strip("_")
    ops = (f"{library}::{each}" for each in (stem, f"{stem}_", f"_{stem}", f"_{stem}_"))
    found = (schema for each in ops for schema in torch._C._jit_get_schemas_for_operator(each))
    return {f"{x.name}.{x.overload_name}".removesuffix(".").removeprefix("aten::"): x for x in found}


def forms(name: str) -> dict[str, Literal["functional", "in-place", "out"]]:
    """The ops that take the same inputs as this one, and how each delivers its result."""
    schemas = _schemas(name)
    inputs = {form: [(x.name, str(x.type)) for x in each.arguments if not x.is_out] for form, each in schemas.items()}
    return {
        form: "out" if any(x.is_out for x in each.arguments) else "in-place" if each.is_mutable else "functional"
        for form, each in schemas.items()
        if inputs[form] == inputs.get(name)
    }


def takes_dtype(name: str) -> bool:
    return any(argument.name == "dtype" for argument in _schemas(name)[name].arguments)


def override(
    name: str, key: str, wrap: Callable[[Kernel], Kernel], owner: Owner = "mode", *, planned_from: Level | None = None
) -> None:
    """Replace an op's kernel at a dispatch key, for good, with `wrap(the kernel below)`, in the order of `OWNERS`.

    The op is ATen's unless it names its library. Both kernels take the dispatch key set as their first argument.
    `planned_from` says that the kernel only passes calls on below that level, and can be run dry: see `plans`.
    """
    if not torch._C._dispatch_has_kernel(_qualified(name)):
        raise private.refusal("samebits", [f"the op {_qualified(name)}"])
    if (name, key) not in _stacks:
        # As a string, it takes only some keys.
        _stacks[name, key] = _Stack(torch.library.get_kernel(_qualified(name), torch._C._dispatch_key_parse(key)), [])
    # Through the dispatcher, an earlier Python kernel would lead back to the latest one under a dispatch mode.
    layer = _Layer(owner, wrap, planned_from)
    bisect.insort(_stacks[name, key].layers, layer, key=_depth)
    _rebuild(name, key)


def _depth(layer: _Layer) -> tuple[int, Level]:
    """A lower level's overrides lie further in, whenever they come."""
    at = Level.BATCHES if layer.planned_from is None else max(layer.planned_from, Level.RUNS)
    return OWNERS.index(layer.owner), at


def _rebuild(name: str, key: str) -> None:
    pytorchs, layers = _stacks[name, key]
    compose, levels = partial(_composed, [*layers]), [each.planned_from for each in layers]
    if None in levels:
        _kernels[name, key] = compose(numbers.accepting(_qualified(name), pytorchs.call_boxed))
    else:
        least = min((each for each in levels if each is not None), default=max(Level))
        _kernels[name, key] = launcher.Front(_qualified(name), key, pytorchs, least, compose)
    _register([(name, key)])


def inventory() -> list[Patch]:
    places = ((f"{_qualified(name)} [{key}]", stack.layers) for (name, key), stack in _stacks.items())
    places = (place for place in places if not place[0].startswith("samebits::"))
    return [
        Patch(op, owner, "override an op at the dispatcher", "placed") for op, layers in places for owner, *_ in layers
    ]


def _register(places: Iterable[tuple[str, str]]) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        for name, key in places:
            library = _qualified(name).partition("::")[0]
            if library not in _libraries:
                _libraries[library] = torch.library.Library(library, "IMPL")
            launcher.remove(_qualified(name), key)
            _libraries[library].impl(name, kernel := _kernels[name, key], key, with_keyset=True, allow_override=True)
            if isinstance(kernel, launcher.Front):
                kernel.registered()


def _composed(layers: list[_Layer], kernel: Kernel) -> Kernel:
    for layer in layers:
        untraced(kernel := layer.wrap(kernel))
    return kernel


@contextmanager
def overrides_removed() -> Iterator[None]:
    """Stock PyTorch, without even the cost of passing calls on. For benchmarks: no other thread may be running ops."""
    launcher.remove_all()
    while _libraries:
        _libraries.popitem()[1]._destroy()
    try:
        yield
    finally:
        _register(_stacks)
