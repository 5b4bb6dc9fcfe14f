"""Prints one draw from every kind of unseeded generator, in every kind of thread and process. It needs no torch."""

import json
import multiprocessing
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from random import Random, seed

import numpy as np
from numpy.random import default_rng

CHILD = "import random; print(random.random(), random.Random().random())"


class Dice(Random):
    pass


def dawdle():
    """Shuffles which worker gets which task, from run to run."""
    time.sleep(os.urandom(1)[0] / 20_000)


def fresh(_=None):
    dawdle()
    return [default_rng().random(), Random().random()]


def with_globals(_=None):
    return [*fresh(), random.random(), np.random.rand()]


def send(pipe):
    pipe.send([*fresh(), random.random()])


def kinds():
    bit_generators = (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)
    values = [random.random(), np.random.rand(), *fresh(), *fresh(), Dice().random(), np.random.RandomState().rand()]
    values += [np.random.Generator(kind()).random() for kind in bit_generators]
    values += [default_rng(child).random() for child in np.random.SeedSequence(pool_size=8).spawn(2)]
    own, legacy = Random(1), np.random.RandomState(1)
    seed(), np.random.seed(), own.seed(), legacy.seed()
    return [*values, random.random(), np.random.rand(), own.random(), legacy.rand()]


def threads():
    results = {}
    started = [threading.Thread(target=lambda i=i: results.update({i: fresh()})) for i in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in started:
            step(thread)
    with ThreadPoolExecutor(3) as executor, ThreadPool(3) as pool:
        return [[results[i] for i in range(4)], list(executor.map(fresh, range(8))), pool.map(fresh, range(8))]


def processes(method):
    context, values = multiprocessing.get_context(method), []
    for _ in range(2):
        ours, theirs = context.Pipe()
        process = context.Process(target=send, args=(theirs,))
        process.start()
        values.append(ours.recv())
        process.join()
    with context.Pool(2) as pool:
        values += [pool.map(with_globals, range(8)), list(pool.imap(with_globals, range(4))), pool.apply(with_globals)]
    with ProcessPoolExecutor(2, context) as executor:
        return [*values, list(executor.map(with_globals, range(8)))]


def commands():
    command = [sys.executable, "-c", CHILD]
    options = [{}, {}, {"env": os.environ.copy()}, {"env": {"PYTHONPATH": "elsewhere"}}, {"close_fds": False}]
    lines = [subprocess.check_output(command, text=True, **option) for option in options]
    for _ in range(2):
        read, write = os.pipe()
        os.set_inheritable(write, True)
        os.system(f"'{sys.executable}' -c '{CHILD}' > /dev/fd/{write}")
        lines.append(os.read(read, 100))
    return [[float(word) for word in line.split()] for line in lines]


def joblib_tasks():
    from joblib import Parallel, delayed

    return Parallel(2)(delayed(with_globals)() for _ in range(8))


if __name__ == "__main__":
    if "--busy-library" in sys.argv:
        library = "import random, subprocess\ndef build(): random.Random(); subprocess.run('true')\nbuild()"
        exec(library, {"__name__": "library"})
    parts = {"kinds": kinds, "threads": threads, "commands": commands, "joblib": joblib_tasks}
    names = [word for word in sys.argv[1:] if not word.startswith("-")]
    print(json.dumps({name: parts[name]() if name in parts else processes(name) for name in names}))
