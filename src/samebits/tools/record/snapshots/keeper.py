"""Keeps what enters each step, and decides whether to save it once the loss and the gradients are known.

By then no optimizer has changed anything, so the weights and the optimizer's state need no copy.
"""

import itertools
import math
import sys
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer

from samebits.formats import snapshot as stored
from samebits.formats.snapshot import Ending, Reason, Snapshot
from samebits.mode.settings import current_rank
from samebits.runtime import graphs, snapshots
from samebits.tools._text import listed
from samebits.tools.record import places
from samebits.tools.record.places import Place
from samebits.tools.record.session import Session
from samebits.tools.record.snapshots import boundary, models, randomness, tape, trees
from samebits.tools.record.snapshots.boundary import Arguments, Observer
from samebits.tools.record.snapshots.models import Habits, Held
from samebits.tools.record.snapshots.tape import Batch, Call, Tape
from samebits.tools.record.snapshots.trees import Keeping, Table
from samebits.tools.record.snapshots.triggers import Budget, Losses

# An evaluation that leaves gradients on would otherwise fill the memory.
_MOST_CALLS, _MOST_BYTES = 10_000, 4 * 2**30
_FIRST_BATCHES, _BATCHES_AHEAD = 16, 2
_SAMPLE_EVERY = 64
# A spike takes some steps to pass.
_QUIET_STEPS = 10
_STEPS_UNSEEN = 2
_recordings = itertools.count()


def _say(text: str) -> None:
    with suppress(OSError):
        print(f"samebits: {text}", file=sys.stderr)


