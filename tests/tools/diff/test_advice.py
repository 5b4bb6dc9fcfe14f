"""Causes that only two recorded runs show. Each is named at its line, and following its advice makes the runs match."""

import importlib
import io
import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import samebits
from samebits.cli import main
from samebits.tools.diff.suspect import Kind
from tests.recordings import Training, line_of
from tests.tools.check.forking import Forks
from tests.tools.check.test_check import FOLLOWS_ADVICE

ROWS = torch.arange(32.0).view(8, 4) / 32


def train(model, optimizer, loader):
    for x in loader:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


def built():
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def resuming(second, loader, save=dict, restore=lambda saved: None):
    """Two epochs. The second run stops between them, and starts anew."""
    model, optimizer = built()
    batches = loader()
    train(model, optimizer, batches)
    if second:
        file, parts = io.BytesIO(), {"model": model, "optimizer": optimizer}
        torch.save({name: part.state_dict() for name, part in parts.items()} | save(), file)  # saved
        torch.manual_seed(0)
        (model, optimizer), batches = built(), loader()
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)  # loaded
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        restore(saved)
    train(model, optimizer, batches)


def with_rng():
    return {"rng": samebits.rng_state()}


def restore_rng(saved):
    samebits.set_rng_state(saved["rng"])


def state_left_out(second, fixed):
    resuming(second, lambda: ROWS.split(4), *((with_rng, restore_rng) if fixed else ()))


def state_skipped(second, fixed):
    resuming(second, lambda: ROWS.split(4), with_rng, restore_rng if fixed else bool)


def loaders_generator(second, fixed):
    order = torch.Generator()

    def restore(saved):
        restore_rng(saved)
        if fixed:
            order.set_state(saved["order"])

    save = lambda: with_rng() | ({"order": order.get_state()} if fixed else {})  # noqa: E731
    resuming(second, lambda: DataLoader(ROWS, 2, shuffle=True, generator=order.manual_seed(7)), save, restore)


def persistent_workers(second, fixed):
    options = {"num_workers": 1, "persistent_workers": not fixed, "multiprocessing_context": "fork"}
    noisy = lambda rows: torch.stack(rows) + torch.rand(4)  # noqa: E731
    resuming(second, lambda: DataLoader(ROWS, 4, collate_fn=noisy, **options), with_rng, restore_rng)  # persistent


def optimizer_skipped(second, fixed):
    training = Training()
    training.step(0)
    if second:
        saved, rng = training.save(), samebits.rng_state()
        training = Training()
        training.model.load_state_dict(saved["model"])  # model alone
        if fixed:
            training.optimizer.load_state_dict(saved["optimizer"])
        samebits.set_rng_state(rng)
    training.step(1)


def validation(second, fixed):
    model, optimizer = built()
    for _ in range(2):
        train(model, optimizer, ROWS.split(4))
        for x in DataLoader(ROWS, 4, generator=torch.Generator() if fixed else None) if second else ():  # validates
            x.sum()


def optional_draw(second, fixed):
    if second:
        with torch.random.fork_rng(enabled=fixed):
            torch.rand(1)  # optional
    torch.rand(3).tolist()


def recomputation(second, fixed):
    model, optimizer = built()

    def block(x):
        return model(x)  # recomputed

    run = lambda x: checkpoint(block, x, use_reentrant=False, preserve_rng_state=fixed)  # noqa: E731
    train(run if second else block, optimizer, ROWS.split(4))


def loaders_batch_size(second, fixed):
    train(*built(), DataLoader(ROWS, batch_size=4 if second and not fixed else 2))  # batched


def rows_in_a_batch(second, fixed):
    nn.Linear(4, 2)(ROWS[: 8 if second and not fixed else 1])  # sliced


def compiled_draw(second, fixed):
    def jitter(x):
        return x + torch.randn_like(x)  # jitter

    torch.compiler.reset()
    with torch._inductor.config.patch(fallback_random=fixed):
        ((torch.compile(jitter) if second else jitter)(torch.zeros(8)) * 2).tolist()


