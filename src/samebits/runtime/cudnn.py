"""One call of cuDNN's deterministic attention backward, through the optional package `nvidia-cudnn-frontend`."""

import atexit
import functools
import gc
import importlib
import threading
import warnings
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

_TYPES = {torch.float16: "HALF", torch.bfloat16: "BFLOAT16", torch.float32: "FLOAT", torch.int64: "INT64"}


class Operands(NamedTuple):
    """All are 4-D. A tensor's uid in the graph is its place here, counted from 1."""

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


# A handle serves one thread at a time, and autograd has a thread for each device.
_lock = threading.Lock()
_handles: dict[int, Any] = {}
# By signature, least recently used first: a graph and its workspace's size, or None where cuDNN has no engine.
_graphs: dict[tuple[Any, ...], tuple[Any, int] | None] = {}
# A CUDA graph's replays run kernels that these own.
_captured: dict[tuple[Any, ...], Any] = {}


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
        message = f"Attention takes a slower path, since {PACKAGE} can't be used: {error}. Install samebits[cudnn]."
        warnings.warn(message, SamebitsWarning, stacklevel=1)
        return None
    atexit.register(_drop_graphs)
    return module


def _drop_graphs() -> None:
    """The package's bindings report every object that outlives the interpreter as a leak, and graphs hold cycles."""
    _graphs.clear()
    _captured.clear()
    gc.collect()


def backward(operands: Operands, options: Options, most_bytes: int) -> bool:
    """Write the three gradients on the current stream. False if cuDNN can't, with that much workspace."""
    device = operands.query.device
    signature = (device.index, options, *(x if x is None else (x.shape, x.stride(), x.dtype) for x in operands))
    with _lock, torch.cuda.device(device):
        if device.index not in _handles:
            _handles[device.index] = frontend().create_handle()
        handle = _handles[device.index]
        frontend().set_stream(handle, dispatch.current_stream(device.index))
        built = _graphs.pop(signature) if signature in _graphs else _build(operands, options, handle)
        _graphs[signature] = built
        if generators.capturing():
            _captured[signature] = built
        elif len(_graphs) > MOST_GRAPHS:
            del _graphs[next(iter(_graphs))]
        if built is None or built[1] > most_bytes:
            return False
        workspace = torch.empty(max(built[1], 1), dtype=torch.uint8, device=device)
        built[0].execute({uid: x for uid, x in enumerate(operands, 1) if x is not None}, workspace, handle=handle)
    return True


def _build(operands: Operands, options: Options, handle: Any) -> tuple[Any, int] | None:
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
    return graph, graph.get_workspace_size()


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
