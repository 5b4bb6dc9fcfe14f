"""Looks at an attempt op by op, and module by module."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from samebits.formats.snapshot import Snapshot
from samebits.runtime import graphs, watching
from samebits.runtime.dispatch import untraced
from samebits.tools.record import places, schemas, state
from samebits.tools.record.snapshots import boundary, trees
from samebits.tools.record.watch.modules import Names
from samebits.tools.replay.messages import Attempt, Origin
from samebits.tools.replay.nonfinite import Tracer
from samebits.tools.replay.outliers import Outliers
from samebits.tools.replay.placing import Placed


def earliest(origins: list[Origin]) -> Origin | None:
    return min(origins, key=lambda each: (each.source == "unseen", each.is_mask, each.number), default=None)


class Watch:
    def __init__(self, stop: Callable[[int, Origin, list[Tensor], list[Tensor]], None] | None) -> None:
        self.tracer, self.outliers = Tracer(stop), Outliers()
        self._names = Names()
        self._usual: dict[int, float] = {}
        self._labels: dict[str, str] = {}
        self._of_losses: list[Origin] = []
        # By each weight's id: those of its gradients as this rank computed them, before any sum over ranks.
        self._of_gradients: dict[int, list[Origin]] = {}

    def model(self, placed: Placed) -> None:
        saved, prefix = placed.saved, self._names.path(placed.modules[0][1], ())
        self._usual |= {id(module): saved.usual[path] for path, module in placed.modules if path in saved.usual}
        self._labels = {ref.tensor: f"{prefix}.{name}" for name, ref in saved.weights.items()} | self._labels
        for source, named in (("weight", placed.weights), ("buffer", placed.buffers)):
            for name, tensor in named.items():
                self.tracer.came_in(tensor, source, f"{prefix}.{name}")
        for weight in placed.weights.values():
            self._follow(weight)

    def _follow(self, weight: Tensor) -> None:
        def note(gradient: Tensor | None) -> None:
            with boundary.aside():
                self._of_gradients[id(weight)] += [] if gradient is None else self.tracer.origins(gradient)

        self.outliers.weight_shapes.add(tuple(weight.shape))
        if weight.requires_grad and weight.is_leaf and id(weight) not in self._of_gradients:
            self._of_gradients[id(weight)] = []
            weight.register_hook(note)

    def given(self, tensor: Tensor, name: str, to_module: bool) -> None:
        is_weight = isinstance(tensor, nn.Parameter)
        self.tracer.came_in(tensor, "weight" if is_weight else "batch", name)
        if is_weight:
            self._follow(tensor)
        elif to_module:
            self.outliers.given(tensor)

    def enter(self, module: nn.Module) -> None:
        self.tracer.modules.append(self._names.path(module, tuple(self.tracer.modules)))

    def leave(self, module: nn.Module, output: object, with_gradients: bool) -> None:
        if self.tracer.modules:
            name = self.tracer.modules.pop()
            if with_gradients:
                self.outliers.output(name, output, self._usual.get(id(module)))

    def backward(self, losses: list[Tensor]) -> None:
        self.tracer.backward_place = places.here()
        self._of_losses += [origin for loss in losses for origin in self.tracer.origins(loss)]
        self.outliers.batch += 1

    def conclude(self, attempt: Attempt, snapshot: Snapshot, weights: dict[str, Tensor], scale: float | None) -> None:
        """`scale` is the scaler's, if its gradients still carry it, and 1 if they don't."""
        of_gradients, norms = [], {}
        for name, weight in weights.items():
            if weight.grad is not None and (values := trees.values_of(weight.grad)) is not None:
                if found := self.tracer.origins(weight.grad):
                    of_gradients += found + self._of_gradients.get(id(weight), [])
                if name in snapshot.usual_gradients and values.numel():
                    norm = trees.numbers_of([values.abs().float().norm()])[0] / (scale or 1.0)
                    norms[self._labels.get(name, name)] = norm, snapshot.usual_gradients[name]
        # With a scaler, another batch's gradients may have overflowed too.
        of_losses = earliest(self._of_losses)
        counted = [] if attempt.overflow is not None or (scale is not None and of_losses) else of_gradients
        attempt.origin = earliest([*self._of_losses, *counted])
        if attempt.origin is not None:
            attempt.reached = "loss" if attempt.origin in self._of_losses else "gradient"
        attempt.rows = self.outliers.rows()
        attempt.modules = [] if attempt.origin else self.outliers.modules(norms)
        self.tracer.phase = "optimizer"


class Ops(watching.Watcher):
    """It stays on the stack from the start, so that the script's own modes may come and go above it."""

    watch: Watch | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watch, kwargs = self.watch, kwargs or {}
        if watching.is_plain_op(op) and any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented
        schema = schemas.schema_of(op)
        if watch is None or schema.role == schemas.IGNORED or state.thread.muted or state.thread.loading:
            return op(*args, **kwargs)
        with state.unwatched():
            result = watch.tracer.run(schema, args, kwargs)
            if watch.tracer.phase == "forward" and not graphs.in_backward():
                watch.outliers.op(schema, args, kwargs, result)
        return result


untraced(Ops.__torch_dispatch__)
