"""`samebits replay` on scripts with planted faults. Each strikes in step 6, in row 5."""

import re
import shutil
from pathlib import Path

import pytest
import torch

from samebits.formats import snapshot
from tests.docs.pages import ROOT, blocks
from tests.recordings import line_of
from tests.tools.replay.running import LOOP, SCRIPTS, saved

thorough = pytest.mark.thorough
RANKS = SCRIPTS / "ranks.py"


def place(mark, op, module):
    return {"file": str(LOOP), "line": line_of(mark, LOOP), "op": op, "module": module}


def rows(found):
    return [(row["rank"], row["batch"], row["row"]) for row in found["rows"]]


@pytest.mark.parametrize(
    ("words", "expected", "phase", "reached"),
    [
        ("exp", place("exp", "aten.exp.default", "Net"), "forward", "loss"),
        ("sqrt", place("sqrt", "aten.div.Tensor", "Net"), "backward", "gradient"),
        ("mask", place("softmax", "aten._softmax.default", "Net"), "forward", "loss"),
        ("exp abort", place("exp", "aten.exp.default", "Net"), "forward", "loss"),
        ("eps", place("step", "aten.addcdiv_.default", ""), "optimizer", "weights"),
    ],
)
def test_the_op_that_made_it_is_named(forks, words, expected, phase, reached):
    found = forks.both("nonfinite", *words.split())
    step = 0 if words == "eps" else 6
    assert saved() == [(step, "nonfinite")]
    assert (found["verdict"], found["step"], found["first_nonfinite"]) == ("identical", step, expected)
    assert [found["origin"][key] for key in ("source", "phase", "reached")] == ["op", phase, reached]


def test_a_nan_in_the_data_is_no_ops_fault(forks):
    found = forks.both("nonfinite", "nan", "loader")
    assert found["origin"]["source"] == "batch" and "in row 5." in found["origin"]["summary"]
    assert found["first_nonfinite"]["module"] == "Net.first"


def test_a_masks_infinity_is_no_fault(forks):
    found = forks.both("3", "mask")
    assert (found["verdict"], found["first_nonfinite"], found["same_update"]) == ("identical", None, True)


@thorough
def test_a_later_update_that_makes_a_nan_is_found_in_two_goes(forks):
    found = forks.both("nonfinite", "late_eps")
    assert (found["step"], found["origin"]["source"]) == (6, "weight") and "--snapshot 5" in found["notes"][-1]
    assert forks.both("5", "late_eps")["first_nonfinite"] == place("step", "aten.addcdiv_.default", "")


def test_a_spike_with_all_that_a_step_can_begin_with(forks):
    words = "label", "accumulate", "loader", "workers", "draws", "norm", "evaluate", "decay"
    found = forks.both("nonfinite,spike", *words, options=["--reproducible", "--level", "step"])
    assert (found["verdict"], found["step"], found["reason"], found["same_update"]) == ("identical", 6, "spike", True)
    assert rows(found) == [(0, 1, 5)] and found["loss"] > 100 * found["usual_loss"]


def test_the_module_that_grew_is_named_first(forks):
    found = forks.both("spike", "grow", options=[])
    assert [each["module"] for each in found["modules"] if each["measure"] == "output"] == ["Net.first"]


@pytest.mark.parametrize("form", ["plain", pytest.param("fused", marks=thorough)])
def test_a_scalers_overflow_is_no_fault(forks, form):
    found = forks.both("nonfinite,0,3", "scaler", form)
    assert saved() == [(0, "step"), (3, "step")]
    assert (found["verdict"], found["first_nonfinite"]) == ("identical", None)
    # A fused optimizer is called even for a step that it skips.
    assert any("routine" in note for note in found["notes"]) == (form == "fused")
    scales = [snapshot.read(path).scaler["scale"] for _, path in snapshot.files_in(Path("trace"))]
    assert scales[1] < 2**17


def test_a_fault_is_found_although_the_scaler_skips_its_step(forks):
    found = forks.both("nonfinite", "scaler", "exp")
    assert (found["verdict"], found["first_nonfinite"]) == ("identical", place("exp", "aten.exp.default", "Net"))


