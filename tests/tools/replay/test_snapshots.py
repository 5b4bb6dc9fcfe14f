"""Taking snapshots, in the test's own process."""

import errno
import os
import stat
from collections import namedtuple
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import samebits
from samebits.errors import SettingError
from samebits.formats import snapshot
from samebits.integrations import run
from samebits.tools.record.snapshots import models, trees, triggers
from samebits.tools.replay import finding
from samebits.tools.replay.loading import Putting, Tensors
from tests.recordings import Training, recorded, shifted_at
from tests.tools.replay.running import saved


def train(losses, **options):
    """A training whose losses are near these."""
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with samebits.record("trace", level="step", **options):
        for loss in losses:
            (model(torch.ones(1)).sum() * 0 + loss).backward()
            optimizer.step()
    return saved()


@pytest.mark.parametrize("level", ["op", "step"])
@pytest.mark.parametrize("across", ["runs", pytest.param("hardware", marks=pytest.mark.thorough)])
def test_arming_changes_no_bit_and_no_event(level, across):
    for name, options in (("a", {}), ("b", {"snapshot": "nonfinite,spike,1,4"})):
        with samebits.reproducible(0, across=across):
            recorded(name, level=level, **options)
    assert saved("b") == [(1, "step"), (4, "step")] and samebits.diff("a", "b").verdict == "identical"
    with samebits.reproducible(0, across=across):
        recorded("c", shifted_at(3, 1e-3), level=level, snapshot=4)
    assert samebits.diff("b", "c").verdict == "different"
    assert not torch._C._len_torch_function_stack()


def test_a_snapshot_is_private_and_holds_what_the_step_began_with():
    with samebits.record("trace", snapshot=[2]):
        training = Training()
        for number in range(4):
            if number == 2:
                weight = training.model[0].weight
                before = weight.detach().clone(), training.optimizer.state[weight]["exp_avg"].clone()
            training.step(number)
    assert sorted(os.listdir("trace")) == [".samebits.lock", "rank0.step2.safetensors", "rank0.stream"]
    path = "trace/rank0.step2.safetensors"
    assert stat.S_IMODE(os.stat(path).st_mode) == 0o600
    tensors = load_file(path)
    assert torch.equal(tensors["model0/0.weight"], before[0]) and not torch.equal(weight, before[0])
    assert torch.equal(tensors["state/model0/0.weight/exp_avg"], before[1])
    assert torch.equal(tensors["call0/0/0"], training.data[2])


def test_there_is_none_unless_asked():
    assert train([1.0, float("nan")]) == []


def test_the_weights_are_copied_only_in_the_first_steps():
    with mock.patch.object(trees, "to_host", wraps=trees.to_host) as copy:
        recorded("trace", count=20, level="step", snapshot="nonfinite,spike")
    assert copy.call_count == 4 * models._FIRST_STEPS


def test_spikes_leave_room_for_the_rest():
    losses = [100.0 if step % 20 == 10 else 1.0 for step in range(100)] + [float("inf")] * 3
    assert train(losses, snapshot="nonfinite,spike,95") == [(10, "spike"), (95, "step"), (100, "nonfinite")]
    more = train(losses, snapshot="nonfinite,spike", max_snapshots=9)
    assert more == [*((step, "spike") for step in range(10, 100, 20)), (100, "nonfinite")]


def test_a_noisy_loss_has_few_spikes():
    rng, found = np.random.default_rng(0), 0
    history = triggers.Losses()
    for loss in rng.chisquare(16, 5000) * np.linspace(2, 1, 5000):
        found += history.is_spike(loss)
        history.add(loss, 1)
    assert found <= 5 and history.is_spike(100)


