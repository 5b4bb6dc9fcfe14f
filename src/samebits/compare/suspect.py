"""A possible cause, with the experiment that would confirm it, and the advice for each kind."""

from typing import NamedTuple

from samebits.trace.model import Form, Site

ADVICE = {
    "kernel": "Use `samebits run`, or `samebits.reproducible()`.",
    "hidden_kernel": "Give that kernel a fixed order of writes and additions. The mode can't reach inside it.",
    "unseeded": "Give it a seed, or use `samebits run`.",
    "entropy": "Draw from a seeded generator. `os.urandom`, `secrets` and `uuid4` take no seed.",
    "seed": "Use a seed that is the same in every run.",
    "rng_state": "Save and restore `samebits.rng_state()` with checkpoints. Give optional code its own generator.",
    "checkpoint": "Save and load all that the loop changes: optimizer, scheduler, scaler and the place in the data.",
    "shared_generator": "Give each thread, or each task, a generator of its own.",
    "hash_seed": "Sort the set, or take a hash from `hashlib`; or use `samebits run`.",
    "object_set": "Use a list or a dict. A set of objects is ordered by address, which no seed fixes.",
    "listing": "Sort the listing, or use `samebits run`.",
    "completion_order": "Collect the results in the order they were submitted.",
    "order": "Sort the items by a stable key.",
    "data": "Check where this data comes from: a file that changes, the clock, the network.",
    "uninitialised": "Use `zeros`, or write every element before reading it.",
    "threads": "Pin the count with `torch.set_num_threads(N)`, or use `samebits run --threads N`.",
    "tf32": "Give both runs the same float32 precision.",
    "setting": "Give both runs the same setting. `samebits run --like` takes over an earlier run's.",
    "environment": "Use the same hardware and versions. Bits are not promised across them.",
    "workers": "Seed for each sample and not for each worker, as `samebits.SeededDataset` does.",
    "control_flow": "Make the branch depend on the seed and the data alone.",
    "leftover_file": "Give each run a folder of its own, or remove the file between runs.",
}


class Suspect(NamedTuple):
    kind: str
    site: Site | None
    # Completes a sentence that begins with the site.
    summary: str
    # What the recorder should make harmless at the site, to see whether the difference then goes.
    pin: str | None = None
    # The op to replay on its saved inputs: its form, step, and number among its like in that step.
    replay: tuple[Form, int, int] | None = None
