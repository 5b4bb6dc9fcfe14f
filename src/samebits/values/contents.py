"""Takes any value apart into dense tensors and labels, which is the form that gets compared."""

import enum
import types
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samebits.errors import SamebitsError
from samebits.runtime import inspection, programs
from samebits.values import members
from samebits.values.bits import equal_bytes

MAX_DEPTH = 1000

_PLAIN = (bool, int, str, range, enum.Enum, torch.dtype, torch.device, torch.layout, np.dtype)
_HOLDERS = (Tensor, np.ndarray, dict, list, tuple, set, frozenset, str, bytes, int, float)
_METHODS = (types.MethodType, types.BuiltinMethodType)
_NUMPY_FLOATS = ("float16", "float32", "float64", "complex64", "complex128")
_MODULE_MACHINERY = frozenset([*vars(nn.Module()), "_compiled_call_impl"])
# By package, class and member: what a library notes on a model that is no part of it, and differs between equal ones.
_BOOKKEEPING = (
    ("transformers", "GenerationConfig", "_original_object_hash"),  # Python's hash of a string
    ("lightning", "LightningModule", "_trainer"),
    ("pytorch_lightning", "LightningModule", "_trainer"),
)


@dataclass
class Contents:
    """What a value holds, by path (`result[0].grad`)."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    # All that is not data: container types, order of keys, sparse shapes.
    labels: dict[str, str] = field(default_factory=dict)
    # What can't be looked into, with its type.
    opaque: dict[str, str] = field(default_factory=dict)

    def __or__(self, other: "Contents") -> "Contents":
        return Contents(self.tensors | other.tensors, self.labels | other.labels, self.opaque | other.opaque)

    def clone(self) -> "Contents":
        tensors = {path: tensor.clone(memory_format=torch.contiguous_format) for path, tensor in self.tensors.items()}
        return Contents(tensors, dict(self.labels), dict(self.opaque))

    def changed_from(self, other: "Contents") -> "Contents":
        """The tensors and labels that `other` lacks or holds otherwise."""
        old = other.tensors
        return Contents(
            {path: new for path, new in self.tensors.items() if path not in old or not equal_bytes(old[path], new)},
            {path: label for path, label in self.labels.items() if other.labels.get(path) != label},
        )

    def differences(self, other: "Contents") -> list[str]:
        """The paths at which the two disagree."""
        changed = self.changed_from(other)
        gone = [path for path in other.tensors if path not in self.tensors]
        gone += [path for path in other.labels if path not in self.labels]
        return list(dict.fromkeys([*changed.tensors, *changed.labels, *gone]))

    def require_comparable(self) -> None:
        for path, kind in self.opaque.items():
            raise SamebitsError(
                f"can't compare {path}, a {kind}: its contents can't be read. "
                "Return the tensors, arrays or numbers that it stands for."
            )


def contents_of(value: object, name: str = "result") -> Contents:
    """The tensors in the result share memory with the value's. A nest deeper than `MAX_DEPTH` is refused."""
    walk = _Walk()
    try:
        walk.visit(value, name)
    except RecursionError:
        # Python's own limit, as in the `repr` of a set's members.
        raise _too_deep(name) from None
    return walk.found


def _too_deep(path: str) -> SamebitsError:
    return SamebitsError(
        f"can't read {path:.60}: it is nested too deeply. The limit is {MAX_DEPTH:,} levels. "
        "Pass what it holds in a flat list or dict."
    )


