"""What `samebits run` does for the ranks of a job."""

import torch

from samebits.distributed import models, overrides
from samebits.mode import environment, findings


def install(reductions: str | None = None) -> None:
    environment.reductions = "native"
    if reductions == "native":
        return
    try:
        overrides.cover_all()
        models.register_all()
        environment.reductions = "exact"
    except (AttributeError, RuntimeError) as error:
        # A release that moves a private name must not stop the scripts that have no ranks.
        findings.warn_once(
            f"samebits can't override all reductions across ranks in torch {torch.__version__}, so their bits can "
            f"change with the topology: {error}"
        )
