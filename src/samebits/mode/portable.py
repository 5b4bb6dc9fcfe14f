"""Across hardware, refuses each op that has no override for that level and that catalog/hardware.toml lacks.

These refusals lie outside the lower levels' overrides, which vouch for less. Like overrides, they outlast the mode.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from samebits._patching import Patcher, ignore
from samebits.catalog import grouping
from samebits.catalog.grouping import Group
from samebits.mode import fail_closed, nvml
from samebits.mode.compat import derivatives, devices, holding, transformed
from samebits.ops._core import registry
from samebits.ops._core.native import native, wants_native
from samebits.ops._core.refusing import is_let_through, refuse
from samebits.runtime import dispatch, level, operators
from samebits.runtime.dispatch import Kernel
from samebits.runtime.level import Level
from samebits.runtime.operators import AtenKernel
from samebits.runtime.plans.sizes import needs_python

Places = set[tuple[str, str]]
Args = tuple[Any, ...]
Options = dict[str, Any]

_patch = Patcher("mode", "refuse other libraries' kernels across hardware", if_missing=ignore)
_reviewed: set[str] = set()
_devices: set[str] = set()


def install(served: Places, others: list[str]) -> None:
    """At each entry, after the level's overrides. `served` has each overload and dispatch key that got one."""
    _install_once()
    # Each refusal takes time to register, and most CPUs run a build of torch for CUDA.
    has_gpu = torch.backends.cuda.is_built() and (nvml.driver().gpus or torch.cuda.device_count())
    for device in grouping.DEVICES if has_gpu else ("CPU",):
        guard_device(device, served)
    _review(others)


@functools.cache
def _install_once() -> None:
    derivatives.install()
    transformed.install()
    holding.keep_subnormals()
    operators.watch(_patch, _review)
    if torch.version.hip is not None:
        devices.refuse_rocm()


def guard_device(device: str, served: Places) -> None:
    if device not in _devices:
        _devices.add(device)
        for kernel, group in [*guarded(device, served)]:
            _guard(kernel.schema, kernel.key, group, f"on {kernel.layout} tensors" * (kernel.layout != "dense"))
        _guard_composites(device, served)


def group_of(schema: str, device: str = "CPU", layout: str = "dense", composite: bool = False) -> Group:
    return grouping.group_of(schema, device, layout, composite, across="hardware")


def guarded(device: str, served: Places) -> Iterator[tuple[AtenKernel, Group]]:
    """ATen's kernels that are refused, always or for some dtypes."""
    for kernel in operators.aten_kernels(device):
        if (kernel.schema, kernel.key) in served:
            continue
        group = group_of(kernel.schema, device, kernel.layout, kernel.composite)
        if not _is_open(group) and not (kernel.composite and operators.is_generated(kernel.schema)):
            yield kernel, group


def _is_open(group: Group) -> bool:
    return group.verdict != "refused" and group.dtypes == "all"


def _guard_composites(device: str, served: Places) -> None:
    """Ops that compute above autograd, in a lower level's override or in PyTorch's own code."""
    lower = {each.schema for each in registry.overrides() if each.composite and each.level < Level.HARDWARE}
    listed = (op for group in grouping.all_groups("hardware") if group.above_autograd for op in group.ops)
    for schema in sorted(lower.union(*map(operators.overloads, listed))):
        if (schema, device) not in served and not _is_open(group := group_of(schema, device, composite=True)):
            for key in (f"Autograd{device}", device):
                _guard(schema, key, group)


def _guard(schema: str, key: str, group: Group, detail: str = "") -> None:
    dispatch.override(schema, key, functools.partial(_refusing, schema, group, detail), planned_from=Level.HARDWARE)


def _refusing(schema: str, group: Group, detail: str, below: Kernel) -> Kernel:
    def kernel(keys: Any, *args: Any, **options: Any) -> Any:
        if level.current < Level.HARDWARE or wants_native.is_set():
            return below(keys, *args, **options)
        if _holds_for(group, args, options):
            return (
                _on_integers(schema, below, keys, args, options)
                if group.dtypes == "integer"
                else below(keys, *args, **options)
            )
        # A tracer's tensors have no values.
        if not (dispatch.has_fake_tensors() or _is_empty(args) or _is_meta(args)):
            refuse(_name(schema), detail or _dtype_among(args) * (group.verdict == "safe"))
        return below(keys, *args, **options)

    return kernel


