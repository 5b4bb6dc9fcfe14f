"""One row of the table of overrides."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from samebits.mode.adapters import Adapter

DENSE, COO, COMPRESSED = "", "Sparse", "SparseCsr"


class Override(NamedTuple):
    op: str  # the name in reports and in the catalog
    schema: str  # in ATen, or as "library::name" in a library of the package of that name
    adapter: Adapter
    layout: str = DENSE
    # "always" where PyTorch's CPU kernel varies or refuses too, "never" where it has none.
    on_cpu: Literal["always", "in tests", "never"] = "in tests"
    replay: bool = True  # False where most calls are declined, and declining must be quick
    only_if: Callable[..., bool] | None = None  # a quick test of the arguments, which comes before replay
    patience: int = 1  # calls with one signature before replay watches one
    # Whether PyTorch's GPU kernel repeats under its flag for these arguments. It then serves where ours can't run.
    native_repeats: Callable[..., bool] | None = None


def always(*_: object, **__: object) -> bool:
    return True
