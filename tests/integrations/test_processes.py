import json
import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import samebits
from samebits.formats import report
from tests.integrations.processes import KILLED_AT, SAVED_AT

ROOT = Path(__file__).parents[2]


def needs(*packages):
    return pytest.mark.skipif(not all(map(find_spec, packages)), reason=f"needs {', '.join(packages)}")


@pytest.fixture(scope="module")
def results():
    """One process serves all tests, since the frameworks import much the same."""
    paths = os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT)])
    environment = os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.integrations.processes"]

    def results(*arguments):
        print(json.dumps([os.getcwd(), *arguments]), file=server.stdin, flush=True)
        return json.loads(server.stdout.readline())

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as server:
        yield results
    assert server.returncode == 0


@pytest.mark.thorough
@pytest.mark.parametrize(
    "framework",
    [
        pytest.param("lightning", marks=needs("lightning", "torchdata")),
        pytest.param("transformers", marks=needs("transformers", "accelerate")),
    ],
)
def test_a_killed_run_resumes_to_the_unbroken_runs_weights(results, framework):
    found = results(framework)
    for runs in found.values():
        assert -signal.SIGKILL in runs["killed"]["statuses"] and "value" not in runs["killed"]
        assert {*runs["whole"]["statuses"], *runs["resumed"]["statuses"]} == {0}
    assert found["control"]["resumed"]["value"] != found["control"]["whole"]["value"]
    for name in ("ours", "ranks"):
        assert found[name]["resumed"] == found[name]["whole"] and not found[name]["resumed"]["warnings"]
        whole, killed = Path(name, "whole", "samebits"), Path(name, "broken", "samebits")
        resumed = killed / f"from-step-{SAVED_AT}"
        assert all(report.read(folder)["deterministic"] for folder in (whole, killed, resumed))
        compared = [samebits.diff(*pair) for pair in ((whole, resumed), (killed, resumed))]
        assert [(each.verdict, each.first_difference, each.compared.steps) for each in compared] == [
            ("identical", None, 8 - SAVED_AT),
            ("inconclusive", None, KILLED_AT - SAVED_AT),
        ]


@pytest.mark.thorough
@needs("transformers", "accelerate")
def test_distilgpt2_fine_tunes_twice_to_the_same_bits(results):
    import huggingface_hub

    files = ["config.json", "model.safetensors", "tokenizer.json"]
    try:
        paths = [huggingface_hub.hf_hub_download("distilbert/distilgpt2", name) for name in files]
    except Exception as error:
        pytest.skip(f"can't fetch distilbert/distilgpt2: {error!r:.200}")
    found = results("pretrained", os.path.dirname(paths[0]))
    a, b, c, d = (found[name]["value"] for name in "abcd")
    assert a == b and a["after"] != a["before"] and not found["a"]["warnings"]
    # The Trainer alone seeds too late for the new head.
    assert c["before"] == d["before"] == a["before"] and c["after"] != d["after"]
    compared = samebits.diff("a/_samebits", "b/_samebits")
    assert (compared.verdict, compared.compared.steps) == ("identical", 2)
    assert report.read("a/_samebits")["deterministic"]
