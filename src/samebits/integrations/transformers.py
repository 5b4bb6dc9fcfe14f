"""A callback for transformers' `Trainer`."""

import math
import os
from collections.abc import Callable
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from samebits.integrations import inspection, run
from samebits.integrations.feed import Feed, can_feed
from samebits.mode import seeding
from samebits.recorder.state import unwatched
from samebits.runtime import generators

__all__ = ["ReproducibleCallback"]


class ReproducibleCallback(TrainerCallback):
    """Makes `trainer.train()` repeat bit for bit, and continue from a checkpoint as if it had never stopped.

    It turns the mode on with the Trainer's `seed`, for as long as `samebits.set_seed` would.

    Args:
        run_dir: Where the report and the step digests go. The default is `_samebits` in the Trainer's `output_dir`.
        digests: Whether to record each step's batches, losses, gradients and weights, for `samebits diff`.
    """

    def __init__(self, *, run_dir: str | os.PathLike[str] | None = None, digests: bool = True) -> None:
        self._run_dir, self._digests = run.check_options(run_dir, digests), digests
        self._training: _Training | None = None
        run.warn_if_drawn_unseeded()

    def on_init_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        run.enter_mode(args.seed, reseed=False)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        run.enter_mode(args.seed, reseed=False)
        if self._training is not None:
            self._training.release()
        # The Trainer pushes all of `output_dir` to the Hub, except for names that begin like this.
        folder = self._run_dir or os.path.join(args.output_dir or ".", "_samebits")
        run.begin(folder, self._digests, state.global_step or None)
        try:
            self._training = _Training(args, state, parts["train_dataloader"], _stored(self, state).get("state"))
        except BaseException:
            run.end(failed=True)
            raise

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._training is not None:
            self._training.begin_epoch()

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._training is not None:
            self._training.begin_step()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        self._before_saving(args, state, control, parts, epoch_ended=False)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        self._before_saving(args, state, control, parts, epoch_ended=True)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # A resumed run leaves out the evaluation at the end of its checkpoint's epoch, so none may move a generator.
        if self._training is not None:
            with unwatched():
                for undo in self._training.before_evaluation:
                    undo()

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._training is not None:
            self._training.release()
        self._training = None
        run.end()

    def _before_saving(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        parts: dict[str, Any],
        epoch_ended: bool,
    ) -> None:
        """No hook runs while a checkpoint is written, so our part goes into the state that the Trainer then saves."""
        if self._training is None:
            return
        if control.should_evaluate:
            with unwatched():
                self._training.before_evaluation = [seeding.save_cpu(), generators.save_gpu_generators()]
        if control.should_save or (control.should_evaluate and args.save_strategy == "best"):
            packed = run.pack(self._training.snapshot(args, state, parts, epoch_ended))
            # `restore_callback_states_from_checkpoint` builds the callback anew from "args".
            options = {"run_dir": self._run_dir, "digests": self._digests}
            _all_stored(state)[type(self).__name__] = {"args": options, "attributes": {}, "state": packed}


def _all_stored(state: TrainerState) -> dict[str, Any]:
    return state.stateful_callbacks  # type: ignore[return-value]


def _stored(callback: ReproducibleCallback, state: TrainerState) -> dict[str, Any]:
    stored = _all_stored(state).get(type(callback).__name__, {})
    return stored if isinstance(stored, dict) else {"state": stored}


