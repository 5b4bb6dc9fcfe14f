"""Lightning's fit loop: where a checkpoint stands in it, and how to make a resumed run go on from just there.

Left alone, Lightning leaves out a validation that was due, and the hooks around an epoch's end if the checkpoint is
from its last batch. All use of its private names is here.
"""

import copy
import sys
import traceback
from types import FrameType
from typing import Any

Place = dict[str, Any]
# What the loop had just done.
BATCH, VALIDATION, EPOCH = "batch", "validation", "epoch"
_SAVING_HOOKS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")
_LAST_AT_EPOCH_END = ("EarlyStopping", "Checkpoint")
_TESTED = "2.6"
_OWN_PACKAGES = ("lightning", "pytorch_lightning", "samebits")
# Lightning's own callbacks that change the run as an epoch starts, and don't restore that.
_SET_UP_EACH_EPOCH = ("StochasticWeightAveraging",)


def after_batch(trainer: Any) -> Place:
    loop, fetcher = trainer.fit_loop.epoch_loop, trainer.fit_loop._data_fetcher
    accumulating = bool(loop._should_accumulate())
    return {
        "after": BATCH,
        "epoch": trainer.current_epoch,
        "batches": loop.batch_progress.current.ready,
        "total": loop.batch_progress.total.ready,
        "last": bool(loop._num_ready_batches_reached()),
        "validation_due": bool(loop._should_check_val_fx(fetcher)),
        "accumulating": accumulating,
        # The loggers' step, as it is once the loop has moved on from this batch.
        "logged": loop._batches_that_stepped + (not accumulating),
    }


def is_over(place: Place) -> bool:
    """Whether the epoch has no more batches."""
    return bool(place["last"] or place["after"] == EPOCH)


def stands_at(trainer: Any, place: Place) -> bool:
    """False if the next batch is on its way, as it may be when a signal handler saves."""
    fetcher = trainer.fit_loop._data_fetcher
    if is_over(place):
        return True
    # From a loader with no length Lightning fetches ahead, to learn which batch is the last.
    if fetcher.fetched - len(getattr(fetcher, "batches", ())) != place["batches"]:
        return False
    return not any(frame.f_globals.get("__name__") == type(fetcher).__module__ for frame in _frames())


def _frames() -> list[FrameType]:
    """Outermost first."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe())][::-1]


def loader_states(trainer: Any) -> list[Any]:
    """From the loop's own iterators: a loader knows only its latest, which may be one that a hook made."""
    return copy.deepcopy([each.state_dict() for each in trainer.fit_loop._combined_loader._iterator.iterators])


def reopen(trainer: Any, states: list[Any]) -> None:
    """Lightning opens the loaders before it sets their epoch, and with rank 0's state on every rank."""
    for loader, state in zip(trainer.fit_loop._combined_loader.flattened, states, strict=True):
        if hasattr(loader, "load_state_dict"):
            loader.load_state_dict(state)
    iter(trainer.fit_loop._data_fetcher)


def _tracker(count: int, under_way: int = 0) -> dict[str, int]:
    return {"ready": count + under_way, "started": count + under_way, "processed": count, "completed": count}


def rewrite(checkpoint: dict[str, Any], place: Place, own_loaders: bool) -> None:
    """Restate the loaded counters in the forms from which Lightning goes on with nothing left out."""
    loop = checkpoint["loops"]["fit_loop"]
    ended = place["after"] == EPOCH
    epochs = _tracker(place["epoch"] + 1) if ended else _tracker(place["epoch"], under_way=1)
    loop["epoch_progress"] = {"total": epochs, "current": dict(epochs)}
    loop["epoch_loop.batch_progress"] = {
        "total": _tracker(place["total"]),
        "current": _tracker(0 if ended else place["batches"]),
        "is_last_batch": place["last"] and not ended,
    }
    validation = loop["epoch_loop.val_loop.batch_progress"]
    due = place["after"] == BATCH and place["validation_due"]
    validation.update(total=_tracker(validation["total"]["completed"], due), current=_tracker(0), is_last_batch=False)
    if own_loaders:
        loop["state_dict"].pop("combined_loader", None)


