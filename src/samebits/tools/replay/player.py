"""Runs in each process of the replayed script: puts the snapshot in place as the step meets it, and ends the script."""

import math
import os
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer

from samebits.errors import SamebitsError
from samebits.formats import snapshot as stored
from samebits.formats.snapshot import Ending, Snapshot, Tree
from samebits.mode.settings import current_rank
from samebits.runtime import graphs, snapshots
from samebits.tools._text import counted, listed
from samebits.tools.record.session import Session
from samebits.tools.record.snapshots import boundary, models, randomness, tape, trees
from samebits.tools.record.snapshots.boundary import Arguments, Observer
from samebits.tools.replay import debugging, loading, placing
from samebits.tools.replay.loading import Putting, Tensors
from samebits.tools.replay.matching import Matching
from samebits.tools.replay.messages import Answer, Attempt, Origin, Request, Suspect
from samebits.tools.replay.nonfinite import line_of
from samebits.tools.replay.placing import Placed
from samebits.tools.replay.watch import Ops, Watch, earliest

# Other optimizers' steps may come first, as in a GAN.
_MOST_OTHER_STEPS = 12
_WAIT_SECONDS = 120


class _Step:
    """One of the script's steps, into which the snapshot is put."""

    def __init__(self, snapshot: Snapshot, tensors: Tensors, watch: Watch | None, force: bool) -> None:
        self.snapshot, self.watch, self.force = snapshot, watch, force
        self.matching, self.putting = Matching(snapshot.calls), Putting(tensors, self._seen)
        self.batches = list(snapshot.batches)
        self.models: dict[int, Placed] = {}
        self.generators = randomness.among("", ())
        self.losses: list[Tensor] = []
        self.unscaled: list[Tensor] = []
        self.outputs: dict[str, Tensor] = {}
        # The number of the recorded call that the running module stands for.
        self.running: int | None = None
        self.scaler: Any = None
        self.suspects: list[Suspect] = []
        # Each with the number of its call's node. It counts only if the loss depends on that.
        self.maybe: list[tuple[int, Suspect]] = []
        self._given_to = "", False

    def _seen(self, tensor: Tensor) -> None:
        if self.watch is not None:
            self.watch.given(tensor, *self._given_to)

    def put(self, live: Any, tree: Tree, plain: bool, name: str, to_module: bool = False) -> Any:
        self._given_to = name, to_module
        return self.putting.tree(live, tree, plain)

    def put_generators(self, tree: Tree) -> None:
        if tree is not None:
            randomness.restore(self.putting.tensors.built(tree), self.generators)