class _Training:
    """One call of `train`. The Trainer skips to the checkpoint's batch by itself, in a copy of its loader."""

    def __init__(self, args: TrainingArguments, state: TrainerState, loader: Any, packed: object) -> None:
        self.before_evaluation: list[Callable[[], None]] = []
        try:
            batches = len(loader)
        except TypeError:
            batches = None
        self._steps_in_epoch = batches and math.ceil(batches / args.gradient_accumulation_steps)
        # Callbacks are not told the epoch, so this counts as the Trainer does.
        self._epoch = (state.global_step // self._steps_in_epoch if self._steps_in_epoch else 0) - 1
        self._setup = {
            "the number of batches in an epoch": batches,
            "the batch size": args.train_batch_size,
            "the number of steps to train": state.max_steps if args.lr_scheduler_type != "constant" else None,
            **{name: getattr(args, name) for name in ("seed", "data_seed", "gradient_accumulation_steps")},
        }
        self._saved = run.unpack(packed) if state.global_step else None
        self._key = run.draw_key() if self._saved is None else self._saved["key"]
        # accelerate's loader wraps torch's.
        self._loader = getattr(loader, "base_dataloader", loader)
        self._feed = Feed(self._loader, self._key, lambda: max(self._epoch, 0)) if can_feed(self._loader) else None
        if self._feed is not None:
            if not self._steps_in_epoch:
                self._setup["the number of workers"] = self._loader.num_workers
            # accelerate runs a batch ahead, so a resumed run's first step loads more than the unbroken run's did.
            self._feed.quiet = state.global_step > 0
        if self._saved is not None:
            self._resume(args, state, self._saved)

    def _resume(self, args: TrainingArguments, state: TrainerState, saved: run.State) -> None:
        run.check(saved, self._setup)
        epoch_done = bool(self._steps_in_epoch) and state.global_step % self._steps_in_epoch == 0
        if saved["step"] != state.global_step:
            self._saved = None
            run.warn_inexact(["Another callback asked for the checkpoint after samebits' had run. List ours last."])
        elif saved["loop"]["epoch"] != self._epoch + 1 - epoch_done:
            run.warn_inexact(
                [
                    f"The checkpoint is from epoch {saved['loop']['epoch']}, which the Trainer can't work out from "
                    "its step. Give the dataset a true length, and don't end epochs early."
                ]
            )
        if args.ignore_data_skip and not epoch_done:
            run.warn_inexact(["ignore_data_skip starts the epoch over. Leave it False."])
        if self._feed is not None:
            for position in filter(None, saved["positions"]):
                self._feed.rewind(position, epoch_done)

    def begin_epoch(self) -> None:
        self._epoch += 1
        # accelerate does this on some paths only, and a resumed epoch takes another than the unbroken one.
        dataset = getattr(self._loader, "dataset", None)
        if dataset is not None and hasattr(dataset, "set_epoch"):
            dataset.set_epoch(self._epoch)

    def begin_step(self) -> None:
        self.before_evaluation = []
        if self._feed is not None:
            self._feed.quiet = False
        if self._saved is not None:
            run.restore_generators(self._saved)
            self._saved = None

    def snapshot(
        self, args: TrainingArguments, state: TrainerState, parts: dict[str, Any], epoch_ended: bool
    ) -> run.State:
        if self._feed is None:
            obstacles = [f"samebits can't seed the batches of a {type(self._loader).__name__}. Use a DataLoader."]
            positions = []
        else:
            obstacles = self._feed.obstacles(own_state=False)
            positions = [position | {"loader": None} for position in filter(None, [self._feed.position()])]
        if args.save_only_model:
            obstacles.append("save_only_model left out the optimizer. Leave it False.")
        scheduler = getattr(parts["lr_scheduler"], "scheduler", parts["lr_scheduler"])
        by_metric = isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau) or (
            type(scheduler).__name__ == "GreedyLR" and inspection.package_of(scheduler) == "transformers"
        )
        last = bool(self._steps_in_epoch) and state.global_step % self._steps_in_epoch == 0
        if by_metric and last and not epoch_ended and args.eval_strategy == "epoch":
            obstacles.append(
                "The checkpoint precedes its epoch's evaluation, which the Trainer leaves out on resuming and the "
                'scheduler needs. Use save_strategy="epoch".'
            )
        loop = {"epoch": self._epoch}
        return run.snapshot(
            parts["model"], self._setup, obstacles, key=self._key, step=state.global_step, positions=positions, loop=loop
        )

    def release(self) -> None:
        if self._feed is not None:
            self._feed.release()
