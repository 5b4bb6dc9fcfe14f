"""The kinds of cause, and the advice for each."""

from enum import StrEnum


class Kind(StrEnum):
    KERNEL = "kernel"
    UNSEEDED = "unseeded"
    ENTROPY = "entropy"
    SEED = "seed"
    CLOCK = "clock"
    RNG_STATE = "rng_state"
    CHECKPOINT = "checkpoint"
    SHARED_GENERATOR = "shared_generator"
    HASH_SEED = "hash_seed"
    OBJECT_SET = "object_set"
    LISTING = "listing"
    COMPLETION_ORDER = "completion_order"
    ORDER = "order"
    DATA = "data"
    UNINITIALISED = "uninitialised"
    THREADS = "threads"
    WORKERS = "workers"
    BATCH_SIZE = "batch_size"
    WORLD_SIZE = "world_size"
    BUCKETS = "buckets"
    COMPILED = "compiled"
    TF32 = "tf32"
    SETTING = "setting"
    ENVIRONMENT = "environment"
    EDITED = "edited"
    CONTROL_FLOW = "control_flow"
    LEFTOVER_FILE = "leftover_file"


# A suspect may bring advice of its own.
ADVICE = {
    Kind.KERNEL: "Use `samebits run`, or `samebits.reproducible()`.",
    Kind.UNSEEDED: "Give it a seed, or use `samebits run`.",
    Kind.ENTROPY: "Draw from a seeded generator. `os.urandom`, `secrets` and `uuid4` take no seed.",
    Kind.SEED: "Use a seed that is the same in every run.",
    Kind.CLOCK: "Keep the clock out of the computation: count steps, or draw from a seeded generator.",
    Kind.RNG_STATE: "Save `samebits.rng_state()` with each checkpoint, and pass it to `samebits.set_rng_state`.",
    Kind.CHECKPOINT: "Save and load all that the loop changes: optimizer, scheduler, scaler and the place in the data.",
    Kind.SHARED_GENERATOR: "Give each thread, or each task, a generator of its own.",
    Kind.HASH_SEED: "Sort the set, or take a hash from `hashlib`; or use `samebits run`.",
    Kind.OBJECT_SET: "Use a list or a dict. A set of objects is ordered by address, which no seed fixes.",
    Kind.LISTING: "Sort the listing, or use `samebits run`.",
    Kind.COMPLETION_ORDER: "Collect the results in the order they were submitted.",
    Kind.ORDER: "Sort the items by a stable key.",
    Kind.DATA: "Pass this line's inputs to `samebits.digest` where they are made, to see which differs first.",
    Kind.UNINITIALISED: "Use `zeros`, or write every element before reading it.",
    Kind.THREADS: "Fix the count with `torch.set_num_threads(N)`, or use `samebits run --threads N`.",
    Kind.WORKERS: "Seed for each sample and not for each worker, as `samebits.SeededDataset` does.",
    Kind.BATCH_SIZE: "Use one batch size. A kernel adds in another order for another shape, even within a row.",
    Kind.WORLD_SIZE: "Use one number of ranks, or train with `samebits.distributed.GradientAccumulator`.",
    Kind.BUCKETS: "Use `samebits run`, whose sums don't depend on the buckets.",
    Kind.COMPILED: "Compile in both runs or in neither. Fused kernels round differently.",
    Kind.TF32: "Give both runs the same float32 precision.",
    Kind.SETTING: "Give both runs the same setting. `samebits run --like` takes over an earlier run's.",
    Kind.ENVIRONMENT: "Use the same hardware and versions. Bits are not promised across them.",
    Kind.EDITED: "Run the same code. Even an edit that only changes rounding changes the bits.",
    Kind.CONTROL_FLOW: "Make the branch depend on the seed and the data alone.",
    Kind.LEFTOVER_FILE: "Give each run a folder of its own, or remove the file between runs.",
}
