"""The states of random generators. They are read behind the launcher's hooks, which take a reading for the script's."""

import _random
import random
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samebits.mode.rng import one_stream, streams
from samebits.ops.random.places import cpu_state
from samebits.runtime import generators
from samebits.tools.record import places

_KINDS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_MOST = 64


def among(prefix: str, modules: Iterable[tuple[str, nn.Module]]) -> dict[str, Any]:
    """The generator objects that these modules hold, and those in the globals of the user's files that define them."""
    found: dict[str, Any] = {}
    files = {"__main__"}
    for path, module in modules:
        found |= _within(f"{prefix}/{path}", vars(module))
        files.add(type(module).__module__)
    for file in sorted(files):
        names = getattr(sys.modules.get(file), "__dict__", {})
        if file == "__main__" or places.is_users(str(names.get("__file__") or "<>")):
            found |= _within(file, names)
    return dict(list(found.items())[:_MOST])


def _within(prefix: str, names: dict[str, Any]) -> dict[str, Any]:
    own = {name: value for name, value in list(names.items()) if issubclass(type(value), _KINDS)}
    return {f"{prefix}.{name}": value for name, value in own.items() if not isinstance(value, random.SystemRandom)}


def _global() -> dict[str, Any]:
    found = {"random": random._inst, "numpy": np.random.mtrand._rand, "torch": torch.default_generator}  # type: ignore[attr-defined]
    if torch.cuda.is_initialized():
        # With no index, so that another GPU can take it.
        found["cuda"] = generators.default_on(torch.device("cuda"))
    return found


def take(named: dict[str, Any]) -> dict[str, Any]:
    """It runs in every step, so `as_nest` is left for those that are saved."""
    states = {name: _state(generator) for name, generator in (_global() | named).items()}
    if "cuda" in states and not one_stream.needed({"cuda": states["cuda"]}):
        del states["cuda"]
    if streams.process is not None:
        source = streams.current()
        states["streams"] = {"key": f"{source.key:x}", "seeds": dict(source.seeds), "counts": dict(source.counts)}
    return states


def _state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return cpu_state(generator)
    if isinstance(generator, random.Random):
        return _random.Random.getstate(generator), getattr(generator, "gauss_next", None)
    return generator.bit_generator.state if isinstance(generator, np.random.Generator) else generator.get_state(False)


def as_nest(states: dict[str, Any]) -> dict[str, Any]:
    """With arrays for Python's long tuples."""
    return {
        name: [np.array(value[0], dtype=np.int64), value[1]] if isinstance(value, tuple) else value
        for name, value in states.items()
    }


def restore(states: dict[str, Any], named: dict[str, Any]) -> None:
    """`states` is what `as_nest` gave. Those of generators that this process lacks are passed over."""
    for name, generator in (_global() | named).items():
        if name in states:
            _set(generator, states[name])
        elif name == "cuda" and one_stream.serves(name):
            one_stream.rejoin([f"cuda:{torch.cuda.current_device()}"])
    if streams.process is not None and (saved := states.get("streams")):
        source = streams.current()
        source.key, source.seeds, source.counts = int(saved["key"], 16), dict(saved["seeds"]), dict(saved["counts"])


def _set(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        # Below the hardware level, one kind of device can't go on with another's numbers.
        if isinstance(state, Tensor) and (len(state) == len(cpu_state(generator)) or one_stream.serves("cuda")):
            generator.set_state(state.cpu())
    elif isinstance(generator, random.Random):
        _random.Random.setstate(generator, tuple(state[0].tolist()))
        generator.gauss_next = state[1]  # type: ignore[attr-defined]
    else:
        # NumPy would take any position, and then read outside the generator's table.
        if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
            raise ValueError("the position of a NumPy generator is out of range")
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            generator.set_state(state)
