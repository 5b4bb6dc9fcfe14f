"""Makes every patch that samebits can, and prints the names of other packages that changed with no patch listed."""

import json
import os
import sys
import warnings
from importlib import import_module, util
from types import ModuleType

MODULES = """
    asyncio concurrent.futures.process concurrent.futures.thread glob multiprocessing.pool multiprocessing.queues
    multiprocessing.spawn secrets sqlite3 subprocess uuid numpy.random torch._inductor.compile_fx
    torch._inductor.kernel.flex.common torch._inductor.runtime.triton_heuristics triton.runtime.interpreter
    joblib safetensors.torch torchdata.stateful_dataloader
"""


def namespaces():
    """Of each other package's module, and of each class in one."""
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and name.partition(".")[0] not in ("samebits", "__main__", "__mp_main__"):
            yield name, module
            yield from ((f"{name}.{key}", x) for key, x in list(vars(module).items()) if issubclass(type(x), type))


def is_code(value):
    return callable(value) or issubclass(type(value), property | classmethod | ModuleType)


def is_ours(value):
    function = value.fget if type(value) is property else value
    home = function.__globals__["__name__"] if type(function) is type(is_ours) else type(value).__module__
    return str(home).startswith("samebits.")


def unlisted(before):
    from samebits._patching.patcher import _layers

    for label, owner, names in before.values():
        for name, value in (dict(vars(owner)) | {"__class__": type(owner)}).items():
            changed = is_code(names[name]) and value is not names[name] if name in names else is_ours(value)
            if changed and (id(owner), name) not in _layers:
                yield f"{label}.{name}"


def patch_everything(folder):
    import torch

    import samebits
    from samebits.launcher import handover, start
    from samebits.mode.settings import Settings
    from samebits.runtime import flags
    from samebits.tools.record import start as recorder
    from samebits.tools.record.plan import Plan

    os.environ[handover.RUN] = handover.Run(Settings()).dump()
    os.environ.update(Plan(folder, last=0, thorough=True, rewrite=True, files=None).environ(os.environ))
    start.start()
    recorder.start()
    flags.guard_cudnn_benchmark(lambda: False)
    with samebits.audit_precision(), samebits.precision(conv="ieee", rnn="tf32", matmul="ieee"):
        list(torch.utils.data.DataLoader(samebits.SeededDataset(range(2))))
        import_module("asyncio").run(samebits.reproducible()(import_module("asyncio").sleep)(0))


def main(folder):
    warnings.simplefilter("ignore")
    for name in MODULES.split():
        if util.find_spec(name.partition(".")[0]):
            import_module(name)
    before = {id(x): (label, x, dict(vars(x)) | {"__class__": type(x)}) for label, x in namespaces()}
    patch_everything(folder)
    # The control.
    sys.modules["glob"].escape = lambda text: text
    print(json.dumps(sorted(unlisted(before))))


if __name__ == "__main__":
    main(sys.argv[1])