@pytest.mark.parametrize("fault", ["foreseen", "while writing"])
def test_a_full_disk_costs_the_snapshot_and_not_the_run(fault, capsys):
    full = mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with mock.patch("shutil.disk_usage", lambda _: mock.Mock(free=0)) if fault == "foreseen" else full:
        recorded("a", snapshot=2)
    assert "the snapshot of step 2 is lost, and the run goes on" in capsys.readouterr().err
    assert sorted(os.listdir("a")) == [".samebits.lock", "rank0.stream"]
    assert samebits.diff("a", recorded("b")).verdict == "identical"


def test_a_fault_of_ours_does_not_reach_the_run(capsys):
    with mock.patch.object(models.Held, "settle", side_effect=KeyError("x")):
        recorded("a", snapshot=2)
    assert "no more snapshots are taken" in capsys.readouterr().err and not torch._C._len_torch_function_stack()
    assert samebits.diff("a", recorded("b")).verdict == "identical"


def test_a_step_that_never_comes_is_reported(capsys):
    assert train([1.0], snapshot=7) == [] and "no snapshot of step 7" in capsys.readouterr().err


def test_the_scripts_own_function_modes_are_left_in_order():
    model = nn.Linear(1, 1)
    with samebits.record("trace", snapshot=0):
        with torch.device("meta"):
            output = model(torch.ones(1, device="cpu"))
        assert torch.ones(1).is_cpu
        output.sum().backward()
        try:
            torch.set_default_device("meta")
            output = model(torch.ones(1, device="cpu"))
        finally:
            torch.set_default_device(None)
        assert torch.ones(1).is_cpu
    assert not torch._C._len_torch_function_stack()


@pytest.mark.parametrize("given", ["nan", "spike,", -1, True, 1.5, ["spike", None], "4e3", "9" * 30])
def test_bad_triggers_are_refused_before_the_run(given):
    with pytest.raises(SettingError, match="give nonfinite, spike or a step's number"):
        train([], snapshot=given)
    assert not Path("trace").exists()


def test_options_that_dont_fit_are_refused():
    with pytest.raises(SettingError, match="needs 3"):
        triggers.checked("1,2,spike", 2)
    with pytest.raises(SettingError, match="none is asked for"):
        triggers.checked(None, 2)
    with pytest.raises(SettingError, match="digests=False"):
        run.checked_tracing(False, "spike", None)
    assert triggers.checked(range(5), None) == ((0, 1, 2, 3, 4), 5)


class Anything(nn.Linear):
    def forward(self, *_, **__):
        return self.weight.sum()


class Options:
    def __init__(self, **members):
        vars(self).update(members)


def through_a_snapshot(value):
    model = Anything(1, 1)
    with samebits.record("trace", level="step", snapshot=0):
        model(value).backward()
        torch.optim.SGD(model.parameters()).step()
    path = Path("trace/rank0.step0.safetensors")
    return snapshot.read(path).calls[0].arguments[0][0], Putting(Tensors(path), lambda _: None)


def test_tensors_come_back_with_their_layout():
    base = torch.randn(4, 6, 5, 3)
    given = [base.permute(0, 3, 1, 2), base[1:, ::2], base[0, 0, :1].expand(4, 3), base.flatten().unfold(0, 4, 2)]
    given += [base.bfloat16(), base > 0, torch.randn(3, dtype=torch.complex128), torch.empty(0, 2), torch.tensor(3)]
    tree, putting = through_a_snapshot(given)
    for back, each in zip(putting.tensors.built(tree), given, strict=True):
        assert torch.equal(back, each) and back.dtype == each.dtype
        assert not each.numel() or (back.stride(), back.data_ptr() % 64) == (each.stride(), each.data_ptr() % 64)


def test_a_batch_keeps_the_scripts_types_and_no_string_is_stored():
    pair = namedtuple("pair", "x n")

    def batch(size):
        boxes = [{"box": torch.full((size,), at)} for at in range(size)]
        data = Options(x=torch.ones(size), key="hunter2")
        return {"pair": pair(np.arange(size), size), "boxes": boxes, 7: data, "options": Options(seed=size)}

    tree, putting = through_a_snapshot(batch(3))
    back = putting.tree(batch(2), tree, plain=True)
    assert back["pair"].x.tolist() == [0, 1, 2] and back["pair"].n == 3 and len(back[7].x) == 3
    assert [each["box"].tolist() for each in back["boxes"]] == [[0] * 3, [1] * 3, [2] * 3]
    assert back["options"].seed == 2 and b"hunter2" not in putting.tensors.path.read_bytes()


