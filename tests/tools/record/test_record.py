import functools
import os
import pickle
import random
import resource
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn

import samebits
from samebits.formats.trace.reading import Trace
from tests import recordings
from tests.harness import DEVICES
from tests.recordings import Training, line_of, recorded, shifted_at


def events(path):
    (stream,) = Trace(path).ordered
    return list(stream)


@pytest.mark.parametrize(("training", "verdict"), [(False, "identical"), (True, "different")])
def test_dropout_that_is_off_reads_no_random_state_under_inference_mode(tmp_path, training, verdict):
    for seed in range(2):
        with samebits.reproducible(seed), samebits.record(tmp_path / str(seed)), torch.inference_mode():
            nn.Sequential(nn.Dropout(), nn.AlphaDropout(), nn.RReLU()).train(training)(torch.ones(4, 4))
    assert samebits.diff(tmp_path / "0", tmp_path / "1").verdict == verdict


@pytest.mark.parametrize("device", DEVICES)
def test_each_op_has_its_step_phase_module_line_and_shapes(tmp_path, device):
    found = [event for event in events(recorded(tmp_path, count=3, device=device)) if event.step == 1]
    forms = {(event.form.name, event.form.phase, event.form.module): event.form for event in found}
    forward = line_of("forward", recordings.__file__)
    for key in (("aten.tanh.default", "forward"), ("aten.tanh_backward.default", "backward")):
        form = forms[*key, "Sequential.2"]
        assert (form.site.file, form.site.line) == (recordings.__file__, forward)
        assert [value.type for value in form.outputs] == ["float32[5,8]"]
    assert {form.site.line for form in forms.values() if form.phase == "optimizer"} == {
        line_of("optimizer", recordings.__file__)
    }
    assert [event.form.kind for event in found if event.form.phase == "step"] == ["loss", "gradients", "weights"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}])
def test_ops_that_return_nothing_have_their_writes_hashed(tmp_path, options, device):
    for name, rate in (("a", 0.1), ("b", 0.2)):
        training = Training(device, lr=rate, **options)
        with samebits.record(tmp_path / name):
            training.step(0)
    last = [[e for e in events(tmp_path / name) if e.form.phase == "optimizer"][-1] for name in "ab"]
    assert "_foreach" in last[0].form.name or "_fused" in last[0].form.name
    assert last[0].values("outputs")[0][1] != last[1].values("outputs")[0][1]


def test_levels_and_windows(tmp_path):
    def steps_with_ops(**options):
        return {event.step for event in events(recorded(tmp_path, **options)) if event.form.kind == "op"}

    assert steps_with_ops() == set(range(6))
    assert steps_with_ops(steps="2:4") == steps_with_ops(steps=range(2, 4), level="step") == {2, 3}
    assert steps_with_ops(level="step") == set()
    assert Trace(tmp_path).ordered[0].steps == 6


@pytest.mark.parametrize("device", DEVICES)
def test_step_level_leaves_the_bits_alone_and_sees_a_change(tmp_path, device):
    plain = Training(device)
    losses = [plain.step(number) for number in range(3)]
    with samebits.record(tmp_path / "x", level="step"):
        watched = Training(device)
        assert samebits.digest([watched.step(number) for number in range(3)]) == samebits.digest(losses)
    a, b = (recorded(tmp_path / str(by), shifted_at(4, by), device=device, level="step") for by in (0.0, 1.0))
    found = samebits.diff(a, b)
    assert (found.verdict, found.first_difference.step, found.summary) == ("different", 4, "the loss differs")


@pytest.mark.parametrize(
    "options", [{"level": "all"}, {"steps": "3"}, {"steps": "4:2"}, {"steps": "-1:2"}, {"steps": 3}]
)
def test_bad_options_are_named_and_cost_no_trace(tmp_path, options):
    before = events(recorded(tmp_path))
    with pytest.raises(samebits.SamebitsError, match=f"{next(iter(options))} is {next(iter(options.values()))!r}"):
        recorded(tmp_path, **options)
    assert len(events(tmp_path)) == len(before)


def test_a_new_trace_replaces_the_old_and_nothing_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    recorded(tmp_path, count=5)
    assert Trace(recorded(tmp_path, count=2)).ordered[0].steps == 2
    assert (tmp_path / "notes.txt").read_text() == "mine"
    with pytest.raises(samebits.SamebitsError, match="Can't write a trace"):
        recorded(tmp_path / "notes.txt")


def test_marks_take_over_from_optimizers(tmp_path):
    with samebits.record(tmp_path):
        training = Training()
        for _ in range(3):
            training.step(0)
            training.step(1)
            samebits.mark_step()
    # Until the first mark, each optimizer call ended a step.
    assert Trace(tmp_path).ordered[0].steps == 2 + 2


def test_an_error_ends_the_recording_and_marks_the_trace(tmp_path):
    with pytest.raises(ZeroDivisionError), samebits.record(tmp_path / "a"):
        Training().step(0)
        raise ZeroDivisionError
    assert not torch._C._len_torch_dispatch_stack() and not nn.modules.module._global_forward_hooks
    found = samebits.diff(tmp_path / "a", recorded(tmp_path / "b"))
    assert found.verdict == "inconclusive" and "ends in an error after 1 step" in found.summary


def test_batches_are_recorded_as_consumed(tmp_path):
    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 12

        def __getitem__(self, index):
            time.sleep(os.urandom(1)[0] / 20_000)
            return torch.full((2,), index).sin()

    for workers in (0, 2):
        with samebits.record(tmp_path / str(workers)):
            for _ in torch.utils.data.DataLoader(Slow(), batch_size=2, num_workers=workers):
                samebits.mark_step()
    assert [event.form.kind for event in events(tmp_path / "2")] == ["batch"] * 6
    assert samebits.diff(tmp_path / "0", tmp_path / "2").verdict == "identical"


