"""A possible cause: its kind, the advice for it, and the experiment that would confirm it."""

from enum import Enum, unique
from typing import NamedTuple

from samebits.formats.trace.model import Form, Site


@unique
class Kind(Enum):
    """Results hold the name, in lower case. The value is the advice, unless a suspect brings its own."""

    KERNEL = "Use `samebits run`, or `samebits.reproducible()`."
    UNSEEDED = "Give it a seed, or use `samebits run`."
    ENTROPY = "Draw from a seeded generator. `os.urandom`, `secrets` and `uuid4` take no seed."
    SEED = "Use a seed that is the same in every run."
    CLOCK = "Keep the clock out of the computation: count steps, or draw from a seeded generator."
    RNG_STATE = "Save `samebits.rng_state()` with each checkpoint, and pass it to `samebits.set_rng_state`."
    CHECKPOINT = "Save and load all that the loop changes: optimizer, scheduler, scaler and the place in the data."
    SHARED_GENERATOR = "Give each thread, or each task, a generator of its own."
    HASH_SEED = "Sort the set, or take a hash from `hashlib`; or use `samebits run`."
    OBJECT_SET = "Use a list or a dict. A set of objects is ordered by address, which no seed fixes."
    LISTING = "Sort the listing, or use `samebits run`."
    COMPLETION_ORDER = "Collect the results in the order they were submitted."
    ORDER = "Sort the items by a stable key."
    DATA = "Pass this line's inputs to `samebits.digest` where they are made, to see which differs first."
    UNINITIALISED = "Use `zeros`, or write every element before reading it."
    THREADS = "Fix the count with `torch.set_num_threads(N)`, or use `samebits run --threads N`."
    WORKERS = "Seed for each sample and not for each worker, as `samebits.SeededDataset` does."
    BATCH_SIZE = "Use one batch size. For results per row, `samebits run --across batches` lets it vary."
    BATCH = 'Use `samebits run --across batches`, or `samebits.set_seed(seed, across="batches")`.'
    BATCH_MIXING = "Compute each row from that row alone. No level changes what a model computes."
    BATCH_DRAWS = "Call `model.eval()` to turn dropout off, and sample under `samebits.keyed_sampling`."
    WORLD_SIZE = "Use one number of ranks, or train with `samebits.distributed.GradientAccumulator`."
    BUCKETS = "Use `samebits run`, whose sums don't depend on the buckets."
    COMPILED = "Compile in both runs or in neither. Fused kernels round differently."
    TF32 = "Give both runs the same float32 precision."
    SETTING = "Give both runs the same setting. `samebits run --like` takes over an earlier run's."
    ENVIRONMENT = "Use the same hardware and versions, or `samebits run --across hardware`."
    HARDWARE = 'Use `samebits run --across hardware`, or `samebits.set_seed(seed, across="hardware")`.'
    OUTSIDE_TORCH = "Compute these values with torch, or save them once and load them. No level reaches outside torch."
    EDITED = "Run the same code. Even an edit that only changes rounding changes the bits."
    CONTROL_FLOW = "Make the branch depend on the seed and the data alone."
    LEFTOVER_FILE = "Give each run a folder of its own, or remove the file between runs."


class Intervention(NamedTuple):
    """A change to a run that removes one source of variation, such as seeding a generator or sorting a listing."""

    kind: str
    # A file, or the name of a global generator. With neither, it applies everywhere.
    target: str = ""
    line: int = 0


class Suspect(NamedTuple):
    kind: Kind
    site: Site | None
    # Completes a sentence that begins with the site.
    summary: str
    intervention: Intervention | None = None
    # Replaces the usual advice for its kind.
    advice: str | None = None
    # The op to replay on its saved inputs: its form, step, and number among such ops in that step.
    replay: tuple[Form, int, int] | None = None
    # The run, 0 or 1, whose behaviour the intervention would change, and so the one to test it in.
    run: int = 1
    # Whether its line also did something that didn't vary, which its intervention changes too.
    mixed: bool = False


# Causes that give the runs other draws or another order, which is neither rounding nor a change to the program.
BY_CHANCE = {
    kind.name.lower()
    for kind in (
        *(Kind.UNSEEDED, Kind.ENTROPY, Kind.SEED, Kind.CLOCK, Kind.RNG_STATE, Kind.SHARED_GENERATOR, Kind.HASH_SEED),
        *(Kind.OBJECT_SET, Kind.LISTING, Kind.COMPLETION_ORDER, Kind.ORDER, Kind.WORKERS, Kind.UNINITIALISED),
    )
}


def intervention_at(what: str, site: Site | None) -> Intervention | None:
    return site and Intervention(what, site.file, site.line)


def line_of(site: Site | None) -> tuple[str, int] | None:
    return site and (site.file, site.line)
