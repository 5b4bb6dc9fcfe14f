"""The Lightning callback's hooks. They import neither of its two packages, whose classes don't mix."""

import copy
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from torch.utils.data import IterableDataset

from samebits.integrations import lightning_loop as loop
from samebits.integrations import run
from samebits.integrations.feed import Feed, can_feed
from samebits.mode import alerts, streams
from samebits.mode.data import _given_or_current
from samebits.mode.scope import is_enabled

KEY = "samebits"
# Lightning seeds its DistributedSampler from this, and with 0 if it is unset.
_SAMPLER_SEED = "PL_GLOBAL_SEED"


class Hooks:
    def __init__(
        self, seed: int | None = None, *, run_dir: str | os.PathLike[str] | None = None, digests: bool = True
    ) -> None:
        self._run_dir, self._digests = run.check_options(run_dir, digests), digests
        self._seed = _given_or_current(seed, "ReproducibleCallback()")
        self._fit: _Fit | None = None
        self._process = os.getpid()
        run.warn_if_drawn_unseeded()
        # Now, since Lightning starts CUDA and NCCL before its first hook.
        run.enter_mode(self._seed, reseed=seed is not None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fit": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # A spawned rank is not in the mode yet, and the Trainer's arguments may have changed flags.
        run.enter_mode(self._seed, reseed=self._process != os.getpid() and not is_enabled())
        if stage == "fit":
            self._fit = _Fit(trainer, self._seed, self._run_dir, self._digests)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._fit is not None:
            self._fit.close(failed=False)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        alerts.add_remedy(exception)
        if self._fit is not None:
            self._fit.close(failed=True)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.between_steps = False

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
            checkpoint[KEY] = run.pack(self._fit.snapshot())

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # Lightning's tuner saves and loads one before any step.
        if self._fit is not None and trainer.state.fn == "fit" and (KEY in checkpoint or checkpoint["global_step"]):
            self._fit.load(checkpoint)


class _Fit:
    """One call of `fit`."""

    def __init__(self, trainer: Any, seed: int, run_dir: str | None, digests: bool) -> None:
        self._trainer, self._seed, self._run_dir, self._digests = trainer, seed, run_dir, digests
        self.place: loop.Place | None = None
        self.between_steps = False
        self._key = run.draw_key()
        self._saved: run.State | None = None
        self._resumed_at: int | None = None
        self._feeds: list[Feed] = []
        self._foreign: list[str] = []
        self._loaded_in: int | None = None
        self._began = False
        self._final: run.State | None = None
        self._undo = ExitStack()
        # No callback is shown a loader before it is opened, nor called after the module's `on_train_start`.
        self._follow("process_dataloader", self._take_loader)
        self._follow("on_train_start", lambda _: self._begin())
        if _SAMPLER_SEED not in os.environ:
            os.environ[_SAMPLER_SEED] = str(seed % 2**32)
            self._undo.callback(os.environ.pop, _SAMPLER_SEED, None)

    def _follow(self, name: str, then: Callable[[Any], Any]) -> None:
        strategy = self._trainer.strategy
        original = getattr(strategy, name)
        if name in vars(strategy):
            self._undo.callback(setattr, strategy, name, original)
        else:
            self._undo.callback(delattr, strategy, name)
        setattr(strategy, name, lambda *args: then(original(*args)))

    def _take_loader(self, loader: Any) -> Any:
        trainer = self._trainer
        if not trainer.training:
            if can_feed(loader):
                # A copy, since the training loader may serve for validation too.
                loader = copy.copy(loader)
                feed = Feed(loader, streams.derive(self._key, "validation"), lambda: loop.batches_done(trainer))
                feed.quiet, feed.sets_epoch = True, False
            return loader
        if self._loaded_in != trainer.current_epoch:
            self._release()
            self._loaded_in = trainer.current_epoch
        if not can_feed(loader):
            self._foreign.append(type(loader).__name__)
            return loader
        if any(loader is feed.loader for feed in self._feeds):
            loader = copy.copy(loader)
        number = len(self._feeds)
        self._feeds.append(Feed(loader, streams.derive(self._key, number), self._epoch))
        if self._saved is not None and self.place is not None and number < len(self._saved["positions"]):
            position = self._saved["positions"][number]
            if position is not None:
                self._feeds[-1].resume(position, self.place["last"] or self.place["after"] == loop.EPOCH)
        return loader

    def _epoch(self) -> int | None:
        # The tuner trains inside a hook, and the run may go on with its iterator.
        return None if self._began and loop.in_hook() else int(self._trainer.current_epoch)

    def load(self, checkpoint: dict[str, Any]) -> None:
        self._resumed_at = checkpoint["global_step"]
        self._saved = run.unpack(checkpoint.get(KEY))
        if self._saved is None:
            return
        self._key = self._saved["key"]
        self.place = self._saved["loop"] or None
        if self.place is not None:
            self.between_steps = True
            loop.rewrite(checkpoint, self.place, own_loaders=not self._saved["foreign"])

    def _begin(self) -> None:
        trainer, saved = self._trainer, self._saved
        # The tuner trains for a while without the callbacks.
        if not any(isinstance(callback, Hooks) for callback in trainer.callbacks):
            return
        self._began = True
        folder = self._run_dir or os.path.join(trainer.log_dir or trainer.default_root_dir, "samebits")
        run.begin(folder, self._digests, self._resumed_at)
        if saved is None:
            return
        run.check(saved, self._setup())
        if self.place is not None:
            for feed in self._feeds:
                feed.catch_up()
            loop.settle(trainer, self.place)
            weights = dict(trainer.lightning_module.named_parameters())
            for name, gradient in saved["gradients"].items():
                weights[name].grad = gradient.to(weights[name].device)
        else:
            self._saved = None
        run.restore_generators(saved)

    def begin_batch(self, number: int) -> None:
        saved, self._saved, self.between_steps = self._saved, None, False
        if saved is None or not (place := saved["loop"]):
            return
        trainer, ended = self._trainer, place["last"] or place["after"] == loop.EPOCH
        expected = (place["epoch"] + 1, 0) if ended else (place["epoch"], place["batches"])
        if (trainer.current_epoch, number) != expected:
            found = f"epoch {trainer.current_epoch}, batch {number}"
            run.warn_inexact([f"Lightning went on at {found}, and not at epoch {expected[0]}, batch {expected[1]}."])
        if not ended and saved["accumulate"] != trainer.accumulate_grad_batches:
            change = f"was {saved['accumulate']} in this epoch, and is now {trainer.accumulate_grad_batches}"
            run.warn_inexact([f"accumulate_grad_batches {change}. Resume from the end of an epoch."])

    def reach(self, point: str) -> None:
        if self.place is not None:
            self.place, self.between_steps = self.place | {"after": point}, True

    def _setup(self) -> dict[str, Any]:
        trainer = self._trainer
        streaming = [feed.loader for feed in self._feeds if isinstance(feed.loader.dataset, IterableDataset)]
        return {
            "the seed": self._seed,
            "the number of batches in an epoch": trainer.num_training_batches,
            "the batch size of each loader": [feed.loader.batch_size for feed in self._feeds],
            "the number of workers of each iterable dataset": [loader.num_workers for loader in streaming],
            "the precision": str(trainer.precision),
        }

    def snapshot(self) -> run.State:
        if self._final is not None:
            return self._final
        trainer, place, module = self._trainer, self.place, self._trainer.lightning_module
        assert place is not None
        obstacles = [reason for feed in self._feeds for reason in feed.obstacles()]
        obstacles += [f"samebits can't seed or resume a {name}. Use a DataLoader." for name in self._foreign]
        held = loop.holds_batch(trainer) and not place["last"]
        positions = [feed.position(held) for feed in self._feeds]
        # With one loader, the count shows whether a batch was fetched and never trained on.
        counts = [position["count"] for position in positions if position is not None]
        settled = self.between_steps and (len(positions) != 1 or place["last"] or counts == [place["batches"]])
        if settled or place["after"] == loop.EPOCH:
            obstacles += loop.obstacles(trainer, place)
        if not settled:
            obstacles.append(
                "The checkpoint was saved in the middle of a step, a validation or an epoch's start, as one on an "
                "exception may be. Resume from a regular one."
            )
        gradients = {}
        if settled and (place["accumulating"] or not module.automatic_optimization):
            if trainer.world_size == 1:
                gradients = {name: each.grad for name, each in module.named_parameters() if each.grad is not None}
            elif place["accumulating"]:
                obstacles.append(
                    "The checkpoint was saved while gradients were being accumulated, and with several ranks those "
                    "are not kept. Resume from one that follows an optimizer's step."
                )
        return run.snapshot(
            module,
            self._setup(),
            obstacles,
            key=self._key,
            step=trainer.global_step,
            positions=positions,
            loop=place if settled else {},
            foreign=bool(self._foreign),
            accumulate=trainer.accumulate_grad_batches,
            gradients=gradients,
        )

    def keep(self) -> None:
        """For `save_checkpoint` after `fit`, or on an exception, when the loaders are no longer ours."""
        if self.place is not None and self._final is None:
            self._final = self.snapshot()

    def _release(self) -> None:
        for feed in self._feeds:
            feed.release()
        self._feeds, self._foreign = [], []

    def close(self, failed: bool) -> None:
        try:
            # After an error on a GPU its generator can't be read, and that must not hide the error.
            with suppress(RuntimeError):
                self.keep()
        finally:
            self._release()
            self._undo.close()
            run.end(failed)
