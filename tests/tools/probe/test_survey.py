"""Probing the catalog's entries."""

import itertools
import json
from dataclasses import replace

import pytest
import torch

from samebits import ProbeResult, catalog
from samebits.errors import SamebitsError
from samebits.ops._core import backend
from samebits.ops._core.calls import forward
from samebits.tools.probe.survey import jobs
from samebits.tools.probe.survey.findings import ProbedEntry, Settings, exit_status, judge
from samebits.tools.probe.survey.runner import Survey
from tests.harness import overridden

TINY = Settings("cpu", runs=2, scale=1 / 256)
SAME = ProbeResult(distinct=1, runs=20, planted_noise_seen=True)
VARIES = replace(SAME, distinct=7)
EMPTY = replace(SAME, planted_noise_seen=False)
REFUSED = ProbeResult(distinct=0, runs=1, raised="RuntimeError: put_ does not have a deterministic implementation")
BROKEN = ProbeResult(distinct=0, runs=1, raised="RuntimeError: CUDA error")
NEEDS_GPU = ("attention", "cudnn_attention_backward", "flex_attention_captured_backward")


def named(name):
    return catalog.find(name)[0]


@pytest.mark.parametrize(
    ("name", "default", "mode", "verdict"),
    [
        ("index_add", VARIES, SAME, "agrees"),
        ("index_add", SAME, SAME, "not seen"),
        ("index_add", VARIES, VARIES, "disagrees"),
        ("index_add", BROKEN, VARIES, "disagrees"),
        ("index_add", VARIES, REFUSED, "disagrees"),
        ("index_add", VARIES, BROKEN, "failed"),
        ("index_add", VARIES, EMPTY, "failed"),
        ("index_add", BROKEN, SAME, "failed"),
        ("index_add", REFUSED, SAME, "failed"),
        ("matmul", SAME, SAME, "agrees"),
        ("matmul", VARIES, SAME, "disagrees"),
        ("cudnn_attention_backward", SAME, REFUSED, "agrees"),
        ("cudnn_attention_backward", VARIES, SAME, "disagrees"),
        ("cudnn_attention_backward", VARIES, BROKEN, "failed"),
        ("empty", VARIES, VARIES, "agrees"),
        ("empty", VARIES, SAME, "not seen"),
    ],
)
def test_verdict(name, default, mode, verdict):
    assert judge(named(name), default, mode, served=True, gpu=True)[0] == verdict


def test_on_a_gpu_our_kernel_must_have_run():
    assert judge(named("index_add"), VARIES, SAME, served=False, gpu=True)[0] == "disagrees"
    assert judge(named("index_add"), VARIES, SAME, served=False, gpu=False)[0] == "agrees"


@pytest.mark.parametrize(
    ("verdicts", "status"),
    [
        (["agrees", "not seen", "skipped"], 0),
        (["failed", "disagrees"], 1),
        (["agrees", "failed"], 2),
        (["skipped"], 2),
    ],
)
def test_exit_status(verdicts, status):
    assert exit_status([ProbedEntry("a", verdict, "") for verdict in verdicts]) == status


@pytest.mark.thorough
@pytest.mark.parametrize("entry", catalog.entries(), ids=lambda entry: entry.name)
def test_no_entry_disagrees_with_the_cpu(entry):
    finding = jobs.examine(entry, TINY)
    if "needs torchvision" in finding.reason:
        pytest.skip(finding.reason)
    assert finding.verdict in (["skipped"] if entry.name in NEEDS_GPU else ["agrees", "not seen"]), finding.reason


@pytest.mark.parametrize("name", [entry.name for entry in catalog.entries() if entry.owner == "samebits"])
def test_our_entrys_call_reaches_its_kernel(name, monkeypatch):
    if name in NEEDS_GPU:
        pytest.skip("test_no_entry_disagrees_with_the_gpu checks that")
    if named(name).functions[0].startswith("torchvision"):
        pytest.importorskip("torchvision")
    if name in ("index_select", "gather"):
        # They have no reference, and Triton's interpreter takes seconds over so many rows.
        monkeypatch.setattr(backend, "has_kernels", lambda _: True)
        monkeypatch.setattr("samebits.ops.indexing.aten._gather_rows", lambda: lambda x, at: x[at])
    call = jobs.call_for(name, jobs.inputs_for(TINY))
    with overridden() as ran:
        outputs = torch.utils._pytree.tree_leaves(call.fn(*call.args))
        if call.backward:
            sum(output.sum() for output in outputs).backward()
    assert ran[name]


def test_a_planted_variation_is_a_disagreement(monkeypatch):
    calls = itertools.count()
    monkeypatch.setattr(jobs, "call_for", lambda _, draw: forward(lambda x: x + next(calls), draw.values(3)))
    finding = jobs.examine(named("matmul"), TINY)
    assert (finding.verdict, finding.mode.distinct) == ("disagrees", 2)


def test_a_crash_costs_one_entry():
    class Dying:
        stopped = False

        def call(self, function, *_):
            if function.endswith(":examine"):
                raise SamebitsError("the worker process died with status -11")
            return {}

        def stop(self):
            self.stopped = True

    worker = Dying()
    assert Survey(TINY, worker).examine(named("put")) == ProbedEntry(
        "put", "failed", "the worker process died with status -11"
    )
    assert worker.stopped


def test_json_stays_valid_when_a_run_gives_nan():
    finding = ProbedEntry("a", "disagrees", "", mode=replace(VARIES, max_abs=float("inf")))
    assert json.loads(json.dumps(finding.to_dict(), allow_nan=False))["mode"]["max_abs"] == "inf"


@pytest.mark.gpu
@pytest.mark.parametrize("entry", catalog.entries(), ids=lambda entry: entry.name)
def test_no_entry_disagrees_with_the_gpu(entry):
    finding = jobs.examine(entry, Settings("cuda", runs=10))
    if finding.verdict == "skipped":
        pytest.skip(finding.reason)
    assert finding.verdict in ("agrees", "not seen"), finding
