import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import samebits
from samebits.tools.precision import emulation
from tests.harness import DEVICES, in_a_fresh_process
from tests.recordings import line_of

pytestmark = pytest.mark.usefixtures("restored_precision")
EXAMPLE = Path(__file__).parents[3] / "examples" / "tf32.py"


@given(st.floats(width=32, min_value=-(2.0**100), max_value=2.0**100).filter(lambda x: abs(x) > 2.0**-100))
def test_rounding_keeps_ten_bits_with_ties_away_from_zero(x):
    mantissa, exponent = np.frexp(x)
    expected = np.sign(x) * np.ldexp(np.floor(abs(mantissa) * 2048 + 0.5), exponent - 11)
    assert emulation.rounded(torch.tensor(x)).item() == expected
    assert emulation.rounded(emulation.nudged(torch.tensor(x))).item() == expected


def test_rounding_of_special_values():
    x = torch.tensor([torch.inf, -torch.inf, -0.0, 1 + 2**-11, torch.nan])
    assert repr(emulation.rounded(x).tolist()) == repr([np.inf, -np.inf, -0.0, 1 + 2**-10, np.nan])


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.depthwise = nn.Conv1d(64, 64, 3, padding=1), nn.Conv1d(64, 64, 3, padding=1, groups=64)
        self.rnn = nn.LSTM(64, 64, 2, batch_first=True, dropout=0.2)
        self.attention = nn.MultiheadAttention(64, 2, dropout=0.2, batch_first=True)
        self.head = nn.Linear(64, 32)

    def forward(self, x):
        x = self.rnn(self.depthwise(self.conv(x)).mT)[0]
        x = self.attention(x, x, x, need_weights=False)[0]
        # A dispatch mode would change this broadcast's bits.
        return checkpoint(self.head, x[:1].mT @ x, use_reentrant=False)


def train(device, steps=2):
    torch.manual_seed(0)
    model = Network().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(16, 64, 64).to(device)).square().mean().backward()  # train
        optimizer.step()
    with torch.inference_mode():
        return samebits.digest(
            [model.state_dict(), model.eval()(torch.randn(16, 64, 64).to(device)), samebits.rng_state()]
        )


def by_place(audit):
    return {(row.module, row.kind, row.phase): row for row in reversed(audit.rows)}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.filterwarnings("ignore::samebits.SamebitsWarning")
def test_every_kind_is_measured_in_both_passes_and_no_result_changes(device):
    with samebits.reproducible(precision="tf32"):
        plain = train(device)
        with samebits.audit_precision(every=1) as audit:
            assert train(device) == plain
        assert train(device) == plain
    rows = by_place(audit)
    assert not audit.notes and {row.emulated for row in audit.rows} == {device == "cpu"}
    for phase in ("forward", "backward"):
        for place in (("Network.conv", "conv"), ("Network.rnn", "rnn"), ("Network.head", "matmul")):
            row = rows[*place, phase]
            assert row.used and row.error_ieee < 1e-5 and 1e-5 < row.error == row.error_tf32 < 2e-3, row
            assert row.samples == row.calls and (row.seconds_saved is None) == (device == "cpu")
        for place in (("Network.depthwise", "conv"), ("Network.attention", "attention")):
            row = rows[*place, phase]
            assert row.allowed and not row.used and row.error == row.error_ieee, row
            # In full float32, the GPU's fused attention has an error of 1.2e-5 in this backward pass.
            assert row.error < (2e-5 if (device, place[1], phase) == ("cuda", "attention", "backward") else 1e-5), row
    assert rows["Network.conv", "conv", "backward"].calls == 2
    assert not [advice for advice in audit.advice if advice.action == "pin"]
    assert str(audit).startswith("EMULATED") == (device == "cpu")


@pytest.mark.parametrize("mask", ["none", "bool", "added", "causal"])
def test_attention_is_held_against_the_same_attention_in_float64(mask):
    query, (key, value) = torch.randn(2, 4, 24, 18, requires_grad=True), torch.randn(2, 2, 2, 24, 18)
    seen = torch.rand(24, 24) < 0.7
    seen[3] = False
    given = {"bool": seen, "added": torch.randn(24, 24)}.get(mask)
    options = {"is_causal": mask == "causal", "scale": 0.2, "enable_gqa": True}
    with samebits.precision("tf32"), samebits.audit_precision() as audit:
        functional.scaled_dot_product_attention(query, key, value, given, **options).square().sum().backward()
    assert len(audit.rows) == 2 and not audit.notes
    assert all(row.error_ieee < 1e-6 and 1e-4 < row.error_tf32 < 2e-3 for row in audit.rows), audit.rows


def test_the_error_is_that_of_rounded_factors():
    a, b = torch.randn(2, 64, 64).unbind()
    with samebits.precision("tf32"), samebits.audit_precision() as audit:
        torch.ones(64, 64).addmm_(a, b, beta=0)
    exact = a.double() @ b.double()
    expected = (a.half().double() @ b.half().double() - exact).norm() / exact.norm()
    assert audit.rows[0].error == pytest.approx(float(expected), rel=0.01)


