"""Each row of `samebits.launcher.libraries` against the real library. `make libraries` runs those that need one."""

import json
import subprocess

import pytest

from samebits.launcher import libraries
from tests.launcher.test_run import PLAIN, RUN, SCRIPTS, start
from tests.launcher.test_run_streams import distinct, script

LOOPBACK_ONLY = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@pytest.fixture
def printed(tmp_path):
    """The last line that a command prints."""
    # With this file, Ray doesn't try to find out which cloud it is on.
    script(tmp_path, "max_workers: 0\n", "ray_bootstrap_config.yaml")

    def run(launcher, *arguments):
        done = start(launcher, *arguments, cwd=tmp_path, HOME=str(tmp_path), **OFFLINE)
        assert done.returncode == 0 and "samebits" not in done.stderr, done.stderr
        return done.stdout.splitlines()[-1]

    return run


def test_lookups():
    assert "jitted" in libraries.advice_for("numba") and "maintain_order" in libraries.order_advice_for("polars")
    assert libraries.advice_for("wandb") is None and libraries.order_advice_for("numba") is None
    asked = ("datasets", "datasets.arrow_dataset", "datasets.fingerprint", "torch.distributed.elastic.x", "torchx.y")
    assert list(map(libraries.launcher_seeds, asked)) == [True, True, False, False, False]


@pytest.mark.libraries
@pytest.mark.parametrize("name", [name for name, row in libraries.LIBRARIES.items() if row.advice])
def test_a_librarys_draws_repeat_differ_and_follow_the_scripts_seed(name, printed):
    if name == "ray" and subprocess.run(["sh", "-c", "unshare -rn ip link set lo up"]).returncode:
        pytest.skip("Ray runs only in a network namespace of its own, and there is none here")

    def draws(launcher, *seed):
        inside = LOOPBACK_ONLY if name == "ray" else []
        return list(map(str, json.loads(printed([*inside, *launcher], SCRIPTS / "libraries.py", name, *seed))))

    first, seeded = draws(RUN), [*draws(RUN, "1"), *draws(RUN, "2")]
    assert draws(RUN) == first and len({*first, *seeded}) == 3 * len(first)
    assert not set(draws(PLAIN)) & set(draws(PLAIN))


@pytest.mark.libraries
def test_datasets_does_not_take_changed_code_from_its_cache(tmp_path, printed):
    text = """
import os, sys, threading, datasets
if not os.path.exists("rows"):
    datasets.Dataset.from_dict({"x": [1, 2]}).save_to_disk("rows")
class Scale:
    def __reduce__(self):
        raise TypeError("as for a connection")
    def __call__(self, row):
        return {"x": row["x"] * int(sys.argv[1])}
print(list(datasets.load_from_disk("rows").map(Scale())["x"]))
"""
    assert [printed(RUN, script(tmp_path, text), factor) for factor in "223"] == ["[2, 4]", "[2, 4]", "[3, 6]"]


@pytest.mark.libraries
def test_a_resumed_study_goes_on_as_an_unbroken_one(tmp_path, printed):
    text = """
import random, sys, optuna
storage, trials, jobs, seed = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), eval(sys.argv[4])
sampler = optuna.samplers.TPESampler(seed=seed)
study = optuna.create_study(study_name="s", storage=f"sqlite:///{storage}", sampler=sampler, load_if_exists=True)
study.optimize(lambda trial: trial.suggest_float("x", 0, 1) and random.random(), n_trials=trials, n_jobs=jobs)
print(*(f"{trial.params['x']} {trial.value}" for trial in study.trials))
"""
    study = script(tmp_path, text)
    resumed = [printed(RUN, study, "a.db", "2", "1", "None") for _ in range(2)][-1]
    assert distinct(resumed) and resumed == printed(RUN, study, "b.db", "4", "1", "None")
    assert distinct([printed(RUN, study, "c.db", "2", "2", "5") for _ in range(2)][-1])
    ours, plain = (printed(each, study, name, "3", "1", "5") for each, name in ((RUN, "d.db"), (PLAIN, "e.db")))
    assert ours.split()[::2] == plain.split()[::2], "a sampler's own seed is kept"


