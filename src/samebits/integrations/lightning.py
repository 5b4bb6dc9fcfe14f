"""A callback for the `Trainer` of the `lightning` package."""

from lightning.pytorch import Callback

from samebits.integrations.lightning_hooks import Hooks

__all__ = ["ReproducibleCallback"]


class ReproducibleCallback(Hooks, Callback):
    """Makes `trainer.fit()` repeat bit for bit, and continue from a checkpoint as if it had never stopped.

    Making it turns the mode on, with the seed that `samebits.set_seed` or `seed_everything` was given before.

    Args:
        across: The level, as in `samebits.set_seed`. None keeps the one in force.
        run_dir: Where the report and the step digests go. The default is `samebits` in the Trainer's `log_dir`.
        digests: Whether to record each step's batches, losses, gradients and weights, for `samebits diff`.
        snapshot: The steps to save for `samebits replay`, as in `samebits.record`.
        max_snapshots: How many each rank may save, as in `samebits.record`.
    """