def settle(trainer: Any, place: Place) -> None:
    """Finish what `rewrite` began, once the loop has read the counters."""
    fit, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    # Otherwise a plateau scheduler would miss its step at the end of this epoch.
    fit._restarting = False
    if place["after"] == EPOCH:
        # Have it open the loaders as the epoch starts, as an unbroken run does.
        loop.restarting = fit._resuming_from_checkpoint = False
        loop._batches_that_stepped = place["logged"]
        return
    # Where a validation is or was due, Lightning goes through the end of that batch again.
    again = loop._should_check_val_fx(fit._data_fetcher)
    loop._batches_that_stepped = place["logged"] - (again and not place["accumulating"])
    if place["last"]:
        fit._data_fetcher.done = True


def untested(trainer: Any) -> list[str]:
    package = type(trainer.fit_loop).__module__.partition(".")[0]
    version = sys.modules[package].__version__
    if version.startswith(f"{_TESTED}."):
        return []
    return [f"Resuming is tested with Lightning {_TESTED}, and this is {version}."]


def _users_hooks(owners: list[Any], hook: str) -> list[str]:
    return [
        f"{type(owner).__name__}.{hook}"
        for owner in owners
        if getattr(type(owner), hook).__module__.partition(".")[0] not in _OWN_PACKAGES
        or (hook == "on_train_epoch_start" and type(owner).__name__ in _SET_UP_EACH_EPOCH)
    ]


def _hooks_to_come(trainer: Any) -> list[str]:
    """Those that follow the callback that is saving, at the same point of the loop."""
    # Lightning doesn't say which callback it is running, but the frame that calls it holds it and the hook's name.
    for frame in _frames():
        if not str(frame.f_globals.get("__name__")).endswith(".trainer.call"):
            continue
        held = list(frame.f_locals.values())
        hook = next((value for value in held if isinstance(value, str) and value in _SAVING_HOOKS), None)
        saver = next((each for each in trainer.callbacks if any(each is value for value in held)), None)
        if hook is not None and saver is not None:
            order = [*trainer.callbacks, trainer.lightning_module]
            if hook == "on_train_epoch_end":
                order.sort(key=lambda owner: any(kind.__name__ in _LAST_AT_EPOCH_END for kind in type(owner).__mro__))
            return _users_hooks(order[order.index(saver) + 1 :], hook)
    return []


def obstacles(trainer: Any, place: Place) -> list[str]:
    """What the unbroken run does after this point, or did before it, that a resumed run won't."""
    missed = _hooks_to_come(trainer)
    if place["after"] != EPOCH:
        missed += _users_hooks([*trainer.callbacks, trainer.lightning_module], "on_train_epoch_start")
    found = [
        f"Lightning doesn't run {hook} for the point that it resumes from. That matters if it changes the model or "
        "the data, or draws random numbers."
        for hook in missed
    ]
    module = trainer.lightning_module
    if place["accumulating"]:
        found.append("Gradients were being accumulated, and are not saved. Save after an optimizer's step.")
    elif not module.automatic_optimization and any(weight.grad is not None for weight in module.parameters()):
        found.append("Gradients are not saved. If the next step doesn't need them, end each with zero_grad().")
    if not is_over(place) and len({*trainer.fit_loop._combined_loader.limits}) > 1:
        found.append("The shorter loader starts over within an epoch. Resume from the end of one.")
    if trainer.strategy.restore_checkpoint_after_setup:
        found.append(f"Resuming is not tested with {type(trainer.strategy).__name__}.")
    if any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs):
        found.append(
            "Lightning saves before it steps ReduceLROnPlateau, and doesn't save the metric that it follows. Step it "
            "yourself in on_validation_epoch_end, or use another scheduler."
        )
    if trainer.reload_dataloaders_every_n_epochs:
        found.append("With reload_dataloaders_every_n_epochs, a resumed run builds its loader at another time.")
    if getattr(trainer, "_val_check_time_interval", None) is not None:
        found.append("val_check_interval is a time, so validation falls on other steps in each run. Give a number.")
    if not hasattr(trainer.fit_loop._data_fetcher, "batches"):
        found.append("training_step takes dataloader_iter, so Lightning can't count its batches. Take a batch.")
    if place["after"] == EPOCH and not place["last"]:
        found.append(
            "The run stopped within an epoch, which Lightning then counts as ended. Resume from a checkpoint of "
            "ModelCheckpoint(every_n_train_steps=...)."
        )
    return found