def _byte_tensor(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def _attributes(value: object, parts: dict[str, Any]) -> dict[str, Any]:
    """Public data that hangs on a tensor, array or container, besides the parts that it holds."""
    if not isinstance(value, _HOLDERS) or isinstance(value, enum.Enum):
        return {}
    public = {name: x for name, x in getattr(value, "__dict__", {}).items() if not str(name).startswith("_")}
    # Dicts with attribute access hold each item twice.
    public = {name: x for name, x in public.items() if parts.get(f"[{name!r}]") is not x}
    return {f".{name}": x for name, x in public.items() if not callable(x) or members.holds_data(x, value)}


def _without_bookkeeping(value: object, held: dict[str, Any]) -> dict[str, Any]:
    for package, kind, name in _BOOKKEEPING:
        if name in held and any(
            (x.__module__.partition(".")[0], x.__name__) == (package, kind) for x in type(value).__mro__
        ):
            held = held | {name: None}
    return held


def _module_parts(module: nn.Module) -> dict[str, Any]:
    if isinstance(module, torch.jit.ScriptModule):
        held = programs.script_members(module)
    elif isinstance(module, torch.fx.GraphModule):
        held = programs.fx_members(module)
    else:
        held = {
            name: member
            for name, member in vars(module).items()
            if name not in _MODULE_MACHINERY and not (callable(member) and members.is_class_code(module, name, member))
        }
    held.update(module.named_parameters(recurse=False), **dict(module.named_buffers(recurse=False)))
    # `torch.export` adds a child that only checks the inputs.
    held.update((name, child) for name, child in module.named_children() if name != "_guards_fn")
    return {f".{name}": member for name, member in _without_bookkeeping(module, held).items()}


class _Walk:
    def __init__(self) -> None:
        self.found = Contents()

    def visit(self, value: Any, path: str) -> None:
        """Depth first, with a stack of its own, so that the limit doesn't depend on the caller's stack."""
        ancestors: dict[int, str] = {}
        # Each entry keeps its value alive, since ids are reused. The flag says that it is within a callable.
        stack: list[tuple[Any, str, bool, Iterator[tuple[str, Any]]]] = [(None, path, False, iter([("", value)]))]
        while stack:
            _, parent, in_module, rest = stack[-1]
            for suffix, value in rest:
                path = parent + suffix
                if id(value) in ancestors:
                    self.found.labels[path] = f"same as {ancestors[id(value)]}"
                    continue
                parts = self.function_parts(value, path) if in_module and callable(value) else None
                if parts is None:
                    parts = self.parts(value, path)
                    parts = _attributes(value, parts) | parts
                if parts:
                    if len(stack) > MAX_DEPTH:
                        raise _too_deep(path)
                    ancestors[id(value)] = path
                    stack.append((value, path, in_module or callable(value), iter(parts.items())))
                    break
            else:
                ancestors.pop(id(stack.pop()[0]), None)

    def function_parts(self, value: Any, path: str) -> dict[str, Any] | None:
        """As `parts`, for the functions and methods that a module holds. None for any other callable."""
        if isinstance(value, type | nn.Module):
            return None
        name = members.public_name(value)
        parts: dict[str, Any] = {}
        if isinstance(value, torch.jit.ScriptFunction):
            name, parts = "TorchScript", {".<code>": programs.script_code(value)}
        elif (original := members.uncompiled(value)) is not None:
            name, parts = "compiled", {".<function>": original}
        elif isinstance(value, types.FunctionType):
            parts = members.function_parts(value, named=name is not None)
        elif isinstance(value, types.MethodType):
            name, parts = "method", {".__func__": value.__func__, ".__self__": value.__self__}
        elif name is None and isinstance(value, types.BuiltinMethodType):
            name, parts = value.__name__, {".__self__": value.__self__}
        elif isinstance(value, weakref.ref):
            # It holds nothing. nn.LSTM has one for each of its weights.
            name = "weakref"
        elif name is None:
            return None
        self.found.labels[path] = f"function {name or ''}"
        return parts

    def parts(self, value: Any, path: str) -> dict[str, Any]:
        """Records what the value itself holds, and returns what lies inside it by path suffix."""
        tensors, labels = self.found.tensors, self.found.labels
        if isinstance(value, Tensor):
            return self.tensor_parts(value, path)
        labels[path] = type(value).__qualname__
        if value is None or value is Ellipsis:
            pass
        elif isinstance(value, np.ndarray | np.generic):
            return self.array_parts(value, path)
        elif isinstance(value, float | complex):
            tensors[path] = torch.from_numpy(np.array(value))
        elif isinstance(value, bytes | bytearray | memoryview):
            tensors[path] = _byte_tensor(bytes(value))
        elif isinstance(value, _PLAIN):
            tensors[path] = _byte_tensor((hex(value) if type(value) is int else ascii(value)).encode())
        elif isinstance(value, type):
            labels[path] = f"class {value.__module__}.{value.__qualname__}"
        elif isinstance(value, torch.Generator):
            return {".get_state()": value.get_state()}
        elif isinstance(value, nn.Module):
            if isinstance(value, torch.jit.ScriptModule):
                labels[path] = f"TorchScript {value.original_name}"
            return _module_parts(value)
        elif isinstance(value, types.ModuleType):
            labels[path] = f"module {value.__name__}"
        elif isinstance(value, Mapping) and all(type(key) in (str, int) for key in value):
            labels[path] += repr(list(value))
            return {f"[{key!r}]": item for key, item in value.items()}
        elif isinstance(value, Mapping):
            return {".items()": list(value.items())}
        elif isinstance(value, list | tuple):
            labels[path] += f" of {len(value)}"
            return {f"[{i}]": item for i, item in enumerate(value)}
        elif isinstance(value, set | frozenset):
            return {f"[{i}]": item for i, item in enumerate(sorted(value, key=repr))}
        else:
            return self.object_parts(value, path)
        return {}

    def tensor_parts(self, tensor: Tensor, path: str) -> dict[str, Any]:
        parts: dict[str, Any] = {}
        if nn.parameter.is_lazy(tensor):
            self.found.labels[path] = "uninitialized"
            return parts
        if tensor.is_meta:
            self.found.opaque[path] = "meta tensor"
        elif tensor.is_nested:
            parts[".unbind()"] = tensor.detach().unbind()
        elif inspection.is_wrapper(tensor):
            if (inner := inspection.wrapped_parts(tensor)) is None:
                self.found.opaque[path] = type(tensor).__qualname__
            parts = {f".{name}": part for name, part in (inner or {}).items()}
        elif inspection.is_sparse(tensor):
            self.found.labels[path] = f"{tensor.layout} {tuple(tensor.shape)}"
            parts = {f".{name}()": part for name, part in inspection.sparse_parts(tensor).items()}
        elif tensor.is_quantized:
            parts = {".int_repr()": tensor.int_repr(), ".dequantize()": tensor.dequantize()}
        else:
            plain = tensor.detach()
            self.found.tensors[path] = plain.to_dense() if plain.is_mkldnn else plain.as_subclass(Tensor)
        if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
            parts[".grad"] = tensor.grad
        return parts

    def array_parts(self, value: Any, path: str) -> dict[str, Any]:
        array = np.array(value, order="C")
        self.found.labels[path] += f" {array.dtype} {array.shape}"
        if isinstance(value, np.ma.MaskedArray):
            return {".data": array, ".mask": np.ma.getmaskarray(value)}
        if array.dtype.names:  # Field by field, since the padding between them is arbitrary.
            return {f"[{name!r}]": array[name] for name in array.dtype.names}
        if array.dtype.hasobject:
            return {".tolist()": array.tolist()}
        floats = str(array.dtype) in _NUMPY_FLOATS
        self.found.tensors[path] = torch.from_numpy(array) if floats else _byte_tensor(array.tobytes())
        return {}

    def object_parts(self, value: Any, path: str) -> dict[str, Any]:
        """An object's state as pickle sees it. Unlike `vars`, that refuses objects that hide state in C."""
        try:
            reduced = None if isinstance(value, _METHODS) else value.__reduce_ex__(4)
        except Exception:
            reduced = None
        if not isinstance(reduced, tuple):
            self.found.opaque[path] = type(value).__qualname__
            return {}
        arguments, state, items, pairs = (*reduced[1:], None, None, None)[:4]
        parts = {".<arguments>": arguments, ".<items>": list(items or ()), ".<pairs>": list(pairs or ())}
        if isinstance(state, dict) and all(isinstance(name, str) for name in state):
            return parts | {f".{name}": member for name, member in _without_bookkeeping(value, state).items()}
        return parts | {".<state>": state}
