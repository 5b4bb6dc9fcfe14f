"""Compiled, scripted and captured code at `across="batches"`: it gives eager code's bits, or is refused."""

import json
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import samebits
from samebits import SamebitsError, SamebitsWarning
from samebits.runtime import level
from samebits.runtime.level import Level
from tests.harness import DEVICES, assert_same_bits, counting

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning", "ignore:.*torch.jit.*:FutureWarning")


def batches(**options):
    return samebits.reproducible(across="batches", **options)


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch._dynamo.reset()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.into, self.out = nn.LayerNorm(96), nn.Linear(96, 3 * 96), nn.Linear(96, 33)

    def forward(self, x):
        q, k, v = self.into(self.norm(x)).unflatten(-1, (3, 2, 48)).permute(2, 0, 3, 1, 4).unbind(0)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return self.out(F.gelu(mixed).clone().addcmul_(x, x, value=0.3)).softmax(-1)


def block_and_rows(device="cpu"):
    with samebits.reproducible(deterministic=False):
        return Block().to(device).eval(), torch.randn(7, 5, 96).to(device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options", [{}, {"dynamic": True, "mode": "max-autotune-no-cudagraphs"}, {"backend": "aot_eager"}]
)
def test_a_compiled_model_gives_the_eager_bits_at_every_size(device, options):
    model, rows = block_and_rows(device)
    compiled = torch.compile(model, fullgraph=True, **options)
    with batches(), counting() as ran:
        expected = model(rows)
        assert_same_bits(compiled(rows[:1, :1]), expected[:1, :1])
        for size, gradients in ((7, True), (3, False)):
            with torch.set_grad_enabled(gradients):
                assert_same_bits(compiled(rows[:size]), expected[:size])
        ours, eagers = (
            torch.autograd.grad(each[..., 0].sum(), model.into.weight) for each in (compiled(rows), expected)
        )
        assert_same_bits(ours[0], eagers[0])
    assert ran["compiled/unfused"] >= 3 and ran["mm"]
    with samebits.reproducible():
        assert not torch.equal(model(rows[:1, :1]), model(rows)[:1, :1])


def test_each_level_has_its_own_version_and_foreign_backends_are_refused(tmp_path):
    seen = []

    def halved(graph, inputs):
        seen.append(level.current)
        return lambda *args: [each / 2 for each in graph(*args)]

    compiled, x = torch.compile(lambda x: x + 1, backend=halved), torch.ones(2)
    with samebits.reproducible():
        assert compiled(x)[0] == 1
        with batches(), pytest.raises(SamebitsError, match=r"backend halved .* default backend"):
            compiled(x)
        with batches(warn_only=True, run_dir=tmp_path), pytest.warns(SamebitsWarning, match="halved"):
            assert compiled(x)[0] == 1
        assert compiled(x)[0] == 1
    assert seen.count(Level.RUNS) == 1 and Level.BATCHES in seen
    assert "halved" in json.loads((tmp_path / "reproducibility_report.json").read_text())["nondeterministic_ops"][0]


def test_backends_that_only_pass_the_graph_on_work():
    from torch._inductor.compile_fx import compile_fx

    model, rows = block_and_rows()
    for backend in (lambda graph, inputs: graph.forward, lambda graph, inputs: compile_fx(graph, inputs)):
        with batches(), counting() as ran:
            assert_same_bits(torch.compile(model, backend=backend)(rows[:1]), model(rows)[:1])
        assert ran["compiled/unfused"] == 1


def test_a_compiled_checkpoint_recomputes_with_its_dropout_masks():
    def step(x):
        return checkpoint(lambda x: F.dropout(x, 0.5).exp().tanh(), x, use_reentrant=False)

    x, results, saved = torch.ones(64, requires_grad=True), [], []
    for function in (step, torch.compile(step, fullgraph=True)):
        with batches():
            function(x)
        with batches(), torch.autograd.graph.saved_tensors_hooks(lambda y: saved.append(y.numel()) or y, lambda y: y):
            out = function(x)
        with batches(seed=1):
            results.append(torch.cat([out, *torch.autograd.grad(out.sum(), x)]))
    assert_same_bits(results[1], results[0])
    assert saved.count(64) == 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_compiled_or_not(device):
    q, k, v = torch.randn(3, 4, 2, 37, 16, generator=torch.Generator().manual_seed(0)).to(device)

    def attend(function, rows, tokens):
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, tokens, tokens, device)
        return function(*(each[:rows, :, :tokens] for each in (q, k, v)), block_mask=mask)

    with batches():
        whole = attend(flex_attention, 4, 37)
        assert_same_bits(attend(torch.compile(flex_attention), 1, 20), whole[:1, :, :20])
    torch.testing.assert_close(
        whole.double(),
        F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True),
        atol=1e-5,
        rtol=0,
    )


def test_code_that_inductor_made_earlier_is_refused():
    a = torch.ones(2, 2)
    # A product alone needs no C++ compiler.
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
        made = torch._inductor.compile(torch.fx.symbolic_trace(lambda a: (a @ a,)), [a])
    with batches(), pytest.raises(SamebitsError, match="Code that Inductor generated"):
        made(a)
    with samebits.reproducible():
        assert made(a)[0].tolist() == [[2, 2], [2, 2]]


