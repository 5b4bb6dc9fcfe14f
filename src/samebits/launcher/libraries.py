"""What samebits knows about the randomness of other libraries. `samebits run` acts on it, and `check` advises from it.

A library that has no row keeps the operating system's entropy under the launcher. It may use it for a cache key, a
name or a port, where a repeat would be wrong, while a missing seed only costs repeatability, which `check` finds.
`make libraries` tests each row against the real library.
"""

from typing import NamedTuple


class Library(NamedTuple):
    # The modules, with their submodules, whose unseeded randomness is part of the computation and gets a seed.
    seeded: tuple[str, ...] = ()
    # How to make its randomness repeat.
    advice: str | None = None
    # How to fix the order of what it returns, which the launcher can't.
    order_advice: str | None = None
    # Modules under `seeded` whose randomness serves identity.
    unique: tuple[str, ...] = ()


_OR_RUN = "or use `samebits run`."

LIBRARIES = {
    "albumentations": Library(
        ("albumentations",), f"albumentations ignores the global seeds. Pass seed= to Compose, {_OR_RUN}"
    ),
    "datasets": Library(
        ("datasets.arrow_dataset", "datasets.iterable_dataset"),
        f"Pass seed= to shuffle, train_test_split and interleave_datasets, {_OR_RUN} "
        "Cache fingerprints are random on purpose, and change no values.",
    ),
    "gymnasium": Library(
        ("gymnasium",), f"Call env.reset(seed=...) once, and env.action_space.seed(...) as well, {_OR_RUN}"
    ),
    # It draws nothing, and the launcher follows its jobs.
    "hydra": Library(),
    "IPython": Library(
        advice="IPython's kernel draws from Python's global generator as it starts. "
        f"Call random.seed(...) in the first cell, {_OR_RUN}"
    ),
    "networkx": Library(("networkx",), f"Pass seed= to the function, {_OR_RUN}"),
    "numba": Library(
        ("numba",),
        "Numba has generators of its own, one for each thread. Call np.random.seed(...) inside a jitted function, "
        "or use `samebits run`, which seeds those of the main thread. Draws in a parallel loop can't be seeded.",
    ),
    "optuna": Library(
        ("optuna.samplers", "optuna.importance", "optuna._gp"),
        f"Pass a seeded sampler, as in create_study(sampler=TPESampler(seed=0)), {_OR_RUN}",
    ),
    "polars": Library(
        ("polars",),
        f"Pass seed= to sample and shuffle, or call polars.set_random_seed(...), {_OR_RUN}",
        "polars returns the rows of unique, group_by and join in any order. "
        'Pass maintain_order=True (maintain_order="left" to join), or sort the result.',
    ),
    "ray": Library(
        ("ray.tune.search", "ray.tune.schedulers"),
        "Ray's workers don't inherit the driver's seeds. Pass a seed to each task, actor and trial, "
        "or use `samebits run` on a script that starts its own cluster with ray.init().",
    ),
    "scipy": Library(("scipy",), f"Pass rng= (seed= or random_state= in older functions), {_OR_RUN}"),
    "sklearn": Library(("sklearn",), f"Pass random_state=, {_OR_RUN}"),
    "timm": Library(("timm.data",), f"timm's augmentations draw from `random`. Call random.seed(...), {_OR_RUN}"),
    "tokenizers": Library(
        order_advice="tokenizers returns get_vocab() in another order in each process. "
        "Sort it by id: sorted(vocab, key=vocab.get)."
    ),
    "torch": Library(
        ("torch",),
        f"Call torch.manual_seed(...), and don't call torch.seed() after it, {_OR_RUN}",
        unique=("torch.distributed.elastic", "torch._functorch._aot_autograd.autograd_cache"),
    ),
    "torch_geometric": Library(
        ("torch_geometric",),
        f"Call torch_geometric.seed_everything(...), {_OR_RUN}",
        unique=("torch_geometric.nn.sequential",),
    ),
    "torchvision": Library(("torchvision",), f"Call torch.manual_seed(...) and random.seed(...), {_OR_RUN}"),
    "webdataset": Library(
        ("webdataset",), f"webdataset seeds its shuffle from the clock. Use detshuffle or pass seed=, {_OR_RUN}"
    ),
}


def advice_for(package: str) -> str | None:
    """How to seed the randomness of a library, given its import name. None if we don't know."""
    return LIBRARIES.get(package, Library()).advice


def order_advice_for(package: str) -> str | None:
    """How to fix the order of what a library returns. None if we know of no order that varies."""
    return LIBRARIES.get(package, Library()).order_advice


def launcher_seeds(package: str) -> bool:
    """Whether `samebits run` seeds a generator that this installed package, or one module of it, makes with no seed."""
    library = LIBRARIES.get(package.partition(".")[0], Library())
    if "." not in package:
        return bool(library.seeded)
    return _within(package, library.seeded) and not _within(package, library.unique)


def _within(module: str, parents: tuple[str, ...]) -> bool:
    return any(f"{module}.".startswith(f"{parent}.") for parent in parents)
