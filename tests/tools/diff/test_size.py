"""Rounding against a real change. `benchmarks/sizes.py` does the same for many changes to real models."""

import json
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from click.testing import CliRunner

import samebits
from samebits.cli import main
from samebits.formats.trace.reading import Trace
from samebits.tools.diff.pairs import Pair
from samebits.tools.diff.size import curves, stepping
from tests.formats.trace.test_reading import SAMPLES
from tests.tools.diff.rewrites import fused_norm, norm_by_hand, trained

ROUNDED = {"scale": lambda x, step: x * 3**-0.5}


def adamw(**options):
    return {"optimizer": lambda net: torch.optim.AdamW(net.parameters(), **{"lr": 1e-2} | options)}


def loss_by_hand(logits, labels):
    return (logits.logsumexp(1) - logits.gather(1, labels[:, None])[:, 0]).mean()


def steeper_backward(x, step):
    y = F.gelu(x)
    y.register_hook(lambda gradient: gradient * 1.001)
    return y


def dropped(seed):
    return lambda x, step: (torch.manual_seed(seed + 2 * step), F.dropout(x, 0.1))[1]


def written_by_numpy(x, step):
    y = F.gelu(x)
    y.detach().numpy()[0] += 0.5 * (step == 2)
    return y


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("plain"))


def sizes(a, b):
    return [samebits.diff(*pair).size for pair in ((a, b), (b, a))]


def status(*words):
    return CliRunner().invoke(main, ["diff", *map(str, words)], catch_exceptions=False).exit_code


HARMLESS = {
    "a product for a quotient": ROUNDED,
    "a norm by hand": {"norm": norm_by_hand},
    "GELU by hand": {"act": lambda x, step: 0.5 * x * (1 + torch.erf(x * 0.5**0.5))},
    "the loss by hand": {"loss": loss_by_hand},
    "a fused optimizer": ROUNDED | adamw(fused=True),
    "an optimizer on lists": ROUNDED | adamw(foreach=True),
    "bfloat16": {"bfloat16": True},
    "more logging": ROUNDED | {"after": lambda net, loss, step: (loss.item(), net.last.weight.norm().item())},
}


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_rewrites_are_rounding(plain, tmp_path, name):
    for size in sizes(plain, trained(tmp_path, **HARMLESS[name])):
        assert size.kind == "rounding", size.summary
        assert size.relative_error < (0.02 if name == "bfloat16" else 2e-6)


# Each with its step and its module. All come after a difference in rounding.
BUGS = {
    "an unbiased variance": ({"norm": partial(norm_by_hand, correction=1)}, 0, "Net.norm"),
    "another epsilon": ({"norm": partial(fused_norm, eps=1.001e-5)}, 0, "Net.norm"),
    "another epsilon by hand": ({"norm": partial(norm_by_hand, eps=1.1e-5)}, 0, "Net.norm"),
    "GELU by tanh": ({"act": lambda x, step: F.gelu(x, approximate="tanh")}, 0, "Net.act"),
    "a late factor": ({"act": lambda x, step: F.gelu(x) * (1.001 if step > 1 else 1)}, 2, "Net.act"),
    "a late shift by a row": ({"act": lambda x, step: F.gelu(x).roll(int(step > 2), 0)}, 3, "Net.act"),
    "the backward pass": ({"act": steeper_backward}, 0, None),
    "a write that torch doesn't see": ({"act": written_by_numpy}, 2, None),
    "weight decay": (adamw(weight_decay=0.011), 0, ""),
    "Adam's epsilon": (adamw(eps=2e-8), 0, ""),
    "label smoothing": ({"loss": partial(F.cross_entropy, label_smoothing=0.01)}, 0, ""),
    "an epsilon under bfloat16": ({"bfloat16": True, "norm": partial(fused_norm, eps=1e-6)}, 0, "Net.norm"),
}


@pytest.mark.parametrize("name", BUGS)
def test_bugs_are_real_and_placed(plain, tmp_path, name):
    change, step, module = BUGS[name]
    rounded = {} if "bfloat16" in name else ROUNDED
    for size in sizes(plain, trained(tmp_path, **rounded | change)):
        assert (size.kind, size.step) == ("real", step), size.summary
        assert module in (None, size.module), size.summary


def test_amplified_rounding_is_rounding_and_hides_no_bug(tmp_path):
    chaotic = {"steps": 30, "optimizer": lambda net: torch.optim.SGD(net.parameters(), 3.0, 0.9)}
    chaotic["act"] = lambda x, step: (3 * x).sin()
    a, b = trained(tmp_path / "a", **chaotic), trained(tmp_path / "b", **chaotic | ROUNDED)
    *_, last = curves.points(Pair(Trace(a).ordered[0], Trace(b).ordered[0]))
    assert last.errors["weights"] > 0.01 and samebits.diff(a, b).size.kind == "rounding"
    for name, late in {"scale": lambda x: x * 3**-0.5 * 1.0001, "limit": lambda x: (x * 3**-0.5).clamp(max=2)}.items():
        scale = {"scale": lambda x, step, late=late: late(x) if step > 27 else x * 3**-0.5}
        assert samebits.diff(a, trained(tmp_path / name, **chaotic | scale)).size.kind != "rounding"


