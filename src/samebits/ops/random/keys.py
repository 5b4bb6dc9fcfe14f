"""Gives each random call its key. The calls of every device take theirs in turn from the CPU's default generator."""

import os
import threading

import torch

from samebits.errors import UnsupportedError
from samebits.ops.random import places
from samebits.ops.random.following import Follower
from samebits.ops.random.places import Place
from samebits.ops.random.reference.philox import Key
from samebits.runtime import generators
from samebits.runtime.plans.sizes import needs_python

_lock = threading.RLock()
follower = Follower()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def draw_key(device: torch.device, generator: torch.Generator | None = None) -> Key:
    """The key for one call on `device`. It moves the generator on by one, whatever the call's size."""
    needs_python("a random draw")
    if device.type == "cuda" and generators.capturing():
        raise UnsupportedError(
            "A CUDA graph would replay the same random numbers every time, so across='hardware' stopped this draw. "
            "Draw outside the graph and copy the numbers into one of its inputs, or run this part without a graph."
        )
    with _lock:
        place = _take_on_gpu(device, generator) if device.type == "cuda" else _take_on_cpu(generator)
    return Key((place.seed + 2**63) % 2**64 - 2**63, place.call)


def _take_on_cpu(generator: torch.Generator | None) -> Place:
    generator = generator or torch.default_generator
    place = places.place_in(state := places.cpu_state(generator))
    places.move_cpu(generator, state, place.next())
    if generators.are_one(generator, torch.default_generator):
        follower.note_cpu_draw(place)
    return place


def _take_on_gpu(device: torch.device, generator: torch.Generator | None) -> Place:
    default = generators.default_on(device)
    if generator is not None and not generators.are_one(generator, default):
        own = places.gpu_state(generator).place
        places.set_gpu_state(generator, places.gpu_state_at(own.next()))
        return own
    stream = places.place_in(state := places.cpu_state(torch.default_generator))
    place = follower.take(default, stream)
    if place is None:
        return follower.take_apart(default)
    places.move_cpu(torch.default_generator, state, place.next())
    return place


def update_gpu_generator(device: torch.device, regardless: bool = False) -> None:
    """Copy the CPU's place into a GPU's default generator, whose state is about to be saved.

    One that the script has set apart stays so, unless `regardless`.
    """
    with _lock:
        stream = places.place_in(state := places.cpu_state(torch.default_generator))
        place = follower.update(generators.default_on(device), stream, regardless)
        if place != stream:
            places.move_cpu(torch.default_generator, state, place)


def note_restoring(before: Place, after: Place) -> None:
    """The CPU's default generator has been given a state."""
    with _lock:
        follower.note_restoring(before, after)
