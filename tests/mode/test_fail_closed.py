"""Across batches, an op is ours, or let through by the catalog, or refused by name."""

import cProfile
import pstats
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import samebits
from samebits.errors import UnsupportedError
from samebits.formats import report
from samebits.ops._core.draws import Draw
from tests.harness import assert_same_bits

X = torch.linspace(-2, 3, 24).view(4, 6)


def batches(**options):
    return samebits.reproducible(across="batches", **options)


@contextmanager
def refused(name):
    with batches(), pytest.raises(UnsupportedError, match=f"^{name}.* across='batches' stopped it.*warn_only"):
        yield


def nested():
    return torch.nested.nested_tensor([X, X[:2]])


CALLS = {
    "aten._compute_linear_combination": lambda: torch._compute_linear_combination(X, X.T),
    "aten._sparse_softmax on sparse tensors": lambda: torch.sparse.softmax(X.to_sparse(), 1).to_dense(),
    "aten.gelu on mkldnn tensors": lambda: nn.functional.gelu(X.to_mkldnn()).to_dense(),
    "aten.native_layer_norm on nested tensors": lambda: torch.layer_norm(nested(), [6], X[0], X[1])[0],
    "aten.linalg_ldl_factor_ex": lambda: torch.linalg.ldl_factor(X[:, :4]).LD,
    "aten.quantize_per_tensor_dynamic": lambda: torch.quantize_per_tensor_dynamic(X, torch.quint8, False).int_repr(),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CALLS)
def test_a_refused_op_names_itself_and_is_unchanged_elsewhere(name, tmp_path):
    with refused(name):
        CALLS[name]()
    expected = CALLS[name]()
    with samebits.reproducible():
        assert_same_bits(CALLS[name](), expected)
    with batches(warn_only=True, run_dir=tmp_path):
        assert_same_bits(CALLS[name](), expected)
    assert f"{name} (across batches)" in report.read(tmp_path)["nondeterministic_ops"]


def test_an_op_that_computes_above_autograd_is_refused():
    for mode in (torch.enable_grad, torch.inference_mode):
        with refused("aten.fbgemm_linear_fp16_weight"), mode():
            torch.fbgemm_linear_fp16_weight(X, torch.zeros(8, dtype=torch.uint8), X[0])


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_ring_is_refused_in_a_model_on_over_two_ranks(ranks):
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    class Parallel(nn.Module):
        def forward(self, x):
            dist.all_reduce(x, async_op=True).wait()

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        with batches():
            dist.all_reduce(X.clone())
            Parallel()(torch.arange(3))
        with refused("c10d.allreduce in a model") if ranks > 2 else batches():
            Parallel()(X.clone())
    finally:
        dist.destroy_process_group()


def test_nested_attention_gives_a_sequence_its_own_bits():
    def attend(*sequences):
        x = torch.nested.nested_tensor(list(sequences), layout=torch.jagged).transpose(1, 2)
        return nn.functional.scaled_dot_product_attention(x, x, x).unbind()[-1]

    short, long = Draw("nested").values(300, 2, 8), Draw("nested").values(500, 2, 8)
    with batches():
        assert_same_bits(attend(long, short), attend(short, short))
    assert not torch.equal(attend(long, short), attend(short, short))


def test_integers_run():
    counts = torch.arange(6).view(2, 3)
    with batches():
        assert counts.to_sparse().mm(counts.T).tolist() == [[5, 14], [14, 50]]


def test_safe_ops_never_enter_python():
    def work():
        return X.T.contiguous().exp().sqrt().amax(0).flip(0).clamp(1).neg()

    with batches(), cProfile.Profile() as profile:
        work()
    assert not [place for place in pstats.Stats(profile).stats if "samebits/" in place[0]]