def switch(second, fixed):
    with torch.backends.mkldnn.flags(enabled=fixed or not second, allow_tf32=None):
        samebits.mark_step(nn.Conv2d(16, 8, 3)(torch.rand(4, 16, 16, 16)))  # convolved


def reordered(second, fixed):
    rows = [[1, 2], [3, 4]][:: -1 if second else 1]
    torch.tensor(sorted(rows) if fixed else rows)  # entered


def other_file(second, fixed):
    file = io.BytesIO()
    with samebits.tools.record.state.unwatched():
        torch.save(torch.full((3,), float(second and not fixed)), file)
    torch.load(io.BytesIO(file.getvalue())).sum()  # read


CASES = [
    (state_left_out, "rng_state", "saved", "leaves out the state of torch's generator"),
    (state_skipped, "rng_state", "loaded", "didn't restore it"),
    (loaders_generator, "rng_state", "saved", "the loader's own generator"),
    (persistent_workers, "rng_state", "persistent", "persistent workers"),
    (validation, "rng_state", "validates", "a loader in one run only"),
    (optional_draw, "rng_state", "optional", "in one run only"),
    (recomputation, "rng_state", "recomputed", "recomputation"),
    (optimizer_skipped, "checkpoint", "model alone", "not the optimizer's state"),
    (loaders_batch_size, "batch_size", "batched", "2 in one run and 4"),
    (rows_in_a_batch, "batch_size", "sliced", "1 in one run and 8"),
    (compiled_draw, "compiled", "jitter", "Inductor"),
    (switch, "setting", "convolved", "mkldnn True and False"),
    (reordered, "order", "entered", "another order"),
    (other_file, "data", "read", "loaded other values"),
]


@pytest.mark.parametrize(
    ("run", "kind", "mark", "words"),
    [pytest.param(*x, id=x[0].__name__, marks=[pytest.mark.thorough] * (x[0] is compiled_draw)) for x in CASES],
)
def test_the_cause_is_named_and_its_advice_works(diff_of, run, kind, mark, words):
    np.random.seed(0)
    found = diff_of(lambda second: run(second, False))
    assert (found.cause.kind, found.cause.line) == (kind, line_of(mark)) and words in found.cause.summary, str(found)
    found = diff_of(lambda second: run(second, True))
    assert found.verdict == "identical", str(found)


MODEL = """
import torch

def run():
    rate = {rate}  # {comment}
    x, w = torch.ones(3, 4), torch.ones(4, 2, requires_grad=True)
    for step in range(2):
        ({line}).sum().backward()
        w.data -= rate * w.grad
"""


@pytest.mark.parametrize(
    ("edit", "line"),
    [({"line": "x @ w * 3**-0.5"}, 8), ({"line": "x @ w / 3**0.6"}, 8), ({"rate": 0.25}, 5), ({"comment": "b"}, None)],
)
def test_an_edited_line(diff_of, tmp_path, monkeypatch, edit, line):
    def run(second):
        folder = tmp_path / f"copy{second}"
        folder.mkdir()
        words = {"rate": 0.5, "comment": "a", "line": "x @ w / 3**0.5"} | (edit if second else {})
        (folder / "edited.py").write_text(MODEL.format(**words))
        with samebits.tools.record.state.unwatched():
            monkeypatch.syspath_prepend(folder)
            samebits.tools.record.hooks.session.written.clear()
        monkeypatch.delitem(sys.modules, "edited", raising=False)
        importlib.import_module("edited").run()

    found = diff_of(run)
    assert (found.cause and (found.cause.kind, found.cause.line)) == (line and ("edited", line)), str(found)


def record(folder, name, *words, **variables):
    command = [sys.executable, "-m", "samebits", "record", "-o", name, *map(str, words)]
    subprocess.run(command, cwd=folder, env=os.environ | variables, check=True, capture_output=True)
    return folder / name


