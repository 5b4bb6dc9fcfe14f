"""The private torch APIs that list the dispatcher's ops, and tell of new ones."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch

from samebits._patching import Patcher

NAMES = {
    "torch": "_ops._get_packet library._defs library._impls ops.load_library",
    "torch._C": """
        _dispatch_find_schema_or_throw _dispatch_get_all_op_names _dispatch_get_registrations_for_dispatch_key
        DispatchKey.BackendSelect _current_autograd_node _dispatch_dump _get_schema
    """,
}
# Every call meets this key just before its device's, and libraries leave it empty.
BEFORE_DEVICE = "BackendSelect"

_C: Any = torch._C
_LAYOUTS = {"": "dense", "Sparse": "sparse", "SparseCsr": "sparse", "NestedTensor": "nested", "Quantized": "quantized"}


class AtenKernel(NamedTuple):
    schema: str
    key: str
    device: str
    layout: str
    # The op has one kernel for every device, which usually calls other ops.
    composite: bool


def aten_kernels(device: str) -> Iterator[AtenKernel]:
    """Every kernel that a call on this device can end in. Ops that PyTorch takes apart above autograd have none."""
    layouts = _LAYOUTS | {"Mkldnn": "mkldnn"} if device == "CPU" else _LAYOUTS
    for prefix, layout in layouts.items():
        for schema in sorted(_registered(prefix + device)):
            yield AtenKernel(schema, prefix + device, device, layout, False)
    shared = _registered("CompositeExplicitAutograd") | _registered("CompositeExplicitAutogradNonFunctional")
    for schema in sorted(shared - _registered(device)):
        yield AtenKernel(schema, device, device, "dense", True)


@cache
def _registered(key: str) -> set[str]:
    names = _C._dispatch_get_registrations_for_dispatch_key(key)
    found = (name for name in names if name.startswith("aten::") and _is_built_in(name, key))
    return {name.removeprefix("aten::") for name in found}


def _is_built_in(name: str, key: str) -> bool:
    """As opposed to a Python kernel, such as an override, on an op that has none of its own for the key."""
    if f"{name.replace('::', '/')}/{key}" not in torch.library._impls:
        return True
    return re.search(rf"(?m)^{key}\b[^:]*: registered at \S*Register\w*\.cpp", _C._dispatch_dump(name)) is not None


def is_generated(schema: str) -> bool:
    """Whether it is a functional or `out=` form that PyTorch's build wrote, which calls another form of the op."""
    op, _, overload = schema.partition(".")
    return torch.Tag.generated in getattr(getattr(torch.ops.aten, op), overload or "default").tags


def overloads(op: str) -> list[str]:
    return [f"{op}.{x.overload_name}".removesuffix(".") for x in _C._jit_get_schemas_for_operator(f"aten::{op}")]


def ranks_of(args: tuple[Any, ...]) -> int:
    """The size of the process group among a c10d op's arguments."""
    group = next(x for x in args if isinstance(x, torch.ScriptObject))
    return int(torch.distributed.ProcessGroup.unbox(group).size())


def is_sum(args: tuple[Any, ...]) -> bool:
    """Whether a c10d reduction's operation, which follows its process group, is `ReduceOp.SUM`."""
    operation: Any = [x for x in args if isinstance(x, torch.ScriptObject)][1]
    return bool(operation.op() == torch.distributed.ReduceOp.SUM.value)


def other_libraries() -> list[str]:
    """Each overload outside ATen, as "library::op.overload"."""
    return [name for name in _C._dispatch_get_all_op_names() if not name.startswith("aten::")]


def takes_tensors(name: str) -> bool:
    """False too for an op that has kernels and awaits its schema."""
    try:
        schema = _C._get_schema(*name.partition(".")[::2])
    except RuntimeError:
        return False
    return any("Tensor" in str(argument.type) for argument in schema.arguments)


def is_defined_in_python(name: str) -> bool:
    return name in torch.library._defs


def pass_to_device(name: str, keys: Any, *args: Any, **options: Any) -> Any:
    """Go on from `BEFORE_DEVICE`, to whichever kernel the op has now."""
    handle = _C._dispatch_find_schema_or_throw(*name.partition(".")[::2])
    return handle.redispatch_boxed(keys.remove(_C.DispatchKey.BackendSelect), *args, **options)


def watch(patch: Patcher, on_ops: Callable[[list[str]], None]) -> None:
    """`on_ops` gets other libraries' overloads as Python first looks them up, and as a shared library brings them."""

    def look_up(original: Callable[..., Any], op: str, *args: Any) -> Any:
        found = original(op, *args)
        if not op.startswith("aten::"):
            names = (f"{op}.{overload}".removesuffix(".") for overload in found[1] or ())
            on_ops([name for name in names if _C._dispatch_has_kernel(name)])
        return found

    def load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        on_ops(other_libraries())

    patch.wrap(torch._ops, "_get_packet", look_up)
    patch.wrap(type(torch.ops), "load_library", load)
