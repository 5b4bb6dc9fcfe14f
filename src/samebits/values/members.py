"""Which of a module's callable members are part of its class's code, and what the others hold.

A class counts by its name, and not by its methods. The function that a class gives each of its instances, such as
`self.act = F.gelu`, is as much a part of that code, and adds nothing. Any other function in its place does. For one
class and one member, only one function may be left out, or two modules that differ would get one digest.
"""

import builtins
import dis
import functools
import inspect
import sys
import types
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype)
_BUILT_IN = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType, np.ufunc)
_DATA = (Tensor, np.ndarray, nn.Module)
_SELF = object()


def is_class_code(module: nn.Module, name: str, member: Any) -> bool:
    # What `torch.compile` returns only wraps its child.
    if type(module).__module__.startswith("torch._dynamo") or _wraps_method(module, name, member):
        return True
    kind: type = type(module)
    usual = _assigned(kind, name)
    if isinstance(module, nn.TransformerEncoderLayer) and name == "activation":
        # Another member says which it is.
        usual = {1: nn.functional.relu, 2: nn.functional.gelu}.get(module.activation_relu_or_gelu, usual)
    if isinstance(usual, types.CodeType):
        own = isinstance(member, types.FunctionType) and member.__code__ is usual
        return own and not _defaults(member) and all(value is module for value in _closure(member).values())
    if isinstance(usual, str):
        return isinstance(member, types.MethodType) and _wraps_method(module, usual, member)
    spelled = _spelled(member)
    if usual is None and type(module).__module__.startswith("transformers."):
        # These models pick their functions by their config, which counts.
        return spelled is not None
    return spelled is not None and spelled == _spelled(usual or nn.functional.relu)


def _wraps_method(module: nn.Module, name: str, member: Any) -> bool:
    """As `torch.compile`, accelerate and torchmetrics wrap methods. Like a hook, such a wrapper doesn't count."""
    method = inspect.getattr_static(type(module), name, None)
    if not isinstance(method, types.FunctionType):
        return False
    inner = inspect.unwrap(member, stop=lambda function: getattr(function, "__func__", function) is method)
    return getattr(inner, "__func__", inner) is method and getattr(inner, "__self__", module) is module


def uncompiled(function: Any) -> Any:
    """The function that `torch.compile` was given, or None."""
    return getattr(function, "__dict__", {}).get("_torchdynamo_orig_callable")


def holds_data(function: Any, owner: object) -> bool:
    """Whether a callable has a tensor, an array or a module of its own, other than the one that it hangs on."""
    if isinstance(function, functools.partial):
        held = [function.func, *function.args, *function.keywords.values()]
    else:
        held = [function, *getattr(function, "__dict__", {}).values(), *function_parts(function, True).values()]
    return not isinstance(function, type) and any(isinstance(item, _DATA) and item is not owner for item in held)


def public_name(function: Any) -> str | None:
    """The name by which a function or class can be imported."""
    if isinstance(function, type):
        return f"{function.__module__}.{function.__qualname__}"
    if isinstance(function, _BUILT_IN):
        owner = getattr(function, "__self__", None)
        unbound = owner is None or isinstance(owner, types.ModuleType | type) or "PyCapsule" in repr(type(owner))
        return f"{getattr(function, '__module__', None)}.{function.__name__}" if unbound else None
    if type(function).__module__ == "torch._ops":
        return f"torch.ops.{function}"
    home = getattr(function, "__module__", None)
    for name in (getattr(function, "__qualname__", None), getattr(function, "__name__", None)):
        if isinstance(name, str) and _look_up(sys.modules.get(home or ""), name.split(".")) is function:
            return f"{home}.{name}"
    return None


def _look_up(value: Any, names: list[str]) -> Any:
    for name in names:
        value = inspect.getattr_static(value, name, None)
    return getattr(value, "__func__", value) if isinstance(value, staticmethod) else value


