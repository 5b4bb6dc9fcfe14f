"""What TorchScript and FX modules hold. Their code and attributes live outside of `vars`."""

from typing import Any

import torch
from torch import Tensor

from samebits.runtime import private


def script_members(module: torch.jit.ScriptModule) -> dict[str, Any]:
    """Its attributes, parameters and buffers among them, and the code of its methods. Not its children."""
    private.require("Reading a TorchScript module", private.SCRIPTS)
    compiled: Any = module._c
    attributes = torch._C._jit_debug_module_iterators(compiled)["named_attributes"]  # type: ignore[attr-defined]
    members = {
        name: value
        for name, value in attributes
        if not isinstance(value, torch._C.ScriptModule) and name not in ("training", "_is_full_backward_hook")
    }
    return members | {f"{name}()": script_code(compiled._get_method(name)) for name in sorted(compiled._method_names())}


def script_code(function: Any) -> tuple[str, list[Any]]:
    """A graph as text, and its constants. The text that PyTorch prints holds source paths and serial numbers."""
    numbers: dict[int, int] = {}
    lines: list[str] = []
    constants: list[Any] = []

    def numbered(values: Any) -> list[int]:
        return [numbers.setdefault(value.unique(), len(numbers)) for value in values]

    def add(block: Any) -> None:
        lines.append(f"block {numbered(block.inputs())}")
        for node in block.nodes():
            attributes = {name: node.kindOf(name) for name in node.attributeNames()}
            if node.kind() == "prim::Constant":
                # A function's body is inlined where it is called.
                if node.output().type().kind() != "FunctionType":
                    value = node.output().toIValue()
                    lines.append(f"constant {len(constants)}" if isinstance(value, Tensor | list) else ascii(value))
                    constants.extend([value] if isinstance(value, Tensor | list) else [])
            else:
                for name, kind in attributes.items():
                    if kind == "g":
                        add(node.g(name))
                    elif kind in ("s", "i", "f"):
                        lines.append(f"{name} {getattr(node, kind)(name)!a}")
                if node.kind() == "prim::PythonOp":
                    lines.append(node.pyname())
            lines.append(f"{numbered(node.outputs())} {node.kind()} {numbered(node.inputs())}")
            for inner in node.blocks():
                add(inner)
        lines.append(f"return {numbered(block.outputs())}")

    graph = function.inlined_graph
    add(graph)
    return "\n".join(lines), constants


def fx_members(module: torch.fx.GraphModule) -> dict[str, Any]:
    """Its code, and the plain attributes and functions that the code uses."""
    nodes = list(module.graph.nodes)
    used = {str(node.target).partition(".")[0] for node in nodes if node.op in ("get_attr", "call_module")}
    members = {name: value for name, value in vars(module).items() if name in used or isinstance(value, Tensor)}
    functions = {id(node.target): node.target for node in nodes if node.op == "call_function"}
    return members | {"code": module.code, "<functions>": list(functions.values())}
