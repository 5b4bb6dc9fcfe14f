"""One training run of models.py, in a process of its own that takes steps as it is told."""

import gc
import hashlib
import os
import random
import time

import torch
from models_zoo import MODELS

import samebits
from samebits.runtime import usage

run = None


class Run:
    def __init__(self, model, device, small):
        self.device, self.gpu = device, device.type == "cuda"
        self.network, self.loss = MODELS[model](device, small)
        self.network.to(device).train()
        self.optimizer = torch.optim.AdamW(self.network.parameters(), lr=1e-4)
        self.start, self.ran = digest(self.network.parameters()), usage.ran()
        self.losses = []

    def step(self):
        began = time.perf_counter()
        self.optimizer.zero_grad()
        loss = self.loss()
        loss.backward()
        self.losses.append(loss.detach())
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1)
        self.optimizer.step()
        if self.gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - began) * 1e3


def digest(tensors):
    """On the host, so that the proof rests on none of our kernels."""
    whole = hashlib.sha256()
    for tensor in tensors:
        whole.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
    return whole.hexdigest()[:16]


def cache_in(directory):
    """Compiled kernels and tuning results that runs shared would hide a choice made by timing."""
    for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH"):
        os.environ[name] = os.path.join(directory, name.lower())


def begin(model, variant, device, small):
    global run
    run = None
    if variant == "samebits":
        samebits.set_seed(0)
    else:
        random.seed(0)
        torch.manual_seed(0)
    if device == "cuda" and not torch.cuda.is_available():
        raise samebits.SamebitsError("--device cuda was given but PyTorch sees no GPU; try --device cpu --small")
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
    run = Run(model, device, small)


def steps(count):
    """The milliseconds of each."""
    return [run.step() for _ in range(count)]


def reset_peak():
    if run.gpu:
        torch.cuda.reset_peak_memory_stats()


def finish():
    peak = torch.cuda.max_memory_allocated() / 2**20 if run.gpu else None
    state = run.network.state_dict().values()
    # Weights that are all NaN, or that never moved, would match for nothing.
    if not all(tensor.isfinite().all() for tensor in state):
        raise samebits.SamebitsError("training left weights that are not finite, so their digest shows nothing")
    if digest(run.network.parameters()) == run.start:
        raise samebits.SamebitsError("training left the weights as they were, so their digest shows nothing")
    return {
        "start": run.start,
        "digest": digest(state),
        "losses": [float(loss) for loss in run.losses],
        "peak_mib": peak,
        "kernels": sorted(name for name in usage.ran() - run.ran if "/" not in name),
        "device": torch.cuda.get_device_name() if run.gpu else "CPU",
        "torch": str(torch.__version__),
    }
