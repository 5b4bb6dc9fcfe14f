"""Trains to the same weights on any number of ranks, and resumes on another number.

    torchrun --nproc-per-node 4 examples/any_world_size.py --steps 10 --checkpoint run.pt
    torchrun --nproc-per-node 3 examples/any_world_size.py --steps 20 --checkpoint run.pt
    python examples/any_world_size.py --steps 20

The last two print the same digest.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

import samebits
from samebits.distributed import GradientAccumulator, MicroBatchSampler, clip_grad_norm_

BATCH_SIZE, MICRO_BATCHES = 4, 6


class NoisyWaves(Dataset):
    def __len__(self):
        return 101

    def __getitem__(self, index):
        return torch.sin(torch.arange(16) * (index % 5 + 1) / 4) + torch.randn(16) / 4, index % 5


def train(steps, checkpoint=None, after_step=print, group=None):
    # CPU kernels' bits depend on the thread count, which torchrun sets only when it starts several ranks.
    with samebits.reproducible(7, threads=1):
        model = nn.Sequential(nn.Linear(16, 33), nn.LayerNorm(33), nn.GELU(), nn.Dropout(0.2), nn.Linear(33, 5))
        optimizer, step = torch.optim.AdamW(model.parameters(), lr=0.01), 0
        if checkpoint is not None and checkpoint.exists():
            saved = torch.load(checkpoint)
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            step = saved["step"]

        data = samebits.SeededDataset(NoisyWaves())
        sampler = MicroBatchSampler(data, BATCH_SIZE, MICRO_BATCHES, group=group)
        accumulator = GradientAccumulator(model, MICRO_BATCHES, group=group)

        def loss_of(batch):
            return nn.functional.cross_entropy(model(batch[0]), batch[1])

        while step < steps:
            epoch, done = divmod(step, sampler.steps)
            data.set_epoch(epoch)
            sampler.set_epoch(epoch, skip=done)
            batches = iter(DataLoader(data, batch_sampler=sampler))
            for _ in range(min(sampler.steps - done, steps - step)):
                loss = accumulator.backward(loss_of, batches, step=step)
                clip_grad_norm_(model, 1.0)
                optimizer.step()
                step += 1
                if checkpoint is not None and (not dist.is_initialized() or dist.get_rank(group) == 0):
                    partial = checkpoint.with_suffix(".partial")
                    torch.save(
                        {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, partial
                    )
                    partial.replace(checkpoint)
                after_step(step, loss.item())
        return samebits.digest(model.state_dict())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--checkpoint", type=Path)
    options = parser.parse_args()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    say = print if os.environ.get("RANK", "0") == "0" else lambda *_: None
    say("weights", train(options.steps, options.checkpoint, lambda step, loss: say(f"step {step}: loss {loss:.6f}")))
    if dist.is_initialized():
        dist.destroy_process_group()
