import itertools

import pytest
import torch

import samebits
from samebits.errors import UnsupportedError
from samebits.ops._core.calls import Call, forward
from samebits.runtime import level, usage
from samebits.runtime.flags import Flags
from samebits.tools.bench import measure as measuring
from samebits.tools.bench.measure import measure, runs_for
from samebits.tools.bench.results import VARIANTS, Measurement, Row, Settings, exit_status
from samebits.tools.bench.timing import Stopwatch


def variant_in_force():
    flags = Flags.current()
    if level.current:
        return "samebits"
    return ("flag" if flags.fill_memory else "flag_nofill") if flags.deterministic else "default"


class ScriptedWatch(Stopwatch):
    """Says that each call took what `ms` gives for the variant in force during it."""

    def __init__(self, **ms):
        super().__init__(torch.device("cpu"))
        self.ms = dict.fromkeys(VARIANTS, 10.0) | ms

    def time(self, call):
        return call(), self.ms[variant_in_force()]


def run(case, variants=VARIANTS, **ms):
    return measure(case, Settings(variants), ScriptedWatch(**ms), copy_gb_per_s=2.0)


def test_variants_take_turns_and_flags_are_put_back():
    seen, before = [], Flags.current()
    run(forward(lambda: seen.append(variant_in_force()) or torch.ones(2)))
    turns = [variant for variant, _ in itertools.groupby(seen)]
    assert turns[:4] == list(VARIANTS)
    assert all(turns.count(variant) > measuring.ROUNDS / 2 for variant in VARIANTS)
    assert Flags.current() == before
    assert not level.current


def test_ratio_and_share_of_bandwidth():
    results = run(forward(lambda: torch.ones(2), least_bytes=4_000_000), default=8.0, samebits=4.0, flag=400.0)
    assert {name: each.ratio for name, each in results.items()} == {
        "default": 1,
        "flag": 50,
        "flag_nofill": 1.25,
        "samebits": 0.5,
    }
    assert results["samebits"].bandwidth_share == 0.5
    assert (results["flag"].timed_runs, results["samebits"].timed_runs) == (3, 37)


def test_short_calls_get_more_runs_and_slow_rivals_few():
    assert [runs_for("flag", ms, 0.15) for ms in (0.0, 0.03, 3, 90)] == [200, 200, 50, 3]
    assert [runs_for("samebits", ms, 0.15) for ms in (3, 30, 90, 900)] == [50, 20, 8, 5]


def test_distinct_outputs_and_gap_are_per_variant():
    cycle = itertools.cycle([4.0, 5.0, 6.0])
    results = run(forward(lambda: torch.tensor(next(cycle) if variant_in_force() == "default" else 3.0)))
    assert (results["default"].distinct, results["default"].runs) == (3, 20)
    assert (results["samebits"].distinct, results["samebits"].runs) == (1, 20)
    assert results["samebits"].gap_to_default == 0.25


def test_mechanisms_are_those_of_one_call(monkeypatch):
    monkeypatch.setattr(usage, "_ran", usage.ran())
    usage.count("earlier", "segment")

    def call():
        if level.current:
            usage._ran.update(["index_add", "index_add/segment", "put"])
        return torch.ones(1)

    results = run(forward(call))
    assert results["samebits"].mechanisms == ["index_add/segment", "put"]
    assert results["default"].mechanisms == []


def test_refusals_and_failures_stay_in_their_variant():
    calls = itertools.count()

    def call():
        if variant_in_force() == "flag":
            torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))
        if variant_in_force() == "flag_nofill" and next(calls) > 4:
            raise ValueError("broke while timed")
        if level.current:
            raise UnsupportedError("no path")
        return torch.ones(1)

    results = run(forward(call))
    assert [each.status for each in results.values()] == ["ok", "raises", "failed", "raises"]
    assert results["flag_nofill"] == Measurement("flag_nofill", "failed", message="ValueError: broke while timed")


def test_attention_with_no_backend_left_is_a_refusal_under_the_flag_alone():
    def call():
        if variant_in_force() != "default":
            raise RuntimeError("No available kernel. Aborting execution.")
        return torch.ones(1)

    assert [each.status for each in run(forward(call)).values()] == ["ok", "raises", "raises", "failed"]


@pytest.fixture
def compiled_under(monkeypatch):
    """The variant in force at each compilation, with Dynamo real and code generation left out."""
    variants, compile_ = [], torch.compile

    def backend(graph, _inputs):
        variants.append(variant_in_force())
        return graph

    monkeypatch.setattr(torch, "compile", lambda fn, **options: compile_(fn, backend=backend, **options))
    return variants


def test_each_variant_compiles_once(compiled_under):
    x = torch.ones(3)
    case = forward(lambda x: x * 2, x, compiled=True)
    for _ in range(3):  # Past Dynamo's limit of 8 compilations of one function.
        assert {each.status for each in run(case).values()} == {"ok"}
    assert compiled_under == list(VARIANTS) * 3


def test_recompiling_while_timed_fails_the_row(compiled_under):
    sizes = itertools.chain([3, 3, 3], itertools.repeat(4))

    class Growing(Call):
        def __call__(self):
            return self.fn(torch.ones(next(sizes)))

    case = Growing(lambda x: x * 2, (), compiled=True)
    result = run(case, ("default",))["default"]
    assert result.status == "failed"
    assert "recompile" in result.message
    assert compiled_under == ["default"]


def test_eager_fallback_fails_the_row(compiled_under):
    case = forward(lambda x: x * 2, torch.ones(3), compiled=True)
    with torch.compiler.set_stance("force_eager"):
        result = run(case, ("default",))["default"]
    assert result.status == "failed"
    assert "eagerly" in result.message


@pytest.mark.parametrize(
    ("ours", "verdict", "status"),
    [
        (Measurement("samebits", ratio=0.8, distinct=1), "met", 0),
        (Measurement("samebits", ratio=0.801, distinct=1), "missed", 1),
        (Measurement("samebits", ratio=0.1, distinct=2), "missed", 1),
        (Measurement("samebits", distinct=1), None, 0),
        (Measurement("samebits", "raises"), "missed", 1),
        (Measurement("samebits", "failed"), "missed", 2),
    ],
)
def test_verdict_and_exit_status(ours, verdict, status):
    row = Row("name", "sums", 0.8, {"samebits": ours})
    row.judge()
    assert (row.verdict, exit_status([row])) == (verdict, status)


def test_the_samebits_variant_is_the_public_mode():
    states = []
    run(forward(lambda: states.append(Flags.current()) or torch.ones(1)), ("samebits",))
    with samebits.reproducible():
        assert set(states) == {Flags.current()}


@pytest.mark.gpu
def test_gpu_memory_is_split_into_output_and_scratch():
    x = torch.rand(2**17, device="cuda")  # Half a MiB, which the allocator doesn't round up.
    _, ms, peak, scratch = Stopwatch(x.device).time_and_memory(lambda: (x + 1) * 2)
    assert (peak, scratch) == (1, 0.5)
    assert ms > 0
