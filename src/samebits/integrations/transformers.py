"""A callback for transformers' `Trainer`."""

import math
import os
from contextlib import ExitStack
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from samebits.integrations import run, saving
from samebits.integrations.feed import Feed
from samebits.mode import findings, stack
from samebits.mode.rng import epochs, seeding, streams
from samebits.mode.settings import checked_level
from samebits.tools.record.snapshots.triggers import Given
from samebits.tools.record.state import unwatched

__all__ = ["ReproducibleCallback"]


class ReproducibleCallback(TrainerCallback):
    """Makes `trainer.train()` repeat bit for bit, and continue from a checkpoint as if it had never stopped.

    It turns the mode on with the Trainer's `seed`, for as long as `samebits.set_seed` would.

    Args:
        across: The level, as in `samebits.set_seed`. None keeps the one in force.
        run_dir: Where the report and the step digests go. The default is `_samebits` in the Trainer's `output_dir`.
        digests: Whether to record each step's batches, losses, gradients and weights, for `samebits diff`.
        snapshot: The steps to save for `samebits replay`, as in `samebits.record`.
        max_snapshots: How many each rank may save, as in `samebits.record`.
    """

    def __init__(
        self,
        *,
        across: str | None = None,
        run_dir: str | os.PathLike[str] | None = None,
        digests: bool = True,
        snapshot: Given = None,
        max_snapshots: int | None = None,
    ) -> None:
        self._across = checked_level(across)
        self._run_dir = run.checked_folder(run_dir, digests)
        self._tracing = run.checked_tracing(digests, snapshot, max_snapshots)
        self._training: _Training | None = None
        _warn_if_drawn_unseeded()

    def on_init_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        run.enter_mode(args.seed, self._across)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        run.enter_mode(args.seed, self._across)
        self._release()
        # The Trainer pushes all of `output_dir` to the Hub, except for names that begin like this.
        folder = self._run_dir or os.path.join(args.output_dir or ".", "_samebits")
        run.begin(folder, self._tracing, state.global_step or None)
        try:
            self._training = _Training(args, state, parts["model"], parts["train_dataloader"])
            if state.global_step:
                stored = _stored(state).get(type(self).__name__)
                self._training.resume(stored.get("state") if isinstance(stored, dict) else stored)
        except BaseException:
            self._release()
            run.end(failed=True)
            raise

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._training is not None:
            self._training.begin_epoch()
            self._store(self._training, state)

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._training is not None:
            self._training.begin_step()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._training is not None:
            self._training.step.close()
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # An evaluation may lead to a checkpoint.
        if self._training is not None and (control.should_save or control.should_evaluate):
            self._store(self._training, state)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # It has moved a SeededDataset on by an epoch, and a checkpoint may follow.
        if self._training is not None and args.eval_strategy != "no":
            self._store(self._training, state)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._release()
        run.end()

    def _store(self, training: "_Training", state: TrainerState) -> None:
        """No hook runs while a checkpoint is written, so our part goes into the state that the Trainer then saves."""
        # `restore_callback_states_from_checkpoint` builds the callback anew from "args".
        options: dict[str, Any] = {"run_dir": self._run_dir, "digests": self._tracing.digests}
        options |= {} if self._across is None else {"across": self._across}
        if self._tracing.snapshots:
            options |= {"snapshot": list(self._tracing.snapshots), "max_snapshots": self._tracing.most_snapshots}
        _stored(state)[type(self).__name__] = {"args": options, "state": saving.pack(training.snapshot())}

    def _release(self) -> None:
        training, self._training = self._training, None
        if training is not None:
            training.step.close()
            training.feed.release()


def _stored(state: TrainerState) -> dict[str, Any]:
    return state.stateful_callbacks  # type: ignore[return-value]


def _warn_if_drawn_unseeded() -> None:
    """The Trainer seeds after the model is made, which is too late for a new head's first weights."""
    seed = torch.initial_seed()
    # torch starts from 64 random bits, and people choose smaller seeds.
    if stack.settings() is None and seed >= 2**32:
        fresh = torch.Generator().manual_seed(seed)
        if not torch.equal(fresh.get_state(), torch.get_rng_state()):
            findings.warn(
                "torch drew random numbers before it had a seed, so the model's first weights may differ from run to "
                "run. Call samebits.set_seed() at the top of the script."
            )


