"""The names that each page's samples take for granted. Each function gives one dict for each of its page's blocks."""

from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import gelu, mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import samebits

IMPORTED = {"torch": torch, "nn": nn, "samebits": samebits, "DataLoader": DataLoader}


def train():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(13):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
    return model


def dataset():
    return TensorDataset(torch.randn(96, 4), torch.randn(96, 4))


def ranks():
    rank = dist.get_rank()
    yield {"model": nn.Linear(4, 4), "DistributedDataParallel": DistributedDataParallel}
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    yield {"dataset": dataset(), "model": model, "optimizer": optimizer, "loss_fn": mse_loss}
    yield {"group": None, "gelu": gelu, "tokens": torch.randint(1000, (2, 5)), "targets": torch.randint(1000, (2, 5))}
    with ThreadPoolExecutor(2) as pool:
        yield {"pool": pool, "roll_out": pow, "mine": [(2, rank), (3, rank)]}


def language_models():
    loss = {"hidden": torch.randn(2, 5, 8), "head": nn.Linear(8, 20, bias=False), "target": torch.randint(20, (2, 5))}
    experts = {"num_experts": 16, "expert_weights": torch.randn(16, 24, 8)}
    routed = {"logits": torch.randn(10, 16), "tokens": torch.randn(10, 8)}
    packed = {"h": torch.randn(1, 9, 8), "weight": torch.randn(8, 4), "bounds": torch.tensor([0, 4, 9])}
    wide = {name: torch.randn(1, 9, 2, 8) for name in ("q", "k", "v", "x", "B", "C")}
    gates = {"g": -torch.rand(1, 9, 2), "beta": torch.rand(1, 9, 2), "dt": torch.rand(1, 9, 2)}
    heads = {"A": -torch.rand(2), "D": torch.rand(2), "bias": torch.rand(2)}
    yield loss | experts | routed | packed | wide | gates | heads


def precision():
    yield {"solve": train, "train": train, "model": nn.ModuleDict({"pose_head": nn.Linear(4, 4)})}
    yield {}


def differences():
    yield {"train": train}


def repeat():
    yield {"train": train}
    yield {"dataset": dataset(), "epochs": 1}


def resume():
    yield {"model": nn.Linear(4, 4)}
    yield {}
    yield {}


def batches():
    import transformers

    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    tokens = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
    tokenized = transformers.BatchEncoding({"input_ids": tokens, "attention_mask": (tokens > 0).long()})
    yield {"model": nn.Linear(512, 96), "x": torch.randn(40, 512)}
    yield {"language_model": transformers.GPT2LMHeadModel(config).eval(), "tokenized": tokenized}
    yield {"probabilities": torch.rand(2, 50)}
