"""Uses samebits in a torch that lacks one private name at a time, each in a fork. Prints what came of each."""

import json
import os
import sys
import tempfile
import warnings
from importlib import import_module, util
from pathlib import Path

import torch
import torch.utils.checkpoint

import samebits


def remove(module, path):
    *owners, last = path.split(".")
    owner = import_module(module)
    for name in owners:
        owner = getattr(owner, name)
    delattr(owner, last)


def entering():
    with samebits.reproducible():
        return "entered"


def entering_twice():
    try:
        return entering()
    except samebits.SamebitsError:
        return entering()


def recording():
    entering()
    with tempfile.TemporaryDirectory() as folder, samebits.record(folder):
        return "recorded"


def listed_warnings(then=lambda: None):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True, action="always") as shown:
        with samebits.reproducible(run_dir=folder):
            then()
        listed = json.loads(Path(folder, "reproducibility_report.json").read_text())["warnings"]
    assert set(listed) <= {str(warning.message) for warning in shown}
    return " ".join(listed)


def colliding_sum():
    from samebits.runtime import level, usage

    level.all_on_cpu = True
    with samebits.reproducible():
        state = samebits.rng_state()
        total = torch.zeros(2).index_add(0, torch.tensor([1, 1, 0]), torch.tensor([1.0, 2.0, 4.0]))
        samebits.set_rng_state(state)
    return f"{total.tolist()} {usage.ran()['index_add']} {listed_warnings()!r}"


def outcome(change, use):
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            change()
            text = use()
        except BaseException as error:
            text = f"{type(error).__name__}: {error}"
        os.write(writing, str(text).encode())
        os._exit(0)
    os.close(writing)
    with open(reading) as file:
        text = file.read()
    os.waitpid(child, 0)
    return text


def hide_op(name):
    """An op can't be unregistered."""
    find = torch._C._jit_get_operation
    vars(torch.ops.aten).pop(name, None)
    torch._C._jit_get_operation = lambda op: (None, None) if op == f"aten::{name}" else find(op)


def rename_the_checkpoints_field():
    class Frame:
        def __init__(self, function):
            self.function = function

    torch.utils.checkpoint._CheckpointFrame = Frame


def move_the_compiler():
    from samebits.runtime import inductor

    inductor.ENTRY = ("torch._inductor.elsewhere", "compile_fx")


def ignore_inductors_variable():
    from samebits.runtime import flags

    assert flags.INDUCTOR not in sys.modules
    flags.INDUCTOR_VARIABLE = "TORCHINDUCTOR_FORMERLY_DETERMINISTIC"


def inductors_setting():
    with samebits.reproducible():
        inside = import_module("torch._inductor.config").deterministic
    return inside, import_module("torch._inductor.config").deterministic


def hide(names):
    """From other modules only, since torch's own code goes on using them."""
    for module, name in (name.rsplit(".", 1) for name in names):
        found = import_module(module)
        found.__class__ = type("Lacking", (type(found),), {name: property()})
        assert not hasattr(found, name)


def main(always, recorder, optional):
    found = {}
    for names, use in ((always, entering_twice), (recorder, recording)):
        for module, path in names:
            found[f"{module}.{path}"] = outcome(lambda: remove(module, path), use)  # noqa: B023
    cases = {
        "nothing": (lambda: None, recording),
        "op": (lambda: hide_op("_logcumsumexp"), entering),
        "optional": (lambda: hide(optional), colliding_sum),
        "checkpoint class": (lambda: remove("torch.utils.checkpoint", "_CheckpointFrame"), listed_warnings),
        "checkpoint field": (rename_the_checkpoints_field, listed_warnings),
        "compiler": (move_the_compiler, listed_warnings),
        "variable": (ignore_inductors_variable, inductors_setting),
    }
    if util.find_spec("triton"):
        cases["triton"] = (lambda: remove("triton.runtime.autotuner", "Autotuner._bench"), listed_warnings)
    print(json.dumps(found | {name: outcome(*case) for name, case in cases.items()}))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
