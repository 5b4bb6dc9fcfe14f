"""The Lightning callback's hooks. They import neither of its two packages, whose classes don't mix."""

import copy
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch.utils.data import DataLoader

from samebits.errors import FormatError, SettingError
from samebits.integrations import lightning_loop as loop
from samebits.integrations import run, saving
from samebits.integrations.feed import Feed
from samebits.mode import alerts, inheritance, stack
from samebits.mode.rng import streams
from samebits.mode.rng.checkpoint import rng_state, set_rng_state
from samebits.mode.rng.samplers import is_among
from samebits.runtime import level
from samebits.tools.record.snapshots.triggers import Given
from samebits.tools.record.state import unwatched

KEY = "samebits"
_FIELDS = {"rng": dict, "keys": list, "drawn": list, "own_loaders": bool, "loaders": list, "place": dict}
# `seed_everything` sets it. Lightning seeds its DistributedSampler from it, and with 0 if it is unset.
_GLOBAL_SEED = "PL_GLOBAL_SEED"
_REDRAWN = "The sampler has not drawn what it had at the checkpoint. If a hook takes batches, give it another loader."


def _scripts_seed() -> int:
    if (settings := stack.settings()) is not None:
        return settings.seed
    if os.environ.get(_GLOBAL_SEED, "").isdecimal():
        return int(os.environ[_GLOBAL_SEED])
    raise SettingError(
        "ReproducibleCallback needs a seed that also covers the model's first weights. Call samebits.set_seed(42) or "
        "seed_everything(42) at the top of the script."
    )


class Hooks:
    def __init__(
        self,
        *,
        across: str | None = None,
        run_dir: str | os.PathLike[str] | None = None,
        digests: bool = True,
        snapshot: Given = None,
        max_snapshots: int | None = None,
    ) -> None:
        self._run_dir = run.checked_folder(run_dir, digests)
        self._tracing = run.checked_tracing(digests, snapshot, max_snapshots)
        self._seed = _scripts_seed()
        self._fit: _Fit | None = None
        # Now, since Lightning starts CUDA and NCCL before its first hook.
        run.enter_mode(self._seed, across)
        self._across, self._level_when_made = across, level.across()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fit": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # A spawned rank is not seeded yet, and the Trainer's arguments may have changed flags.
        settings = stack.settings()
        seed = self._seed if settings is None else settings.seed
        fresh = settings is None or settings is inheritance.unseeded
        run.enter_mode(seed, self._level_when_made if fresh else self._across, reseed=fresh)
        if stage == "fit":
            self._fit = _Fit(trainer, seed, self._run_dir, self._tracing)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._fit is not None:
            self._fit.close(failed=False)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        alerts.add_remedy(exception)
        if self._fit is not None:
            # Lightning raises this one only between steps.
            self._fit.between_steps &= type(exception).__name__ == "SIGTERMException"
            self._fit.close(failed=True)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.begin_epoch()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._fit is not None:
            self._fit.begin_batch(batch_idx)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._fit is not None:
            self._fit.place, self._fit.between_steps = loop.after_batch(trainer), True

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._fit.between_steps = False

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._fit.reach(loop.VALIDATION)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.reach(loop.EPOCH)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.keep()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._fit is not None and self._fit.place is not None:
            checkpoint[KEY] = saving.pack(self._fit.snapshot())

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # Lightning's tuner saves and loads one before any step.
        if self._fit is not None and trainer.state.fn == "fit" and (KEY in checkpoint or checkpoint["global_step"]):
            self._fit.load(checkpoint)


