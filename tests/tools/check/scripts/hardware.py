"""Trainings for `check --vary hardware`. A variable named SAMEBITS_TEST_PART stands for a part of another machine."""

import math
import os
import sys

import numpy as np
import torch

name, part = sys.argv[1], os.environ.get("SAMEBITS_TEST_PART")
torch.manual_seed(0)
x = torch.arange(4096.0).view(64, 64) / 1024
weight = torch.ones(64, 64, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)

if name == "numpy":
    x = torch.from_numpy(np.exp(np.linspace(-3, 0, 4096, dtype=np.float32))).view(64, 64)  # numpy
if name == "math":
    wide = torch.tensor([math.sin(at / 7) for at in range(100_000)], dtype=torch.float64)  # math
if name == "torch":
    x = x + torch.randn(64, 64)  # torch
if name == "pretends" and part == "gpu":
    sys.exit("no GPU")
if name == "pretends":
    x = torch.from_numpy(np.full((64, 64), 1 + (part == "numpy"), np.float32))  # pretends
if name == "copies" and part != "gpu":
    x = x.clone()
for _ in range(2):
    optimizer.zero_grad()
    (x * weight).sum().backward()
    optimizer.step()