@pytest.mark.parametrize(
    ("word", "kind", "evidence"),
    [
        ("schedule", "missing_state", "was 1.6 in the recorded step and is 1.0 now"),
        pytest.param("stateful", "missing_state", "Net.calls was 7", marks=thorough),
        ("counter", "missing_state", ""),
        pytest.param("unseeded", "unrepeatable", "", marks=thorough),
    ],
)
def test_missing_state_is_told_as_such(forks, word, kind, evidence):
    found = forks.both("6", word)
    assert (found["verdict"], found["cause"]["kind"], found["cause"]["confirmed"]) == ("different", kind, True)
    assert evidence in "".join(found["cause"]["evidence"]) and found["differences"][0] == "the loss"


@thorough
def test_one_nan_does_not_prove_that_another_is_the_same_step(forks):
    found = forks.both("nonfinite", "exp", "counter")
    assert (found["verdict"], found["first_nonfinite"], found["differences"]) == (
        *("different", None),
        ["the model's output"],
    )


@pytest.mark.parametrize("level", ["op", pytest.param("step", marks=thorough)])
def test_a_one_off_result_is_confirmed_only_by_the_ops_digests(forks, level):
    cause = forks.both("6", "sigmoid", options=["--level", level], SAMEBITS_GLITCH="1")["cause"]
    assert (cause["kind"], cause["confirmed"]) == ("one_off", level == "op")
    assert cause["line"] == (line_of("sigmoid", LOOP) if level == "op" else None)


@pytest.mark.parametrize(("word", "when"), [("label", "spike"), pytest.param("exp", "nonfinite", marks=thorough)])
def test_a_fault_on_one_rank_is_saved_and_replayed_on_both(forks, word, when):
    found = forks.both("nonfinite,spike", "ddp", word, script=RANKS)
    assert saved() == [(6, when)] * 2 and found["verdict"] == "identical" and rows(found) == [(1, 0, 5)]
    if word == "exp":
        assert found["first_nonfinite"] == place("exp", "aten.exp.default", "DistributedDataParallel.module")
        assert found["origin"]["rank"] == 1
    snapshot.files_in(Path("trace"))[0][1].unlink()
    assert "lacks rank" in forks.replay("trace", RANKS, "ddp").output


def test_what_cant_be_replayed_gets_a_clear_error(forks):
    def error(*words):
        done = forks.replay(*words)
        assert done.exit_code == 2 and "Traceback" not in done.output
        return done.output

    forks.record("--level", "step", "--snapshot", "2", LOOP)
    ((_, first),) = snapshot.files_in(Path("trace"))
    assert "has no snapshot of step 3. It has step 2." in error("--step", "3", "trace", LOOP)
    assert "first.weight was float32[16, 4] and is float32[24, 4]" in error("trace", LOOP, "wider")
    assert "it has gained norm.weight" in error("trace", "--step", "2", LOOP, "norm")
    Path("empty.py").write_text("print('nothing to do')")
    assert "ended before it had run the snapshot's step" in (said := error("trace", "empty.py")) and "nothing" in said
    assert "There is no trace" in error("nowhere", LOOP)

    forks.record("--level", "step", LOOP)
    assert "has no snapshot." in error("trace", LOOP) and saved("trace/earlier-1") == [(2, "step")]
    shutil.copy(moved := Path("trace/earlier-1", first.name), first)
    assert "from another recording" in error("trace", LOOP)
    data = bytearray(moved.read_bytes())
    data[-100] ^= 1
    moved.write_bytes(data)
    assert "fails its checksum" in error("trace/earlier-1", LOOP)


@thorough
def test_an_edit_matters_only_if_it_changes_the_step(forks):
    script = Path(shutil.copy(LOOP, "train.py")).absolute()
    forks.record("--level", "step", "--snapshot", "4", script)
    script.write_text("# A note.\nprint('hello')\n" + LOOP.read_text().replace("loss = F.mse", "loss = 1 * F.mse"))
    assert forks.replayed("trace", script)["verdict"] == "identical"
    script.write_text(LOOP.read_text().replace(".relu()", ".tanh()"))
    assert forks.replayed("trace", script)["cause"]["kind"] == "changed_code"
    script.write_text(LOOP.read_text().replace("Net", "Other"))
    assert "trains Net" in forks.replay("trace", script).output


