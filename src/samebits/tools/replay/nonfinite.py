"""Follows each infinity and NaN from op to op, so that one in the loss or a gradient leads back to where it began.

Each storage remembers an origin for NaN, inf and -inf. A result inherits the origins of the inputs that hold such
values, and a finite result inherits none, so a mask's -inf is forgotten at the softmax.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from samebits.runtime import graphs, inspection, snapshots, watching
from samebits.tools.record import places, schemas, source
from samebits.tools.record.event_log import flatten
from samebits.tools.record.places import Place
from samebits.tools.record.schemas import Schema
from samebits.tools.record.snapshots.trees import values_of
from samebits.tools.replay.messages import Line, Origin

_ATTRIBUTE = "_samebits_origins"
# What a result of each kind comes from, the likeliest first.
_CAUSES = {"nan": ("nan", "inf", "-inf"), "inf": ("inf", "-inf"), "-inf": ("-inf", "inf")}
# No mask is a factor of these.
_PRODUCTS = ("mm", "addmm", "bmm", "convolution", "linear")
_MOST_ROWS = 16
# Place, module and phase.
Context = tuple[Place | None, str, str]


def line_of(place: Place | None) -> Line | None:
    if place is None:
        return None
    return Line(place.file, place.line, source.text(place.file, place.line).strip(), place.via)


def _real(tensor: Tensor) -> Tensor | None:
    values = values_of(tensor)
    if values is None or not (values.is_floating_point() or values.is_complex()) or not values.numel():
        return None
    values = torch.view_as_real(values.detach().resolve_conj()) if values.is_complex() else values.detach()
    return values.float() if values.element_size() == 1 else values


def kinds_in(tensor: Tensor) -> list[Any]:
    """Which of NaN, inf and -inf it holds."""
    values = _real(tensor)
    if values is None or bool(values.isfinite().all()):
        return []
    tests = {"nan": values.isnan(), "inf": values == math.inf, "-inf": values == -math.inf}
    return [kind for kind, test in tests.items() if bool(test.any())]


def _marks(tensor: Tensor) -> dict[str, Any]:
    values = values_of(tensor)
    marks: dict[str, Any] = {} if values is None else values.untyped_storage().__dict__.setdefault(_ATTRIBUTE, {})
    return marks


class Tracer:
    """For one attempt."""

    def __init__(self, stop: Callable[[int, Origin, list[Tensor], list[Tensor]], None] | None) -> None:
        """`stop` is shown each op."""
        self._stop = stop
        self.count = 0
        self.modules: list[str] = []
        self.phase = "forward"
        self.backward_place: Place | None = None
        self._nodes: dict[int, Context] = {}

    def came_in(self, tensor: Tensor, source: str, name: str) -> None:
        """Name a tensor that the snapshot has put in place, unless an op was seen to make it."""
        if kinds_in(tensor):
            _marks(tensor).setdefault("outside", (source, name))

    def origins(self, tensor: Tensor) -> list[Origin]:
        """Of a loss, a gradient or a weight."""
        return list(self._read(tensor, "", (None, "", self.phase)).values())

    def context(self) -> Context:
        module = self.modules[-1] if self.modules else ""
        if (node := watching.running_node_number()) is not None:
            place, module, _ = self._nodes.get(node) or (places.here() or self.backward_place, module, "")
            # A checkpoint is computed again, or a Function of the user's is running its own code.
            return (places.here() if torch.is_grad_enabled() and self.modules else None) or place, module, "backward"
        context = places.here(), module, self.phase
        # An op's node is made before the op gets here.
        self._nodes.setdefault(graphs.next_node_number() - 1, context)
        return context

    def _new(self, source: Any, kind: Any, op: str, context: Context, **more: Any) -> Origin:
        place, module, phase = context
        return Origin(
            source, kind, op, module, phase, line_of(place), self.count, snapshots.running_node_name(), **more
        )

    def _read(self, tensor: Tensor, op: str, context: Context) -> dict[str, Origin]:
        kinds = kinds_in(tensor)
        marks = _marks(tensor) if kinds else {}
        for kind in kinds:
            if kind not in marks:
                source, name = marks.get("outside", ("unseen", None))
                is_mask = kinds == ["-inf"] and source in ("batch", "buffer", "unseen")
                rows = _rows_with_faults(tensor) if source == "batch" else ()
                marks[kind] = self._new(source, kind, op, context, name=name, rows=rows, is_mask=is_mask)
        return {kind: marks[kind] for kind in kinds}

    def run(self, schema: Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        context = self.context()
        if schema.role in (schemas.VIEW, schemas.ALLOCATES, schemas.COLLECTIVE):
            return schema.op(*args, **kwargs)
        self.count += 1
        scalars: list[Any] = []
        given = [*enumerate(args), *((schema.positions.get(name, -1), value) for name, value in kwargs.items())]
        inputs = flatten([value for at, value in given if at not in schema.unread], scalars)
        found = [self._read(each, schema.name, context) for each in inputs] if schema.role == schemas.PLAIN else []
        written = flatten([value for at, value in given if at in schema.written], [])
        result = schema.op(*args, **kwargs)
        outputs = [*written, *(each for each in flatten([result], []) if not any(each is x for x in written))]
        step = _Step(self, schema, args, kwargs, context, list(zip(inputs, found, strict=False)))
        step.constant = schema.role == schemas.ENTERS or any(x in (math.inf, -math.inf) for x in scalars)
        for at, output in enumerate(outputs):
            # An op on lists treats each place in them by itself.
            lists = [each for each in args if isinstance(each, list | tuple)] if "_foreach_" in schema.name else []
            others = {id(x) for each in lists for n, x in enumerate(each) if n != at % len(each)}
            others -= {id(each[at % len(each)]) for each in lists if each}
            if kinds := kinds_in(output):
                _marks(output).update({kind: step.origin(kind, at, output, others) for kind in kinds})
            elif (values := _real(output)) is not None and values.nbytes >= values.untyped_storage().nbytes():
                _marks(output).clear()
        if self._stop is not None:
            self._stop(self.count, self._new("op", "nan", schema.name, context), inputs, outputs)
        return result


class _Step:
    """One op's part in it."""

    def __init__(
        self,
        tracer: Tracer,
        schema: Schema,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        context: Context,
        inputs: list[tuple[Tensor, dict[str, Origin]]],
    ) -> None:
        self._tracer, self._schema, self._arguments, self._context = tracer, schema, (args, kwargs), context
        self._inputs = [(tensor, origins) for tensor, origins in inputs if origins]
        self.constant = False

    def _own(self, kind: str, **more: Any) -> Origin:
        return self._tracer._new("op", kind, self._schema.name, self._context, **more)

    def origin(self, kind: str, at: int, output: Tensor, unrelated: set[int]) -> Origin:
        inputs = [(tensor, origins) for tensor, origins in self._inputs if id(tensor) not in unrelated]
        is_product = self._schema.name.split(".")[1] in _PRODUCTS
        masks: list[tuple[Tensor, Origin]] = []
        for cause in _CAUSES[kind]:
            faults: list[tuple[Tensor, Origin]] = []
            for tensor, origins in inputs:
                if (each := origins.get(cause)) is not None and each.is_mask and is_product and each.source == "batch":
                    each = replace(each, is_mask=False)
                if each is not None:
                    (masks if each.is_mask else faults).append((tensor, each))
            if faults:
                faults.sort(key=lambda pair: pair[1].number)
                # An op such as `where` may drop the earliest.
                tried = faults if len({each for _, each in faults}) > 1 else []
                passed = (each for tensor, each in tried if self._faults_with(tensor, at, output) is not False)
                return next(passed, faults[0][1])
        if masks and kind == "nan":
            return self._own(kind, mask=masks[0][1].at)
        if masks and (self.constant or not self._faults_with(None, at, output)):
            return masks[0][1]
        if self._schema.role == schemas.ENTERS and kind == "nan":
            return self._tracer._new("batch", kind, self._schema.name, self._context, name="data from Python or NumPy")
        return self._own(kind, is_mask=self.constant and kind != "nan")

    def _faults_with(self, kept: Tensor | None, at: int, output: Tensor) -> bool | None:
        """Whether the result stays as faulty if all inputs but one are made finite. None if the op can't run again."""
        schema = self._schema
        if schema.written or schema.random or not schema.name.startswith("aten."):
            return None
        faulty = {id(tensor) for tensor, _ in self._inputs if tensor is not kept and tensor.layout is torch.strided}

        def cleaned(tensor: Tensor) -> Tensor:
            return torch.where(tensor.isfinite(), tensor, torch.zeros_like(tensor)) if id(tensor) in faulty else tensor

        try:
            args, kwargs = inspection.map_tensors(cleaned, self._arguments)
            again, real = _real(flatten([schema.op(*args, **kwargs)], [])[at]), _real(output)
        except RuntimeError:
            return None
        if again is None or real is None or again.shape != real.shape:
            return None
        return bool((~again.isfinite() & ~real.isfinite()).any())


def _rows_with_faults(tensor: Tensor) -> tuple[int, ...]:
    values = _real(tensor)
    if values is None or not values.dim():
        return ()
    faulty = (~values.isfinite()).reshape(len(values), -1).any(1)
    return tuple(row for row, flag in enumerate(watching.as_list(faulty)) if flag)[:_MOST_ROWS]
