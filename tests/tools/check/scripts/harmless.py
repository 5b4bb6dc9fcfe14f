"""A repeatable training that does all that might raise a false alarm."""

import os
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy as np
import torch
from torch import nn


def dawdle():
    time.sleep(os.urandom(1)[0] / 20_000)


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        dawdle()
        x = torch.from_numpy(np.random.default_rng(index).random(4, np.float32))
        return {"x": x, "name": uuid.uuid4().hex, "loaded": time.time()}


def square(number):
    dawdle()
    return number, torch.full((4,), float(number)).square()


torch.manual_seed(0)
torch.set_num_threads(1)
np.random.default_rng().random()
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters())
np.full(20_000, time.time()).sum()
history, times = torch.empty(1000), []
with ThreadPoolExecutor(4) as pool:
    squares = dict(job.result() for job in as_completed([pool.submit(square, number) for number in range(8)]))
watcher = threading.Thread(target=lambda: [torch.ones(2).sum() for _ in range(os.urandom(1)[0])])
watcher.start()
for step, batch in enumerate(torch.utils.data.DataLoader(Data(), batch_size=4, shuffle=True, num_workers=2)):
    began = time.perf_counter()
    loss = model(batch["x"] + squares[step]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    if os.urandom(1)[0] % 2:
        print(time.time(), loss.item(), history[:step].mean())
    optimizer.step()
    history[step] = loss.detach()
    times.append(time.perf_counter() - began)
    (loss.detach() * torch.nan).isnan().any()
watcher.join()
print(torch.tensor(times).mean().item(), history[:8].sum().item())
with tempfile.TemporaryDirectory() as folder:
    for name in ("a", "b"):
        torch.save(
            {"model": model.state_dict(), "history": history, "at": time.time()}, f"{folder}/{uuid.uuid4()}{name}"
        )
    for name in os.listdir(folder):
        model.load_state_dict(torch.load(f"{folder}/{name}")["model"])