RANKS = """
import os, sys, torch, torch.distributed as group
size, cap = int(sys.argv[1]), float(sys.argv[2])
rank = next((rank for rank in range(1, size) if not os.fork()), 0)
group.init_process_group("gloo", init_method=f"file://{sys.argv[3]}", rank=rank, world_size=size)
torch.manual_seed(0)
net = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3)))
model = torch.nn.parallel.DistributedDataParallel(net, bucket_cap_mb=cap)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    x = torch.randn(12, 64).chunk(size)[rank] + (os.getpid() if (rank, step, sys.argv[4]) == (1, 2, "fault") else 0)
    model(x).square().mean().backward()
    optimizer.step()
group.destroy_process_group()
for _ in range(size - 1 if rank == 0 else 0):
    os.wait()
"""


@pytest.fixture
def forked_record(tmp_path, monkeypatch):
    """`samebits record`, whose script runs in a fork of a process that has imported torch and its compiler."""

    def become(target, environ):
        sys.exit(forks.run(target.argv, dict(environ), tmp_path / "output.log"))

    def record(name, *words):
        done = CliRunner().invoke(main, ["record", "-o", name, *map(str, words)], catch_exceptions=False)
        assert done.exit_code == 0, done.stderr or (tmp_path / "output.err").read_text()
        return tmp_path / name

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("samebits.launcher.command.become", become)
    # The launcher's, so that one process serves the runs with it and without.
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    with Forks("torch._dynamo") as forks:
        yield record


@pytest.mark.thorough
def test_buckets_and_the_number_of_ranks(forked_record, tmp_path):
    (tmp_path / "ranks.py").write_text(RANKS)
    numbers = itertools.count()

    def run(size, cap, *options, variant="usual"):
        name = f"run{next(numbers)}"
        return forked_record(name, *options, "ranks.py", size, cap, tmp_path / f"{name}.store", variant)

    usual = run(3, 25)
    cause = samebits.diff(usual, run(3, 0.01)).cause
    assert (cause.kind, cause.line) == ("buckets", 8)
    cured = samebits.diff(run(3, 25, "--reproducible"), run(3, 0.01, "--reproducible"))
    assert cured.verdict == "identical" and "other buckets" in cured.notes[0], str(cured)
    cause = samebits.diff(usual, run(2, 25)).cause
    assert (cause.kind, cause.line) == ("world_size", 5)
    assert samebits.diff(usual, run(3, 25)).verdict == "identical"
    found = samebits.diff(usual, run(3, 25, variant="fault"))
    assert (found.first_difference.rank, found.first_difference.step) == (1, 2)
    assert "reached ranks 0, 2 through c10d.allreduce_" in found.notes[0], str(found)


@pytest.mark.thorough
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2")
def test_instruction_sets_on_a_cpu(tmp_path):
    script = "import torch\ntorch.manual_seed(0)\ntorch.nn.Conv2d(3, 8, 3)(torch.rand(64, 3, 16, 16)).sum().item()\n"
    (tmp_path / "conv.py").write_text(script)
    usual = record(tmp_path, "usual", "conv.py")
    found = samebits.diff(usual, record(tmp_path, "limited", "conv.py", ONEDNN_MAX_CPU_ISA="SSE41"))
    assert (found.cause.kind, found.cause.line) == ("setting", 3) and "oneDNN's instruction set" in found.cause.summary
    assert "cuDNN" not in str(found)
    assert (
        samebits.diff(usual, record(tmp_path, "old", "conv.py", ATEN_CPU_CAPABILITY="default")).cause.kind
        == "environment"
    )
    assert samebits.diff(usual, record(tmp_path, "again", "conv.py")).verdict == "identical"


def test_each_kind_has_advice_that_a_test_follows():
    # `kernel` and `tf32` take a GPU: see test_a_gpu_kernel_is_named and test_tf32_is_named.
    elsewhere = {"edited", "buckets", "world_size", "environment", "kernel", "tf32"}
    elsewhere |= {"batch", "batch_mixing", "batch_draws"}  # In check/test_batches.py.
    elsewhere |= {"hardware", "outside_torch"}  # In check/test_hardware.py.
    assert {kind.name.lower() for kind in Kind} == {case[1] for case in CASES} | set(FOLLOWS_ADVICE) | elsewhere