@pytest.mark.parametrize(
    ("shared", "change", "why"),
    [
        ({"act": dropped(0)}, {"act": dropped(1)}, "other random numbers"),
        ({"bfloat16": True}, {"norm": partial(norm_by_hand, correction=1)}, "precision too low"),
        ({}, ROUNDED | {"steps": 5}, "one run does this more often"),
        ({}, {"data": lambda x, labels: (x * (1 + 2e-7), labels)}, "outside torch"),
        ({}, ROUNDED | {"loss": partial(F.cross_entropy, ignore_index=10)}, "other constants"),
        ({}, {"loss": partial(F.cross_entropy, ignore_index=10)}, "changed nothing"),
        ({}, {"act": lambda x, step: F.gelu(x).clamp(max=99)}, "nothing has reached"),
        ({"level": "step"}, ROUNDED, "record ops"),
        ({"steps": "ops"}, ROUNDED, "no ops were recorded from step 2"),
    ],
    ids=[
        "draws",
        "bfloat16",
        "steps",
        "data",
        "idle constant",
        "equal results",
        "idle limit",
        "step level",
        "some steps",
    ],
)
def test_what_cannot_be_told_is_unknown(tmp_path, monkeypatch, shared, change, why):
    if shared == {"steps": "ops"}:
        shared = {}
        monkeypatch.setattr(samebits, "record", partial(samebits.record, steps="0:2"))
    a, b = trained(tmp_path / "a", **shared), trained(tmp_path / "b", **shared | change)
    for size in sizes(a, b):
        assert size.kind == "unknown" and why in size.summary, size.summary
    assert status("--allow-rounding", a, b) == 1


@pytest.mark.parametrize(
    "result",
    [
        lambda net, second, path: samebits.digest(torch.tensor([1, 2 + second])),
        lambda net, second, path: samebits.digest({"accuracy": 0.5 + second}),
        lambda net, second, path: (net.last.weight * 1e9).long().tolist(),
        lambda net, second, path: (net.last, net.first)[second].weight.norm().item(),
        lambda net, second, path: [
            net(torch.ones(16, net.first.in_features) * n, 0).mean().item() for n in range(2 + second)
        ],
        lambda net, second, path: (path / "log.txt").write_text(f"accuracy {0.5 + second}"),
        lambda net, second, path: np.save(path / "out.npy", np.arange(3) + second),
        lambda net, second, path: torch.save({"w": net.last.weight, "epoch": int(second)}, path / "last.pt"),
        lambda net, second, path: second and net.first.bias.data.mul_(0.999),
    ],
    ids=[
        "tensor",
        "number",
        "integers",
        "other value",
        "shorter evaluation",
        "log",
        "array",
        "checkpoint",
        "last write",
    ],
)
def test_rounding_beside_another_difference_is_not_allowed(tmp_path, result):
    def run(second):
        after = {"after": lambda net, loss, step: step == 1 and result(net, second, tmp_path), "steps": 2}
        return trained(tmp_path / str(second), **after | (ROUNDED if second else {}))

    a, b = run(False), run(True)
    assert all(size.kind != "rounding" for size in sizes(a, b)) and status("--allow-rounding", a, b) == 1


def test_a_checkpoint_that_differs_by_rounding_is_rounding(tmp_path):
    save = {"after": lambda net, loss, step: torch.save(net.state_dict(), tmp_path / "last.pt")}
    a, b = trained(tmp_path / "a", **save), trained(tmp_path / "b", **save | ROUNDED)
    assert Trace(a).files and samebits.diff(a, b).size.kind == "rounding"


def test_float64_is_judged_by_its_own_precision(tmp_path):
    wide = partial(trained, dtype=torch.float64, steps=2)
    a, b = wide(tmp_path / "a"), wide(tmp_path / "b", **ROUNDED)
    c = wide(tmp_path / "c", scale=lambda x, step: x * 0.57735027)
    assert [samebits.diff(a, other).size.kind for other in (b, c)] == ["rounding", "real"]


def test_a_program_without_steps_is_judged_by_its_last_values(tmp_path):
    x = torch.randn(32, 32, generator=torch.Generator().manual_seed(0))
    ways = [lambda: x @ x / 3**0.5, lambda: x @ x * 3**-0.5, lambda: x @ x * 3**0.5, lambda: (x @ x / 3**0.5).abs()]
    for number, way in enumerate(ways):
        with samebits.record(tmp_path / str(number)):
            way()
    kinds = [samebits.diff(tmp_path / "0", tmp_path / other).size.kind for other in "123"]
    assert kinds == ["rounding", "real", "unknown"]


def test_step_level_shows_a_large_change_and_one_in_the_update(tmp_path):
    a = trained(tmp_path / "a", level="step")
    for name, change in {"loss": {"act": lambda x, step: 9 * x}, "update": adamw(weight_decay=0.02)}.items():
        size = samebits.diff(a, trained(tmp_path / name, level="step", **change)).size
        assert (size.kind, size.step) == ("real", 0)


