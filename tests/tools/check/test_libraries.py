"""Causes that lie inside other libraries. Each script's first line of work is the one to name."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.libraries

POLARS = """
import polars as pl, torch
frame = pl.DataFrame({"user": [f"u{n % 40}" for n in range(200)], "spend": range(200)})
spent = frame.group_by("user"FIX).agg(pl.col("spend").max())
torch.tensor(spent["spend"].to_list()).tolist()
"""
TOKENIZERS = """
import tokenizers, torch
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(50)}, "w0"))
vocabulary = words.get_vocab()
torch.tensor([int(word[1:]) for word in FIX(vocabulary)]).tolist()
"""
NUMBA = """
import numba, numpy as np, torch
np.random.seed(0); numba.njit(lambda: FIX)()
noise = numba.njit(lambda: np.random.rand(3) + np.empty(3)[:0].sum())
torch.from_numpy(noise()).tolist()
"""
BESIDE_NUMBA = """
import numba, numpy as np, random, torch
numba.njit(lambda: np.random.seed(0) or random.seed(0))(); FIX
torch.tensor([random.random(), np.random.RandomState(0).rand()]).tolist()
"""
DATASETS = """
import datasets, torch
torch.manual_seed(0); rows = datasets.Dataset.from_dict({"x": [1.0, 2.0]})
rows.map(lambda row: {"x": torch.rand(()).item()}, cache_file_name="./mapped.arrow", load_from_cache_file=FIX)
torch.rand(2).tolist()
"""


def check(folder, script):
    (folder / "script.py").write_text(script)
    command = [sys.executable, "-m", "samebits", "check", "--json", "--runs", "2", "script.py"]
    return json.loads(subprocess.run(command, cwd=folder, capture_output=True).stdout)


@pytest.mark.parametrize(
    ("script", "fault", "fix", "kind", "named", "rerun"),
    [
        (POLARS, "", ", maintain_order=True", "order", "polars' group_by", "different"),
        (TOKENIZERS, "list", "(lambda vocab: sorted(vocab, key=vocab.get))", "order", "get_vocab", "different"),
        (NUMBA, "0", "np.random.seed(0)", "unseeded", "Numba's own generator", "identical"),
        (BESIDE_NUMBA, "pass", "random.seed(0)", "unseeded", "Python's global generator", "identical"),
        (DATASETS, "True", "False", "leftover_file", "mapped.arrow", None),
    ],
    ids=["polars", "tokenizers", "numba", "beside numba", "datasets"],
)
def test_the_librarys_call_is_named_and_the_advice_works(tmp_path, monkeypatch, script, fault, fix, kind, named, rerun):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    found = check(tmp_path, script.replace("FIX", fault))
    (cause,) = found["causes"]
    assert (cause["kind"], cause["line"], cause["confirmed"]) == (kind, 4, True) and named in cause["summary"], found
    assert (found["rerun"] and found["rerun"]["verdict"]) == rerun
    assert check(tmp_path, script.replace("FIX", fix))["verdict"] == "identical"
