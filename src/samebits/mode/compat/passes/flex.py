"""Takes the gradients of the tensors that `score_mod` captures out of flex_attention's backward kernel.

A node that this pass can't serve stays as it is, and its atomics are refused when it is lowered.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from samebits.runtime.passes import insert
from samebits.runtime.scalar_functions import to_text

# A traced `score_mod` takes the score and four indices, and its backward returns a gradient or None for each.
_OWN = 5


def serve_captured_gradients(graph: Graph) -> bool:
    backwards = [node for node in graph.nodes if getattr(node.target, "__name__", "") == "flex_attention_backward"]
    served = {_subgraph(node.args[8]) for node in backwards if _serve(node)}
    for joint in served:
        grads = _results(joint)
        joint.graph.output_node().args = ([*grads[:_OWN], *[None] * (len(grads) - _OWN)],)
        joint.graph.eliminate_dead_code()
        joint.recompile()
    return bool(served)


def _serve(node: Any) -> bool:
    *states, score_mod, joint, block_mask, scale, _, of_score_mod, of_mask_mod = node.args
    score_mod, joint, mask_mod = map(_subgraph, (score_mod, joint, block_mask[-1]))
    grads = {place: grad for place, grad in enumerate(_results(joint)[_OWN:]) if grad is not None}
    terms = [_term(grad, of_score_mod[place]) for place, grad in grads.items()]
    if not terms or None in terms or isinstance(scale, Node):
        return False

    captured = dict.fromkeys((*of_score_mod, *of_mask_mod))
    tensors = [each for each in captured if isinstance(each, Node) and isinstance(each.meta["val"], Tensor)]
    numbers = [each for each in captured if each not in tensors]

    def text(module: GraphModule, results: Any, own: int, its: Any) -> str:
        places = [own + [*tensors, *numbers].index(each) for each in its]
        return to_text(module, results, own + len(captured), places)

    try:
        functions = (
            text(score_mod, _results(score_mod), _OWN, of_score_mod),
            text(mask_mod, _results(mask_mod), _OWN - 1, of_mask_mod),
            text(joint, terms, _OWN + 1, of_score_mod),
        )
    except NotImplementedError:
        return False
    block_lists = [each for each in block_mask[2:6] if each is not None]
    ours = insert(
        node, torch.ops.samebits.flex_captured_backward.default, *states, scale, block_lists, list(block_mask[-3:-1]),
        *functions, tensors, numbers, [tensors.index(of_score_mod[place]) for place in grads],
    )  # fmt: skip
    for group in (user for user in node.users if user.args[1] == 3):
        for old in (user for user in group.users if user.args[1] in grads):
            old.replace_all_uses_with(insert(old, operator.getitem, ours, [*grads].index(old.args[1])))
    return True


def _term(grad: Any, captured: Node) -> list[Node] | None:
    """What one score adds to a gradient, and the indices of that element."""
    is_scatter = str(grad.target) == "flex_lib.zeros_and_scatter.default"
    term = [grad.args[2], *grad.args[1]] if is_scatter else [grad]
    scalars = all(isinstance(each, Node) and each.meta["val"].dim() == 0 for each in term)
    return term if scalars and len(term) == 1 + captured.meta["val"].dim() else None


def _subgraph(node: Any) -> GraphModule:
    return node.graph.owning_module.get_submodule(node.target)  # type: ignore[no-any-return]


def _results(module: GraphModule) -> list[Any]:
    results = module.graph.output_node().args[0]
    return list(results) if isinstance(results, list | tuple) else [results]
