"""Recurrent layers and cells across hardware. Half types are computed in float32, and each step's state is rounded."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits.ops._core import elementwise
from samebits.ops._core.arguments import autocast
from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.elementary.functions import tanh
from samebits.ops._core.elementary.terms import Term
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.registry import Served, implements
from samebits.ops.matmul import recurrent
from samebits.ops.matmul.recurrent import CELLS, State
from samebits.runtime import transforms

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def _first(x: Tensor, count: int) -> Tensor:
    return x if count == x.size(0) else x[:count]


def _updated(old: State, new: State) -> State:
    """Sequences that take no part in a step keep their state."""
    return [y if y.size(0) == x.size(0) else torch.cat([y, x[y.size(0) :]]) for x, y in zip(old, new, strict=True)]


def _walk(
    op: str, dtype: torch.dtype, sizes: list[int], reverse: bool, from_input: Tensor, state: State,
    weight: Tensor, bias: Tensor | None, projection: Tensor | None, kept: list[State] | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The outputs and the last state. An LSTM's `from_input` has both biases, and its steps may be `kept`."""
    order, outputs, weight = -1 if reverse else 1, [], weight.T
    for step in from_input.split(sizes)[::order]:
        live = [_first(x, step.size(0)) for x in state]
        if op == "lstm":
            gates = torch.addmm(step, live[0], weight)
            (enter, forget, _, leave), new = gates.sigmoid().chunk(4, 1), gates.chunk(4, 1)[2].tanh()
            memory = forget * live[1] + enter * new
            hidden = leave * memory.tanh()
            after: State = [hidden if projection is None else hidden.mm(projection.T), memory]
            if kept is not None:
                kept.append([*live, enter, forget, new, leave, memory])
        else:
            after = CELLS[op](step, live[0].mm(weight) if bias is None else torch.addmm(bias, live[0], weight), live)
        # A sequence must go on from the state that a call returns as it does within one call.
        after = after if dtype == step.dtype else [x.to(dtype).to(x.dtype) for x in after]
        outputs.append(after[0])
        state = _updated(state, after)
    return torch.cat(outputs[::order]), *state


def _memory_slopes(enter: Term, forget: Term, new: Term, before: Term) -> tuple[Term, Term, Term]:
    return new * (enter * (1.0 - enter)), before * (forget * (1.0 - forget)), enter * (1.0 - new * new)


def _hidden_slopes(leave: Term, memory: Term) -> tuple[Term, Term]:
    squashed = tanh(memory)
    return squashed * (leave * (1.0 - leave)), leave * (1.0 - squashed * squashed)


class _Lstm(torch.autograd.Function):
    """A backward pass that leaves to each step only what depends on the step after it."""

    @staticmethod
    def forward(
        ctx: Any, plan: tuple[torch.dtype, list[int], bool], from_input: Tensor, weight: Tensor, *state: Tensor
    ) -> Any:
        kept: list[State] = []
        results = _walk("lstm", *plan, from_input, state, weight, None, None, kept)
        ctx.plan, reverse = plan, plan[2]
        ctx.save_for_backward(
            from_input, weight, *state, *map(torch.cat, zip(*kept[:: -1 if reverse else 1], strict=True))
        )
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *ends: Tensor) -> tuple[Tensor | None, ...]:
        saved, (dtype, sizes, reverse) = ctx.saved_tensors, ctx.plan
        with torch.autocast(grad.device.type, enabled=False):
            if not torch.is_grad_enabled() and not transforms.transformed():
                return None, *_lstm_gradients(sizes, reverse, grad, ends, saved[1], *saved[4:])
            # For a second derivative the steps are taken again, with autograd watching. Views keep apart two inputs
            # of which one was made from the other.
            with torch.enable_grad():
                inputs = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in saved[:4]]
                results = _walk("lstm", dtype, sizes, reverse, inputs[0], inputs[2:], inputs[1], None, None)
            return None, *torch.autograd.grad(results, inputs, (grad, *ends), create_graph=torch.is_grad_enabled())