class Keeper(Observer):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session, self._number = session, next(_recordings)
        self._budget = Budget(session.plan.snapshots, session.plan.most_snapshots)
        self._habits: dict[int, tuple[weakref.ref[nn.Module], Habits]] = {}
        self._generators: dict[str, Any] = {}
        self._losses: dict[Place | None, Losses] = {}
        self._norms: dict[int, float] = {}
        self._loaded: dict[str, deque[Batch]] = {}
        self._most_batches = _FIRST_BATCHES
        # Steps that had a forward pass, and how many optimizers followed the last one's with none of their own.
        self._steps = self._followers = self._quiet_until = 0
        self._was_finite, self._copy_all, self._needs_early = True, False, False
        self._saved: set[int] = set()
        self._unscaled: Tensor | None = None
        self._paths: dict[int, tuple[Held, str]] = {}
        self._pending: tuple[Snapshot, Table] | None = None
        self._tape = Tape(session.events, None, False)
        self._usual_loss: float | None = None

    def on_failure(self, error: Exception) -> None:
        self.leave()
        _say(f"no more snapshots are taken, and the run goes on: {type(error).__name__}: {error}")

    def _wanted(self) -> set[int]:
        step = self._session.step
        return self._budget.steps.intersection(range(step, step + 1 + self._followers))

    def _add(self, name: str, model: int | None, arguments: Arguments, generators: bool) -> None:
        step = self._tape
        if step.losses and not self.after_module:
            step.keeping.leave_device()
        states = randomness.take(self._generators) if generators else None
        step.calls.append(Call(name, boundary.site(), model, step.keeping.tree(arguments), states))

    def _has_room(self) -> bool:
        step = self._tape
        if len(step.calls) >= _MOST_CALLS or step.keeping.bytes > _MOST_BYTES:
            if step.losses:
                step.overflowed = True
            else:
                # No backward pass has followed these calls, so they are most likely an evaluation's.
                self._tape, self._paths = Tape(self._session.events, None, self._copy_all), {}
        return not self._tape.overflowed

    def on_module(self, module: nn.Module, arguments: Arguments) -> None:
        if not self._has_room():
            return
        root, step = snapshots.uncompiled_module(module), self._tape
        if id(root) not in step.models:
            known = self._habits.get(id(root))
            if known is None or known[0]() is not root:
                known = self._habits[id(root)] = weakref.ref(root), Habits()
            held = step.models[id(root)] = Held(root, known[1], bool(self._wanted()))
            if self.follows_inner or not held.habits.steps:
                self._generators |= randomness.among(f"model{len(step.models) - 1}", held.modules)
            if self.follows_inner:
                self._paths |= {id(inner): (held, path) for path, inner in held.modules}
        step.keeping.saw_graph = False
        self._add(type(root).__name__, list(step.models).index(id(root)), arguments, True)
        self._needs_early |= step.keeping.saw_graph and not self.after_module

    def on_output(self, output: object) -> None:
        step = self._tape
        if step.calls and not step.overflowed and (sample := models.sample_of(output)) is not None:
            step.outputs[len(step.calls) - 1] = sample

    def on_leave(self, module: nn.Module, output: object) -> None:
        held, path = self._paths.get(id(module), (None, ""))
        if held is not None and len(held.sizes) < _MOST_CALLS and (tensor := models.first_output(output)) is not None:
            with graphs.unobserved():
                held.sizes.append((path, models.size_of(tensor)))

    def on_result(self, name: str, arguments: Arguments, result: Tensor | None) -> None:
        if result is not None and self._has_room():
            self._add(name, None, tape.operands(name, arguments), not self._tape.calls)

    def on_batch(self, loader: str, batch: Any) -> None:
        last = self._loaded.setdefault(loader, deque())
        last.append(Batch(Keeping().tree(batch, strings=True), randomness.take(self._generators), self._steps))
        while len(last) > max(self._most_batches, len(self._tape.losses) + 1 + _BATCHES_AHEAD):
            last.popleft()

    def on_scale(self, scaler: Any, loss: object) -> None:
        self._tape.scaler = scaler
        self._unscaled = loss.detach() if isinstance(loss, Tensor) else None

    def on_backward(self, losses: list[Tensor]) -> None:
        step, unscaled, self._unscaled = self._tape, self._unscaled, None
        self._needs_early |= not step.models
        if len(step.losses) >= _MOST_CALLS:
            step.overflowed = True
            return
        if not step.losses:
            step.loss_place = places.here()
            weights = (weight for held in step.models.values() for weight in held.weights.values())
            step.cleared = [weight for weight in weights if weight.is_leaf and weight.grad is None]
        self._add_losses(losses, unscaled)
        if self._budget.kinds and tape.world_size() > 1:
            # The other ranks learn of it before their gradients can be complete, so no collective is needed.
            loss, history = sum(trees.numbers_of(step.unscaled)), self._losses.setdefault(step.loss_place, Losses())
            may_judge = len(step.losses) >= history.passes or (history.usual() or 0) > 0
            if not math.isfinite(loss):
                snapshots.default_store().set(self._key("nonfinite"), "")
            elif may_judge and history.is_spike(loss):
                snapshots.default_store().set(self._key("spike"), "")

    def _add_losses(self, losses: list[Tensor], unscaled: Tensor | None) -> None:
        for loss in losses:
            if (plain := trees.dense(loss)) is not None:
                self._tape.losses.append(plain := plain.detach().clone())
                value = unscaled if len(losses) == 1 and trees.dense(unscaled) is unscaled is not None else plain
                self._tape.unscaled.append(value.real.sum() if value.dim() else value.real)

    def _key(self, kind: str) -> str:
        return f"samebits/snapshots/{self._number}/{self.decisions}/{kind}"

    def on_gradients(self, ending: Ending, optimizer: Optimizer | None) -> None:
        step = self._tape
        if not step.losses and self.last is not None:
            self._add_losses([self.last], None)
        if not step.losses:
            if ending == "optimizer" and not self._steps and self.decisions == _STEPS_UNSEEN:
                _say("no snapshot can be taken, since no backward() is seen. Call it outside any compiled function.")
            self._followers += ending == "optimizer" and self._steps > 0 and not step.calls
            return
        wanted = self._wanted()
        self._followers = 0
        for held in step.models.values():
            held.settle()
        self._copy_all = self._copy_all or any(kept.is_lost and kept.weight is None for kept in step.keeping.kept)
        self._copy_all |= ending == "mark"
        reason = None
        norms: dict[int, float] = {}
        if self._budget.kinds or self.follows_inner or wanted:
            reason, norms = self._judge(ending, optimizer)
        if wanted and (ending != "skipped" or reason is not None):
            self._budget.steps -= wanted
            self._save(self._describe(min(wanted), reason or "step", ending, optimizer))
        elif reason is not None and self._budget.allows(reason) and self._session.step not in self._saved:
            self._save(self._describe(self._session.step, reason, ending, optimizer))
        elif ending == "optimizer" and optimizer is not None and self._was_finite and not optimizer.state:
            self._prepare_for_first_update(optimizer)
        if reason is None and self._was_finite:
            self._norms |= norms
            for held in step.models.values():
                held.learn_sizes()
        self._steps += 1

    def _judge(self, ending: Ending, optimizer: Optimizer | None) -> tuple[Reason | None, dict[int, float]]:
        """Why this step should be saved, if it should, and the norms of its gradients. It waits for the device."""
        step = self._tape
        pairs = ((key, trees.values_of(gradient)) for key, (_, gradient) in step.gradients(optimizer).items())
        gradients = {key: each for key, each in pairs if each is not None and each.numel()}
        # A fused optimizer undoes the scale itself.
        scale = getattr(optimizer, "grad_scale", None)
        scales = [scale.reshape(())] if isinstance(scale, Tensor) else []
        norms = snapshots.norms(list(gradients.values())) if gradients else []
        numbers = trees.numbers_of([*norms, *step.unscaled, *scales])
        factor = numbers.pop() if scales else 1.0
        found, loss = dict(zip(gradients, numbers, strict=False)), sum(numbers[len(gradients) :])
        # A norm can overflow by itself.
        overflow = any(not math.isfinite(norm) and not trees.is_finite(gradients[key]) for key, norm in found.items())
        # A scaler lowers its scale until the gradients fit. One that is down to 1 is not the cause.
        routine = overflow and step.scaler is not None and step.scaler.get_scale() > 1
        history = self._losses.setdefault(step.loss_place, Losses())
        faulty, spike = not math.isfinite(loss) or (overflow and not routine), history.is_spike(loss)
        if self._budget.kinds and tape.world_size() > 1 and ending != "exit":
            store = snapshots.default_store()
            faulty = faulty or (overflow and store.check([self._key("nonfinite")]))
            spike = "spike" in self._budget.kinds and store.check([self._key("spike")])
        self._usual_loss = history.usual()
        history.add(loss, len(step.losses))
        # What follows a fault only inherits it.
        first, self._was_finite = self._was_finite, not faulty and (self._was_finite or not overflow)
        reason: Reason | None = "nonfinite" if faulty and first else None
        if spike and not faulty and self._steps >= self._quiet_until and ending != "exit":
            reason, self._quiet_until = "spike", self._steps + _QUIET_STEPS
        return reason, {} if overflow else {key: norm / (factor or 1.0) for key, norm in found.items()}

    def _prepare_for_first_update(self, optimizer: Optimizer) -> None:
        """An optimizer that makes a NaN by itself, as with no epsilon or in float16, mostly does so at once."""
        step = self._tape
        weights = [*tape.weights_of(optimizer), *(x for held in step.models.values() for x in held.weights.values())]
        size = sum({id(each): each.numel() * each.element_size() for each in weights}.values())
        if self._steps < 2 and self._budget.allows("nonfinite") and size <= models.MOST_COPIED_BYTES:
            self._pending = self._describe(self._session.step, "nonfinite", "optimizer", optimizer)
            if self._pending is not None:
                self._pending[1].hold()

    def _describe(
        self, number: int, reason: Reason, ending: Ending, optimizer: Optimizer | None
    ) -> tuple[Snapshot, Table] | None:
        step, session = self._tape, self._session
        if step.overflowed:
            limits = f"{_MOST_CALLS:,} calls or {_MOST_BYTES // 2**30} GiB of inputs"
            _say(f"step {number} gets no snapshot, since it has more than {limits}.")
            return None
        fields, table = step.describe(optimizer, step.batches(self._loaded, self._steps))
        names = {key: table.name_of(weight) for key, (weight, _) in step.gradients(optimizer).items()}
        usual = {name: self._norms[key] for key, name in names.items() if name is not None and key in self._norms}
        place = {"step": number, "rank": current_rank(), "ranks": tape.world_size(), "started": session.started}
        fields |= {"events": (step.first_event, session.events), "reason": reason, "ending": ending}
        fields |= {"early": self.early, "usual_loss": self._usual_loss, "usual_gradients": usual}
        return Snapshot(**place, **fields, **tape.settings()), table  # type: ignore[arg-type]

    def _save(self, described: tuple[Snapshot, Table] | None) -> None:
        if described is None:
            return
        (snapshot, table), session = described, self._session
        path = stored.path_for(session.path, snapshot.step)
        # The stream must exist even if the process is killed next.
        session.begin()
        try:
            stored.write(path, snapshot, table.tensors)
        except (OSError, ValueError, MemoryError, torch.OutOfMemoryError) as error:
            why = getattr(error, "strerror", None) or str(error) or "the memory is full"
            _say(f"the snapshot of step {snapshot.step} is lost, and the run goes on: {why}.")
            return
        self._saved.add(snapshot.step)
        self._budget.spend(snapshot.reason)
        if not snapshot.rank or snapshot.ending == "exit":
            why = {"nonfinite": ", which is not finite", "spike": ", whose loss is a spike", "step": ""}
            _say(f"saved a snapshot of step {snapshot.step}{why[snapshot.reason]}, for `samebits replay`.")

    def on_stepped(self, optimizer: Optimizer | None) -> None:
        pending, self._pending = self._pending, None
        if pending is not None and not all(map(trees.is_finite, tape.weights_of(optimizer))):
            self._was_finite = False
            self._save(pending)
        if passes := len(self._tape.losses):
            self._most_batches = max(passes + _BATCHES_AHEAD, self._most_batches * (self._steps > 1))
            self._loaded = {name: last for name, last in self._loaded.items() if last[-1].loaded >= self._steps - 8}
        self._habits = {key: known for key, known in self._habits.items() if known[0]() is not None}
        self._tape, self._paths = Tape(self._session.events, randomness.take(self._generators), self._copy_all), {}
        self.early = self._needs_early
        # The sizes of the modules' outputs are taken in a few steps, to hold a spike's against.
        self.follows_inner = not self._steps & (self._steps - 1) or not self._steps % _SAMPLE_EVERY

    def on_exit(self, crashed: bool) -> None:
        """A script that checks its loss may end before the optimizer's step."""
        missed = set(self._budget.steps)
        if not crashed:
            self._budget.steps.clear()
        self.on_gradients("exit", None)
        if self._steps and (missed := missed - self._saved):
            steps = listed(map(str, sorted(missed)))
            _say(f"there is no snapshot of step {steps}: the recording had no backward pass in a step of that number.")
