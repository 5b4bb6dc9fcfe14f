"""LSTM, GRU and RNN layers, step by step from products and elementwise ops, in place of cuDNN's and oneDNN's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits.ops._core.registry import Served, implements

State = Sequence[Tensor]
# Takes the products of the input and of the hidden state, and the state. Returns the next state, hidden part first.
_Cell = Callable[[Tensor, Tensor, State], State]
# `_direction`, with its cell given.
_Direction = Callable[[Tensor, list[int], State, Sequence[Tensor], bool, bool], tuple[Tensor, State]]


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    enter, forget, new, leave = (from_input + from_hidden).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * memory.tanh(), memory


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    x, h = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    new = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return [(state[0] - new) * (x[1] + h[1]).sigmoid() + new]


def _elman(activation: Callable[[Tensor], Tensor], from_input: Tensor, from_hidden: Tensor, _: State) -> State:
    return [activation(from_input + from_hidden)]


def _direction(
    cell: _Cell, data: Tensor, sizes: list[int], state: State, weights: Sequence[Tensor], biased: bool, reverse: bool
) -> tuple[Tensor, State]:
    """One layer, one way, over packed steps: step t holds the first `sizes[t]` sequences."""
    of_input, of_hidden = weights[2:4] if biased else (None, None)
    steps, outputs = functional.linear(data, weights[0], of_input).split(sizes), []
    # Autocast narrows the state, except that of a CPU's GRU.
    if not (data.is_cpu and cell is _gru):
        state = [x.to(steps[0].dtype) for x in state]
    for step in reversed(steps) if reverse else steps:
        count = step.size(0)
        live = [x[:count] for x in state]
        hidden, *rest = cell(step, functional.linear(live[0], weights[1], of_hidden), live)
        outputs.append(functional.linear(hidden, weights[-1]) if len(weights) % 2 else hidden)
        pairs = zip((outputs[-1], *rest), state, strict=True)
        state = [new if count == old.size(0) else torch.cat([new, old[count:]]) for new, old in pairs]
    return torch.cat(outputs[::-1] if reverse else outputs), state


def _layers(
    direction: _Direction, data: Tensor, sizes: list[int], start: Tensor | State, weights: Sequence[Tensor],
    biased: bool, layers: int, dropout: float, training: bool, both_ways: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    start, ways = [start] if isinstance(start, Tensor) else start, 1 + both_ways
    each, ends = len(weights) // (layers * ways), []
    for layer in range(layers):
        data, outputs = functional.dropout(data, dropout, training and layer > 0), []
        for at in range(layer * ways, (layer + 1) * ways):
            own = weights[at * each : (at + 1) * each]
            output, end = direction(data, sizes, [x[at] for x in start], own, biased, at % ways == 1)
            outputs.append(output)
            ends.append(end)
        data = torch.cat(outputs, -1)
    return data, *map(torch.stack, zip(*ends, strict=True))


def padded(x: Tensor, *rest: Any, direction: _Direction) -> Served:
    *rest, batch_first = rest  # type: ignore[assignment]
    if x.dim() != 3 or x.numel() == 0:
        return None
    x = x.transpose(0, 1) if batch_first else x
    output, *state = _layers(direction, x.flatten(0, 1), [x.size(1)] * x.size(0), *rest)
    output = output.unflatten(0, x.shape[:2])
    return (output.transpose(0, 1) if batch_first else output, *state), "steps"


def packed(data: Tensor, batch_sizes: Tensor, *rest: Any, direction: _Direction) -> Served:
    return _layers(direction, data, batch_sizes.tolist(), *rest), "steps"


CELLS: dict[str, _Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": partial(_elman, torch.tanh),
    "rnn_relu": partial(_elman, torch.relu),
}
for _op, _cell in CELLS.items():
    _declare = partial(implements, name="rnn", across="batches", devices=("CUDA", "CPU"), composite=True)
    _declare(f"{_op}.input", given={"direction": partial(_direction, _cell)})(padded)
    _declare(f"{_op}.data", given={"direction": partial(_direction, _cell)})(packed)