@pytest.mark.libraries
def test_an_environments_seed_counts_for_its_action_space(tmp_path, printed):
    text = """
import sys, gymnasium
env = gymnasium.make("Pendulum-v1")
env.reset(seed=int(sys.argv[1]))
print(env.action_space.sample()[0])
"""
    assert distinct(*(printed(RUN, script(tmp_path, text), seed) for seed in "12"))


@pytest.mark.libraries
def test_the_modes_seed_counts_for_polars(tmp_path, printed):
    text = """
import sys, polars, samebits
samebits.set_seed(int(sys.argv[1]))
print(polars.Series(range(10**6)).sample(1)[0])
"""
    assert distinct(*(printed(RUN, script(tmp_path, text), seed) for seed in "12"))


@pytest.mark.libraries
def test_a_job_of_a_hydra_sweep_draws_what_it_draws_alone(tmp_path, printed):
    text = """
import random, hydra, numpy as np
@hydra.main(version_base=None)
def main(config):
    random.seed(config.seed)
    print(np.random.default_rng().random(), np.random.rand())
    np.random.default_rng(0)
main()
"""
    app = script(tmp_path, text)
    assert printed(RUN, app, "-m", "+seed=1,2") == printed(RUN, app, "+seed=2") != printed(RUN, app, "+seed=1")


@pytest.mark.libraries
def test_so_does_a_job_in_another_process_and_no_two_jobs_draw_alike(tmp_path, printed):
    text = """
import pathlib, random, hydra, numpy as np
@hydra.main(version_base=None)
def main(config):
    for seed in config.seed, 2:
        random.seed(seed)
        with open(f"{config.out}-{config.seed}-{config.fold}.txt", "a") as file:
            print(np.random.default_rng().random(), np.random.rand(), file=file)
    print("done")
main()
"""
    app, plugin = script(tmp_path, text), ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    printed(RUN, app, "-m", *plugin, "+out=sweep", "+seed=1,2", "+fold=1,7")
    printed(RUN, app, "+out=alone", "+seed=2", "+fold=1")
    jobs = {path.stem: path.read_text() for path in tmp_path.glob("*.txt")}
    assert jobs.pop("alone-2-1").splitlines()[0] == jobs["sweep-2-1"].splitlines()[0]
    assert len(jobs) == 4 and distinct(*jobs.values())


@pytest.mark.libraries
def test_an_unknown_library_can_jit_and_pickle_what_it_took_from_random(tmp_path, printed):
    library = "from random import random\nimport numba\n@numba.njit\ndef noise():\n    return random()"
    script(tmp_path, library, "site-packages/unknown.py")
    text = """
import random, sys, cloudpickle
sys.path.append("site-packages")
import unknown
print(unknown.noise(), cloudpickle.loads(cloudpickle.dumps(lambda: random.random()))())
"""
    assert printed(RUN, script(tmp_path, text)) == printed(RUN, script(tmp_path, text))


ORDERS = {
    "polars": """
import polars
column = polars.Series([str(i) for i in range(50)] * 2)
print(json.dumps([column.unique().to_list(), column.unique(maintain_order=True).to_list()]))
""",
    "tokenizers": """
import tokenizers
vocab = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(50)})).get_vocab()
print(json.dumps([list(vocab), sorted(vocab, key=vocab.get)]))
""",
}


@pytest.mark.libraries
@pytest.mark.parametrize("name", [name for name, row in libraries.LIBRARIES.items() if row.order_advice])
def test_an_order_varies_under_the_launcher_until_the_advice_is_followed(name, tmp_path, printed):
    first, second = (json.loads(printed(RUN, script(tmp_path, "import json" + ORDERS[name]))) for _ in range(2))
    assert first[0] != second[0] and first[1] == second[1]
