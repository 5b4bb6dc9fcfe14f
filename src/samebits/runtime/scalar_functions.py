"""flex_attention's `score_mod` and `mask_mod` as text, which an op can take as an argument and a cache can store.

The text is JSON: the calls of a traced graph, and then its results. Both refer to values by position. The function's
arguments come first, then what it captures, and then the calls.
"""

import json
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes

_HALVES = (torch.float16, torch.bfloat16)
_NAMED = (torch.dtype, torch.layout, torch.memory_format)
_MODULES = {"torch": torch, "_operator": operator}
_CALLABLE = ("torch.ops.aten.", "torch.sym_", "torch.tensor", "_operator.")


def to_text(module: GraphModule, results: Sequence[Any], inputs: int, captured: Sequence[int]) -> str:
    """The part of the graph that `results` need. Raises NotImplementedError for what the text can't hold.

    The function takes `inputs` values in all, and the graph's last placeholders are those at the places `captured`.
    """
    placeholders = module.graph.find_nodes(op="placeholder")
    places = dict(zip(placeholders, [*range(len(placeholders) - len(captured)), *captured], strict=True))
    calls: list[Any] = []

    def encode(value: Any) -> Any:
        if isinstance(value, Node):
            if value not in places:
                calls.append(call(value))
                places[value] = inputs + len(calls) - 1
            return {"value": places[value]}
        if isinstance(value, list | tuple):
            return [encode(each) for each in value]
        if isinstance(value, _NAMED):
            return {"name": str(torch.float32 if value in _HALVES else value)}
        if isinstance(value, torch.device):
            return {"device": str(value)}
        if value is None or isinstance(value, int | float | str):
            return value
        raise NotImplementedError(f"the constant {value!r}")

    def call(node: Any) -> Any:
        target, args, options = node.target, node.args, node.kwargs
        if node.op == "get_attr":
            constant = operator.attrgetter(target)(module)
            if type(constant) is not Tensor:
                raise NotImplementedError(f"the attribute {target}")
            with _disable_current_modes():
                numbers = constant.tolist()
            # A fill, unlike a copy from the host, can be captured in a CUDA graph.
            target, args = (
                (torch.tensor, (numbers,)) if constant.dim() else (torch.ops.aten.full.default, ([], numbers))
            )
            options = {"dtype": constant.dtype, "device": constant.device}
        name = f"torch.ops.{target}" if hasattr(target, "overloadpacket") else f"{target.__module__}.{target.__name__}"
        # `vmap` has rules for ATen alone, and would call any other op once for each score.
        if not (name in _REPLACED or name.startswith(_CALLABLE)):
            raise NotImplementedError(f"the function {name}")
        return name, encode(args), {key: encode(value) for key, value in options.items()}

    encoded = encode(results)
    return json.dumps([inputs, calls, encoded])


@lru_cache(256)
def from_text(text: str) -> Callable[..., Any]:
    """The function. As in the compiled kernel, it computes in float32 or better, and doesn't check its indices."""
    inputs, calls, results = json.loads(text)
    graph = Graph()
    values = [graph.placeholder(f"input_{place}") for place in range(inputs)]

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return [decode(each) for each in value]
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        return values[content] if kind == "value" else torch.device(content) if kind == "device" else _named(content)

    for name, args, options in calls:
        target = _REPLACED.get(name) or _named(name)
        node = graph.call_function(target, tuple(decode(args)), {key: decode(value) for key, value in options.items()})
        values.append(node)
    graph.output(decode(results))
    return GraphModule(torch.nn.Module(), graph).forward


def _named(name: str) -> Any:
    module, *path = name.split(".")
    return reduce(getattr, path, _MODULES[module])


def _index(tensor: Tensor, indices: list[Tensor | None]) -> Tensor:
    """Where a pair is masked, its indices may be out of range."""
    inside = [None if index is None else index % size for index, size in zip(indices, tensor.shape, strict=False)]
    picked: Tensor = torch.ops.aten.index.Tensor(tensor, inside)
    return picked.float() if picked.dtype in _HALVES else picked


def _convert(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype)


def _multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return a * b + c


_REPLACED: dict[str, Callable[..., Tensor]] = {
    "torch.ops.aten.index.Tensor": _index,
    "torch.ops.prims.convert_element_type.default": _convert,
    "torch.ops.prims.fma.default": _multiply_add,
}
