"""`samebits.digest`."""

from xxhash import xxh3_128_hexdigest

from samebits.tools.record import current, state
from samebits.tools.record.hashing import Hasher, resolved
from samebits.values.contents import contents_of


def digest(value: object, /) -> str:
    """32 hex digits that stand for a tensor, an array, a module, a state dict or any nest of them.

    Every bit and its position count, as do shapes, dtypes, keys and their order, and a tensor's `.grad`. Strides and
    devices don't. Each tensor adds a 64-bit hash, which guards against accidents and not against an attacker.

    A module counts with all its members, callable ones too. TorchScript and FX modules count with their code.

    Raises:
        SamebitsError: If the value holds something that can't be read, such as a meta tensor or an open file, or is
            nested deeper than 1,000 levels.
    """
    with state.unwatched():
        contents = contents_of(value, "value")
        contents.require_comparable()
        hasher = Hasher()
        pending = [hasher.values(tensor) for tensor in contents.tensors.values()]
        hasher.wait()
    parts = [
        (path, str(tensor.dtype), tuple(tensor.shape), hashed)
        for (path, tensor), hashed in zip(contents.tensors.items(), resolved(pending), strict=True)
    ]
    result = xxh3_128_hexdigest(ascii((parts, contents.labels)).encode())
    if current.recorder is not None and not state.thread.muted:
        current.recorder.given("samebits.digest", value)
    return result