class _Fit:
    """One call of `fit`."""

    def __init__(self, trainer: Any, seed: int, run_dir: str | None, tracing: run.Tracing) -> None:
        self._trainer, self._seed, self._run_dir, self._tracing = trainer, seed, run_dir, tracing
        self.place: loop.Place | None = None
        self.between_steps = False
        self._key = saving.draw_key()
        self._feeds: list[Feed] = []
        self._keys: list[list[int]] = []
        self._loaded_in: int | None = None
        self._saved: saving.State | str | None = None
        self._resumed_at: int | None = None
        self._expected: tuple[int, int] | None = None
        self._final: saving.State | None = None
        self._undo = ExitStack()
        self._undo.callback(self._release)
        # No callback is shown a loader before it is opened, nor called after the module's `on_train_start`.
        self._follow("process_dataloader", self._take_loader)
        self._follow("on_train_start", lambda _: self._begin())
        self._seeds_sampler = _GLOBAL_SEED not in os.environ
        if self._seeds_sampler:
            # It takes 32 bits, which must depend on all of the seed's.
            os.environ[_GLOBAL_SEED] = str(seed if seed < 2**32 else streams.derive(seed) % 2**32)
            self._undo.callback(os.environ.pop, _GLOBAL_SEED, None)

    def _follow(self, name: str, then: Callable[[Any], Any]) -> None:
        strategy = self._trainer.strategy
        original = getattr(strategy, name)
        if name in vars(strategy):
            self._undo.callback(setattr, strategy, name, original)
        else:
            self._undo.callback(delattr, strategy, name)
        setattr(strategy, name, lambda *args: then(original(*args)))

    def _take_loader(self, loader: Any) -> Any:
        epoch = self._trainer.current_epoch
        if not self._trainer.training:
            if isinstance(loader, DataLoader) and loader.persistent_workers and loader.generator is None:
                # Starting the workers draws a seed, and a resumed run starts them at another time.
                loader = copy.copy(loader)
                loader.generator = torch.Generator().manual_seed(self._key)
            return loader
        if self._loaded_in != epoch:
            self._release()
            self._loaded_in = epoch
        if any(loader is feed.loader for feed in self._feeds):
            loader = copy.copy(loader)
        feed = Feed(loader)
        if not saving.is_by_place(self._saved):
            feed.seed_by_indices_alone()
        key = streams.derive(self._key, len(self._feeds)) % 2**63
        # Ranks that share an order through a generator of their own must go on sharing it.
        keys = [streams.derive(feed.own_seeds()) % 2**63 if feed.own_seeds() else key, key]
        feed.set_epoch(epoch, *keys)
        self._feeds.append(feed)
        self._keys.append(keys)
        return loader

    def _release(self) -> None:
        for feed in reversed(self._feeds):
            feed.release()
        self._feeds, self._keys = [], []

    def _set_epoch(self, epoch: int) -> None:
        for feed, keys in zip(self._feeds, self._keys, strict=True):
            feed.set_epoch(epoch, *keys)

    def load(self, checkpoint: dict[str, Any]) -> None:
        self._resumed_at = checkpoint["global_step"]
        self._saved = saving.unpack(checkpoint.get(KEY), _FIELDS)
        if self._seeds_sampler and not saving.is_by_place(self._saved):
            # Such a run's sampler had the low bits alone.
            os.environ[_GLOBAL_SEED] = str(self._seed % 2**32)
        if not isinstance(self._saved, str) and self._saved["place"]:
            loop.rewrite(checkpoint, self._saved["place"], own_loaders=self._saved["own_loaders"])

    def _begin(self) -> None:
        trainer = self._trainer
        # The tuner trains for a while without the callbacks.
        if not any(isinstance(callback, Hooks) for callback in trainer.callbacks):
            return
        folder = self._run_dir or os.path.join(trainer.log_dir or trainer.default_root_dir, "samebits")
        run.begin(folder, self._tracing, self._resumed_at)
        if isinstance(self._saved, str):
            saving.warn_inexact(self._saved)
        elif self._saved is not None:
            self._resume(self._saved)

    def _resume(self, saved: saving.State) -> None:
        place = self.place = saved["place"] or None
        saving.check(saved, self._setup())
        saving.warn_if_epoch_was_frozen(saved, self._feeds)
        saving.warn_inexact(*loop.untested(self._trainer))
        if place is not None:
            if len(saved["keys"]) == len(self._feeds):
                self._keys = saved["keys"]
                self._set_epoch(place["epoch"])
                if not loop.is_over(place) and saved["own_loaders"]:
                    loop.reopen(self._trainer, saved["loaders"])
                    if saved["drawn"] != [feed.drawn() for feed in self._feeds]:
                        saving.warn_inexact(_REDRAWN)
            loop.settle(self._trainer, place)
            self.between_steps = True
            self._expected = (place["epoch"] + 1, 0) if loop.is_over(place) else (place["epoch"], place["batches"])
        try:
            set_rng_state(saved["rng"])
        except FormatError as error:
            # Moving a run to other hardware is no mistake.
            saving.warn_inexact(str(error))

    def begin_epoch(self) -> None:
        self.between_steps = False
        # The first epoch's loaders are open already.
        if self._trainer.current_epoch:
            self._set_epoch(self._trainer.current_epoch)

    def begin_batch(self, number: int) -> None:
        run.begin_step()
        expected, self._expected, self.between_steps = self._expected, None, False
        if expected not in (None, found := (self._trainer.current_epoch, number)):
            saving.warn_inexact(f"Lightning went on at (epoch, batch) = {found}, and not at {expected}.")

    def reach(self, point: str) -> None:
        if self.place is not None:
            self.place, self.between_steps = self.place | {"after": point}, True

    def _setup(self) -> dict[str, Any]:
        trainer = self._trainer
        setup = saving.describe(trainer.lightning_module) | {
            "the seed": self._seed,
            "the number of batches in an epoch": trainer.num_training_batches,
            "the batch size of each loader": [getattr(feed.loader, "batch_size", None) for feed in self._feeds],
            saving.BY_PLACE: saving.is_by_place(self._saved),
            "the precision": str(trainer.precision),
        }
        # A callback may set it as each epoch starts.
        if self.place is not None and not loop.is_over(self.place):
            setup["accumulate_grad_batches"] = trainer.accumulate_grad_batches
        return setup

    def snapshot(self) -> saving.State:
        if self._final is not None:
            return self._final
        trainer, place = self._trainer, self.place
        assert place is not None
        obstacles = [reason for feed in self._feeds for reason in feed.obstacles()]
        obstacles += saving.obstacles(trainer.lightning_module)
        settled = self.between_steps and loop.stands_at(trainer, place)
        if settled:
            obstacles += loop.obstacles(trainer, place)
        else:
            obstacles.append(
                "The checkpoint was saved in the middle of a step, a validation or an epoch's start, as one on an "
                "exception may be. Resume from one of ModelCheckpoint's."
            )
        stateful = [is_among(feed.loader, ("StatefulDataLoader",)) for feed in self._feeds]
        within = settled and not loop.is_over(place)
        if within and not all(stateful):
            obstacles.append(
                "The checkpoint is from within an epoch, and the loader starts over. Use torchdata's "
                "StatefulDataLoader, or resume from the end of an epoch."
            )
        # Lightning restores any other kind of loader, and a stream that goes on into the next epoch.
        own = all(stateful) if within else all(feed.is_seeded for feed in self._feeds)
        with unwatched():
            return {
                "rng": rng_state(),
                "keys": self._keys,
                "drawn": [feed.drawn() for feed in self._feeds],
                "own_loaders": own,
                "loaders": loop.loader_states(trainer) if within and own else [],
                "place": place if settled else {},
                "setup": self._setup(),
                "obstacles": obstacles,
            }

    def keep(self) -> None:
        """For `save_checkpoint` after `fit`, or on an exception, when the loaders are no longer ours."""
        if self.place is not None and self._final is None:
            self._final = self.snapshot()

    def close(self, failed: bool) -> None:
        try:
            # After an error on a GPU its generator can't be read, and that must not hide the error.
            with suppress(RuntimeError):
                self.keep()
        finally:
            self._undo.close()
            run.end(failed)
