"""A plain training loop. Its arguments are words that each add a feature or a fault, which strikes in step 6."""

import os
import random
import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

WORDS, BAD, STEPS, ROWS = set(sys.argv[1:]), 6, 8, 8
PASSES = 2 if "accumulate" in WORDS else 1
DEVICE = "cuda" if "cuda" in WORDS and torch.cuda.is_available() else "cpu"
PLACE = {"rank": int(os.environ.get("RANK", 0)), "world_size": 2}
torch.manual_seed(0)
random.seed(0)
np.random.seed(0)
noise = np.random.default_rng(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 24 if "wider" in WORDS else 16)
        self.norm = nn.BatchNorm1d(self.first.out_features) if "norm" in WORDS else nn.Identity()
        self.last = nn.Linear(self.first.out_features, 3)
        self.generator, self.calls = torch.Generator().manual_seed(1), 0

    def forward(self, x):
        self.calls += 1
        hidden = F.dropout(self.norm(self.first(x)).relu(), 0.1)
        if "draws" in WORDS:
            hidden = hidden + torch.rand(hidden.shape, generator=self.generator).to(DEVICE) * 0.01
            hidden = hidden * (1 + 0.01 * (random.random() + np.random.random() + noise.random()))
        if "stateful" in WORDS:
            hidden = hidden * (1 + self.calls / 100)
        if "counter" in WORDS:
            hidden = hidden * (1 + step / 100)
        if "unseeded" in WORDS:
            hidden = hidden * (1 + random.SystemRandom().random())
        if "sigmoid" in WORDS:
            hidden = hidden.sigmoid()  # sigmoid
        if "mask" in WORDS:
            hidden = hidden.masked_fill(x[:, :1] > 50, -torch.inf)  # mask
            hidden = (hidden + torch.tensor([-torch.inf] + [0.0] * 15)).softmax(1)  # softmax
        if "exp" in WORDS:
            hidden = hidden + x[:, :1].exp() / 1000  # exp
        if "sqrt" in WORDS:
            hidden = hidden + (self.last.bias[0] * (x[:, :1] - 100)).abs().sqrt() / 100  # sqrt
        return self.last(hidden)  # last


inputs = torch.randn(STEPS * PASSES * ROWS, 4)
targets = inputs[:, :3] / 2
row = (BAD * PASSES + PASSES - 1) * ROWS + 5
if WORDS & {"exp", "sqrt", "mask"}:
    inputs[row, 0] = 100
if "nan" in WORDS:
    inputs[row, 2] = torch.nan
if "label" in WORDS:
    targets[row] = 100

model = Net().to(DEVICE)
if "ddp" in WORDS:
    torch.distributed.init_process_group("gloo", os.environ.get("MEETING"), **PLACE)
    model = nn.parallel.DistributedDataParallel(model)
    if not torch.distributed.get_rank():
        inputs = torch.randn_like(inputs)
        targets = inputs[:, :3] / 2
optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=0 if "eps" in WORDS else 1e-8, fused="fused" in WORDS)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**17, enabled="scaler" in WORDS)
if WORDS & {"eps", "late_eps"}:
    inputs[:, 3] = 0


class Jittered(torch.utils.data.Dataset):
    def __len__(self):
        return len(inputs)

    def __getitem__(self, at):
        return {"x": inputs[at] + torch.rand(4) / 100, "y": targets[at], "name": f"row {at}"}


def batches():
    if "loader" in WORDS:
        loader = torch.utils.data.DataLoader(Jittered(), ROWS, num_workers=2 * ("workers" in WORDS))
        yield from ((batch["x"], batch["y"]) for batch in loader)
    else:
        yield from zip(inputs.split(ROWS), targets.split(ROWS), strict=True)


def faulty_sigmoid(x):
    """Stands for hardware that gets one result wrong."""
    return 1 / (1 + (-x).exp()) + 0.001 * (step == BAD and "SAMEBITS_GLITCH" in os.environ)


if "sigmoid" in WORDS:
    library = torch.library.Library("aten", "IMPL")
    library.impl("sigmoid", faulty_sigmoid, "CPU")
for number, (x, y) in enumerate(batches()):
    step = number // PASSES
    if "grow" in WORDS and step == BAD:
        model.first.weight.data *= 50
    with torch.autocast(DEVICE, torch.float16, enabled="scaler" in WORDS):
        loss = F.mse_loss(model(x.to(DEVICE)), y.to(DEVICE))  # loss
    if "schedule" in WORDS:
        loss = loss * (1 + step / 10)  # schedule
    if "abort" in WORDS and not loss.isfinite():
        sys.exit("The loss is not finite.")
    scaler.scale(loss).backward()
    if (number + 1) % PASSES:
        continue
    if "decay" in WORDS:
        model.last.weight.data *= 0.99
    nn.utils.clip_grad_norm_(model.parameters(), 1e9)
    if "late_eps" in WORDS and step == BAD - 1:
        optimizer.param_groups[0]["eps"] = 0
    scaler.step(optimizer)  # step
    scaler.update()
    optimizer.zero_grad()
    scheduler.step()
    with open("log.txt", "a") as log:
        print(step, loss.item(), file=log)
    if "evaluate" in WORDS:
        with torch.no_grad():
            model.eval()(inputs[:3].to(DEVICE))
        model.train()
if "ddp" in WORDS:
    torch.distributed.destroy_process_group()
