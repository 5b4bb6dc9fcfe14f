"""Generator state for checkpoints. docs/reference/formats.md describes it."""

import random
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from samebits.errors import FormatError
from samebits.formats import documents, schemas
from samebits.mode import findings
from samebits.mode.rng import epochs, one_stream, seeding, streams
from samebits.mode.settings import current_rank
from samebits.runtime import generators

FORMAT = "samebits-rng-state"
FORMAT_VERSION = 1
_REMEDY = "Pass what samebits.rng_state() returned, unchanged."
# NumPy would take any position, and then read outside the generator's table.
_LAST_POSITIONS = {"pos": 624, "buffer_pos": 4}

_Words = Annotated[list[int], msgspec.Meta(max_length=4096)]


class _Python(msgspec.Struct):
    version: int
    words: _Words
    gauss_next: float | None


class _Source(msgspec.Struct):
    key: str
    seeds: dict[str, str]
    claimed: set[str]


class _State(msgspec.Struct):
    rank: int
    python: _Python
    # Each kind of bit generator has fields of its own.
    numpy: dict[str, Any]
    torch: Tensor
    gpus: dict[str, Tensor]
    streams: dict[str, int] | None
    datasets: dict[str, list[epochs.State]] = {}
    stream_source: _Source | None = None


def rng_state() -> dict[str, Any]:
    """The state of the global generators of Python, NumPy, torch and every GPU. It starts CUDA if there is a GPU.

    Across hardware the GPUs draw from the CPU's generator, so the state is the same with and without them.
    It holds only tensors and plain values, so `torch.load(..., weights_only=True)` accepts it.
    """
    version, words, gauss = random.getstate()
    gpus = one_stream.needed(generators.gpu_states())
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "rank": current_rank(),
        "python": {"version": version, "words": list(words), "gauss_next": gauss},
        "numpy": msgspec.to_builtins(np.random.get_state(legacy=False), enc_hook=lambda array: array.tolist()),
        "torch": torch.get_rng_state(),
        "gpus": gpus,
        "streams": None if streams.process is None else dict(streams.current().counts),
        **({"datasets": datasets} if (datasets := epochs.states()) else {}),
        **({} if streams.process is None else {"stream_source": _source()}),
    }


def set_rng_state(state: Mapping[str, Any]) -> None:
    """Restore what `rng_state` returned. If it doesn't fit this process, raise and change nothing."""
    saved, gpus = _checked(state), generators.gpu_states()
    saved.gpus = one_stream.needed(saved.gpus)
    following = [name for name in gpus if name not in saved.gpus and one_stream.serves(name)]
    if {*saved.gpus, *following} != set(gpus):
        raise FormatError(
            f"The RNG state was saved with the GPUs {list(saved.gpus)}, but this process has {list(gpus)}, so the "
            "run can't continue as it would have. Set CUDA_VISIBLE_DEVICES to match, or call samebits.set_seed() "
            "instead to go on with other random numbers."
        )
    if saved.rank != current_rank():
        raise FormatError(
            f"The RNG state was saved by rank {saved.rank}, but this is rank {current_rank()}. "
            "Save one state for each rank, and give each rank its own."
        )
    restore = seeding.save_cpu()
    try:
        _apply(saved)
    except (TypeError, ValueError, LookupError, RuntimeError, AttributeError, OverflowError) as error:
        restore()
        generators.set_gpu_states(gpus)
        raise FormatError(
            f"The RNG state is damaged, or is for other kinds of generator ({type(error).__name__}: {error}). {_REMEDY}"
        ) from error
    one_stream.rejoin(following)
    epochs.restore(saved.datasets)
    if saved.streams and streams.process is None:
        findings.warn(
            "The RNG state was saved under `samebits run`, which seeded generators that have no seed of their own. "
            "Resume under `samebits run` too, or they will be random."
        )


def _checked(state: object) -> _State:
    if not isinstance(state, Mapping) or not isinstance(state.get("format"), str) or state["format"] != FORMAT:
        raise FormatError(f'This {type(state).__name__} is not an RNG state: it lacks "format": "{FORMAT}". {_REMEDY}')
    try:
        if documents.is_too_deep(fields := dict(state)):
            raise ValueError(f"it {documents.TOO_DEEP}.")
        documents.check_version(fields, FORMAT_VERSION)
        return schemas.checked(fields, _State)
    except ValueError as error:
        raise FormatError(f"Can't use the RNG state: {error} {_REMEDY}") from None


def _apply(state: _State) -> None:
    random.setstate((state.python.version, tuple(state.python.words), state.python.gauss_next))
    np.random.set_state(_from_plain(state.numpy))
    # `torch.load(map_location="cuda")` moves these too.
    torch.set_rng_state(state.torch.cpu())
    generators.set_gpu_states({name: tensor.cpu() for name, tensor in state.gpus.items()})
    if streams.process is not None and state.streams is not None:
        _set_source(state.streams, state.stream_source)
    elif streams.process is not None:
        streams.claimed.update(streams.GLOBAL_GENERATORS)


def _source() -> dict[str, Any]:
    source = streams.current()
    return {"key": f"{source.key:x}", "seeds": dict(source.seeds), "claimed": sorted(streams.claimed)}


def _set_source(counts: dict[str, int], saved: _Source | None) -> None:
    source = streams.current()
    # A state without a source counted its draws under no seeds of the script's.
    saved = saved or _Source(f"{source.key:x}", {}, streams.claimed | streams.GLOBAL_GENERATORS)
    source.key, source.seeds, source.counts = int(saved.key, 16), dict(saved.seeds), dict(counts)
    streams.claimed.clear()
    streams.claimed.update(saved.claimed)


def _from_plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        for name, last in _LAST_POSITIONS.items():
            if not 0 <= value.get(name, 0) <= last:
                raise ValueError(f"NumPy's position is {value[name]}")
        return {key: _from_plain(item) for key, item in value.items()}
    return np.array(msgspec.convert(value, _Words), dtype=np.uint64) if isinstance(value, list) else value
