"""Counts a program's products by line, module and shape, and measures a sample of them."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samebits.runtime import graphs, inspection, tf32
from samebits.runtime.watching import running_node_number
from samebits.tools.precision import measuring, origins
from samebits.tools.precision.advice import SWITCH
from samebits.tools.precision.calls import Call, Op
from samebits.tools.precision.measurements import Row
from samebits.tools.precision.measuring import Sample, thread
from samebits.tools.precision.origins import Origin
from samebits.tools.record import source
from samebits.tools.record.watch.modules import Names

# Calls 1, 8, 64 and so on are sampled: the cost stays bounded, and late iterations of a solver are seen too.
_GROWTH = 8
_MOST_SHAPES = 16
_MOST_NODES = 100_000
_FEW_TERMS = 8


class _Site(NamedTuple):
    origin: Origin
    kind: str
    role: str
    phase: str
    allowed_by: str | None
    emulated: bool


@dataclass
class _Tally:
    """The calls of one site with one set of shapes."""

    calls: int = 0
    samples: int = 0
    worst: Sample = Sample(0.0, 0.0, False)  # noqa: RUF009


class Auditor:
    def __init__(self, every: int | None) -> None:
        self.every = every
        self.device: str | None = None
        self.half_calls = 0
        # Why calls went unmeasured.
        self.skipped: Counter[str] = Counter()
        # The switches belong to the process, so no other product may start during a measurement.
        self.lock = threading.RLock()
        self._names = Names()
        self._tallies: dict[_Site, dict[object, _Tally]] = {}
        self._capable: dict[object, bool] = {}
        self._seconds: dict[object, tuple[float, float]] = {}
        # The forward origin and role of autograd nodes, by number. None inside a composite, which is measured whole.
        self._nodes: dict[int, tuple[Origin, str] | None] = {}

    def watch(self, op: Op, run: Callable[[], Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        node = running_node_number()
        known = self._nodes.get(node, ()) if node is not None and op.factors else ()
        if known is None:
            return run()
        origin = origins.origin(self._names)
        # Checkpointing runs forward passes again inside a backward pass.
        backward = node is not None and bool(op.factors) and not origin.module
        # The factors of a gradient don't show what the product is for.
        origin, role = (known or (origin, "layer")) if backward else (origin, _role(op, args, origin))
        call = Call.of(op, args, options)
        if measure := self._count(call, origin, role, "backward" if backward else "forward"):
            measure(call)
        first = graphs.next_node_number()
        result = run()
        if len(self._nodes) > _MOST_NODES:
            self._nodes = dict(list(self._nodes.items())[_MOST_NODES // 2 :])
        if op.factors is None:
            self._nodes.update(dict.fromkeys(range(first, graphs.next_node_number())))
            outputs = [x for x in inspection.tensors_among(result) if x.requires_grad]
            # No backward pass runs through what a checkpoint computes again only for its saved tensors.
            again = node is not None and graphs.saving_is_hooked()
            if outputs and not again and (measure := self._count(call, origin, role, "backward")):
                _await_gradients(outputs, call, measure)
        elif node is None:
            # An op's node is made before the op gets here.
            self._nodes.setdefault(first - 1, (origin, role))
        return result

    def _count(self, call: Call, origin: Origin, role: str, phase: str) -> Callable[[Call], None] | None:
        """If this call is to be measured, the function that does it."""
        device, switch = call.args[0].device, SWITCH[call.op.kind]
        real = measuring.has_tf32(device)
        if real and self.device is None:
            self.device = torch.cuda.get_device_name(device)
        if not real and self.device is not None:
            return None
        shapes = call.op.compute, phase, _described(call.args)
        with self.lock:
            allowed_by = origins.allowed_by(switch) if tf32.allowed(switch) else None
            site = _Site(origin, call.op.kind, role, phase, allowed_by, not real)
            tallies = self._tallies.setdefault(site, {})
            # Shapes that change every step share one tally.
            key = shapes if shapes in tallies or len(tallies) < _MOST_SHAPES else None
            tally = tallies.setdefault(key, _Tally())
            tally.calls += 1
            # A first state of zeros, or an identity, shows no error.
            blank = self.every is None and tally.samples and not tally.worst.error_tf32 and tally.calls < _GROWTH
            due = blank or self._due(tally.calls)
            return partial(self._measure, tally, shapes, key or site, real) if due else None

    def _due(self, number: int) -> bool:
        if self.every is not None:
            return (number - 1) % self.every == 0
        while number % _GROWTH == 0:
            number //= _GROWTH
        return number == 1

    def _measure(self, tally: _Tally, shapes: object, timed_as: object, real: bool, call: Call) -> None:
        device = call.args[0].device
        try:
            with self.lock, measuring.aside(device):
                sample = measuring.measured(call, self._capable.get(shapes)) if real else measuring.emulated(call)
                self._capable[shapes] = sample.capable
                if real and timed_as not in self._seconds:
                    self._seconds[timed_as] = measuring.seconds(call, device)
        except torch.OutOfMemoryError:
            self.skipped["there was no memory for float64"] += 1
        except Exception as error:
            # If the arguments are at fault, the program's own call raises next.
            self.skipped[f"they raised {str(error).partition(chr(10))[0][:120]!r}"] += 1
        else:
            tally.samples += 1
            tally.worst = Sample(*map(max, tally.worst, sample))  # type: ignore[arg-type]

    def rows(self) -> list[Row]:
        with self.lock:
            sites = [site for site in self._tallies if site.emulated == (self.device is None)]
            return [row for site in sites for capable in (True, False) if (row := self._row(site, capable))]

    def _row(self, site: _Site, capable: bool) -> Row | None:
        tallies = {key: t for key, t in self._tallies[site].items() if t.samples and t.worst.capable == capable}
        if not tallies:
            return None
        place, allowed = site.origin.place, site.allowed_by is not None
        tf32_error, ieee_error = (max(tally.worst[at] for tally in tallies.values()) for at in (0, 1))
        tf32_seconds, ieee_seconds = (
            None if site.emulated else sum(t.calls * self._seconds[key or site][at] for key, t in tallies.items())
            for at in (0, 1)
        )
        return Row(
            file=place.file if place else None,
            line=place.line if place else None,
            text=source.text(place.file, place.line).strip() if place else "",
            module=site.origin.module,
            kind=site.kind,
            phase=site.phase,
            calls=sum(tally.calls for tally in tallies.values()),
            samples=sum(tally.samples for tally in tallies.values()),
            emulated=site.emulated,
            allowed=allowed,
            capable=capable,
            used=allowed and capable,
            allowed_by=site.allowed_by,
            error=tf32_error if allowed else ieee_error,
            error_tf32=tf32_error,
            error_ieee=ieee_error,
            seconds_tf32=tf32_seconds,
            seconds_ieee=ieee_seconds,
            role=site.role,
        )


def _described(value: Any) -> object:
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return (value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else value


def _await_gradients(outputs: list[Tensor], call: Call, measure: Callable[[Call], None]) -> None:
    waiting = [call]

    def arrived(upstream: Sequence[Tensor | None]) -> None:
        # Only once, so that the graph doesn't keep the arguments alive after its backward pass.
        if waiting and not thread.inside:
            thread.inside = True
            try:
                measure(replace(waiting.pop(), upstream=list(upstream)))
            finally:
                thread.inside = False

    torch.autograd.graph.register_multi_grad_hook(outputs, arrived)


def _role(op: Op, args: tuple[Any, ...], origin: Origin) -> str:
    factors: list[Tensor] = [args[at] for at in op.factors or ()]
    if not factors or any(isinstance(inspection.base_of(x), nn.Parameter) for x in factors):
        return "layer"
    if op.kind == "matmul" and factors[0].size(-1) <= _FEW_TERMS:
        return "geometry"
    return "layer" if origin.in_network or any(x.requires_grad for x in factors) else "plain"
