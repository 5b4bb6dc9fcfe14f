"""Turns one run's events into a graph of values, a step at a time."""

import math
import zlib
from functools import lru_cache
from typing import Any, NamedTuple

from samebits.formats.trace.measures import PART, Measure, Sketch
from samebits.formats.trace.model import CLOCK, COMPILED, COPIES, ENTRY, LOOSE, REST, ROWS, UNCOMPARED, Value
from samebits.formats.trace.reading import Measured
from samebits.tools.diff.size.graph import (
    BFLOAT16,
    MERGE,
    PRODUCTS,
    RECEIVED,
    SINGLE,
    SOURCE,
    TF32,
    Kind,
    Node,
    Op,
    Result,
    Use,
    kind_of,
    through,
)

# Storages that are remembered, at the least. An older one's value counts as from outside.
_REMEMBERED = 30_000
_MASKING = frozenset(("add", "masked_fill", "where"))
Entry = tuple[Value, bytes, Measure]


@lru_cache(maxsize=4096)
def _short(name: str) -> str:
    """One name for all of an ATen op's forms: in place or not, for a number or a tensor, for one tensor or a list."""
    return name.split(".")[1].removeprefix("_foreach_").rstrip("_") if name.startswith("aten.") else name


class _Held(NamedTuple):
    """What a storage holds: the last write, how that lay in it, and the whole of it if that is known."""

    use: Use
    layout: tuple[Any, ...]
    whole: "tuple[Use, tuple[Any, ...]] | None"


