"""The torch side of a recording: the dispatch mode, the steps, and the way from events to the stream."""

import json
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from samebits.mode import environment, machine
from samebits.mode.rng import streams
from samebits.runtime import generators, graphs, inspection, tf32, watching
from samebits.runtime.dispatch import untraced
from samebits.runtime.flags import Flags
from samebits.tools.record import nests, places, schemas, state, times
from samebits.tools.record.capture import Capture
from samebits.tools.record.hashing import resolved
from samebits.tools.record.lanes import Lane
from samebits.tools.record.memory import Reading, marked, type_of
from samebits.tools.record.places import Place
from samebits.tools.record.schemas import schema_of
from samebits.tools.record.session import Session
from samebits.tools.record.tallies import Tallies
from samebits.tools.record.watch import arrays, modules, torch_draws
from samebits.version import NUMERICS_VERSION, __version__


class Mode(watching.Watcher):
    """Autograd hands the mode of the thread that calls `backward` on to its own threads."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs = state.recorder, kwargs or {}
        for kind in types:
            # Let a DTensor or the like turn this into ops on plain tensors, which come back here.
            if hasattr(kind, "__tensor_flatten__") and watching.is_plain_op(op):
                return NotImplemented
        schema = schema_of(op)
        if recorder is None or not recorder.with_ops or schema.role == schemas.IGNORED:
            return op(*args, **kwargs)
        if state.thread.muted or state.thread.loading or generators.capturing():
            return recorder.pass_on(schema, args, kwargs)
        return recorder.lane().run(schema, args, kwargs)


untraced(Mode.__torch_dispatch__)


class Recorder:
    def __init__(self, session: Session, mode: Mode | None = None) -> None:
        """`mode` is one that this thread is already in, as after a fork."""
        self.session, self.window = session, object()
        self.phase = "forward"
        # Set while the main thread is in `backward`.
        self.backward_place: Place | None = None
        self.names: dict[int, tuple[weakref.ref[nn.Module], str]] = {}
        self.weight_names: dict[int, str] = {}
        self.capture = None if session.plan.capture is None else Capture(session)
        self.mode, self._entered = mode or Mode(), mode is not None
        self.with_ops = False
        self.marked = False
        self._owner = threading.get_ident()
        self._main = Lane(self, ordered=not session.helper)
        self._others: dict[int, Lane] = {}
        self._tallies = Tallies()
        self._events = 0
        self._described = self._parted = False
        against = session.plan.against
        self._against: dict[str, int] = {} if against is None else json.loads(Path(against).read_bytes())
        self._set_window()

    def lane(self) -> Lane:
        thread = threading.get_ident()
        lane = self._others.get(thread)
        if lane is not None:
            return lane
        if thread == self._owner or (self.backward_place is not None and graphs.in_backward()):
            return self._main
        return self._others.setdefault(thread, Lane(self, ordered=False))

    def name(self, root: nn.Module, prefix: str) -> None:
        """Give paths to a module and to all that it holds."""
        for path, module in root.named_modules(prefix=prefix):
            self.names[id(module)] = weakref.ref(module), path
        self.weight_names.update((id(weight), path) for path, weight in root.named_parameters(prefix))

    def in_main_thread(self) -> bool:
        return threading.get_ident() == self._owner

    def become_rank(self) -> None:
        """A process that `multiprocessing` started has joined a process group."""
        if self.session.helper:
            self.flush(self._main)
            self.session.helper, self._main.ordered = False, True

    def pass_on(self, schema: schemas.Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run an op that is no event."""
        generator = torch_draws.generator_of(schema, args, kwargs) if schema.random and not state.thread.muted else None
        if generator is not None and not generators.capturing():
            return torch_draws.torch_draw(generator, places.here(), lambda: schema.op(*args, **kwargs))
        result = schema.op(*args, **kwargs)
        if schema.role == schemas.ALLOCATES and not schema.written and arrays.left_empty(state.asker(), "torch"):
            result.untyped_storage().fill_(0)
        if schema.results is not None:
            self.lane().discard(schema, result)
        for at in schema.written:
            target = args[at] if at < len(args) else None
            if isinstance(target, Tensor) and (block := self._main.memory.block(target)) is not None:
                block.digests = {}
        return result

    def run_thread(self, run: Callable[[], Any]) -> Any:
        lane = self._others[threading.get_ident()] = Lane(self, ordered=False)
        try:
            return self.mode.call_under(run)
        finally:
            del self._others[threading.get_ident()]
            self.flush(lane)

    def run_task(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A pool's thread may be older than the recording."""
        if self.with_ops and not self.mode.watching():
            return self.run_thread(lambda: self.run_task(function, *args, **kwargs))
        self.lane().in_task = True
        return function(*args, **kwargs)

    def hand_over(self) -> None:
        """Write a helper's tallies so far."""
        lane = self._main if self.in_main_thread() else self._others.get(threading.get_ident())
        if lane is not None and not lane.ordered:
            self.flush(lane)
            with self.session.lock:
                if rows := self._tallies.take():
                    self.session.write({"tallies": rows, "busy": False})

    def batch(self, value: object) -> None:
        if generators.capturing():
            return
        lane = self.lane()
        with state.unwatched():
            tensors, opaque = lane.memory.arrays_in(value)
            outputs = lane.memory.read_contents({}, opaque)
            for path, tensor in tensors.items():
                # A worker may have stamped it.
                stamped = tensor.element_size() == 8 and tensor.is_cpu
                rest = times.others_in_tensor(self.session, tensor) if stamped else None
                outputs += marked(lane.memory.read_contents({path: tensor}, {})[0], rest)
            largest = max(tensors.values(), key=Tensor.numel, default=None)
            inputs = lane.memory.rows(largest) if largest is not None and self.with_ops else []
        if outputs:
            lane.emit("batch", "DataLoader", (places.here(), "", "step"), inputs, outputs)

    def given(self, name: str, value: object) -> None:
        """Record what the script asks to have compared."""
        if not generators.capturing():
            memory = self.lane().memory
            with state.unwatched():
                readings = nests.read_given(memory, memory.contents(value))
            self.result(name, readings)

    def result(self, name: str, readings: list[Reading]) -> None:
        if readings and not generators.capturing():
            self.lane().emit("result", name, (places.here(), "", "step"), [], readings)

    def tensors(self, kind: str, name: str, named: Iterable[tuple[str, Tensor]], place: Place | None) -> None:
        """Record weights or gradients."""
        if generators.capturing():
            return
        lane = self.lane()
        outputs: list[Reading] = []
        with state.unwatched(), torch.no_grad():
            for label, tensor in named:
                if watching.is_transformed(tensor):
                    continue
                plain = tensor.layout is torch.strided and not inspection.is_wrapper(tensor) and not tensor.is_nested
                if plain and not nn.parameter.is_lazy(tensor) and not tensor.is_meta:
                    if tensor.untyped_storage().nbytes():
                        row = type_of(tensor.dtype, tensor.shape), "", "op", None, label
                        outputs.append((row, lane.memory.hasher.values(tensor)))
                elif not nn.parameter.is_lazy(tensor):
                    outputs += lane.memory.read_nest(tensor.detach(), trusted=label)
        if outputs:
            lane.emit(kind, name, (place, "", "step"), [], outputs)

    def collective(self, name: str, tensor: Tensor, written: list[Tensor]) -> None:
        """Record a reduction of samebits' own, before it starts, as one event. Its inner ops depend on timing."""
        if not (self.with_ops and self.mode.watching()) or state.thread.muted or generators.capturing():
            return
        lane = self.lane()
        context = lane.context()
        inputs: list[Reading] = []
        with state.unwatched():
            lane.read(tensor, inputs)
            lane.collective(name, context, inputs, written)

    def end_step(self) -> None:
        session, lane = self.session, self._main
        if not (self.in_main_thread() and lane.ordered) or generators.capturing():
            return
        self.flush(lane, ends_step=True)
        lane.nodes, lane.old_nodes = {}, lane.nodes
        if self._parted or (session.plan.stop_after is not None and session.step >= session.plan.stop_after):
            self.stop()
        self._set_window()
        if self.with_ops:
            session.noted.clear()

    def stop(self) -> None:
        state.finish("stopped")
        state.stopped = True
        raise SystemExit(0)

    def _set_window(self) -> None:
        plan, step = self.session.plan, self.session.step
        wanted = plan.first <= step and (plan.last is None or step < plan.last)
        wanted = wanted and (plan.most_ops is None or self._events < plan.most_ops)
        if wanted and not self.with_ops:
            self.window = self._main.memory.window = object()
        self._watch_ops(wanted)

    def _watch_ops(self, on: bool) -> None:
        self.with_ops = on
        modules.follow(on)
        if on and not self._entered:
            self.mode.__enter__()
            self._entered = True
        # Under a mode of the user's, ours stays where it is and passes ops on.
        elif not on and self._entered and self.mode.on_top() and not graphs.in_backward():
            self.mode.__exit__(None, None, None)
            self._entered = False

    def entered_mode(self) -> Mode | None:
        return self.mode if self._entered and self.mode.watching() else None

    def flush(self, lane: Lane, ends_step: bool = False) -> None:
        forms, digests, lane.forms, lane.digests = lane.forms, lane.digests, [], []
        if not (forms or ends_step):
            return
        with state.unwatched():
            waits = lane.memory.hasher.send()
            ends_in_weights = ends_step and forms and self.session.forms[forms[-1]][0] == "weights"
            expected = self._against.get(str(self.session.step)) if ends_in_weights else None

            def numbers() -> list[int]:
                for wait in waits:
                    wait()
                found = resolved(digests)
                if expected is not None and found and found[-1] != expected:
                    self._parted = True
                return found

            if not lane.ordered:
                self._tallies.add(self.session, forms, numbers(), lane.in_task)
                return
            self._events += len(forms)
            facts = {"with_ops": self.with_ops, "settings": _settings(), **self._description()}
            with self.session.lock:
                self.session.write(facts | {"ends_step": True} if ends_step else facts, forms, numbers, bool(waits))
                self.session.step += ends_step

    def _description(self) -> dict[str, Any]:
        if self._described:
            return {}
        self._described = True
        return {"environment": _environment(self.session.plan.hide_hash_seed)}

    def close(self, end: str) -> tuple[str, dict[str, Any]]:
        """How the stream ends, and the facts for its last frame."""
        try:
            for lane in (self._main, *self._others.values()):
                self.flush(lane)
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