def test_a_large_batch_that_the_script_overwrites_is_copied_from_then_on():
    model, buffer = nn.Linear(1100, 1), torch.empty(1000, 1100)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with samebits.record("trace", level="step", snapshot=1):
        for number in range(4):
            model(buffer.fill_(number)).mean().backward()
            if number % 2:
                optimizer.step()
    tensors = load_file("trace/rank0.step1.safetensors")
    assert sorted(int(x[0, 0]) for x in tensors.values() if x.shape == buffer.shape) == [2, 3]


@pytest.mark.gpu
def test_arming_takes_little_gpu_memory():
    def peak(**options):
        model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(4))).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        torch.cuda.reset_peak_memory_stats()
        with samebits.record("trace", level="step", **options):
            for number in range(48):
                model(torch.ones(2048, 2048, device="cuda")).mean().backward()
                if number % 8 == 7:
                    optimizer.step()
                    optimizer.zero_grad()
        return torch.cuda.max_memory_allocated()

    assert peak(snapshot="nonfinite,spike") <= 1.05 * peak()


@pytest.mark.thorough
@pytest.mark.parametrize("part", ["model", "loss", "step"])
def test_arming_changes_no_compiled_graph(part, capsys):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def graphs(**options):
        torch.compiler.reset()
        found, training = [], Training()

        def compiled(name, function):
            def note(graph, _):
                found.append([getattr(node.target, "__name__", node.op) for node in graph.graph.nodes])
                return make_boxed_func(graph)

            return torch.compile(function, backend=aot_autograd(fw_compiler=note)) if name == part else function

        model = compiled("model", training.model)
        loss = compiled("loss", lambda output, target: (output - target).square().mean())
        step = compiled("step", lambda x: loss(model(x), x[:, :1]).backward())
        with samebits.record("trace", level="step", **options):
            for x in training.data[:6]:
                step(x)
                training.optimizer.step()
        return found, samebits.digest(training.model.state_dict())

    plain = graphs()
    assert plain[0] and graphs(snapshot="nonfinite,spike,4") == plain
    assert saved() == [(4, "step")] * (part != "step")
    assert ("no backward() is seen" in capsys.readouterr().err) == (part == "step")


class Noise(Mapping):
    def __getitem__(self, key):
        return torch.randn(2, 1)

    def __iter__(self):
        return iter("x")

    def __len__(self):
        return 1


class Picking(nn.Linear):
    def forward(self, batch):
        return super().forward(batch["x"])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("kind", "forward"),
    [
        (Picking, lambda model: model(Noise())),
        (nn.Linear, lambda model: model(x := torch.ones(2, 1)) + torch.jit.trace(model, x)(x)),
    ],
    ids=["a mapping that draws", "torch.jit.trace"],
)
def test_arming_leaves_the_script_as_it_is(kind, forward):
    weights = []
    for options in ({}, {"snapshot": 1}):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD((model := kind(1, 1)).parameters(), 0.1)
        with samebits.record("trace", level="step", **options):
            for _ in range(2):
                forward(model).sum().backward()
                optimizer.step()
        weights.append(model.weight)
    assert torch.equal(*weights) and saved() == [(1, "step")]


def test_a_checkpoint_in_the_traces_folder_is_no_snapshot():
    train([1, 1], snapshot=1)
    save_file({"weight": torch.ones(1)}, "trace/model.step0.safetensors")
    recorded, others = finding.find(Path("trace"), None)
    assert recorded[0].snapshot.step == 1 and not others