def test_a_custom_op_is_refused_whenever_it_is_registered():
    def define(name, factor):
        @torch.library.custom_op(f"fail_closed::{name}", mutates_args=())
        def scale(x: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(x.numpy() * factor)

        scale.register_fake(torch.empty_like)
        return scale

    early = define("early", 2)
    with refused("fail_closed.early"):
        early(X)
    with refused("fail_closed.late_backward"):
        define("late_backward", 2)(X)
    with batches():
        assert early(torch.tensor([3])).item() == 6
        assert early(X.to("meta")).is_meta
    # Its owner can still add kernels and define it anew, as a notebook does.
    early.register_kernel("cpu")(lambda x: x * 3)
    assert_same_bits(early(X), X * 3)
    again = define("early", 4)
    assert_same_bits(again(X), X * 4)
    with refused("fail_closed.early"):
        again(X)


def test_an_op_that_makes_floats_of_integers_is_refused():
    with refused("fail_closed.halve"), torch.library._scoped_library("fail_closed", "FRAGMENT") as library:
        library.define("halve(Tensor x) -> Tensor")
        library.impl("halve", lambda x: x / 2, "CPU")
        torch.ops.fail_closed.halve(torch.arange(3))


@pytest.mark.parametrize("inference", [False, True])
def test_an_op_made_of_others_in_python_is_seen_through(inference):
    with batches(), torch.library._scoped_library("fail_closed", "FRAGMENT") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x + x, "CompositeImplicitAutograd")
        with torch.inference_mode(inference):
            assert_same_bits(torch.ops.fail_closed.twice(X), X * 2)


def test_native_code_that_only_claims_to_be_composite_is_refused():
    with refused("_test.leaky_relu"):
        torch.ops._test.leaky_relu(X)
    assert_same_bits(torch.ops._test.leaky_relu(X), nn.functional.leaky_relu(X))


def test_a_users_triton_kernel_is_refused():
    triton = pytest.importorskip("triton")

    @triton.jit
    def double(x):
        triton.language.store(x, triton.language.load(x) * 2)

    globals()["triton"], globals()["tl"] = triton, triton.language
    x = torch.ones(1, device="cuda" if torch.cuda.is_available() else "cpu")
    with refused(r"The Triton kernel \S*test_fail_closed.double"):
        double[(1,)](x)
    double[(1,)](x)
    assert x.item() == 2


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_the_encoder_has_the_bits_of_its_path_with_gradients():
    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 48, batch_first=True), 1).eval()
    x, padding = torch.randn(3, 9, 32), torch.arange(9) >= torch.tensor([[9], [4], [6]])

    def results():
        return encoder(x, src_key_padding_mask=padding)[~padding], encoder.layers[0].self_attn(x, x, x)[0]

    def are_equal():
        with torch.no_grad():
            without = results()
        return all(map(torch.equal, without, results()))

    with batches():
        assert are_equal()
        torch.backends.mha.set_fastpath_enabled(True)
        with torch.no_grad(), pytest.raises(UnsupportedError, match="_transformer_encoder_layer_fwd"):
            results()
    assert torch.backends.mha.get_fastpath_enabled() and not are_equal()


@pytest.mark.filterwarnings("error::samebits.SamebitsWarning")
def test_ordinary_programs_run():
    with batches():
        model = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 3))
        for start in (nn.init.trunc_normal_, nn.init.xavier_normal_, nn.init.orthogonal_):
            start(model[0].weight)
        assert "tensor(" in repr(model[0].weight)
        for kind in ("Adafactor", "Adagrad", "AdamW", "NAdam", "RAdam", "RMSprop", "SGD", "Muon", "LBFGS"):
            before = model[0].weight.clone()
            optimizer = getattr(torch.optim, kind)([model[0].weight])

            def closure():
                model.zero_grad()
                loss = nn.functional.cross_entropy(model(X), torch.tensor([0, 1, 2, 0]), label_smoothing=0.1)
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                return loss

            optimizer.step(closure)
            assert not torch.equal(model[0].weight, before)
