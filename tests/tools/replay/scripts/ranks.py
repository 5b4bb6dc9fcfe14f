"""Runs loop.py on two ranks, which are forks."""

import os
import runpy
import tempfile

import torch.multiprocessing


def train(rank, folder):
    os.environ |= {"RANK": str(rank), "MEETING": f"file://{folder}/meeting"}
    runpy.run_path(os.path.join(os.path.dirname(__file__), "loop.py"), run_name="__main__")


with tempfile.TemporaryDirectory() as folder:
    torch.multiprocessing.start_processes(train, (folder,), 2, start_method="fork")