class Player(Observer):
    def __init__(self, session: Session, stop: Callable[[], object]) -> None:
        super().__init__()
        self._request, self._stop = msgspec.convert(session.plan.replay, Request, str_keys=True), stop
        self._session, self._answer = session, Answer()
        self._loaded: dict[int, tuple[Snapshot, Tensors]] = {}
        self._step: _Step | None = None
        self._concluded = self._stopped = False
        self._other_steps = 0
        self._called: dict[str, None] = {}
        self._numbers: dict[int, dict[str, Any]] = {}
        self._pending: tuple[stored.Call | None, list[tuple[object, object]]] = None, []
        self._unscaled: Tensor | None = None
        self.early, self.follows_inner = True, self._request.watch
        self._ops = Ops()
        if self._request.watch:
            self._ops.__enter__()

    def on_failure(self, error: Exception) -> NoReturn:
        ours = isinstance(error, SamebitsError)
        if not ours:
            traceback.print_exception(error)
        self._answer.error = str(error) if ours else f"The snapshot can't be put in place: {error!r:.300}"
        self._write()
        sys.stdout.flush()
        os._exit(2)

    def _write(self) -> None:
        path = self._request.answer_of(current_rank())
        path.with_suffix(".tmp").write_bytes(msgspec.json.encode(self._answer))
        path.with_suffix(".tmp").replace(path)

    def _current(self) -> _Step | None:
        """None in a rank that has no snapshot, since the run ended in another."""
        request, rank = self._request, current_rank()
        if rank not in self._loaded:
            if rank not in request.snapshots:
                return None
            path = Path(request.snapshots[rank])
            self._loaded[rank], self._step = (stored.read(path, whole=False), Tensors(path)), None
        if self._step is None:
            is_last = len(self._answer.attempts) == request.attempts - 1
            stops = request.stop is not None and request.stop[0] == rank and request.stop[1] is not None
            watch = Watch(self._at_op if stops else None) if request.watch and is_last else None
            self._step = _Step(*self._loaded[rank], watch, request.force and is_last)
        return self._step

    def _begin(self, step: _Step) -> None:
        """Something of the snapshot is about to be put in place."""
        if self._ops.watch is not step.watch or not step.matching.used:
            self._ops.watch = step.watch
            if step.snapshot.across != "hardware" and torch.get_num_threads() != step.snapshot.threads:
                torch.set_num_threads(step.snapshot.threads)
            # An earlier call in the same block may have left casts of other weights.
            torch.clear_autocast_cache()

    def on_batch(self, loader: str, batch: Any) -> tuple[Any] | None:
        step = self._current()
        saved = next((each for each in step.batches if each.loader == loader), None) if step else None
        if step is None or saved is None:
            return None
        step.batches.remove(saved)
        self._begin(step)
        step.put_generators(saved.generators)
        return (step.put(batch, saved.value, True, "the loader's batch"),)

    def on_module(self, module: nn.Module, arguments: Arguments) -> Arguments | None:
        if (step := self._current()) is None:
            return None
        root, site = snapshots.uncompiled_module(module), boundary.site()
        name = type(root).__name__
        self._called[name] = None
        if step.matching.next(name, True, site, take=False) is None:
            text = f"the replay makes a call of {name} that the recorded step didn't make"
            step.maybe.append((graphs.next_node_number(), Suspect(text, line_of(site.place))))
            return None
        self._begin(step)
        call = step.matching.next(name, True, site)
        assert call is not None and call.model is not None
        step.running = step.matching.used[-1]
        if call.model not in step.models:
            placed = step.models[call.model] = Placed(root, step.snapshot.models[call.model], step.putting)
            step.generators |= randomness.among(f"model{call.model}", placed.modules)
            if step.force:
                placed.force(self._numbers.get(call.model, {}))
            if step.watch is not None:
                step.watch.model(placed)
        step.put_generators(call.generators)
        args, kwargs = step.put(arguments, call.arguments, True, f"the input of {name}", to_module=True)
        return args, kwargs

    def on_output(self, output: object) -> None:
        if (step := self._step) is not None:
            key, step.running = str(step.running), None
            if key in step.snapshot.outputs and (sample := models.sample_of(output)) is not None:
                step.outputs[key] = sample

    def on_enter(self, module: nn.Module) -> None:
        if self._ops.watch is not None:
            self._ops.watch.enter(module)

    def on_leave(self, module: nn.Module, output: object) -> None:
        if self._ops.watch is not None:
            self._ops.watch.leave(module, output, self.after_module)

    def on_function(self, name: str, arguments: Arguments) -> Arguments | None:
        step, self._pending = self._current(), (None, [])
        if step is None or not (self.after_module or step.snapshot.early):
            return None
        if (call := step.matching.next(name, False, boundary.site(), take=False)) is None:
            return None
        self._begin(step)
        self._pending = call, list(loading.numbers_in(arguments, call.arguments))
        args, kwargs = step.put(arguments, call.arguments, step.force, f"an operand of {name}")
        return args, kwargs

    def on_result(self, name: str, arguments: Arguments, result: Tensor | None) -> None:
        step, (call, numbers) = self._current(), self._pending
        if step is None or result is None or not (self.after_module or step.snapshot.early):
            return
        site = boundary.site()
        if call is None:
            found = [Suspect(f"the replay makes a call of {name} that the recorded step didn't make")]
        else:
            step.matching.next(name, False, site)
            step.put_generators(call.generators)
            texts = (
                f"a number given to {name} was {was!r} in the recorded step and is {now!r} now" for was, now in numbers
            )
            found = [Suspect(text, forceable=True) for text in texts]
        for suspect in found:
            suspect.at = line_of(site.place)
            step.maybe.append((graphs.next_node_number() - 1, suspect))

    def on_scale(self, scaler: Any, loss: object) -> None:
        self._unscaled = loss if isinstance(loss, Tensor) else None
        if (step := self._current()) is not None and step.scaler is None:
            step.scaler = scaler
            if step.snapshot.scaler:
                scaler.load_state_dict(dict(step.snapshot.scaler))

    def on_backward(self, losses: list[Tensor]) -> None:
        unscaled, self._unscaled = self._unscaled, None
        if (step := self._current()) is None:
            return
        if step.maybe:
            behind = snapshots.node_numbers(losses)
            step.suspects += [suspect for number, suspect in step.maybe if number in behind]
            step.maybe.clear()
        plain = [each for loss in losses if (each := trees.dense(loss)) is not None]
        step.losses += [each.detach().clone() for each in plain]
        own = [unscaled] if unscaled is not None and len(plain) == 1 else plain
        step.unscaled += [each.detach().real.sum() for each in own]
        if step.watch is not None:
            self._ops.watch = step.watch
            step.watch.backward(own)

    def _is_the_step(self, step: _Step, optimizer: Optimizer | None) -> bool:
        snapshot = step.snapshot
        if not step.losses or (snapshot.calls and not step.matching.used):
            return False
        if any(model.weights for model in snapshot.models) and not any(x.weights for x in step.models.values()):
            return False
        saved = snapshot.optimizer
        return optimizer is None or saved is None or placing.is_the_optimizer(optimizer, saved, step.putting)

    def on_gradients(self, ending: Ending, optimizer: Optimizer | None) -> None:
        step = self._current()
        if step is None or self._concluded:
            return
        if not step.losses and self.last is not None:
            self.on_backward([self.last])
        snapshot = step.snapshot
        if not self._is_the_step(step, optimizer):
            self._other_steps += 1
            if self._other_steps > _MOST_OTHER_STEPS or (ending == "exit" and self._other_steps > 1):
                self._refuse(snapshot)
            return
        if tape.world_size() != snapshot.ranks:
            ranks = counted(snapshot.ranks, "rank"), tape.world_size()
            raise SamebitsError("The step was recorded on {}, and this run has {}. Start it as it was.".format(*ranks))
        if optimizer is not None and snapshot.optimizer is not None:
            placing.put_optimizer(optimizer, snapshot.optimizer, step.putting)
        self._answer.attempts.append(self._attempt(step, ending, optimizer))
        self._numbers = {at: placed.numbers_at_start() for at, placed in step.models.items()}
        self._concluded = True
        if self._request.stop == (current_rank(), None) and len(self._answer.attempts) == self._request.attempts:
            debugging.stop(self.thread, "the step's gradients are known, and no optimizer has used them.", [], [])

    def _refuse(self, snapshot: Snapshot) -> None:
        if not self._answer.attempts:
            recorded, now = (
                listed(names) or "no module" for names in ({x.name: 0 for x in snapshot.models}, self._called)
            )
            raise SamebitsError(
                f"The model or its loop has changed since the snapshot, whose step trains {recorded}. None of the "
                f"script's first steps is like it; they call {now}. {placing.REMEDY}"
            )
        self._finish()

    def _attempt(self, step: _Step, ending: Ending, optimizer: Optimizer | None) -> Attempt:
        snapshot, known = step.snapshot, step.putting.weights
        names = [*snapshot.gradients, *(x.tensor for group in getattr(snapshot.optimizer, "groups", ()) for x in group)]
        weights = {name: known[name] for name in names if name in known and known[name].is_leaf}
        gradients = {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
        attempt = Attempt(
            ending, [*map(trees.digest_of, step.losses)], events=self._session.events, suspects=step.suspects
        )
        attempt.gradients = {name: trees.digest_of(gradient) for name, gradient in gradients.items()}
        attempt.outputs = {key: trees.digest_of(sample) for key, sample in step.outputs.items()}
        loss = sum(trees.numbers_of(step.unscaled))
        attempt.loss = loss if math.isfinite(loss) else None
        values = (trees.values_of(each) for each in (*step.losses, *step.outputs.values(), *gradients.values()))
        attempt.has_numbers = any(each is not None and bool(each.isfinite().any()) for each in values)
        attempt.suspects += [suspect for placed in step.models.values() for suspect in placed.suspects()]
        attempt.suspects += step.matching.left_out()
        scale = None if step.scaler is None else step.scaler.get_scale()
        if scale is not None and scale > 1 and snapshot.reason != "nonfinite" and attempt.loss is not None:
            attempt.overflow = None if all(map(trees.is_finite, gradients.values())) else scale
        if step.watch is not None:
            still_scaled = getattr(optimizer, "grad_scale", None) is not None
            step.watch.conclude(attempt, snapshot, weights, scale if still_scaled or scale is None else 1.0)
            for weight in tape.weights_of(optimizer):
                for key, value in optimizer.state.get(weight, {}).items() if optimizer is not None else ():
                    if isinstance(value, Tensor):
                        step.watch.tracer.came_in(value, "optimizer", f"the optimizer's {key}")
        return attempt

    def on_stepped(self, optimizer: Optimizer | None) -> None:
        step, concluded = self._step, self._concluded
        self._step, self._ops.watch, self._concluded = None, None, False
        if step is not None and concluded:
            attempt, weights = self._answer.attempts[-1], tape.weights_of(optimizer)
            attempt.weights_finite = all(map(trees.is_finite, weights))
            if step.watch is not None and attempt.origin is None:
                attempt.origin = earliest([each for weight in weights for each in step.watch.tracer.origins(weight)])
                attempt.reached = None if attempt.origin is None else "weights"
            self._write()
            if len(self._answer.attempts) == self._request.attempts:
                self._finish()
        if (step := self._current()) is not None:
            # From the second step on, even what comes before the first call of a module can be put in place.
            step.put_generators(step.snapshot.generators)
            if concluded and optimizer is not None and step.snapshot.optimizer is not None:
                placing.put_weights(optimizer, step.snapshot.optimizer, step.putting)

    def _finish(self) -> None:
        """The first rank to end may take the others with it."""
        request, end = self._request, time.monotonic() + _WAIT_SECONDS
        self.leave()
        request.answer_of(current_rank()).with_suffix(".done").touch()
        flags = [request.answer_of(rank).with_suffix(".done") for rank in request.snapshots]
        while not all(map(Path.exists, flags)) and (request.stop is not None or time.monotonic() < end):
            time.sleep(0.02)
        if not self._stopped:
            self._stop()

    def on_exit(self, crashed: bool) -> None:
        self._stopped = True
        if self._step is not None:
            self.on_gradients("exit", None)
            if self._concluded:
                self.on_stepped(None)

    def _at_op(self, number: int, op: Origin, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if self._request.stop is not None and number == self._request.stop[1]:
            where = f", the backward pass of {op.at.file}:{op.at.line}" if op.phase == "backward" and op.at else ""
            message = f"stopped after {op.op}{where}. Its tensors are in op_inputs and op_outputs."
            debugging.stop(self.thread, message, inputs, outputs)
