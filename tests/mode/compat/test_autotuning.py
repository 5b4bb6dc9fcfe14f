"""Triton's real autotuner around an interpreted kernel, with a scripted clock."""

import json
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import samebits
from samebits.errors import FormatError, SamebitsWarning
from samebits.formats import report, tuning
from samebits.launcher import command, handover, like, plan
from samebits.mode import stack
from samebits.mode.settings import Settings
from samebits.runtime import autotuners

triton = pytest.importorskip("triton")

SAMPLE = Path(__file__).parents[1] / "samples" / "tuning_v1.json"
SOURCE = """
import torch, triton, triton.language as tl

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
timed, winner = [], [256]

@triton.jit
def total(x, out, n: tl.constexpr, BLOCK: tl.constexpr):
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        sums += tl.load(x + at, at < n, 0.0)
    tl.store(out, tl.sum(sums))
    tl.store(out + 1, BLOCK)

def tuned(configs=((32, 1), (128, 4), (256, 8)), hook=None, **options):
    launched = []

    def clock(call, quantiles):
        call()
        timed.append(launched[-1])
        return [float(launched[-1] != winner[0])] * 3

    def grid(meta):
        launched.append(meta["BLOCK"])
        return (1,)

    listed = [triton.Config({"BLOCK": block}, num_warps=warps, pre_hook=hook) for block, warps in configs]
    kernel = triton.autotune(listed, ["n"], do_bench=clock, **options)(total)

    def call(n=1000):
        out = torch.zeros(2, device=DEVICE)
        kernel[grid](torch.ones(n, device=DEVICE), out, n=n)
        assert out[0] == n
        return int(out[1])

    call.kernel = kernel
    return call

if __name__ == "__main__":
    import samebits
    with samebits.reproducible():
        print(tuned()(), len(timed))
"""


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    (tmp_path / "kernels.py").write_text(SOURCE)
    monkeypatch.setattr(autotuners, "platform", lambda: ("CPU", "3.6.0"))
    return SimpleNamespace(**runpy.run_path(str(tmp_path / "kernels.py"), run_name="kernels"))


def misfit(*blocks):
    def hook(arguments):
        if arguments["BLOCK"] in blocks:
            raise triton.runtime.errors.OutOfResources(2, 1, "shared memory")

    return hook


def edited(tmp_path, **fields):
    (tmp_path / "t.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | fields))
    return tmp_path / "t.json"


@pytest.mark.parametrize("winner", [32, 256])
def test_timing_decides_only_outside_the_mode(winner, kernels, tmp_path):
    kernels.winner[0], call = winner, kernels.tuned()
    assert call() == winner and len(kernels.timed) == 3
    with samebits.reproducible(run_dir=tmp_path):
        assert [call(), call(), call(50)] == [128] * 3 and len(kernels.timed) == 3
        with samebits.reproducible(deterministic=False):
            assert call() == winner
    assert call(50) == winner and len(kernels.timed) == 6
    listed = ["kernels.total: BLOCK=128, num_warps=4, num_ctas=1, num_stages=3 (rule)"]
    assert report.read(tmp_path)["triton_configs"] == listed


def test_the_disk_cache_is_not_consulted(kernels):
    call = kernels.tuned()
    call.kernel.cache_results, call.kernel.check_disk_cache = True, lambda *args: pytest.fail("read")
    with samebits.reproducible():
        assert call() == 128


def test_the_rule_minds_pruning_hooks_and_what_fits(kernels):
    def prune(configs, positional, **named):
        assert set(positional) == {"x", "out"}
        return [config for config in configs if config.kwargs["BLOCK"] <= named["n"]]

    seen = []
    with samebits.reproducible():
        call = kernels.tuned(
            hook=lambda given: seen.append(given["BLOCK"]), prune_configs_by={"early_config_prune": prune}
        )
        assert [call(100), call(200), call(100)] == seen == [32, 128, 32]
        assert kernels.tuned(prune_configs_by={"perf_model": lambda BLOCK, **_: -BLOCK, "top_k": 1})() == 256
        assert kernels.tuned(hook=misfit(128))() == 256 and kernels.tuned(hook=misfit(128, 256))() == 32
        with pytest.raises(triton.runtime.errors.OutOfResources):
            kernels.tuned(hook=misfit(32, 128, 256))()
    assert not kernels.timed


def test_a_table_is_replayed_and_inherited(kernels, tmp_path):
    call = kernels.tuned()
    with samebits.reproducible(tuning=SAMPLE, run_dir=tmp_path):
        assert call() == 256
        samebits.set_seed(1)
        assert samebits.reproducible(2)(call)() == 256
    with samebits.reproducible():
        assert call() == 128
        samebits.set_seed(1, tuning=SAMPLE)
        assert call() == 256
    found = report.read(tmp_path)
    assert found["triton_configs"] == ["kernels.total: BLOCK=256, num_warps=8, num_ctas=1, num_stages=3 (table)"]
    assert (found["tuning_table"], found["tuning_hash"]) == (str(SAMPLE.resolve()), tuning.read(SAMPLE).digest())
    assert like.settings(found).tuning == found["tuning_table"] and not kernels.timed
    assert like.settings(found | {"tuning_table": str(tmp_path / "gone")}).tuning is None
    assert any(line.startswith("tuning_hash") for line in like.differences(found, found | {"tuning_hash": None}))


def test_a_missing_key_gets_the_rule_and_a_warning(kernels, tmp_path):
    with samebits.reproducible(tuning=edited(tmp_path)), pytest.warns(SamebitsWarning, match="lacks.*kernels.total"):
        assert kernels.tuned()(50) == 128


def test_saving_writes_the_sample_and_the_first_choice_wins(kernels, tmp_path):
    path = tmp_path / "t.json"
    scope = stack.enter(Settings(tuning=str(path), save_tuning=True))
    try:
        with samebits.reproducible(tuning=path):
            assert kernels.tuned()() == 256 and path.read_text() == SAMPLE.read_text()
        # This scope read no table, as a slower rank would not have.
        kernels.winner[0] = 32
        assert kernels.tuned()() == 256 and kernels.tuned(((32, 1), (64, 4)))() == 32
    finally:
        stack.leave(scope)
    with samebits.reproducible(tuning=path):
        assert (kernels.tuned()(), kernels.tuned(((64, 4), (32, 1)))()) == (256, 32)


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"device_name": "A100"}, {}, "made for 'A100'"),
        ({"triton_version": "3.1"}, {}, "Triton '3.1'"),
        ({}, {"configs": ((32, 1), (64, 4))}, "which that kernel lacks"),
        ({}, {"hook": misfit(256)}, "can't run here"),
    ],
)
def test_a_mismatched_table_is_refused(fields, options, message, kernels, tmp_path):
    with samebits.reproducible(tuning=edited(tmp_path, **fields)), pytest.raises(FormatError, match=message):
        kernels.tuned(**options)()


