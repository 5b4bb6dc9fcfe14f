"""Notices when a script treats a GPU's default generator and the CPU's as two, though here they are one stream.

After each draw a GPU's generator holds a copy of the stream's place. If it holds something else at the next draw, the
script has seeded or restored it. That is harmless if it did the same to the CPU's.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, TypeVar

from samebits.ops._core.refusing import refuse
from samebits.ops.random import places
from samebits.ops.random.places import GpuState, Place
from samebits.runtime import flags

_K = TypeVar("_K")
_V = TypeVar("_V")
_MOST_REMEMBERED = 4096
# PyTorch's own kernels, which run under warn_only, move an offset on by less than this between two of our draws.
_MOST_DRAWN = 1 << 32

_ONE_STREAM = "At this level the CPU and the GPUs draw from one stream, as a run without a GPU does."
_REMEDIES = {
    "seeded": "Seed with torch.manual_seed alone, as in torch.manual_seed(seed + rank) once the model is built. For "
    "numbers that must stay apart from the others, pass a torch.Generator of their own.",
    "restored": "Save and restore both generators, as torch.random.fork_rng() and samebits.rng_state() do. For numbers "
    "that must stay apart from the others, pass a torch.Generator of their own.",
}


@dataclass
class _Gpu:
    # What we last left in its generator.
    state: GpuState | None = None
    # The follower's clock at its last draw.
    drew_at: int = 0
    # For each seed, the first and last count that it has drawn at since the script last set its generator.
    drawn: dict[int, tuple[int, int]] = field(default_factory=dict)


class Follower:
    def __init__(self) -> None:
        # The seed that samebits itself has given the CPU alone, for a sample or a worker. GPUs are to follow it.
        self.own_seed: int | None = None
        self._gpus: dict[Any, _Gpu] = defaultdict(_Gpu)
        self._clock = 0
        self._expected: Place | None = None
        self._last_on_cpu: Place | None = None
        # The places to which the script has moved the stream, and when.
        self._jumps: dict[Place, int] = {}
        self._restored_at = 0

    def note_cpu_draw(self, place: Place) -> None:
        if place.seed != self.own_seed:
            self._see(place)
            self._expected, self._last_on_cpu = place.next(), place

    def note_restoring(self, before: Place, after: Place) -> None:
        """No draw may show either place: a seed that is left unused, or a state that equals the one before it."""
        for place in (after,) if before.call else (before, after):
            if place.seed != self.own_seed:
                self._note_jump(place)

    def take(self, generator: Any, stream: Place) -> Place | None:
        """The place of a GPU's draw. None if it can't be the stream's, and warn_only lets the draw go on."""
        gpu, state = self._gpus[generator.device], places.gpu_state(generator)
        if stream.seed == self.own_seed != state.seed:
            return stream
        place = self._settle(gpu, state, stream)
        if isinstance(place, str):
            detail = f"after the GPU's generator and the CPU's were {place} apart"
            refuse("A random draw on a GPU", detail, remedy=f"{_ONE_STREAM} {_REMEDIES[place]}")
            return None
        first, last = gpu.drawn.get(place.seed, (place.call, place.call))
        _remember(gpu.drawn, place.seed, (min(first, place.call), max(last, place.call)))
        gpu.drew_at, self._expected = self._clock, place.next()
        self._leave(generator, places.gpu_state_at(place.next(), as_copy=True))
        return place

    def take_apart(self, generator: Any) -> Place:
        state = places.gpu_state(generator).apart()
        self._leave(generator, state.apart(1))
        # Beyond the stream's counts.
        return Place(state.seed, state.offset >> 2)

    def update(self, generator: Any, stream: Place, regardless: bool) -> Place:
        """Copy the stream's place into the generator, with no draw. Returns where the stream is to stand."""
        gpu, state = self._gpus[generator.device], places.gpu_state(generator)
        if regardless:
            self._gpus[generator.device] = _Gpu(drew_at=self._clock)
        elif stream.seed == self.own_seed != state.seed:
            return stream
        place = stream if regardless else self._settle(gpu, state, stream)
        if isinstance(place, str):
            if flags.warn_only():
                # So that the saved state brings back the draws that follow.
                self._leave(generator, state.apart())
            return stream
        self._expected = place
        self._leave(generator, places.gpu_state_at(place, as_copy=True))
        return place

    def _leave(self, generator: Any, state: GpuState) -> None:
        places.set_gpu_state(generator, state)
        self._gpus[generator.device].state = state

    def _note_jump(self, place: Place) -> None:
        self._clock += 1
        _remember(self._jumps, place, self._clock)

    def _see(self, place: Place) -> None:
        if place != self._expected:
            self._note_jump(place)
            if place.call:
                self._restored_at = self._clock
        self._expected = place

    def _settle(self, gpu: _Gpu, state: GpuState, stream: Place) -> Place | str:
        """Where the GPU is to draw, or else what the script did to one generator alone."""
        self._see(stream)
        last = gpu.state
        if state.is_apart:
            return "seeded"
        if last is not None and last.seed == state.seed and 0 <= state.offset - last.offset < _MOST_DRAWN:
            first, final = gpu.drawn.get(stream.seed, (1, 0))
            if first <= stream.call <= final:
                return "restored"
            found: Place | str = stream
        elif not isinstance(found := self._after_setting(gpu, state, stream), str):
            gpu.drawn = {}
        if isinstance(found, Place) and found.seed != state.seed and self._has_been_at(Place(found.seed, 0), gpu):
            return "seeded"
        return found

    def _after_setting(self, gpu: _Gpu, state: GpuState, stream: Place) -> Place | str:
        wanted = state.place
        if wanted == stream or self._has_been_at(wanted, gpu):
            return stream
        if state.offset == 0:
            # With no draw on the GPU so far, there is none that its seed could be meant to repeat.
            harmless = state.seed not in gpu.drawn or state.seed == self.own_seed
            return stream if state.seed == stream.seed and harmless else "seeded"
        if self._restored_at > gpu.drew_at:
            return stream
        # Only the GPU's state was restored. The stream can go there, unless that repeats draws on the CPU.
        on_cpu = self._last_on_cpu
        repeats = on_cpu is not None and on_cpu.seed == wanted.seed and on_cpu.call >= wanted.call
        return wanted if state.is_copy and wanted.seed == stream.seed and not repeats else "restored"

    def _has_been_at(self, place: Place, gpu: _Gpu) -> bool:
        return self._jumps.get(place, 0) > gpu.drew_at


def _remember(known: dict[_K, _V], key: _K, value: _V) -> None:
    known.pop(key, None)
    known[key] = value
    if len(known) > _MOST_REMEMBERED:
        del known[next(iter(known))]