def test_sampling_thins_out_and_shapes_may_change():
    with samebits.audit_precision() as audit:
        for step in range(100):
            torch.randn(9, 9) @ torch.randn(9, 9)
            torch.randn(step + 2, 9) @ torch.randn(9, 9)
    assert [(row.calls, row.samples) for row in sorted(audit.rows, key=lambda row: row.line)] == [(100, 3), (100, 19)]


@in_a_fresh_process
def test_who_allowed_it():
    x = torch.randn(2, 32, 32)

    def allowers():
        with samebits.audit_precision() as audit:
            x @ x
            functional.conv1d(x, x)
        return [
            row.allowed_by and row.allowed_by.rpartition("/")[2] for row in sorted(audit.rows, key=lambda r: r.line)
        ]

    assert allowers() == [None, "PyTorch's default"]
    with samebits.precision("ieee"), samebits.precision("tf32"):  # block
        assert allowers() == [f"test_audit.py:{line_of('block')}"] * 2
    torch.backends.cuda.matmul.allow_tf32 = True  # switch
    with samebits.precision("ieee"):
        assert allowers() == [None, None]
    assert allowers() == [f"test_audit.py:{line_of('switch')}", "PyTorch's default"]


def test_advice_goes_both_ways():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.usual, self.cancelling = nn.Linear(32, 32), nn.Linear(32, 32, bias=False)
            self.cancelling.weight.data -= self.cancelling.weight.data.mean(1, keepdim=True)

        def forward(self, x):
            self.cancelling(x + 1000)
            x[:, :3] @ x[:3, :3]  # geometry
            return self.usual(x)

    def advice():
        with samebits.audit_precision() as audit:
            Mixed()(torch.randn(32, 32))
        return [(each.action, each.now, each.module or each.line) for each in audit.advice]

    pins = ["Mixed.cancelling", line_of("geometry")]
    assert advice() == [("allow", True, None), *(("pin", False, where) for where in pins)]
    with samebits.precision("tf32"):
        assert advice() == [("pin", True, where) for where in pins]


def test_what_cannot_be_measured_runs_as_before():
    x, nan = torch.randn(3, 16, 16), torch.full((4, 4), torch.nan)
    with samebits.audit_precision() as audit:
        torch.func.vmap(torch.func.grad(lambda x: (x @ x).sum()))(x)
        functional.scaled_dot_product_attention(*[x.to("meta")] * 3)
        torch.compile(functional.scaled_dot_product_attention, backend="aot_eager")(x, x, x)
        x.bfloat16() @ x.bfloat16(), x.cfloat() @ x.cfloat().mH, x[:0] @ x[:0], nan @ nan, x[0].to_sparse() @ x[0]
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            x[0] @ nan
        with pytest.raises(samebits.SamebitsError, match="under way"), samebits.audit_precision():
            pass
    assert "1 call had half types" in str(audit)
    json.dumps(audit.to_dict(), allow_nan=False)


def precision_command(folder, code, *options, **variables):
    (folder / "a script.py").write_text(code)
    command = [sys.executable, "-m", "samebits", "precision", *options, "a script.py"]
    return subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)


def test_the_command(tmp_path):
    code = """import torch
x, weight = torch.randn(99, 3), torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight])
while True:
    print(x @ torch.randn(3, 3))
    optimizer.step()
"""
    options = ["--json", "--stop-after", "9", "--html", "page.html"]
    done = precision_command(tmp_path, code, *options, TORCH_ALLOW_TF32_CUBLAS_OVERRIDE="1")
    found = json.loads(done.stdout)
    (row,) = found["rows"]
    assert (done.returncode, found["emulated"], row["line"], row["calls"], row["samples"]) == (1, True, 5, 9, 2)
    assert row["allowed_by"] == "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1" and "tensor(" in done.stderr
    assert "EMULATED" in (tmp_path / "page.html").read_text()


def test_a_script_that_fails_still_gets_its_audit(tmp_path):
    code = "import torch\ntorch.set_float32_matmul_precision('high')\ntorch.eye(9) @ torch.eye(9)\n1 / 0"
    done = precision_command(tmp_path, code)
    assert done.returncode == 2 and "ZeroDivisionError" in done.stderr
    assert "allowed for matmul by a script.py:2" in done.stdout and "ended with status 1" in done.stdout
    done = precision_command(tmp_path, "import os, torch\ntorch.eye(9) @ torch.eye(9)\nos._exit(0)")
    assert done.returncode == 2 and "its findings are lost" in done.stdout