def test_ops_in_other_threads_count(tmp_path):
    for name, value in (("a", 1.0), ("b", 1.0), ("c", 2.0)):
        with samebits.record(tmp_path / name):
            thread = threading.Thread(target=lambda value=value: torch.full((3,), value).exp())
            thread.start()
            thread.join()
    assert samebits.diff(tmp_path / "a", tmp_path / "b").verdict == "identical"
    assert "in another thread" in samebits.diff(tmp_path / "a", tmp_path / "c").summary


def test_compiled_code_stays_compiled(tmp_path):
    graphs = []
    doubled = torch.compile(lambda x: x * 2 + 1, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    for name, value in (("a", 1.0), ("b", 2.0)):
        with samebits.record(tmp_path / name):
            samebits.mark_step(doubled(torch.ones(3)), value)
    assert len(graphs) == 1
    assert samebits.diff(tmp_path / "a", tmp_path / "b").verdict == "different"


@pytest.mark.parametrize("level", ["op", "step"])
def test_code_that_inspects_or_transforms_runs_as_it_does_alone(tmp_path, level):
    def shown(x):
        repr(x)
        return x.square().sum()

    def drawn(x):
        return x * random.uniform(0, 1) + torch.from_numpy(np.random.rand(2))

    def run():
        random.seed(0)
        torch.manual_seed(0)
        torch.compiler.reset()
        gradients = torch.func.vmap(torch.func.grad(shown))(torch.randn(3, 2))
        listed = pickle.loads(pickle.dumps(torch.Tensor.tolist))(gradients)
        return listed, torch.compile(drawn, backend="eager", fullgraph=True)(gradients).tolist()

    with samebits.record(tmp_path, level=level):
        inside = run()
    assert inside == run()


def test_a_recorded_tensor_can_still_be_resized(tmp_path):
    with samebits.record(tmp_path):
        assert len(torch.tensor([1.0, 2.0]).resize_(100)) == 100


def test_a_run_may_remove_its_working_folder(tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    with samebits.record(tmp_path / "trace"):
        gone.rmdir()
        torch.save({"name": "a"}, tmp_path / "last.pt")
    assert [os.path.basename(path) for path in Trace(tmp_path / "trace").files] == ["last.pt"]


def test_an_activations_unused_noise_is_not_compared(tmp_path):
    with samebits.record(tmp_path):
        nn.functional.rrelu(torch.ones(4))
    (form,) = [event.form for event in events(tmp_path) if "rrelu" in event.form.name]
    assert len(form.outputs) == 1


def test_a_layer_whose_code_is_generated_has_the_users_line(tmp_path):
    layer = pytest.importorskip("torch_geometric.nn").GCNConv(2, 2)
    with samebits.record(tmp_path):
        layer(torch.ones(3, 2), torch.tensor([[0, 1], [1, 2]]))  # convolution
    forms = [event.form for event in events(tmp_path)]
    assert {(form.site.file, form.site.line) for form in forms} == {(__file__, line_of("convolution"))}
    assert next(form for form in forms if form.module == "GCNConv.aggr_module").site.via.startswith("torch_geometric")


ENDLESS = """
import sys, torch, samebits
x = torch.ones(3)
for step in range(int(sys.argv[1])):
    x = x.sin() + 1
    samebits.mark_step(x)
    print(step, flush=True)
"""


def record_command(folder, *words):
    (folder / "loop.py").write_text(ENDLESS)
    return [sys.executable, "-m", "samebits", "record", "-o", *words]


def test_a_trace_survives_a_kill_and_a_full_disk(tmp_path):
    def small_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))

    command = record_command(tmp_path, "killed", "loop.py", "1000000000")
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as child:
        while int(child.stdout.readline()) < 50:
            pass
        child.kill()
    assert Trace(tmp_path / "killed").ordered[0].steps > 50

    command = record_command(tmp_path, "full", "loop.py", "2000")
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, preexec_fn=small_disk)
    assert done.returncode == 0 and done.stdout.endswith("1999\n") and done.stderr.count("the run goes on") == 1
    assert 50 < Trace(tmp_path / "full").ordered[0].steps < 2000
    found = samebits.diff(tmp_path / "killed", tmp_path / "full")
    assert found.verdict == "inconclusive" and "cut short" in found.summary and found.compared.steps > 50


def test_the_command_stops_the_script_when_asked(tmp_path):
    command = record_command(tmp_path, "t", "--stop-after", "3", "--steps", "1:2", "--reproducible", "loop.py", "99")
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 0
    (stream,) = Trace(tmp_path / "t").ordered
    assert (stream.steps, stream.end, stream.environment["launcher"]) == (3, "stopped", True)
    assert {event.step for event in stream if event.form.kind == "op"} == {1}


def test_a_closures_gradients_are_those_of_its_own_step(tmp_path):
    def record(name, last_gradient):
        weight = torch.zeros(2, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.0)
        with samebits.record(tmp_path / name, level="step"):
            for gradient in (1.0, 2.0, last_gradient):
                optimizer.step(closure=functools.partial(setattr, weight, "grad", torch.full((2,), gradient)))
        return tmp_path / name

    found = samebits.diff(record("a", 3.0), record("b", 4.0))
    assert str(found).startswith("DIFFERENT from step 2: the gradients differ")


def test_a_default_generator_is_known_when_an_op_is_given_it(tmp_path):
    for name, given in {"implied": {}, "given": {"generator": torch.default_generator}}.items():
        with samebits.record(tmp_path / name):
            torch.rand(3, **given)
    implied, given = (
        [(note.kind, note.subject) for note in Trace(tmp_path / name).notes] for name in ("implied", "given")
    )
    assert implied == given != []
