"""Calls that PyTorch's flag sends elsewhere for GPU tensors. Fake CUDA tensors show where they go."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.nn.functional import interpolate

import samebits
from samebits.runtime.dispatch import DispatchMode
from samebits.runtime.level import Level

CALLS = {
    "upsample_bilinear2d": lambda x: interpolate(x[0], scale_factor=2, mode="bilinear"),
    "upsample_bicubic2d": lambda x: interpolate(x[0], scale_factor=2, mode="bicubic"),
    "upsample_trilinear3d": lambda x: torch.nn.Upsample((3, 4, 5), mode="trilinear", align_corners=True)(x),
    "replication_pad2d": lambda x: F.pad(x[0], (1, 2, 0, 1), "replicate"),
    "max_pool3d_with_indices": lambda x: F.max_pool3d(x, 2, return_indices=True)[0],
}


@contextmanager
def flag_alone():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


class Names(DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def ops_behind(name, context):
    class OnGpu(torch.Tensor):
        is_cuda, is_cpu = True, False
        __torch_function__ = torch._C._disabled_torch_function_impl

        def __getitem__(self, at):
            return super().__getitem__(at).as_subclass(OnGpu)

    with context, Names() as names:
        CALLS[name](torch.ones(1, 2, 4, 4, 4, device="meta").as_subclass(OnGpu))
    return names.seen


@pytest.mark.parametrize("name", CALLS)
def test_the_mode_keeps_the_native_forward(name):
    assert name in ops_behind(name, samebits.reproducible())
    # Only newer releases reroute max pooling, and the newest reroute bicubic resizing in place of bilinear.
    spared = "max_pool3d_with_indices", "upsample_bilinear2d" if torch.__version__ >= "2.16" else "upsample_bicubic2d"
    assert name not in ops_behind(name, flag_alone()) or name in spared


@pytest.mark.parametrize("name", CALLS)
def test_those_calls_still_compile_whole(name):
    if not torch.backends.cuda.is_built():
        pytest.skip("fake CUDA tensors need a CUDA build")

    with samebits.reproducible(), FakeTensorMode():
        x = torch.empty(1, 2, 4, 4, 4, device="cuda")
        graph = torch._dynamo.export(CALLS[name])(x).graph_module
    assert graph.graph.output_node().args[0][0].op == "call_function"


def lowered_scan(context, dtype=torch.float32):
    """The kinds of buffer that Inductor makes for a sum, on a device that would split it."""
    from torch._inductor import ir
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V
    from torch.fx.experimental.proxy_tensor import make_fx

    splits = mock.patch.object(ir.Reduction, "num_splits", lambda **_: (ir.ReductionHint.INNER, 8))
    with context, splits, mock.patch.object(GraphLowering, "has_feature", lambda *_: True), FakeTensorMode() as fake:
        x = torch.empty(1000, dtype=dtype)
        graph = GraphLowering(make_fx(lambda x: (x.cumsum(0),))(x), [x])
        with V.set_graph_handler(graph), V.set_fake_mode(fake):
            graph.run(x)
    return {type(getattr(buffer, "data", buffer)).__name__ for buffer in graph.buffers}


def test_the_compiler_leaves_a_long_scan_to_aten():
    assert "FallbackKernel" in (kinds := lowered_scan(samebits.reproducible())) and "SplitScan" not in kinds
    assert lowered_scan(nullcontext()) == {"SplitScan"}


def test_code_compiled_under_the_flag_alone_is_not_reused():
    from torch._inductor.codecache import compiled_fx_graph_hash

    def key(context):
        with context:
            graph = torch.fx.symbolic_trace(lambda x: x.cumsum(0))
            return compiled_fx_graph_hash(graph, [], {}, [])[0]

    with samebits.reproducible(), mock.patch("samebits.runtime.level.current", Level.OFF):
        flagged = key(nullcontext())
    assert key(samebits.reproducible()) == key(samebits.reproducible()) != flagged


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(
            lambda x: x.median(1), marks=pytest.mark.skipif(torch.__version__ >= "2.16", reason="PyTorch allows it")
        ),
        torch.histc,
        lambda x: torch.ops.aten.max_unpool2d(x, x.long(), [4, 4]),
    ],
    ids=["median", "histc", "max_unpool"],
)
def test_tracing_refuses_no_op_that_we_serve(call):
    if not torch.backends.cuda.is_built():
        pytest.skip("fake CUDA tensors need a CUDA build")

    def trace(context):
        # Fake tensors remember the calls that passed.
        FakeTensorMode.cache_clear()
        with context, FakeTensorMode():
            call(torch.empty(2, 3, 3, device="cuda"))

    trace(samebits.reproducible())
    with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
        trace(flag_alone())


def test_flex_attention_may_not_add_a_captured_gradient_with_atomics():
    from torch._inductor.kernel.flex import common

    with samebits.reproducible(), pytest.raises(RuntimeError, match="score_mod captures does not have a determ"):
        common.zeros_and_scatter_lowering([3], [], None)
    with flag_alone(), pytest.raises(AttributeError, match="get_device"):  # PyTorch's, on our None
        common.zeros_and_scatter_lowering([3], [], None)