@pytest.mark.parametrize(
    ("kind", "step"),
    [("nanogpt", 4), ("gan", 5), ("by_hand", 3)]
    + [
        pytest.param(*each, marks=thorough)
        for each in [("gan", 4), ("bare", 0), ("bare", 3), ("mixup", 5), ("graphs", 3)]
    ],
)
def test_other_loops(forks, kind, step):
    found = forks.both(str(step), kind, script=SCRIPTS / "frameworks.py")
    assert (found["verdict"], found["step"]) == ("identical", step) and found["same_update"] is not False


@thorough
@pytest.mark.parametrize("when", ["4", "nonfinite"])
def test_across_hardware_a_step_replays_with_other_threads_and_instructions(forks, when):
    words = "exp", "norm", "draws", "loader"
    forks.record("--across", "hardware", "--snapshot", when, LOOP, *words, OMP_NUM_THREADS="2")
    found = forks.replayed("trace", LOOP, *words, ATEN_CPU_CAPABILITY="default")
    assert found["verdict"] == "identical" and (when == "nonfinite" or found["same_update"])
    ((_, path),) = snapshot.files_in(Path("trace"))
    header = path.read_bytes()[8 : 8 + int.from_bytes(path.read_bytes()[:8], "little")]
    assert b"cpu" not in header and b"cuda" not in header


@thorough
def test_below_that_level_the_recorded_threads_and_instructions_are_taken(forks):
    forks.record("--snapshot", "4", LOOP, "norm", "exp", OMP_NUM_THREADS="2", ATEN_CPU_CAPABILITY="default")
    assert forks.replayed("trace", LOOP, "norm", "exp")["verdict"] == "identical"


@pytest.mark.gpu
@pytest.mark.parametrize("when", ["4", "nonfinite"])
def test_a_gpus_step_replays_on_the_gpu_and_on_a_cpu(forks, when):
    assert torch.cuda.is_available()
    words = "cuda", "exp", "norm", "draws", "accumulate"
    assert forks.both(when, *words, options=["--across", "hardware"])["verdict"] == "identical"
    found = forks.replayed("trace", LOOP, *words, CUDA_VISIBLE_DEVICES="")
    assert found["verdict"] == "identical" and (when == "nonfinite" or found["same_update"])
    assert found["first_nonfinite"] == (place("exp", "aten.exp.default", "Net") if when == "nonfinite" else None)


@pytest.mark.gpu
@pytest.mark.parametrize("words", ["sqrt", "exp scaler fused", "exp loader workers accumulate decay"])
def test_on_a_gpu(forks, words):
    found = forks.both("nonfinite", "cuda", *words.split(), options=["--reproducible", "--level", "step"])
    assert (found["verdict"], found["first_nonfinite"]["line"]) == ("identical", line_of(words.split()[0], LOOP))


def shown_in_the_guide(forks, *options, record=None, replay=None):
    """Each command's output in the guide, and as it is."""
    shutil.copytree(ROOT / "examples", "examples")
    forks.record(*options, "examples/blowup.py", CUDA_VISIBLE_DEVICES="", **record or {})
    for block in blocks("docs/guides/replay.md", "console"):
        command, _, output = block.partition("\n")
        yield output, forks.replay(*command.split()[3:], CUDA_VISIBLE_DEVICES="", **replay or {}).output


@thorough
def test_the_guide_shows_what_is_printed(forks):
    first, second = shown_in_the_guide(forks, "--level", "step", "--snapshot", "nonfinite,spike")
    assert first[0] == first[1]
    # The figures depend on the CPU.
    shown, printed = (re.sub(r"(is|against) [\d.,]+", "", text) for text in second)
    assert shown == printed


@thorough
def test_the_guides_step_replays_on_another_machine(forks):
    options = "--across", "hardware", "--snapshot", "nonfinite"
    machines = {"record": {"OMP_NUM_THREADS": "2"}, "replay": {"ATEN_CPU_CAPABILITY": "default"}}
    shown, printed = next(shown_in_the_guide(forks, *options, **machines))
    assert shown.splitlines()[:4] == printed.splitlines()[:4]