def test_the_command_keeps_its_verdict_and_allows_rounding_alone(plain, tmp_path):
    rounded, changed = trained(tmp_path / "a", **ROUNDED), trained(tmp_path / "b", scale=lambda x, step: x * 3**0.5)
    assert [status(plain, other) for other in (rounded, changed)] == [1, 1]
    assert [status("--allow-rounding", plain, other) for other in (rounded, changed)] == [0, 1]
    found = json.loads(
        CliRunner().invoke(main, ["diff", "--json", "--allow-rounding", str(plain), str(rounded)]).stdout
    )
    assert found["verdict"] == "different" and 0 < found["size"].pop("relative_error") < 1e-6
    assert found["size"].pop("summary") in str(samebits.diff(plain, rounded))
    line = ROUNDED["scale"].__code__.co_firstlineno
    place = {"step": 0, "op": "aten.mul.Tensor", "module": "Net.scale", "file": __file__, "line": line}
    assert found["size"] == {"kind": "rounding", **place}
    assert samebits.diff(plain, trained(tmp_path / "c")).size is None


def test_older_traces_and_huge_steps_are_unknown(plain, tmp_path, monkeypatch):
    for version in "12":
        pair = SAMPLES / f"v{version}_a", SAMPLES / f"v{version}_b"
        assert "record both runs again" in samebits.diff(*pair).size.summary and status("--allow-rounding", *pair) == 1
    monkeypatch.setattr(stepping, "MOST_EVENTS", 20)
    assert "over 20 ops" in samebits.diff(plain, trained(tmp_path, **ROUNDED)).size.summary


def grouped(first):
    def optimizer(net):
        rest = [weight for weight in net.parameters() if weight is not first(net)]
        return torch.optim.AdamW([{"params": [first(net)], "weight_decay": 0.1}, {"params": rest}], 1e-2)

    return {"optimizer": optimizer}


def one_weight(kind, **options):
    return {"optimizer": lambda net: getattr(torch.optim, kind)([net.first.weight], **options)}


def through(dtype):
    return {"after": lambda net, loss, step: (net.last.weight * 99).to(dtype).float().mean().item()}


def scaled_back(factor):
    return {"act": lambda x, step: F.gelu(x * factor * -1e-4)}


# The same ops run on matched inputs, so that only what they were given shows the change.
HIDDEN = {
    "a rate in a tensor": [one_weight("SGD", lr=torch.tensor(rate)) for rate in (0.01, 0.011)],
    "a rate from NumPy": [one_weight("SGD", lr=np.float32(rate)) for rate in (0.01, 0.011)],
    "an option that is text": [one_weight("Muon", adjust_lr_fn=way) for way in ("original", "match_rms_adamw")],
    "groups of equal sizes": (grouped(lambda net: net.first.bias), grouped(lambda net: net.last.bias)),
    "integers that wrap around": (through(torch.int8), through(torch.uint8)),
    "a large negative factor": (scaled_back(-10_000), scaled_back(-10_100)),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_change_to_what_the_same_ops_are_given_is_not_rounding(tmp_path, name):
    before, after = HIDDEN[name]
    a, b = trained(tmp_path / "a", steps=2, **before), trained(tmp_path / "b", steps=2, **after | ROUNDED)
    assert all(size.kind != "rounding" for size in sizes(a, b))


def test_one_rate_in_a_tensor_leaves_rounding_as_it_is(tmp_path):
    rate = adamw(lr=torch.tensor(0.01)) | {"steps": 2}
    a, b = trained(tmp_path / "a", **rate), trained(tmp_path / "b", **rate | ROUNDED)
    assert samebits.diff(a, b).size.kind == "rounding"


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("mode", [nullcontext, samebits.reproducible])
def test_rounding_passes_through_the_buckets_of_ddp(tmp_path, one_rank, mode):
    def run(name, **change):
        with mode():
            return trained(tmp_path / name, wrap=torch.nn.parallel.DistributedDataParallel, **change)

    a, b, c = run("a"), run("b", **ROUNDED), run("c", **ROUNDED | BUGS["a late factor"][0])
    assert [size.kind for size in sizes(a, b)] == ["rounding"] * 2
    assert [(size.kind, size.step) for size in sizes(a, c)] == [("real", 2)] * 2


@pytest.mark.parametrize("mode", [nullcontext, samebits.reproducible])
def test_another_reduction_over_ranks_is_not_rounding(tmp_path, one_rank, mode):
    def run(name, op, **change):
        with mode():
            after = lambda net, loss, step: dist.all_reduce(net.last.weight.grad, op)  # noqa: E731
            return trained(tmp_path / name, after=after, steps=2, **change)

    a = run("a", dist.ReduceOp.SUM)
    b, c = run("b", dist.ReduceOp.SUM, **ROUNDED), run("c", dist.ReduceOp.MAX, **ROUNDED)
    assert samebits.diff(a, b).size.kind == "rounding"
    assert all(size.kind == "unknown" and "collective" in size.summary for size in sizes(a, c))
