"""Turns the ops of one thread into events."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.formats.trace.model import CLOCK, LOOSE
from samebits.runtime.graphs import next_node_number
from samebits.runtime.watching import address_of, running_node_number
from samebits.tools.record import constants, hooks, places, schemas, state, times
from samebits.tools.record.capture import Capture
from samebits.tools.record.hashing import Digest, Placed
from samebits.tools.record.memory import Block, Memory, Reading, hash_text, marked, overwrite
from samebits.tools.record.places import Place
from samebits.tools.record.schemas import Schema
from samebits.tools.record.session import FormRow, Session, ValueRow
from samebits.tools.record.sketching import Role
from samebits.tools.record.watch import arrays, torch_draws

_EVENTS_PER_FRAME = 4096
_NUMBERS = (int, float, bool, complex)
_SCALARS: ValueRow = ("scalars", "", "op", None, "")
_GENERATOR: ValueRow = ("generator", "", "op", None, "")
# Place, module path and phase.
Context = tuple[Place | None, str, str]
Flush = Callable[["EventLog"], None]


class EventLog:
    """One thread's events since they were last written. `flush` writes them."""

    def __init__(self, session: Session, window: object, capture: Capture | None, flush: Flush, ordered: bool) -> None:
        self.session, self._capture, self._flush = session, capture, flush
        # Whether the order of this thread's events is fixed. Those of other threads are only tallied.
        self.ordered = ordered
        self.in_task = False
        # A hash of this step's reductions and roots, which their events don't hold.
        self.collectives = 0
        self.memory = Memory(window, keep=ordered and not session.plan.thorough)
        self.forms: list[int] = []
        self.digests: list[Digest | Placed] = []
        self._numbers: dict[FormRow, int] = {}
        # The forward context of each autograd node of this step and of the last.
        self.nodes: dict[int, Context] = {}
        self.old_nodes: dict[int, Context] = {}

    def context(self) -> Context:
        node = running_node_number()
        modules = state.thread.modules
        if node is not None:
            forward = self.nodes.get(node) or self.old_nodes.get(node)
            if forward is None or modules:
                return places.here() or self.session.backward_place, modules[-1] if modules else "", "backward"
            return forward[0], forward[1], "backward"
        context = places.here(), modules[-1] if modules else "", self.session.phase if self.ordered else "forward"
        # An op's node is made before the op gets here. Later ops that need no node see the same number.
        self.nodes.setdefault(next_node_number() - 1, context)
        return context

    def emit(self, kind: str, name: str, context: Context, inputs: list[Reading], outputs: list[Reading]) -> None:
        place, module, phase = context
        row = kind, name, phase, module, place, tuple([r[0] for r in inputs]), tuple([r[0] for r in outputs])
        number = self._numbers.get(row)
        if number is None:
            number = self._numbers[row] = self.session.form(row)
        if self.ordered:
            self.session.events += 1
        elif not self.forms:
            self.session.set_busy()
        self.forms.append(number)
        self.digests += [reading[1] for reading in inputs + outputs]
        if len(self.forms) >= _EVENTS_PER_FRAME:
            self._flush(self)

    def read(self, tensor: Tensor, into: list[Reading], role: Role | None = None) -> None:
        block = self.memory.block(tensor)
        if block is None:
            if tensor.is_nested or tensor.layout is not torch.strided:
                into += self.memory.read_nest(tensor.detach())
            return
        if block.sender is not None:
            self.receive(tensor, block)
        into.append(self.memory.read(tensor, block, role if self.ordered else None))

    def receive(self, tensor: Tensor, block: Block) -> None:
        """A collective may still be running when it returns, so its result is taken when it is first read."""
        name, block.sender, block.digests = block.sender or "", None, {}
        reading = self.memory.read(tensor, block, Role.UPDATE if self.ordered else None)
        self.emit("received", name, (block.place, "", "collective"), [], [reading])

    def collective(
        self, name: str, way: tuple[str, int], context: Context, inputs: list[Reading], written: list[Tensor]
    ) -> None:
        self.collectives = zlib.crc32(ascii(way).encode(), self.collectives)
        # Each rank's own share is compared on that rank.
        origin = CLOCK if inputs and all(row[2] == CLOCK for row, _ in inputs) else "op"
        for tensor in written:
            if (block := self.memory.block(tensor)) is not None:
                block.set(origin, context[0])
                block.sender = name
        self.emit("collective", name, (context[0], context[1], "collective"), inputs, [])

    def run(self, schema: Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        role, op = schema.role, schema.op
        if role == schemas.VIEW:
            if next_node_number() - 1 not in self.nodes:
                self.context()
            return op(*args, **kwargs)
        if role == schemas.ALLOCATES:
            return self._allocate(schema, args, kwargs)
        context = self.context()
        if role == schemas.ENTERS:
            return self._enter(schema, op(*args, **kwargs), context)

        inputs: list[Reading] = []
        scalars: list[Any] = []
        written: list[Tensor] = []
        named = [(schema.positions.get(name, -1), value) for name, value in kwargs.items()] if kwargs else ()
        arguments = (*enumerate(args), *named)
        for at, value in arguments:
            if type(value) in _NUMBERS:
                scalars.append(value)
            elif isinstance(value, Tensor | list | tuple):
                tensors = [value] if isinstance(value, Tensor) else flatten(value, scalars)
                if at not in schema.unread:
                    for tensor in tensors:
                        self.read(tensor, inputs)
                if at in schema.written:
                    written += tensors
            elif type(value) is str and schema.name.startswith("aten."):
                scalars.append(value)
        origins = {reading[0][2]: reading[0][3] for reading in inputs}
        rest = None
        if scalars and role != schemas.COLLECTIVE:
            rest = times.others_in(self.session, scalars) if self._may_time(context) else None
            digest = Placed(hash_text(repr(scalars)), *constants.of_op(schema, arguments))
            inputs += marked((_SCALARS, digest), rest)
        if self._capture is not None and self.ordered:
            self._capture.offer(schema.name, context[0], op, args, kwargs)
        if schema.random and (generator := torch_draws.generator_of(schema, args, kwargs)) is not None:

            def draw() -> Any:
                # An experiment may have seeded it just now.
                inputs.append((_GENERATOR, torch_draws.torch_state(generator)))
                return op(*args, **kwargs)

            result = torch_draws.torch_draw(generator, context[0], draw)
        else:
            result = op(*args, **kwargs)

        if role == schemas.COLLECTIVE:
            made = flatten([result], []) if "functional" in schema.name else []
            self.collective(schema.name, constants.of_collective(schema, arguments), context, inputs, written or made)
        else:
            timed = (CLOCK in origins or rest is not None) and self._may_time(context) and not schema.scrambles
            timed = timed and _only_for_logging(flatten(args, []), origins.keys() <= {CLOCK})
            loose = next((origins[o] or context[0] for o in LOOSE if o in origins), None) if schema.moves else None
            self.emit("op", schema.name, context, inputs, self._outputs(schema, result, written, context, timed, loose))
        return result

    def _may_time(self, context: Context) -> bool:
        """Times are set aside only outside the model, as where they are logged."""
        return self.session.reads_clock and not context[1] and context[2] == "forward"

    def _outputs(
        self, schema: Schema, result: Any, written: list[Tensor], context: Context, timed: bool, loose: Place | None
    ) -> list[Reading]:
        place, memory = context[0], self.memory
        outputs: list[Reading] = []
        numbers: list[Any] = []
        role = Role.UPDATE if context[2] == "optimizer" and not context[1] else Role.RESULT
        sketched = role if self.ordered and not (schema.copies or timed or loose) else None
        made = [result] if isinstance(result, Tensor) else flatten([result], numbers)
        if schema.results is not None:
            self.discard(schema, result)
            made = flatten(result[: schema.results], []) if isinstance(result, tuple) else made[: schema.results]
        if written:
            made = [tensor for tensor in made if not any(tensor is target for target in written)]
        for at, tensor in enumerate(made + written):
            block = memory.block(tensor)
            if block is None:
                self.read(tensor, outputs)
                continue
            if timed and times.could_hold_times(tensor):
                block.set(CLOCK, block.place if block.origin == CLOCK else place)
            elif loose is not None:
                block.set("unwritten", loose)
            elif at >= len(made) and not overwrite(tensor, block):
                # This view is a result, though other parts of its storage are still unwritten.
                row, digest = memory.read(tensor, block, sketched)
                outputs.append(((row[0], row[1], "op", place, ""), digest))
                continue
            else:
                block.set("op", place)
            block.sender = None
            outputs.append(memory.read(tensor, block, sketched))
        if numbers and not made:
            outputs.append((("number", "", CLOCK if timed else "op", place, ""), hash_text(repr(numbers))))
        return outputs

    def discard(self, schema: Schema, result: Any) -> None:
        """Mark an op's workspaces, so that they are not compared when a later op reads them."""
        spare = result[schema.results :] if isinstance(result, tuple) else [result][schema.results :]
        for tensor in flatten(spare, []):
            if (block := self.memory.block(tensor)) is not None:
                block.set("scratch", None)

    def _allocate(self, schema: Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        resized = schema.written and args[0].untyped_storage().nbytes()
        result = schema.op(*args, **kwargs)
        block = self.memory.block(result)
        if block is not None and not (resized and resized >= result.untyped_storage().nbytes()):
            place = self.context()[0]
            if hooks.intervenes("uninitialised", place):
                result.untyped_storage()[resized or 0 :].fill_(0)
                block.set("allocated", place)
            else:
                block.set("unwritten", place)
        return result

    def _enter(self, schema: Schema, tensor: Tensor, context: Context) -> Tensor:
        """A tensor made from Python's or NumPy's data."""
        block = self.memory.block(tensor)
        if block is None:
            return tensor
        allocated = arrays.allocated_at(address_of(tensor))
        with state.unwatched():
            rest = times.others_in_tensor(self.session, tensor) if self._may_time(context) else None
        if rest is not None:
            block.set(CLOCK, context[0])
        elif allocated is not None:
            block.set("unwritten", allocated)
        else:
            block.set("python", context[0])
        rows = self.memory.rows(tensor) if block.origin == "python" else []
        self.emit("op", schema.name, context, rows, marked(self.memory.read(tensor, block), rest))
        return tensor


class Tallies:
    """Sums of digests, for events whose order is left to timing."""

    def __init__(self) -> None:
        self._totals: dict[tuple[int, bool], tuple[int, int]] = {}

    def add(self, session: Session, forms: list[int], digests: list[int], in_task: bool) -> None:
        at = 0
        with session.lock:
            for form in forms:
                *_, inputs, outputs = session.forms[form]
                at += len(inputs)
                results = [digests[at + i] for i, row in enumerate(outputs) if row[2] not in (*LOOSE, CLOCK)]
                at += len(outputs)
                count, total = self._totals.get((form, in_task), (0, 0))
                self._totals[form, in_task] = count + 1, (total + hash_text(repr(results))) % 2**64

    def take(self) -> list[list[int]]:
        """The rows since the last call."""
        totals, self._totals = self._totals, {}
        return [[form, *total, in_task] for (form, in_task), total in totals.items()]


def flatten(values: Sequence[Any], scalars: list[Any]) -> list[Tensor]:
    """The tensors in nested lists. Numbers go to `scalars`. It runs for each op, where pytree is too slow."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif type(value) in _NUMBERS:
            scalars.append(value)
        elif isinstance(value, list | tuple):
            tensors += flatten(value, scalars)
    return tensors


def _only_for_logging(tensors: list[Tensor], all_times: bool) -> bool:
    """Whether an op on a time only computes another figure to log, as opposed to data or a loss."""
    return not any(x.requires_grad for x in tensors) and (all_times or all(x.numel() <= times.FEW for x in tensors))
