"""torch's generators, watched as `draws` watches Python's and NumPy's."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from samebits._patching import Patcher
from samebits.formats.trace.redacting import disguised
from samebits.mode.rng import streams
from samebits.ops.digest.reference.digest import digest_at
from samebits.ops.random import places
from samebits.ops.random.keys import follower
from samebits.runtime import generators, level
from samebits.runtime.watching import address_of
from samebits.tools.record.places import Place
from samebits.tools.record.schemas import Schema
from samebits.tools.record.watch.draws import draw, restored, seeded, unseeded

_patch = Patcher("recorder", "note who seeds and restores torch's generators")
_T = TypeVar("_T")


def install() -> None:
    # Taken before our patch, so that an experiment's seed isn't noted as the script's.
    manual_seed = torch.Generator.manual_seed

    def seed(original: Callable[..., int], self: torch.Generator) -> int:
        chosen = unseeded("torch")
        return original(self) if chosen is None else manual_seed(self, chosen).initial_seed()

    _patch.wrap(torch.Generator, "seed", seed)
    _patch.wrap(torch.Generator, "manual_seed", _manual_seed)
    _patch.wrap(torch.Generator, "set_state", _set_state)
    # A GPU's generator takes its seed later, when CUDA starts.
    for name in ("manual_seed", "manual_seed_all"):
        _patch.wrap(torch.cuda, name, lambda original, seed: original(seeded("torch gpu", seed, is_global=True)))


def _manual_seed(original: Callable[..., _T], self: torch.Generator, seed: int) -> _T:
    return original(self, seeded("torch", seed, self is torch.default_generator))


def _set_state(original: Callable[..., _T], self: torch.Generator, value: torch.Tensor) -> _T:
    return restored(_name_of(self), original, self, value)


def generator_of(schema: Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Generator | None:
    """The generator that a random op will draw from, if it will."""
    if schema.dropout is not None and not (args[schema.dropout] if schema.dropout < len(args) else 0):
        return None
    if schema.training is not None and (schema.training >= len(args) or args[schema.training] is False):
        return None
    given = next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)), None)
    if given is not None:
        return _drawn_from(given)
    device = kwargs.get("device") or next((value.device for value in args if isinstance(value, torch.Tensor)), None)
    if device is None or device.type == "cpu":
        return torch.default_generator
    if device.type != "cuda":
        return None
    return _drawn_from(generators.default_on(device))


def _drawn_from(generator: torch.Generator) -> torch.Generator:
    """Across hardware the CPU's default generator stands for the GPUs'."""
    return torch.default_generator if level.across() == "hardware" and _name_of(generator) == "torch gpu" else generator


def torch_state(generator: torch.Generator) -> int:
    if level.across() == "hardware" and generator.device.type in ("cpu", "cuda"):
        # Each device stores the same place in its own way.
        return streams.derive(*places.place_of(generator)) % 2**64
    value = generator.get_state()
    return digest_at(address_of(value), value.nbytes)


def _name_of(generator: torch.Generator) -> str:
    if generators.are_one(generator, torch.default_generator):
        return "torch"
    on_gpu = any(generators.are_one(generator, default) for default in torch.cuda.default_generators)
    return "torch gpu" if on_gpu else "torch generator"


def torch_draw(generator: torch.Generator, place: Place | None, call: Callable[[], _T]) -> _T:
    name = _name_of(generator)
    if name == "torch generator":
        name += f" with seed {disguised(str(generator.initial_seed()))}"

    def seed(value: int) -> None:
        if name == "torch":
            follower.own_seed = value
        generator.manual_seed(value)

    get, put = generator.get_state, generator.set_state
    return draw(name, place, call, lambda: f"{torch_state(generator):016x}", seed, get, put)