class Graph:
    def __init__(self) -> None:
        self._held: dict[int, _Held] = {}
        self._older: dict[int, _Held] = {}
        self._seen: dict[tuple[Any, ...], Op] = {}
        self.items: list[Op | Result] = []
        self._products: tuple[float, float] = 0.0, 0.0

    def build(self, events: list[Measured], settings: dict[str, Any]) -> list[Op | Result]:
        """One step's ops and results, in their order."""
        if len(self._held) > _REMEMBERED:
            self._held, self._older = {}, self._held
        self.items, self._seen = [], {}
        matmul = {"highest": 0.0, "medium": BFLOAT16}.get(str(settings.get("tf32 float32_matmul_precision")), TF32)
        self._products = matmul, 0.0 if settings.get("tf32 cudnn_allow_tf32") is False else TF32
        updates = {each.event.form.site for each in events if each.event.form.kind == "weights"}
        for event, measures, *_ in events:
            form = event.form
            digests = [event.digests[at : at + 8] for at in range(0, len(event.digests), 8)]
            entries = list(zip(form.inputs + form.outputs, digests, measures, strict=True))
            inputs, outputs = entries[: len(form.inputs)], entries[len(form.inputs) :]
            op = Op(_short(form.name), form, event.step, event.number, [])
            if form.kind == "op":
                op.updating = form.phase == "optimizer" and not form.module and form.site in updates
                self._take_op(op, inputs, outputs)
            elif form.name != "Tensor.item":
                self._take_result(op, inputs if form.kind == "collective" else outputs)
        return self.items

    def _take_result(self, op: Op, entries: list[Entry]) -> None:
        values: list[tuple[Value, bytes, Use | None, Sketch | None]] = []
        for value, digest, measure in entries:
            if value.origin in (*UNCOMPARED, CLOCK) or value.type == ROWS:
                continue
            use = None
            if measure.storage:
                take = {"batch": self._source, "received": self._receive}.get(op.form.kind, self._read)
                use = take(op, value, digest, measure)
                use.node.readers.append(op)
                if not (use.view or use.cast or use.node.sketch):
                    use.node.sketch = measure.sketch
            values.append((value, digest, use, measure.sketch))
        self.items.append(Result(op.form, op.step, op.number, values))

    def _take_op(self, op: Op, inputs: list[Entry], outputs: list[Entry]) -> None:
        if op.form.name == ENTRY:
            for value, digest, measure in outputs[:1]:
                self._source(op, value, digest, measure)
            return
        tensors = []
        for entry in inputs:
            value, digest, measure = entry
            if value.type == "scalars":
                op.constants, op.guard = measure.storage, measure.view * (op.form.phase != "backward")
            elif value.type == "generator":
                op.generator = digest
            elif value.type != REST:
                tensors.append(entry)
                if value.label.startswith("code "):
                    op.constants = zlib.crc32(value.label.encode(errors="replace"))
        if all(value.origin == CLOCK for value, _, _ in outputs):
            return
        # An op on lists does the same to each tensor, and its error for one says nothing of another.
        count = len(outputs) if "._foreach_" in op.form.name else 1
        if op.name.startswith(("_fused_ada", "_fused_sgd")) and len(tensors) > len(outputs):
            count = len(tensors) - len(outputs) if len(outputs) % (len(tensors) - len(outputs)) == 0 else 1
        listed = len(tensors) // count * count
        for at in range(count):
            part = Op(op.name, op.form, op.step, op.number, [], [], op.constants, op.guard, op.generator)
            part.updating = op.updating
            self._add(part, tensors[at:listed:count] + tensors[listed:], outputs[at::count])

    def _add(self, op: Op, inputs: list[Entry], outputs: list[Entry]) -> None:
        for value, digest, measure in inputs:
            unwritten = value.origin in LOOSE and self._find(measure.storage) is None
            if measure.storage and not unwritten:
                op.inputs.append(self._read(op, value, digest, measure))
        outputs = [entry for entry in outputs if entry[0].origin not in UNCOMPARED]
        if op.name == COMPILED:
            # It returns views of its inputs, which it saves for the backward pass.
            given = {(measure.storage, digest) for _, digest, measure in inputs}
            outputs = [entry for entry in outputs if (entry[2].storage, entry[1]) not in given]
        if op.name in COPIES and len(op.inputs) == len(outputs) == 1:
            use, (value, digest, measure) = op.inputs[0], outputs[0]
            old, new = kind_of(use.value.type), kind_of(value.type)
            if old.elements == new.elements and (use.value.type == value.type or (old.precision and new.precision)):
                cast = max(use.cast, new.precision * (new.precision > old.precision))
                self._write(op, Use(use.node, use.view, value, digest, cast), measure)
                return
        # What is computed again, as under activation checkpointing, is the same value.
        first = op
        if any(measure.sketch for _, _, measure in outputs):
            key = op.name, *(use.digest for use in op.inputs), *((each[0][:2], each[1]) for each in outputs)
            first = self._seen.setdefault(key, op)
        if first is op:
            op.outputs = [self._node(op, at, *entry) for at, entry in enumerate(outputs)]
            op.precision = self._precision(op)
            self._enter(op)
        for node, (_, _, measure) in zip(first.outputs, outputs, strict=True):
            if measure.storage:
                self._write(op, node.use(), measure)

    def _enter(self, op: Op) -> None:
        for use in op.inputs:
            node: Node | None = use.node
            while node is not None:
                node.readers.append(op)
                node = node.same.node if node.same and node.match is None else None
        self.items.append(op)

    def _precision(self, op: Op) -> float:
        found = max((node.kind.precision for node in op.outputs), default=0.0)
        on_gpu = any(node.value.label == "gpu" for node in op.outputs)
        if found == SINGLE and (
            op.name in PRODUCTS or op.name == COMPILED or "attention" in op.name or "rnn" in op.name
        ):
            matmul, convolution = self._products
            by_cudnn = op.name == COMPILED or "convolution" in op.name or "rnn" in op.name
            return max(found, matmul * (on_gpu or matmul == BFLOAT16), convolution * (on_gpu and by_cudnn))
        return found

    def _node(self, op: Op, index: int, value: Value, digest: bytes, measure: Measure) -> Node:
        node = Node(op, index, value, digest, kind_of(value.type), measure.sketch)
        node.same = next((use for use in op.inputs if use.digest == digest and use.value[:2] == value[:2]), None)
        if (sketch := node.sketch) is not None and sketch.norm > 1e3 * math.sqrt(node.kind.elements):
            # A mask's large numbers would hide any difference in the rest.
            norms = [use.node.sketch.norm for use in op.inputs if use.node.sketch]
            swamps = op.name in _MASKING and 100 * min(norms, default=math.inf) < sketch.norm < math.inf
            if swamps or any(use.node.masked for use in op.inputs):
                node.sketch, node.masked = None, True
        return node

    def _find(self, storage: int) -> _Held | None:
        held = self._held.get(storage)
        if held is None and (held := self._older.pop(storage, None)) is not None:
            self._held[storage] = held
        return held

    def _read(self, op: Op, value: Value, digest: bytes, measure: Measure) -> Use:
        held, layout = self._find(measure.storage), _layout(value, measure)
        if held is not None and held.layout == layout:
            use = held.use
            # Else something wrote to it out of the recorder's sight.
            if use.digest == digest or use.value.order != value.order or value.origin in LOOSE:
                return Use(use.node, use.view, value, digest, use.cast)
        elif held is not None and held.whole is not None:
            use, outer = held.whole
            view = 0 if outer == layout else hash((outer, layout))
            return Use(use.node, through(use.view, view), value, digest, use.cast)
        return self._source(op, value, digest, measure)

    def _source(self, reader: Op, value: Value, digest: bytes, measure: Measure) -> Use:
        op = Op(SOURCE, reader.form, reader.step, reader.number, [])
        node, layout = Node(op, 0, value, digest, kind_of(value.type)), _layout(value, measure)
        op.outputs.append(node)
        self.items.append(op)
        # The node is the storage, as its digest is: one run may first see a weight transposed, and the other not.
        whole = None if measure.view & PART else (node.use(), (node.kind.elements,))
        use = node.use()._replace(view=hash((whole[1], layout)) if whole and measure.view else 0)
        self._held[measure.storage] = _Held(use, layout, whole)
        return use

    def _receive(self, reader: Op, value: Value, digest: bytes, measure: Measure) -> Use:
        """A collective's event holds the first view that is read, as of a DDP bucket, and stands for all of it."""
        if not measure.view & PART:
            return self._source(reader, value, digest, measure)
        op, layout = Op(RECEIVED, reader.form, reader.step, reader.number, []), _layout(value, measure)
        op.outputs.append(Node(op, 0, value._replace(type="storage"), b"", Kind((), 0, kind_of(value.type).precision)))
        whole = op.outputs[0].use()
        use = Use(whole.node, hash(((), layout)), value, digest, 0.0)
        self._held[measure.storage] = _Held(use, layout, (whole, ()))
        return use

    def _write(self, op: Op, use: Use, measure: Measure) -> None:
        held, layout = self._find(measure.storage), _layout(use.value, measure)
        whole = use, layout
        if held is not None and use.node.op is op:
            old = held.use.node
            use.node.updates = old.updates or old.op.name == SOURCE or old.op.step < op.step
        if measure.view & PART:
            before = held and held.whole
            merge = Op(MERGE, op.form, op.step, op.number, [use, before[0]] if before else [use])
            merge.constants, merge.updating = hash(layout), op.updating
            value, digest = use.value._replace(type="storage"), hash(tuple(x.digest for x in merge.inputs))
            merge.outputs.append(Node(merge, 0, value, digest.to_bytes(8, signed=True), Kind((), 0, use.node.kind[2])))
            self._enter(merge)
            whole = merge.outputs[0].use(), before[1] if before else ()
        elif held is not None and held.use.node is not use.node:
            held.use.node.overwritten = True
        self._held[measure.storage] = _Held(use, layout, whole)


def _layout(value: Value, measure: Measure) -> tuple[Any, ...]:
    kind = kind_of(value.type)
    return (kind.shape, measure.view) if measure.view else (kind.elements,)