@pytest.mark.parametrize("device", DEVICES)
def test_pinning_what_is_advised_restores_accuracy(device):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    done = subprocess.run([sys.executable, EXAMPLE, "--json"], env=os.environ | hidden, capture_output=True, text=True)
    found = json.loads(done.stdout)
    assert {advice["module"] for advice in found["audit"]["advice"]} == {"Program.rotation", "Program.solver"}
    full, fast, pinned = found["results"].values()
    assert all(pinned[part] == full[part] < 1e-3 for part in ("rotation", "solver"))
    if device == "cuda":
        assert all(fast[part] > 20 * full[part] for part in ("mlp", "rotation", "solver"))
        assert pinned["mlp"] == fast["mlp"]


def predictions():
    x, images = torch.randn(512, 512), torch.randn(8, 64, 32, 32)
    heads = torch.randn(3, 2, 4, 128, 64)
    weights = [*nn.GRU(512, 128).parameters()]
    return {
        "matmul": (torch.mm, x, x),
        "positive": (torch.mm, x.abs(), x.abs()),
        "cancelling": (torch.mm, x + 100, x - x.mean(0)),
        "outer": (torch.mm, x[:, :1].contiguous(), x[:1]),
        "small batches": (torch.bmm, x.view(-1, 4, 4), x.view(-1, 4, 4)),
        "drowned": (torch.addmm, x * 3e3, x, x),
        "few channels": (functional.conv2d, images[:, :1].contiguous(), torch.randn(16, 1, 3, 3)),
        "vector": (torch.mv, x, x[0]),
        "single": (torch.mm, torch.tensor([[1.0]]), torch.tensor([[1.0001]])),
        "conv": (functional.conv2d, images, torch.randn(64, 64, 3, 3)),
        "attention": (functional.scaled_dot_product_attention, *heads),
        "unfused attention": (functional.scaled_dot_product_attention, *heads[..., :62]),
        "gru": (
            lambda x, h, *w: torch.gru(x, h, w, True, 1, 0.0, False, False, False),
            x.view(8, 64, 512),
            torch.zeros(1, 64, 128),
            *weights,
        ),
    }


@pytest.mark.gpu
@pytest.mark.parametrize("name", predictions())
def test_the_emulation_predicts_the_gpu(name):
    call, *args = predictions()[name]
    rows = []
    for device in ("cpu", "cuda"):
        with samebits.precision("tf32"), samebits.audit_precision() as audit:
            call(*(x.detach().to(device) for x in args))
        rows += audit.rows
    predicted, real = rows
    assert (predicted.emulated, real.emulated, predicted.used) == (True, False, real.used)
    assert predicted.error == pytest.approx(real.error, rel=0.25, abs=2e-6)


def test_the_programs_modes_and_hooks_dont_see_measurements():
    def observed():
        saved, x = [], torch.ones(2, 32, 32, requires_grad=True)
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x.detach(), lambda x: x)
        with FlopCounterMode(display=False) as counter, hooks:
            functional.scaled_dot_product_attention(x, x, x).sum().backward()
        return counter.get_total_flops(), saved

    expected = observed()
    with samebits.audit_precision() as audit:
        assert observed() == expected
    assert len(audit.rows) == 2 and not audit.notes


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_layer_has_one_backward_call(reentrant):
    layer, x = nn.GRU(8, 8), torch.randn(3, 2, 8, requires_grad=True)
    with samebits.audit_precision() as audit:
        checkpoint(lambda x: layer(x)[0].sin(), x, use_reentrant=reentrant).sum().backward()
    assert {row.phase: row.calls for row in audit.rows} == {"forward": 2, "backward": 1}


def test_a_start_from_zeros_hides_no_error_and_an_exact_product_needs_no_pin():
    matrix, x, ones = torch.randn(32, 32), torch.zeros(32, 32), torch.ones(32, 32)
    with samebits.precision("tf32"), samebits.audit_precision() as audit:
        for _ in range(3):
            x = matrix @ x + matrix
        ones @ ones
    assert [row.error > 1e-4 for row in audit.rows] == [True, False]
    assert [advice.line for advice in audit.advice] == [audit.rows[0].line]


def test_a_gradient_penalty_on_a_small_batch_is_not_geometry():
    layer, x = nn.GRU(32, 32), torch.randn(3, 4, 32, requires_grad=True)
    with samebits.precision("tf32"), samebits.audit_precision() as audit:
        torch.autograd.grad(layer(x)[0].square().sum(), x, create_graph=True)[0].square().sum().backward()
    assert audit.rows and not audit.advice


def test_a_recurrent_layer_under_autocast_is_not_float32():
    with samebits.audit_precision() as audit, torch.autocast("cpu"):
        nn.GRU(8, 8)(torch.randn(3, 2, 8))
    assert not audit.rows


def test_a_module_that_is_pinned_already_gets_no_advice():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    samebits.precision("ieee").pin(model[1])
    with samebits.precision("tf32"), samebits.audit_precision() as audit:
        model(torch.randn(32, 32))
    assert [row.used for row in audit.rows] == [True, False] and not audit.advice