BAD = {
    "cut short": lambda path: path.write_bytes(SAMPLE.read_bytes()[:99]),
    "limit of 4 MiB": lambda path: path.write_bytes(b" " * 5_000_000),
    'lacks "format"': lambda path: path.write_text("[]"),
    "No such file": lambda path: None,
    "format_version is 2": lambda path: edited(path.parent, format_version=2),
    r"choices\[0\] is 3": lambda path: edited(path.parent, choices=[3]),
    r"choices\[0\].key is missing": lambda path: edited(path.parent, choices=[{"kernel": "a"}]),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_table_is_refused_on_entry(message, tmp_path):
    BAD[message](tmp_path / "t.json")
    with pytest.raises(FormatError, match=f"t.json.*{message}.*--save-tuning"):
        samebits.set_seed(0, tuning=tmp_path / "t.json")
    assert not samebits.is_enabled()


def test_a_table_too_large_to_read_is_not_written(tmp_path):
    with pytest.raises(FormatError, match="limit of 4 MiB"):
        tuning.write(tmp_path / "t.json", tuning.Table("", "", {("k", "x" * 2**22): [{}]}))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_windows_editors_change_nothing(encoding, tmp_path):
    (tmp_path / "t.json").write_bytes(SAMPLE.read_text().replace("\n", "\r\n").encode(encoding))
    assert tuning.read(tmp_path / "t.json").digest() == tuning.read(SAMPLE).digest()


def test_the_format_is_documented():
    sample, page = json.loads(SAMPLE.read_text()), (Path(__file__).parents[3] / "docs/reference/formats.md").read_text()
    assert [name for name in (*sample, *sample["choices"][0]) if f"`{name}`" not in page] == []


def test_the_launcher_saves_a_table_and_hands_it_on(kernels, tmp_path, monkeypatch):
    def run(*options):
        words = [sys.executable, "-m", "samebits", "run", *options, "kernels.py"]
        done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
        return done.stdout.strip() if done.returncode == 0 else (done.returncode, done.stderr)

    assert run("--tuning", "t.json")[0] == run("--save-tuning", "no/t.json")[0] == 2
    assert run("--save-tuning", "t.json") == "256 3"
    assert [config["BLOCK"] for (config,) in tuning.read(tmp_path / "t.json").choices.values()] == [256]
    monkeypatch.chdir(tmp_path)
    planned = plan.make(command.resolve(["kernels.py"]), {"tuning": "t.json"}, None)
    assert handover.Run.load(planned.environ[handover.RUN]).settings == Settings(
        tuning=str(tmp_path / "t.json"), reductions="exact"
    )


def test_inductor_may_not_time_a_users_kernel():
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner, HeuristicType

    def tune(kind):
        launchers = [SimpleNamespace(config=triton.Config({}, num_warps=warps)) for warps in (2, 8, 4)]
        tuner = SimpleNamespace(heuristic_type=kind, launchers=launchers, fn=tune, benchmark_all_configs=lambda: 1 / 0)
        CachingAutotuner.autotune_to_one_config(tuner)
        return [launcher.config.num_warps for launcher in tuner.launchers]

    with samebits.reproducible():
        assert tune(HeuristicType.USER_AUTOTUNE) == [8] and torch._inductor.config.deterministic
        with pytest.raises(ZeroDivisionError):
            tune(HeuristicType.POINTWISE)
    with pytest.raises(ZeroDivisionError):
        tune(HeuristicType.USER_AUTOTUNE)


def test_inductor_keeps_no_timed_choice_for_a_users_kernel():
    from torch._inductor import config
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen

    class Probe:
        def __getattr__(self, name):
            raise LookupError(config.autotune_local_cache)

    for context, cached in ((samebits.reproducible(), False), (samebits.reproducible(deterministic=False), True)):
        with context, pytest.raises(LookupError, match=str(cached)):
            define = PythonWrapperCodegen.define_user_defined_triton_kernel
            define(*[Probe()] * getattr(define, "__wrapped__", define).__code__.co_argcount)
