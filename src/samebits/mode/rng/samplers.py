"""What we know of the samplers of torch and the frameworks. By name, since their packages may be absent."""

from collections.abc import Iterator
from typing import Any

_PACKAGES = (
    *("torch", "torchdata", "lightning", "lightning_fabric", "pytorch_lightning", "accelerate", "transformers"),
    "samebits",
)
# Their order comes from `generator`.
SHUFFLING = ("RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler", "LengthGroupedSampler")
WRAPPERS = ("DistributedSamplerWrapper",)
# Theirs is fixed, follows `set_epoch`, or is that of the sampler inside.
ORDERLY = (
    *("SequentialSampler", "DistributedSampler", "StatefulDistributedSampler", "SeedableRandomSampler"),
    *("BatchSampler", "BatchSamplerShard", *WRAPPERS),
)
_SKIPPING = ("SkipBatchSampler",)
_KNOWN = (*SHUFFLING, *ORDERLY, *_SKIPPING, "MicroBatchSampler", "OneOrder")


def is_among(value: object, names: tuple[str, ...]) -> bool:
    """A subclass may keep state, so it doesn't count."""
    return type(value).__name__ in names and type(value).__module__.partition(".")[0] in _PACKAGES


def chain(sampler: Any) -> Iterator[Any]:
    """A sampler, and those that it takes its indices from."""
    while sampler is not None:
        yield sampler
        if is_among(sampler, WRAPPERS):
            sampler = sampler.dataset._sampler
        else:
            sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))


def repeats(sampler: Any) -> bool | None:
    """Whether one pass can give an index twice. None for a sampler that we don't know."""
    for each in chain(sampler):
        if type(each) in (list, tuple, range):
            return has_duplicates(each)
        if not is_among(each, _KNOWN):
            return None
        if is_among(each, ("SubsetRandomSampler",)):
            return has_duplicates(each.indices)
        if getattr(each, "replacement", False):
            return True
        if is_among(each, ("RandomSampler", "SeedableRandomSampler")):
            return bool(each.num_samples > len(each.data_source))
    return False


def has_duplicates(indices: Any) -> bool:
    """Among indices, or batches of them."""
    if isinstance(indices, range):
        return False
    flat = plain(indices if hasattr(indices, "tolist") else list(indices))
    if flat and all(isinstance(batch, list) for batch in flat):
        flat = [index for batch in flat for index in batch]
    return len({index if type(index) is int else ascii(index) for index in flat}) < len(flat)


def skipped(sampler: Any) -> int:
    """The batches that accelerate leaves out to resume within an epoch."""
    return sum(each.skip_batches for each in chain(sampler) if is_among(each, _SKIPPING))


def plain(index: Any) -> Any:
    """An index as values whose text is the same in every process. Of any other object only its type is."""
    if hasattr(index, "tolist"):
        return index.tolist()
    if isinstance(index, list | tuple):
        return [part if type(part) is int else plain(part) for part in index]
    if isinstance(index, dict):
        return plain(list(index.items()))
    return index if isinstance(index, int | float | str | bytes | slice | range) else type(index).__name__
