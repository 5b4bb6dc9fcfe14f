"""Runs a program of draws, seeds, threads and processes that is given as JSON. It prints each draw with its place."""

import json
import multiprocessing
import os
import random
import shlex
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

# Python 3.12 warns of each fork beside a thread.
warnings.filterwarnings("ignore", "This process .* is multi-threaded")


def numpy():
    import numpy as np

    return np.random


DRAWS = {
    "random": lambda: random.random(),
    "Random": lambda: random.Random().random(),
    "numpy": lambda: numpy().rand(),
    "default_rng": lambda: numpy().default_rng().random(),
}
SEEDS = {"random": lambda n: random.seed(n), "Random": random.Random, "numpy": lambda n: numpy().seed(n)}


def run(program, place):
    for number, (step, *arguments) in enumerate(program):
        globals()[step](f"{place}.{number}", *arguments)


def task(program, place):
    # Shuffles which worker gets which task.
    time.sleep(os.urandom(1)[0] / 50_000)
    run(program, place)


def draw(place, kind):
    os.write(1, f"{place} {DRAWS[kind]()}\n".encode())


def seed(place, kind, value):
    SEEDS[kind](value)


def repeat(place, program):
    for turn in range(2):
        run(program, f"{place}-{turn}")


def fork(place, program):
    if not (pid := os.fork()):
        run(program, place)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


def thread(place, program):
    started = threading.Thread(target=run, args=(program, place))
    started.start()
    started.join()


def command(place, program):
    subprocess.run([sys.executable, __file__, json.dumps(program)], env=os.environ | {"PLACE": place}, check=True)


def shell(place, program):
    words = shlex.join([sys.executable, __file__, json.dumps(program)])
    subprocess.run(f"for i in 1 2; do PLACE={place}-$i {words} & done; wait", shell=True, check=True)


def pool(place, kind, program):
    context = multiprocessing.get_context("fork")
    tasks = [(program, f"{place}-{number}") for number in range(4)]
    if kind == "Pool":
        with context.Pool(2) as workers:
            workers.starmap(task, tasks)
    else:
        with ThreadPoolExecutor(2) if kind == "threads" else ProcessPoolExecutor(2, context) as executor:
            list(executor.map(task, *zip(*tasks, strict=True)))


if __name__ == "__main__":
    if len(sys.argv) > 2:
        random.Random(int(sys.argv[2]))
        random.seed(int(sys.argv[2]))
    run(json.loads(sys.argv[1]), os.environ.get("PLACE", ""))