class _Training:
    """One call of `train`. The Trainer skips to the checkpoint's batch by itself, in a copy of its loader."""

    def __init__(self, args: TrainingArguments, state: TrainerState, model: Any, loader: Any) -> None:
        self._args, self._state, self._model = args, state, model
        try:
            self._batches: int | None = len(loader)
        except TypeError:
            self._batches = None
        self._steps_in_epoch = math.ceil((self._batches or state.max_steps) / args.gradient_accumulation_steps)
        # Callbacks are not told the epoch, so this counts as the Trainer does.
        self._epoch = (state.global_step // self._steps_in_epoch if self._batches else 0) - 1
        self._ended_early, self._by_place = False, True
        self._key = saving.draw_key()
        self.step = ExitStack()
        # accelerate's loader wraps torch's.
        self.feed = Feed(getattr(loader, "base_dataloader", loader))

    def _setup(self) -> dict[str, Any]:
        args = self._args
        names = ("seed", "data_seed", "gradient_accumulation_steps", "train_sampling_strategy", "fp16", "bf16")
        return saving.describe(self._model) | {
            "the number of batches in an epoch": self._batches,
            saving.BY_PLACE: self._by_place,
            "the batch size": args.train_batch_size,
            "the number of steps to train": self._state.max_steps if args.lr_scheduler_type != "constant" else None,
            **{name: getattr(args, name) for name in names},
        }

    def resume(self, packed: object) -> None:
        args, saved = self._args, saving.unpack(packed, {"key": int})
        if isinstance(saved, str):
            saving.warn_inexact(saved)
            return
        self._key, self._by_place = saved["key"], saving.is_by_place(saved)
        if not self._by_place:
            self.feed.seed_by_indices_alone()
        epochs.restore(saved.get("datasets", {}))
        saving.warn_if_epoch_was_frozen(saved, [self.feed])
        saving.check(saved, self._setup())
        epoch_done = self._state.global_step % self._steps_in_epoch == 0
        if args.ignore_data_skip and not epoch_done:
            saving.warn_inexact("ignore_data_skip starts the epoch over. Leave it False.")
        by_metric = args.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy")
        if by_metric and epoch_done and args.eval_strategy == "epoch" and args.save_strategy not in ("epoch", "best"):
            saving.warn_inexact(
                "The checkpoint precedes its epoch's evaluation, which the Trainer leaves out on resuming and the "
                'scheduler needs. Use save_strategy="epoch".'
            )

    def begin_epoch(self) -> None:
        self._epoch += 1
        self._ended_early |= bool(self._batches) and self._state.global_step // self._steps_in_epoch != self._epoch
        # Every rank takes its share of one order.
        order = self._args.seed if self._args.data_seed is None else self._args.data_seed
        self.feed.set_epoch(self._epoch, order, self._key)
        # accelerate does this on some paths only, and a resumed epoch takes another than the unbroken one.
        dataset = getattr(self.feed.loader, "dataset", None)
        if dataset is not None and hasattr(dataset, "set_epoch"):
            dataset.set_epoch(self._epoch)

    def begin_step(self) -> None:
        """A resumed run may leave out an evaluation or an epoch's hooks, so no step depends on what drew before it."""
        key = streams.derive("step", self._key, self._state.global_step)
        run.begin_step()
        self.step.close()
        self.step.enter_context(streams.using(key))
        with unwatched():
            seeding.seed_all(key % 2**63)

    def snapshot(self) -> saving.State:
        args = self._args
        obstacles = self.feed.obstacles() + saving.obstacles(self._model)
        if args.save_only_model:
            obstacles.append("save_only_model left out the optimizer. Leave it False.")
        if args.deepspeed or args.fsdp:
            obstacles.append("Resuming is not tested with DeepSpeed or FSDP.")
        if self._ended_early:
            obstacles.append("An epoch ended early, so the Trainer can't work out its place from the step.")
        datasets = {"datasets": states} if (states := epochs.states()) else {}
        return {"key": self._key, "setup": self._setup(), "obstacles": obstacles, **datasets}
