"""One call of cuDNN's deterministic attention backward, through the package `nvidia-cudnn-frontend`."""

import atexit
import functools
import gc
import importlib
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.errors import SamebitsWarning
from samebits.runtime import dispatch, generators, libraries

PACKAGE = "nvidia-cudnn-frontend"
LEAST_FRONTEND = (1, 35)
# Earlier releases are wrong for lengths that are no multiple of 128.
LEAST_CUDNN = 91501
MOST_GRAPHS = 512
# The package describes each bare address in Python at every launch. In these releases we know the way around that.
DIRECT_RELEASES = ((1, 35),)

_TYPES = {torch.float16: "HALF", torch.bfloat16: "BFLOAT16", torch.float32: "FLOAT", torch.int64: "INT64"}


class Operands(NamedTuple):
    """All are 4-D, and only their layouts count. A tensor's uid in the graph is its place here, counted from 1."""

    query: Tensor
    key: Tensor
    value: Tensor
    out: Tensor
    grad: Tensor
    logsumexp: Tensor
    grad_query: Tensor
    grad_key: Tensor
    grad_value: Tensor
    bias: Tensor | None = None
    seed: Tensor | None = None
    offset: Tensor | None = None


class Options(NamedTuple):
    scale: float
    causal: bool
    dropout: float = 0.0


class Graph:
    """A call that is ready to launch."""

    def __init__(self, built: Any, device: int) -> None:
        self.built, self.device, self.workspace_bytes = built, device, built.get_workspace_size()
        self.direct = _direct(built)
        _alive.add(self)

    def launch(self, addresses: dict[int, int], workspace: int) -> None:
        """Write the three gradients, on the current stream. Addresses go by uid."""
        stream, handle = dispatch.current_stream(self.device), _handles[self.device]
        if generators.capturing():
            _captured.add(self)
        with _lock:
            frontend().set_stream(handle, stream)
            # A new thread may have no CUDA context yet, which `execute` sees to.
            if self.direct is not None and frontend()._device.execution_context_matches(stream, self.device):
                self.direct(addresses, workspace, handle=handle.backend_handle, workspace_bytes=self.workspace_bytes)
            else:
                self.built.execute(addresses, workspace, handle=handle)


def _direct(built: Any) -> Callable[..., None] | None:
    """The C++ call in which `execute` ends."""
    if (frontend_release() or ())[:2] not in DIRECT_RELEASES or built.selected_engine is not None or not built._plans:
        return None
    index = built._materialize_backend_plan(built._plan_index).cpp_index
    if index is None:
        return functools.partial(built._lowered_graph._execute)
    return functools.partial(built._lowered_graph._execute_plan_at_index, index=index)


# A handle serves one thread at a time, and autograd has a thread for each device.
_lock = threading.Lock()
_handles: dict[int, Any] = {}
# By signature, least recently used first. None where cuDNN has no engine.
_graphs: dict[tuple[Any, ...], Graph | None] = {}
# A CUDA graph's replays run kernels that these own.
_captured: set[Graph] = set()
_alive: weakref.WeakSet[Graph] = weakref.WeakSet()


@functools.cache
def generation(device: torch.device) -> int | None:
    """9 for Hopper and 10 for Blackwell, where cuDNN's attention beats PyTorch's own. None for other devices."""
    if device.type != "cuda" or torch.version.cuda is None or (libraries.cudnn_version() or 0) < LEAST_CUDNN:
        return None
    capability = torch.cuda.get_device_capability(device)
    return capability[0] if capability in ((9, 0), (10, 0), (10, 3)) else None


@functools.cache
def frontend_release() -> tuple[int, ...] | None:
    return libraries.release(PACKAGE)


@functools.cache
def frontend() -> Any:
    """The package's module, or None."""
    release = frontend_release()
    if release is None:
        return None
    try:
        if release < LEAST_FRONTEND:
            raise ImportError(f"it is older than {'.'.join(map(str, LEAST_FRONTEND))}")
        module = importlib.import_module("cudnn")
    except (ImportError, OSError) as error:
        message = f"Attention takes a slower path, since {PACKAGE} can't be used: {error}. Upgrade it."
        warnings.warn(message, SamebitsWarning, stacklevel=1)
        return None
    atexit.register(_drop_graphs)
    return module


def _drop_graphs() -> None:
    """The package's bindings report every object that outlives the interpreter as a leak, and graphs hold cycles."""
    for graph in _alive:
        graph.built = graph.direct = None
    gc.collect()


def graph_for(operands: Operands, options: Options, device: int) -> Graph | None:
    """None if cuDNN has no engine for the call."""
    signature = (device, options, *(x if x is None else (x.shape, x.stride(), x.dtype) for x in operands))
    with _lock, torch.cuda.device(device):
        if signature in _graphs:
            graph = _graphs.pop(signature)
        else:
            if device not in _handles:
                _handles[device] = frontend().create_handle()
            frontend().set_stream(_handles[device], dispatch.current_stream(device))
            built = _build(operands, options, _handles[device])
            graph = None if built is None else Graph(built, device)
            # The package leaves a caught exception in a cycle, which holds every caller's frame and so its tensors.
            gc.collect(1)
        _graphs[signature] = graph
        if len(_graphs) > MOST_GRAPHS:
            del _graphs[next(iter(_graphs))]
    return graph


def _build(operands: Operands, options: Options, handle: Any) -> Any:
    """The first plan of cuDNN's heuristics. With no kernel cache, since a graph must not depend on earlier ones."""
    cudnn = frontend()
    try:
        graph = describe(operands, options, handle)
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.check_support()
        graph.build_plans()
    except cudnn.cudnnGraphNotSupportedError:
        return None
    return graph


def describe(operands: Operands, options: Options, handle: Any) -> Any:
    cudnn = frontend()
    types = {dtype: getattr(cudnn.data_type, name) for dtype, name in _TYPES.items()}
    graph = cudnn.pygraph(
        handle=handle,
        io_data_type=types[operands.query.dtype],
        intermediate_data_type=types[torch.float32],
        compute_data_type=types[torch.float32],
    )

    def declared(name: str) -> Any:
        x, uid = getattr(operands, name), Operands._fields.index(name) + 1
        return graph.tensor(name=name, dim=list(x.shape), stride=list(x.stride()), data_type=types[x.dtype], uid=uid)

    extras = {}
    if operands.bias is not None:
        extras["bias"] = declared("bias")
    if options.dropout:
        extras["dropout"] = (options.dropout, declared("seed"), declared("offset"))
    gradients = graph.sdpa_backward(
        q=declared("query"),
        k=declared("key"),
        v=declared("value"),
        o=declared("out"),
        dO=declared("grad"),
        stats=declared("logsumexp"),
        attn_scale=options.scale,
        diagonal_alignment=cudnn.diagonal_alignment.TOP_LEFT,
        diagonal_band_right_bound=0 if options.causal else None,
        use_deterministic_algorithm=True,
        **extras,
    )
    for result, name in zip(gradients, ("grad_query", "grad_key", "grad_value"), strict=True):
        x = getattr(operands, name)
        result.set_uid(Operands._fields.index(name) + 1).set_output(True).set_data_type(types[x.dtype])
        result.set_dim(list(x.shape)).set_stride(list(x.stride()))
    return graph
