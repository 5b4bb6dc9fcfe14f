"""Prints what one library draws with no seed of its own: python libraries.py NAME [SCRIPT SEED]."""

import json
import os
import random
import socket
import sys
import tempfile
import time

import numpy as np


def albumentations():
    import albumentations as A

    image = np.linspace(0, 1, 192, dtype=np.float32).reshape(8, 8, 3)
    pipeline = A.Compose([A.RandomBrightnessContrast(p=1), A.GaussNoise(p=1)])
    return [float(pipeline(image=image)["image"].sum()) for _ in range(3)]


def datasets():
    import datasets

    rows = datasets.Dataset.from_dict({"x": range(30)})
    shuffled = [rows.shuffle(), rows.train_test_split()["train"], rows.to_iterable_dataset().shuffle()]
    mixed = datasets.interleave_datasets([rows, rows.select(range(5, 30))], [0.5, 0.5])
    return [[row["x"] for row in each] for each in (*shuffled, mixed)]


def gymnasium():
    import gymnasium

    envs = [gymnasium.make("Pendulum-v1") for _ in range(2)]
    return [part.tolist() for env in envs for part in (env.reset()[0], env.action_space.sample())]


def IPython():
    import nbclient
    import nbformat

    cell = nbformat.v4.new_code_cell("import random; print(random.getstate()[1][-1], random.random())")
    nbclient.NotebookClient(nbformat.v4.new_notebook(cells=[cell]), kernel_name="python3").execute()
    position, drawn = cell.outputs[0].text.split()
    assert position == "624" or "SAMEBITS_RUN" not in os.environ, "the kernel drew from the global generator"
    return [drawn]


def networkx():
    import networkx

    return [list(make(20, 0.3).edges) for make in (networkx.gnp_random_graph, networkx.fast_gnp_random_graph)]


def numba():
    import multiprocessing

    import numba

    @numba.njit
    def noise():
        return np.random.rand(), random.random()

    @numba.njit
    def seed(value):
        np.random.seed(value)

    drawn = [*noise(), *noise()]
    queue = multiprocessing.SimpleQueue()
    for _ in range(2):
        multiprocessing.get_context("fork").Process(target=lambda: queue.put(noise())).start()
        drawn += queue.get()
    seed(5), random.seed(1)
    assert noise()[0] == np.random.RandomState(5).rand(), "a seed set in jitted code was lost"
    return drawn


def optuna():
    import optuna

    optuna.logging.disable_default_handler()
    studies = [optuna.create_study(), optuna.create_study(sampler=optuna.samplers.NSGAIISampler())]
    for study in studies:
        study.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=12)
    return [trial.value for study in studies for trial in study.trials]


def polars():
    import polars

    frame = polars.DataFrame({"x": range(30)})
    shuffled = [frame.sample(20), frame.sample(20), frame.select(polars.col("x").shuffle())]
    return [each["x"].to_list() for each in shuffled]


def scipy():
    import scipy.sparse
    import scipy.stats

    sobol, sparse = scipy.stats.qmc.Sobol(2).random(2), scipy.sparse.random_array((3, 3), density=1)
    return [sobol.tolist(), sparse.data.tolist(), scipy.stats.norm.rvs()]


def sklearn():
    from sklearn.model_selection import train_test_split

    return train_test_split(list(range(60)))


def timm():
    import torch
    from timm.data.random_erasing import RandomErasing

    erase = RandomErasing(1, device="cpu", min_count=3)
    return [erase(torch.ones(1, 64, 64)).sum(1).tolist() for _ in range(2)]


def torch():
    import torch

    pipe = torch.utils.data.datapipes.iter.IterableWrapper(range(30)).shuffle()
    return [torch.rand(1).item(), list(pipe), torch.seed(), torch.Generator().seed()]


def torch_geometric():
    import torch
    from torch_geometric.utils import negative_sampling

    return negative_sampling(torch.tensor([[0, 1], [1, 2]]), 100, 20).tolist()


def torchvision():
    from torchvision.transforms import RandomOrder

    return [RandomOrder([lambda order, i=i: [*order, i] for i in range(20)])([]) for _ in range(2)]


def webdataset():
    import webdataset as wds

    with tempfile.TemporaryDirectory() as folder:
        shards = [f"{folder}/{number}.tar" for number in range(16)]
        for number, shard in enumerate(shards):
            with wds.TarWriter(shard) as writer:
                writer.write({"__key__": str(number), "cls": number})
        shuffled = wds.WebDataset(shards, shardshuffle=False).shuffle(16)
        resampled = wds.WebDataset(shards, shardshuffle=False, resampled=True).with_epoch(16)
        others = [wds.WebDataset(shards, shardshuffle=16), wds.DataPipeline(wds.SimpleShardList(shards, seed=True))]
        others.append(wds.DataPipeline(wds.SimpleShardList(shards), wds.shuffle(16)))
        passes = (shuffled, shuffled, resampled, resampled, *others)
        return [[os.path.basename(row.get("__url__") or row["url"]) for row in each] for each in passes]


def ray():
    # Ray asks cloud metadata addresses even with its usage statistics off.
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this where loopback is the only network"
    import ray
    from ray import tune

    def draws():
        time.sleep(os.urandom(1)[0] / 5000)
        return [random.random(), np.random.rand(), np.random.default_rng().random()]

    class Rollout:
        def step(self, scale=1):
            return [scale * drawn for drawn in draws()]

    def trial(config):
        tune.report({"drawn": str([config["x"], *draws()])})

    options = {"include_dashboard": False, "_node_ip_address": "127.0.0.1", "object_store_memory": 100 * 2**20}
    ray.init(address="local", num_cpus=2, num_gpus=0, log_to_driver=False, **options)
    task, actor = ray.remote(draws), ray.remote(num_cpus=0)(Rollout)
    nested = ray.remote(num_cpus=0)(lambda *, count: ray.get([task.remote() for _ in range(count)])[-1])
    actors = [actor.remote() for _ in range(2)]
    calls = [*(task.remote() for _ in range(6)), task.options(name="other").remote(), nested.remote(count=2)]
    rows = ray.get(calls + [each.step.remote(scale=2) for each in actors * 2])
    with tempfile.TemporaryDirectory() as folder:
        tuner = tune.Tuner(
            trial,
            param_space={"x": tune.uniform(0, 1)},
            tune_config=tune.TuneConfig(num_samples=4, reuse_actors=True),
            run_config=tune.RunConfig(storage_path=folder, verbose=0),
        )
        rows += [json.loads(result.metrics["drawn"]) for result in tuner.fit()]
    ray.shutdown()
    return [drawn for row in rows for drawn in row]


if __name__ == "__main__":
    if len(sys.argv) > 2:
        # A global generator that most of these libraries don't use.
        random.seed(int(sys.argv[2]))
    print("\n" + json.dumps(globals()[sys.argv[1]]()))
