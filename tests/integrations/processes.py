"""Runs jobs in processes of their own. Each line of input asks for a set of them, and one of output has the results.

Each is forked from this one, which has imported frameworks and done nothing else: importing takes longer than a job.
"""

import gc
import json
import multiprocessing
import os
import random
import signal
import socket
import sys
from pathlib import Path

import numpy as np
import torch

import samebits
from samebits.mode import machine
from tests.integrations.data import our_warnings

KILLED_AT, SAVED_AT = 7, 5


def apart(job, ranks=1):
    """Each rank's exit status, and rank 0's result and warnings."""
    result = Path("result.json")
    result.unlink(missing_ok=True)
    # Or each child's first collection copies all that was imported.
    gc.freeze()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def work(rank):
        if ranks > 1:
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "GROUP_RANK": 0}
            place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
            os.environ.update({name: str(value) for name, value in place.items()})
        # As in a new process.
        torch.seed(), random.seed(), np.random.seed()
        with our_warnings() as said:
            value = job()
        if not rank:
            result.write_text(json.dumps({"value": value, "warnings": said}))

    workers = [multiprocessing.get_context("fork").Process(target=work, args=(rank,)) for rank in range(ranks)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    statuses = {"statuses": [worker.exitcode for worker in workers]}
    return statuses | (json.loads(result.read_text()) if result.exists() else {})


def kill_at(step):
    if step == KILLED_AT:
        # As when a machine is lost, the loader's workers go too.
        for child in multiprocessing.active_children():
            child.kill()
        os.kill(os.getpid(), signal.SIGKILL)


def interrupted(job):
    """With 4 steps in an epoch, the checkpoint and the kill both fall within the second."""
    found = {}
    for name, ours, ranks in (("ours", True, 1), ("control", False, 1), ("ranks", True, 2)):
        found[name] = {
            "whole": apart(lambda: job(f"{name}/whole", ours, ranks), ranks),  # noqa: B023
            "killed": apart(lambda: job(f"{name}/broken", ours, ranks, kill=True), ranks),  # noqa: B023
            "resumed": apart(lambda: job(f"{name}/broken", ours, ranks, resume=True), ranks),  # noqa: B023
        }
    return found


def lightning():
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    from tests.integrations.lightning_runs import classes, fit, stateful, weights

    pl = classes().pl

    class Kill(pl.Callback):
        def on_after_backward(self, trainer, module):
            kill_at(trainer.global_step)

    def job(folder, ours, ranks, kill=False, resume=False):
        saver = pl.callbacks.ModelCheckpoint(
            folder, "saved", every_n_train_steps=SAVED_AT, enable_version_counter=False
        )
        several = {"devices": ranks, "strategy": "ddp", "plugins": [TorchElasticEnvironment()]} if ranks > 1 else {}
        module = fit(
            lambda: stateful(batch_size=4 // ranks, num_workers=2 if ranks == 1 else 0),
            ours=ours and {"run_dir": f"{folder}/samebits", "digests": True},
            resume=f"{folder}/saved.ckpt" if resume else None,
            callbacks=[saver, *[Kill()] * kill],
            **several,
        )
        return weights(module)

    return interrupted(job)


def transformers():
    from transformers import TrainerCallback

    from tests.integrations.hf_runs import train

    # On several CPU ranks transformers 5.17 loads its optimizer to "cpu:0", which torch doesn't know.
    torch.serialization.register_package(9, lambda _: None, lambda data, place: data if place == "cpu:0" else None)

    class Kill(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            kill_at(state.global_step)

    def job(folder, ours, ranks, kill=False, resume=False):
        model = train(
            folder,
            ours=ours and {"run_dir": f"{folder}/samebits", "digests": True},
            resume=resume and f"{folder}/checkpoint-{SAVED_AT}",
            callbacks=[Kill()] * kill,
            save_strategy="steps",
            save_steps=SAVED_AT,
            per_device_train_batch_size=4 // ranks,
            dataloader_num_workers=2 if ranks == 1 else 0,
        )
        return samebits.digest(model.state_dict())

    return interrupted(job)


def pretrained(path):
    from transformers import AutoTokenizer, GPT2ForSequenceClassification, Trainer

    from samebits.integrations.transformers import ReproducibleCallback
    from tests.integrations.hf_runs import arguments

    texts = ["A fine film.", "A dull film.", "I loved it.", "I hated it.", "What a joy!", "What a bore!"]
    tokens = AutoTokenizer.from_pretrained(path)(texts)["input_ids"]
    data = [{"input_ids": each, "labels": number % 2} for number, each in enumerate(tokens)]

    def job(folder, ours):
        if ours:
            samebits.set_seed(42)
        model = GPT2ForSequenceClassification.from_pretrained(path, num_labels=2, pad_token_id=0)
        before = samebits.digest(model.transformer.state_dict())
        args = arguments(
            folder, per_device_train_batch_size=3, max_steps=2 if ours else 1, optim="sgd", save_strategy="no"
        )
        Trainer(model, args, train_dataset=data, callbacks=[ReproducibleCallback()] if ours else []).train()
        return {"before": before, "after": samebits.digest(model.transformer.state_dict())}

    return {name: apart(lambda: job(name, name < "c")) for name in "abcd"}  # noqa: B023


if __name__ == "__main__":
    torch.set_num_threads(1)
    # The first entry imports much, and the packages' list takes long.
    with samebits.reproducible():
        packages = machine.packages()
    machine.packages = lambda: packages
    with open(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        for line in sys.stdin:
            folder, name, *arguments = json.loads(line)
            os.chdir(folder)
            print(json.dumps(globals()[name](*arguments)), file=answers, flush=True)
