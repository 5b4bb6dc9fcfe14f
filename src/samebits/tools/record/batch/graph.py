"""The ops of one call, each with hashes of its results and the ops that its inputs came from."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from samebits.runtime import watching
from samebits.runtime.dispatch import untraced
from samebits.tools.record import places, schemas
from samebits.tools.record.batch import module_calls
from samebits.tools.record.batch.isolation import addresses, storage_of, written_by
from samebits.tools.record.batch.slices import Hashes
from samebits.tools.record.event_log import flatten
from samebits.tools.record.places import Place
from samebits.tools.record.watch.modules import Names
from samebits.tools.record.watch.torch_draws import generator_of, torch_state

# A line and a module's path. Two batches may take other ops there, and as a rule compute the same values.
Where = tuple[Place | None, str]


@dataclass(eq=False)
class Op:
    schema: schemas.Schema
    where: Where
    # Its place in the call, and among the ops of its name at its line.
    time: int
    number: int
    parents: list["Op"]
    input_shapes: list[tuple[int, ...]]
    results: list[Hashes]
    # Whether it is batch norm with the batch's own statistics. Instance norm is that too, on a batch of one.
    normalises_batch: bool
    values: list[Tensor]
    draws: bool = False

    @property
    def is_floating(self) -> bool:
        return any(each.dtype.is_floating_point for each in self.results)


class Graph(watching.Watcher):
    def __init__(self, names: Names, keep: Callable[[Where], bool] | None = None) -> None:
        """With `keep`, the results of the ops that it picks are kept, and nothing is hashed."""
        super().__init__()
        self.ops: list[Op] = []
        self.at: dict[Where, list[Op]] = defaultdict(list)
        self._names, self._keep = names, keep
        self._modules: tuple[str, ...] = ()
        self._counts: Counter[tuple[Where, str]] = Counter()
        # By address, the ops that wrote what a storage holds.
        self._writers: dict[int, list[Op]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        with module_calls.listening(self._enter_module, self._leave_module), self:
            yield

    def _enter_module(self, module: nn.Module, _: Any) -> None:
        self._modules = (*self._modules, self._names.path(module, self._modules))

    def _leave_module(self) -> None:
        self._modules = self._modules[:-1]

    def writers_of(self, tensor: Tensor) -> list[Op]:
        storage = storage_of(tensor)
        return [] if storage is None else self._writers.get(storage.data_ptr(), [])

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = schemas.schema_of(op), kwargs or {}
        generator = generator_of(schema, args, kwargs) if schema.random else None
        before = generator and torch_state(generator)
        result = op(*args, **kwargs)
        # Under inference mode `to` and `reshape` arrive whole, and may copy.
        if schema.role == schemas.IGNORED or (schema.role == schemas.VIEW and addresses([result]) <= addresses(args)):
            return result
        # Attention's other results are kept for its backward pass, in a layout that depends on the path.
        count = 1 if "attention" in schema.name else schema.results
        made = flatten(result[:count] if isinstance(result, tuple) else [result], [])
        # An optimizer's ops return nothing. Batch norm writes its running statistics, which are no row's result.
        made = made or written_by(schema, args, kwargs)
        stored = [(x, storage) for x in made if (storage := storage_of(x)) is not None and x.numel()]
        if schema.role == schemas.ALLOCATES:
            for _, storage in () if schema.written else stored:
                self._writers.pop(storage.data_ptr(), None)
            return result
        node = self._add(schema, args, kwargs, [x for x, _ in stored if not (x.is_complex() or x.is_quantized)])
        node.draws = generator is not None and torch_state(generator) != before
        for tensor, storage in stored:
            partly = schema.written and tensor.nbytes < storage.nbytes()
            self._writers[storage.data_ptr()] = [*(self.writers_of(tensor) if partly else ()), node]
        return result

    def _add(self, schema: schemas.Schema, args: Any, kwargs: dict[str, Any], results: list[Tensor]) -> Op:
        where = places.here(), self._modules[-1] if self._modules else ""
        inputs = flatten([value for at, value in enumerate(args) if at not in schema.unread], [])
        inputs += flatten([value for name, value in kwargs.items() if name != "out"], [])
        inputs = [x for x in inputs if not x.is_nested and schema.role != schemas.ENTERS]
        self._counts[where, schema.name] += 1
        node = Op(
            schema,
            where,
            time=len(self.ops),
            number=self._counts[where, schema.name],
            parents=[writer for x in inputs for writer in self.writers_of(x)],
            input_shapes=[tuple(x.shape) for x in inputs],
            results=[] if self._keep else [Hashes.of(x) for x in results],
            normalises_batch=_uses_batch_statistics(schema, args),
            values=[x.detach().clone() for x in results] if self._keep and self._keep(where) else [],
        )
        self.ops.append(node)
        self.at[where].append(node)
        return node


def _uses_batch_statistics(schema: schemas.Schema, args: Any) -> bool:
    at = schema.positions.get("training")
    in_training = "with_update" in schema.name if at is None else args[at]
    return bool("batch_norm" in schema.name and in_training and len(args[0]) > 1)


untraced(Graph.__torch_dispatch__)