def _lstm_gradients(
    sizes: list[int], reverse: bool, grad: Tensor, state: State, weight: Tensor,
    hidden: Tensor, before: Tensor, enter: Tensor, forget: Tensor, new: Tensor, leave: Tensor, memory: Tensor,
) -> tuple[Tensor, ...]:  # fmt: skip
    # The gates' slopes, which each step turns into their gradients.
    gates, to_memory = new.new_empty(new.size(0), 4, new.size(1)), torch.empty_like(new)
    elementwise.apply(_memory_slopes, enter, forget, new, before, out=gates.unbind(1)[:3])
    elementwise.apply(_hidden_slopes, leave, memory, out=(gates[:, 3], to_memory))
    whole = grad, gates.flatten(1), gates[:, :3], gates[:, 3], to_memory, forget
    steps = [*zip(*(x.split(sizes) for x in whole), strict=True)]
    for of_output, of_gates, inner, outer, slope, kept in steps[:: 1 if reverse else -1]:
        of_hidden, of_memory = (_first(x, of_output.size(0)) for x in state)
        of_hidden = of_hidden + of_output
        of_memory = of_memory + of_hidden * slope
        inner.mul_(of_memory.unsqueeze(1))
        outer.mul_(of_hidden)
        state = _updated(state, [of_gates.mm(weight), of_memory * kept])
    return whole[1], whole[1].T.mm(hidden), *state


def _direction(
    op: str, data: Tensor, sizes: list[int], state: State, weights: Sequence[Tensor], biased: bool, reverse: bool
) -> tuple[Tensor, State]:
    data, weights = autocast(data), [*map(autocast, weights)]
    dtype, state = data.dtype, [*map(autocast, state)]
    if dtype not in FLOATS or any(x.dtype != dtype for x in (*weights, *state)):
        found = ", ".join(dict.fromkeys(str(x.dtype) for x in (data, *weights, *state)))
        raise RuntimeError(
            f"{op}: the input, the state and the weights must have one floating-point dtype, not {found}"
        )
    wide = accumulator(dtype)
    data, weights, state = data.to(wide), [x.to(wide) for x in weights], [x.to(wide) for x in state]
    of_input, of_hidden = weights[2:4] if biased else (None, None)
    projection = weights[-1] if len(weights) % 2 else None
    with torch.autocast(data.device.type, enabled=False):
        if op == "lstm" and biased:
            of_input, of_hidden = weights[2] + weights[3], None
        from_input, plan = functional.linear(data, weights[0], of_input), (dtype, sizes, reverse)
        learns = torch.is_grad_enabled() and any(x.requires_grad for x in (from_input, weights[1], *state))
        if op == "lstm" and learns and projection is None and len(sizes) > 1 and not transforms.transformed():
            output, *state = _Lstm.apply(plan, from_input, weights[1], *state)  # type: ignore[no-untyped-call]
        else:
            output, *state = _walk(op, *plan, from_input, state, weights[1], of_hidden, projection)
    return output.to(dtype), [x.to(dtype) for x in state]


def cell(
    x: Tensor, start: Tensor | State, of_input: Tensor, of_hidden: Tensor,
    input_bias: Tensor | None = None, hidden_bias: Tensor | None = None, *, op: str,
) -> Served:  # fmt: skip
    """One step of the layer, with its bits."""
    state = [start] if isinstance(start, Tensor) else start
    if not (x.dim() == of_hidden.dim() == 2 and len(state) == 1 + (op == "lstm")):
        return None
    width = of_hidden.size(1)
    if of_hidden.size(0) != _GATES[op] * width or any(each.shape != (x.size(0), width) for each in state):
        return None
    given = [input_bias, hidden_bias] if input_bias is not None or hidden_bias is not None else []
    biases = [of_hidden.new_zeros(of_hidden.size(0)) if each is None else each for each in given]
    _, state = _direction(op, x, [x.size(0)], state, [of_input, of_hidden, *biases], bool(biases), False)
    return tuple(state) if op == "lstm" else state[0], "steps"


for _op in CELLS:
    _declare = partial(
        implements, name="rnn", across="hardware", devices=("CUDA", "CPU"), composite=True, planned=False
    )
    _declare(f"{_op}.input", given={"direction": partial(_direction, _op)})(recurrent.padded)
    _declare(f"{_op}.data", given={"direction": partial(_direction, _op)})(recurrent.packed)
    _declare(f"{_op}_cell", given={"op": _op})(cell)
