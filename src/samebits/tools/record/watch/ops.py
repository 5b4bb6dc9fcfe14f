"""The dispatch mode that hands each op to the recorder."""

from typing import Any

from samebits.runtime import generators, watching
from samebits.runtime.dispatch import untraced
from samebits.tools.record import current, schemas, state
from samebits.tools.record.schemas import schema_of


class Mode(watching.Watcher):
    """Autograd hands the mode of the thread that calls `backward` on to its own threads."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs = current.recorder, kwargs or {}
        for kind in types:
            # Let a DTensor or the like turn this into ops on plain tensors, which come back here.
            if hasattr(kind, "__tensor_flatten__") and watching.is_plain_op(op):
                return NotImplemented
        schema = schema_of(op)
        if recorder is None or not recorder.with_ops or schema.role == schemas.IGNORED:
            return op(*args, **kwargs)
        if state.thread.muted or state.thread.loading or generators.capturing():
            return recorder.pass_on(schema, args, kwargs)
        return recorder.log().run(schema, args, kwargs)


untraced(Mode.__torch_dispatch__)
