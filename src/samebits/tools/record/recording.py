"""The torch side of a recording: it keeps each thread's events, and writes them out as steps end."""

import json
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from samebits.formats.trace import measures
from samebits.mode import environment, machine
from samebits.mode.rng import streams
from samebits.runtime import generators, graphs, inspection, level, tf32, watching
from samebits.runtime.flags import Flags
from samebits.tools.record import hooks, nests, places, schemas, state, times
from samebits.tools.record.capture import Capture
from samebits.tools.record.event_log import EventLog, Tallies
from samebits.tools.record.hashing import measures_of, resolved
from samebits.tools.record.memory import Reading, marked, type_of
from samebits.tools.record.places import Place
from samebits.tools.record.session import Session
from samebits.tools.record.sketching import Role
from samebits.tools.record.watch import arrays, modules, torch_draws
from samebits.version import NUMERICS_VERSION, __version__

_ROLES = {"start": Role.WEIGHT, "weights": Role.WEIGHT, "gradients": Role.GRADIENT}
# Sketches cover every element in the first steps, and in the first whose ops are recorded.
_WHOLE_STEPS = 2
# Later, at step level, the weights and gradients are sketched once in this many steps.
_SKETCHED_EVERY = 8


class Recorder:
    def __init__(
        self, session: Session, mode: watching.Watcher, stop: Callable[[], object], entered: bool = False
    ) -> None:
        """`stop` ends the script. `entered` says that this thread is in `mode` already, as after a fork."""
        self.session, self._stop = session, stop
        # Stands for the current stretch of steps whose ops are recorded.
        self.window = object()
        self.names = modules.Names()
        self.capture = None if session.plan.capture is None else Capture(session)
        self.mode, self._entered = mode, entered
        self.with_ops = False
        self.marked = False
        # A hash of the hyperparameters of this step's optimizers, from `constants.of_optimizer`.
        self.optimizers: list[int] = []
        self._owner = threading.get_ident()
        self._main = self._new_log(ordered=not session.helper)
        self._others: dict[int, EventLog] = {}
        self._tallies = Tallies()
        self._events = 0
        self._described = self._diverged = False
        against = session.plan.against
        self._against: dict[str, int] = {} if against is None else json.loads(Path(against).read_bytes())
        self._set_window()

    def _new_log(self, ordered: bool) -> EventLog:
        return EventLog(self.session, self.window, self.capture, self.flush, ordered)

    def log(self) -> EventLog:
        """The calling thread's. Autograd's threads share the main one's."""
        thread = threading.get_ident()
        log = self._others.get(thread)
        if log is not None:
            return log
        if thread == self._owner or (self.session.backward_place is not None and graphs.in_backward()):
            return self._main
        return self._others.setdefault(thread, self._new_log(ordered=False))

    def in_main_thread(self) -> bool:
        return threading.get_ident() == self._owner

    def become_rank(self) -> None:
        """A process that `multiprocessing` started has joined a process group."""
        if self.session.helper:
            self.flush(self._main)
            self.session.helper, self._main.ordered = False, True

    def pass_on(self, schema: schemas.Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run an op that is left out of the trace, and keep what is known of its tensors up to date."""
        generator = torch_draws.generator_of(schema, args, kwargs) if schema.random and not state.thread.muted else None
        if generator is not None and not generators.capturing():
            return torch_draws.torch_draw(generator, places.here(), lambda: schema.op(*args, **kwargs))
        result = schema.op(*args, **kwargs)
        if schema.role == schemas.ALLOCATES and not schema.written and arrays.left_empty(hooks.users_line(), "torch"):
            result.untyped_storage().fill_(0)
        if schema.results is not None:
            self.log().discard(schema, result)
        for at in schema.written:
            target = args[at] if at < len(args) else None
            if isinstance(target, Tensor) and (block := self._main.memory.block(target)) is not None:
                block.digests = {}
        return result

    def run_thread(self, run: Callable[[], Any]) -> Any:
        log = self._others[threading.get_ident()] = self._new_log(ordered=False)
        try:
            return self.mode.call_under(run)
        finally:
            del self._others[threading.get_ident()]
            self.flush(log)

    def run_task(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A pool's thread may be older than the recording."""
        if self.with_ops and not self.mode.watching():
            return self.run_thread(lambda: self.run_task(function, *args, **kwargs))
        self.log().in_task = True
        return function(*args, **kwargs)

    def hand_over(self) -> None:
        """Write the tallies so far of a worker, whose process may be killed once it has sent its result."""
        log = self._main if self.in_main_thread() else self._others.get(threading.get_ident())
        if log is not None and not log.ordered:
            self.flush(log)
            with self.session.lock:
                if rows := self._tallies.take():
                    self.session.write({"tallies": rows, "busy": False})

    def batch(self, value: object) -> None:
        if generators.capturing():
            return
        log = self.log()
        with state.unwatched():
            tensors, opaque = log.memory.arrays_in(value)
            outputs = log.memory.read_contents({}, opaque)
            for path, tensor in tensors.items():
                # A worker may have stamped it.
                stamped = tensor.element_size() == 8 and tensor.is_cpu
                rest = times.others_in_tensor(self.session, tensor) if stamped else None
                outputs += marked(log.memory.read_contents({path: tensor}, {})[0], rest)
            largest = max(tensors.values(), key=Tensor.numel, default=None)
            inputs = log.memory.rows(largest) if largest is not None and self.with_ops else []
        if outputs:
            log.emit("batch", "DataLoader", (places.here(), "", "step"), inputs, outputs)

    def given(self, name: str, value: object) -> None:
        """Record what the script asks to have compared."""
        if not generators.capturing():
            memory = self.log().memory
            with state.unwatched():
                readings = nests.read_given(memory, memory.contents(value))
            self.result(name, readings)

    def result(self, name: str, readings: list[Reading]) -> None:
        if readings and not generators.capturing():
            self.log().emit("result", name, (places.here(), "", "step"), [], readings)

    def tensors(self, kind: str, name: str, named: Iterable[tuple[str, Tensor]], place: Place | None) -> None:
        """Record weights or gradients."""
        if generators.capturing():
            return
        log = self.log()
        outputs: list[Reading] = []
        due = self.with_ops or self.session.step < _WHOLE_STEPS or self.session.step % _SKETCHED_EVERY == 0
        # What `autograd.grad` returns may be as much like a batch as any op's result.
        role = (Role.RESULT if name == "autograd.grad" else _ROLES.get(kind, Role.RESULT)) if due else None
        with state.unwatched(), torch.no_grad():
            for label, tensor in named:
                if watching.is_transformed(tensor) or nn.parameter.is_lazy(tensor):
                    continue
                plain = tensor.layout is torch.strided and not inspection.is_wrapper(tensor) and not tensor.is_nested
                if not plain or tensor.is_meta:
                    outputs += log.memory.read_nest(tensor.detach(), trusted=label)
                elif tensor.untyped_storage().nbytes():
                    row = type_of(tensor.dtype, tensor.shape), "", "op", None, label
                    own = Role.LOSS if kind == "loss" and tensor.numel() == 1 else role
                    outputs.append((row, log.memory.read_values(tensor, self.with_ops, own if log.ordered else None)))
        if outputs:
            log.emit(kind, name, (place, "", "step"), [], outputs)

    def collective(self, name: str, way: tuple[str, int], tensor: Tensor, written: list[Tensor]) -> None:
        """Record a reduction of samebits' own, before it starts, as one event. Its inner ops depend on timing."""
        if not (self.with_ops and self.mode.watching()) or state.thread.muted or generators.capturing():
            return
        log = self.log()
        context = log.context()
        inputs: list[Reading] = []
        with state.unwatched():
            log.read(tensor, inputs)
            log.collective(name, way, context, inputs, written)

    def end_step(self) -> None:
        session, log = self.session, self._main
        if not (self.in_main_thread() and log.ordered) or generators.capturing():
            return
        self.flush(log, ends_step=True)
        log.nodes, log.old_nodes = {}, log.nodes
        if self._diverged or (session.plan.stop_after is not None and session.step >= session.plan.stop_after):
            self._stop()
        self._set_window()
        if self.with_ops:
            session.noted.clear()

    def _set_window(self) -> None:
        plan, step = self.session.plan, self.session.step
        wanted = plan.first <= step and (plan.last is None or step < plan.last)
        wanted = wanted and (plan.most_ops is None or self._events < plan.most_ops)
        if wanted and not self.with_ops:
            self.window = self._main.memory.window = object()
        self._main.memory.sketcher.whole = step < _WHOLE_STEPS or 0 <= step - plan.first < _WHOLE_STEPS
        self._watch_ops(wanted)

    def _watch_ops(self, on: bool) -> None:
        self.with_ops = on
        modules.follow(self.names if on else None)
        if on and not self._entered:
            self.mode.__enter__()
            self._entered = True
        # Under a mode of the user's, ours stays where it is and passes ops on.
        elif not on and self._entered and self.mode.on_top() and not graphs.in_backward():
            self.mode.__exit__(None, None, None)
            self._entered = False

    def after_fork(self, session: Session) -> "Recorder":
        """The recorder of a forked child."""
        entered = self._entered and self.mode.watching()
        return Recorder(session, self.mode if entered else type(self.mode)(), self._stop, entered)

    def flush(self, log: EventLog, ends_step: bool = False) -> None:
        forms, digests, log.forms, log.digests = log.forms, log.digests, [], []
        if not (forms or ends_step):
            return
        with state.unwatched():
            waits = log.memory.hasher.send() + log.memory.sketcher.send()
            ends_in_weights = ends_step and forms and self.session.forms[forms[-1]][0] == "weights"
            expected = self._against.get(str(self.session.step)) if ends_in_weights else None

            def numbers() -> tuple[list[int], bytes]:
                for wait in waits:
                    wait()
                found = resolved(digests)
                if expected is not None and found and found[-1] != expected:
                    self._diverged = True
                return found, measures.encode(measures_of(digests)) if log.ordered else b""

            if not log.ordered:
                self._tallies.add(self.session, forms, numbers()[0], log.in_task)
                return
            self._events += len(forms)
            facts = {"with_ops": self.with_ops, "settings": _settings()}
            if log.collectives:
                facts["collectives"] = log.collectives
            if ends_step:
                optimizers, self.optimizers, log.collectives = self.optimizers, [], 0
                if optimizers and all(optimizers):
                    facts["optimizer"] = hash(tuple(optimizers)) & 0xFFFFFFFF
            if not self._described:
                facts["environment"], self._described = _environment(self.session.plan.hide_hash_seed), True
            with self.session.lock:
                self.session.write(facts | {"ends_step": True} if ends_step else facts, forms, numbers, bool(waits))
                self.session.step += ends_step

    def close(self, end: str) -> tuple[str, dict[str, Any]]:
        """How the stream ends, and the facts for its last frame."""
        try:
            for log in (self._main, *self._others.values()):
                self.flush(log)
        except RuntimeError as error:
            # After an error on a GPU, its digests can't be read.
            print(f"samebits: the last step is missing from the trace: {error}", file=sys.stderr)
            end = "crashed"
        self._watch_ops(False)
        rows = self._tallies.take()
        return end, {"tallies": rows, "busy": False} if rows else {}


def _settings() -> dict[str, Any]:
    flags = Flags.current()._asdict()
    del flags["inductor_deterministic"], flags["warn_only"], flags["gemm_tuning"]
    switches = {f"tf32 {name}": value for name, value in tf32.settings().items()}
    flags["mkldnn"] = torch.backends.mkldnn.enabled
    flags["across"] = level.across()
    return {"threads": torch.get_num_threads(), "default_dtype": str(torch.get_default_dtype()), **flags, **switches}


def _environment(hide_hash_seed: bool) -> dict[str, Any]:
    return {
        "samebits_version": __version__,
        "numerics_version": NUMERICS_VERSION,
        "launcher": streams.process is not None,
        "hash_seed": None if hide_hash_seed else environment.hash_seed(),
        **machine.software(),
        **machine.gpus(),
        **machine.commit(),
        "environment": environment.recorded(),
        "packages": machine.packages()["packages"],
    }