def _spelled(value: Any) -> str | None:
    """A text that says all there is to a callable, if it has no state."""
    if isinstance(value, functools.partial):
        plain = all(isinstance(item, _CONSTANTS) for item in (*value.args, *value.keywords.values()))
        inner = _spelled(value.func)
        return f"{inner}{value.args}{value.keywords}" if plain and inner else None
    return None if function_parts(value, named=True) else public_name(value)


def _closure(function: types.FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        # A variable may not be set yet.
        with suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def _defaults(function: types.FunctionType) -> list[Any]:
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def function_parts(function: Any, named: bool) -> dict[str, Any]:
    """What a function holds, by path suffix. One that has a public name goes by that, and by any tensors on it."""
    if not isinstance(function, types.FunctionType):
        return {}
    held = {f".<default {at}>": value for at, value in enumerate(_defaults(function))}
    held |= {f".<closure {name}>": value for name, value in _closure(function).items()}
    held |= {f".{name}": value for name, value in vars(function).items() if isinstance(value, _DATA)}
    if named:
        return {suffix: value for suffix, value in held.items() if isinstance(value, _DATA)}
    return {".<code>": _code(function.__code__)} | held


def _code(code: types.CodeType) -> tuple[Any, ...]:
    constants = [_code(item) if isinstance(item, types.CodeType) else item for item in code.co_consts]
    return code.co_code, code.co_names, constants


@functools.lru_cache(maxsize=1024)
def _assigned(cls: type, name: str) -> Any:
    """What the last `self.name = ...` in a class's `__init__` assigns, where the code alone tells.

    That is a callable, the code of a function that is defined there, the name of a method, or else None.
    """
    for base in cls.__mro__:
        init = inspect.unwrap(vars(base).get("__init__"))  # type: ignore[arg-type]
        if isinstance(init, types.FunctionType) and name in (found := _assignments(init)):
            return found[name]
    return None


def _assignments(init: types.FunctionType) -> dict[str, Any]:
    parameters = inspect.signature(init).parameters
    known: dict[str, Any] = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    known = {name: value for name, value in known.items() if callable(value)} | {next(iter(parameters), ""): _SELF}
    found: dict[str, Any] = {}
    # The top of the interpreter's stack, as far as it is known. A list is a global's name and its attributes.
    stack: list[Any] = []

    def pop() -> Any:
        return stack.pop() if stack else None

    def value_of(loaded: Any) -> Any:
        if not isinstance(loaded, list):
            return loaded
        value = _look_up(init.__globals__.get(loaded[0], vars(builtins).get(loaded[0])), loaded[1:])
        # Under another name it is a variable, which may hold something else in the next run.
        return value if callable(value) and getattr(value, "__name__", None) == loaded[-1] else None

    for instruction in dis.get_instructions(init):
        op, argument = instruction.opname, instruction.argval
        if "_FAST" in op or op.endswith("_DEREF"):
            # From Python 3.13 on, one instruction may store or load two locals.
            for at, local in enumerate(argument if isinstance(argument, tuple) else (argument,)):
                if op.startswith("STORE") and not (at and op.endswith("LOAD_FAST")):
                    stored = value_of(pop())
                    known[local] = stored if known.get(local) is None else known[local]
                else:
                    stack.append(known.get(local))
        elif op == "STORE_ATTR":
            owner, stored = pop(), pop()
            if owner is _SELF:
                found[argument] = value_of(stored)
        elif op == "LOAD_GLOBAL":
            stack.append([argument])
        elif op == "LOAD_ATTR":
            owner = pop()
            stack.append(argument if owner is _SELF else [*owner, argument] if isinstance(owner, list) else None)
        elif op == "LOAD_CONST" and isinstance(argument, types.CodeType):
            stack.append(argument)
        elif op == "SWAP" and len(stack) >= argument:
            stack[-1], stack[-argument] = stack[-argument], stack[-1]
        elif op not in ("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE", "EXTENDED_ARG"):
            stack.clear()
    return found