def test_an_exported_program_gives_the_eager_bits_and_aotinductor_is_refused(tmp_path):
    model, rows = block_and_rows()
    with batches():
        program = torch.export.export(model, (rows,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
        assert_same_bits(program.module()(rows[:2]), model(rows)[:2])
        with pytest.raises(SamebitsError, match=r"AOTInductor .* `.module\(\)`"):
            torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
        with pytest.raises(SamebitsError, match="A model that AOTInductor compiled"):
            torch._C._aoti.AOTIModelPackageLoader.boxed_run(mock.Mock(), [rows])


def test_attention_lays_its_result_out_as_a_traced_graph_expects():
    q = torch.randn(3, 5, 2, 32, generator=torch.Generator().manual_seed(0)).permute(1, 2, 0, 3)
    expected = F.scaled_dot_product_attention(q, q, q).stride()
    with batches():
        out = F.scaled_dot_product_attention(q, q, q)
        assert_same_bits(out, F.scaled_dot_product_attention(*[q.contiguous()] * 3))
    assert out.stride() == expected


needs_scripts = pytest.mark.skipif(not hasattr(torch.jit, "freeze"), reason="this torch has no TorchScript")


@needs_scripts
@pytest.mark.parametrize("device", DEVICES)
def test_torchscript_runs_plain_at_the_level_and_optimised_below_it(device):
    def rewritten(model):
        for _ in range(3):
            out = model(rows)
        return out, any(
            word in str(torch.jit.last_executed_optimized_graph())
            for word in ("prim::profile", "Group", "Differentiable")
        )

    model, rows = block_and_rows(device)
    for scripted in (torch.jit.script(model), torch.jit.trace(model, rows, check_trace=False)):
        assert rewritten(scripted)[1]
        with batches():
            out, changed = rewritten(scripted)
            assert not changed
            assert_same_bits(out, model(rows))
            assert_same_bits(scripted(rows[:1]), out[:1])
            assert_same_bits(torch.jit.freeze(scripted)(rows[:1]), out[:1])
        assert rewritten(scripted)[1]


@needs_scripts
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_graph_with_onednn_nodes_is_refused():
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()).eval(), torch.ones(2, 3, 8, 8)
    optimised = torch.jit.optimize_for_inference(torch.jit.script(model))
    with batches(), pytest.raises(SamebitsError, match="optimize_for_inference"):
        optimised(x)


@pytest.mark.gpu
def test_a_cuda_graph_replays_only_at_the_level_of_its_capture_or_below():
    model, rows = block_and_rows("cuda")

    def captured():
        model(rows)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            return graph, model(rows)

    with torch.no_grad(), samebits.reproducible():
        lower, _ = captured()
        with batches():
            graph, out = captured()
            graph.replay()
            assert_same_bits(out[:1], model(rows[:1]))
            with pytest.raises(SamebitsError, match="capture the graph again"):
                lower.replay()
        lower.replay()
        graph.replay()


def test_the_guard_of_cuda_graphs_without_a_gpu():
    from samebits._patching import Patcher
    from samebits.mode.compat import compiled

    class Graph:
        capture_begin = capture_end = replay = lambda self: "done"

    with mock.patch.object(torch.cuda, "CUDAGraph", Graph), mock.patch("samebits._patching.patcher._layers", {}):
        compiled._guard_cuda_graphs(Patcher("mode", "test"))
    older, straddling, ours = Graph(), Graph(), Graph()
    straddling.capture_begin()
    with batches():
        straddling.capture_end(), ours.capture_begin(), ours.capture_end()
        assert ours.replay() == "done"
        for graph in (older, straddling):
            with pytest.raises(SamebitsError, match="captured at a lower level"):
                graph.replay()
    with samebits.reproducible():
        assert older.replay() == ours.replay() == "done"


@pytest.mark.gpu
def test_reduce_overhead_replays_cuda_graphs_with_the_eager_bits():
    model, rows = block_and_rows("cuda")
    calls = torch.zeros((), device="cuda")
    torch._dynamo.mark_static_address(calls)

    @torch.compile(mode="reduce-overhead")
    def counted(x):
        calls.add_(1)
        return model(x)

    doubled, changing = torch.compile(lambda x: x.mul_(2) + 1, mode="reduce-overhead"), torch.ones(3, device="cuda")
    with batches(), torch.no_grad():
        expected = model(rows)
        with counting() as ran:
            for first in range(5):
                for size in (1, 3):
                    assert_same_bits(counted(rows[first : first + size]), expected[first : first + size])
        for _ in range(5):
            doubled(changing)
    assert ran["compiled/cuda graph"] == 8 and calls == 10 and changing.tolist() == [32] * 3


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_recomputed_at_its_first_runs_level(reentrant):
    seen, x = [], torch.ones(3, requires_grad=True)
    with batches():
        out = checkpoint(lambda x: seen.append(level.current) or x.sin().sin(), x, use_reentrant=reentrant)
    with samebits.reproducible():
        out.sum().backward()
        assert level.current is Level.RUNS
    assert seen == [Level.BATCHES] * 2