def pass_on(schema: str, below: Kernel, keys: Any, args: Args, options: Options) -> Any:
    """For a call that an override has declined. PyTorch raises if it is bad, and else it is refused, with no effect."""
    group = group_of(schema)
    if group.verdict == "safe" and not fail_closed.is_inexact((args, options)):
        return _on_integers(schema, below, keys, args, options)
    if not _is_empty(args):
        needs_python("a refusal")
        if not is_let_through():
            copied_args, copied_options = _copies((args, options))
            tried = native(below, keys, *copied_args, **copied_options)
            if _is_empty(tried if isinstance(tried, tuple) else (tried,)):
                return below(keys, *args, **options)
        refuse(_name(schema), f"with these arguments ({_dtype_among(args) or 'no tensor'})")
    return below(keys, *args, **options)


def _holds_for(group: Group, args: Args, options: Options) -> bool:
    if group.verdict == "refused":
        return False
    tensors = (x for x in _flat((*args, *options.values())) if isinstance(x, Tensor))
    if group.dtypes == "real":
        return not any(x.is_complex() for x in tensors)
    return not any(x.is_floating_point() or x.is_complex() for x in tensors)


def _on_integers(schema: str, below: Kernel, keys: Any, args: Args, options: Options) -> Any:
    """A number, a dtype or a true division may still make floats of them. Such a call has changed no argument."""
    plain = not any(isinstance(x, float | complex | torch.dtype) for x in _flat((*args, *options.values())))
    if plain and options.get("rounding_mode", True):
        return below(keys, *args, **options)
    needs_python("a look at PyTorch's result")
    if fail_closed.is_inexact(result := below(keys, *args, **options)):
        refuse(_name(schema), "with a floating-point result")
    return result


def _flat(values: Any) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, list | tuple) else (value,)


def _is_empty(args: Args) -> bool:
    """What an op makes of no numbers is a constant."""
    sizes = [x.numel() for x in _flat(args) if isinstance(x, Tensor)]
    return bool(sizes) and not any(sizes)


def _is_meta(args: Args) -> bool:
    return any(isinstance(x, Tensor) and x.is_meta for x in _flat(args))


def _name(schema: str) -> str:
    return grouping.stem(schema).replace("::", ".") if "::" in schema else f"aten.{grouping.stem(schema)}"


def _dtype_among(args: Args) -> str:
    dtypes = dict.fromkeys(str(x.dtype).removeprefix("torch.") for x in _flat(args) if isinstance(x, Tensor))
    return f"in {' and '.join(dtypes)}" if dtypes else ""


def _copies(values: Any) -> Any:
    """Tensors that share memory still do, since PyTorch raises for some that overlap."""
    storages: dict[int, torch.UntypedStorage] = {}

    def copy(x: Tensor) -> Tensor:
        if x.layout != torch.strided or x.is_nested or x.is_quantized or type(x) not in (Tensor, torch.nn.Parameter):
            return x.detach().clone()
        if (address := x.untyped_storage().data_ptr()) not in storages:
            storages[address] = x.untyped_storage().clone()
        return x.new_empty(0).set_(storages[address], x.storage_offset(), x.shape, x.stride())

    return tree_map_only(Tensor, copy, values)


def _review(names: list[str]) -> None:
    for name in names:
        if name in _reviewed or not operators.takes_tensors(name):
            continue
        _reviewed.add(name)
        if name in registry.declared(Level.HARDWARE) or _is_open(group := group_of(name, composite=True)):
            continue
        if name.startswith("samebits::"):
            # Their kernels at autograd's keys go straight to the computation.
            for device in grouping.DEVICES:
                _guard(name, f"Autograd{device}", group)
                _guard(name, device, group)
        elif name.startswith("c10d::"):
            fail_closed.guard(name, functools.partial(_refusing_sums, name))
        else:
            fail_closed.guard(name, functools.partial(_refusing, name, group, ""))


def _refusing_sums(name: str, below: Kernel) -> Kernel:
    """Two numbers have one sum in either order. But NCCL averages by scaling first, and gloo by dividing afterwards."""

    def kernel(keys: Any, *args: Any, **options: Any) -> Any:
        if level.current is Level.HARDWARE and fail_closed.is_inexact(args):
            remedy = "Start the program with `samebits run --reductions exact`, or call samebits.distributed's."
            if (ranks := operators.ranks_of(args)) > 2:
                refuse(_name(name), "over more than two ranks", remedy=remedy)
            elif ranks == 2 and not operators.is_sum(args):
                refuse(_name(name), "other than with ReduceOp.SUM", remedy=remedy)
        return below(keys, *args, **options)

    return kernel
