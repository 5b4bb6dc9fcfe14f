"""python gpu_faults.py NAME trains with one GPU kernel that varies. A comment marks the line to name."""

import sys

import torch
import triton
import triton.language as tl

import samebits


def graph():
    from torch_geometric.nn import GCNConv

    layer = GCNConv(32, 32).cuda()
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    x, edges = torch.randn(2000, 32, device="cuda"), torch.randint(2000, (2, 200_000), device="cuda")
    for _ in range(3):
        layer(x, edges).square().mean().backward()  # graph
        optimizer.step()


def sparse():
    dense = torch.randn(64, 200_000, device="cuda")
    matrix, x = (dense * (dense > 1)).to_sparse_csr(), torch.randn(200_000, device="cuda")
    for _ in range(3):
        samebits.mark_step(torch.mv(matrix, x))  # sparse


@triton.jit
def add_up(x, total):
    tl.atomic_add(total + tl.arange(0, 128), tl.load(x + tl.program_id(0) * 128 + tl.arange(0, 128)))


def raw_triton():
    x, total = torch.randn(8192, 128, device="cuda"), torch.zeros(128, device="cuda")
    add_up[(8192,)](x, total)  # raw_triton
    samebits.mark_step(total * 2)


def compiled():
    x, index = torch.randn(200_000, 16, device="cuda"), torch.randint(50, (200_000,), device="cuda")
    pool = torch.compile(lambda x, index: x.new_zeros(50, 16).index_add(0, index, x.tanh()))  # compiled
    samebits.mark_step(pool(x, index))


def healthy():
    from torch import nn

    samebits.set_seed(0)
    with torch.device("cuda"):
        stem = nn.Sequential(nn.Conv1d(8, 32, 3, padding=1), nn.BatchNorm1d(32), nn.Dropout(0.1))
        layers = nn.ModuleList([stem, nn.LSTM(32, 64, batch_first=True), nn.TransformerEncoderLayer(64, 2, 64)])
    optimizer = torch.optim.AdamW(layers.parameters(), fused=True)
    for x in torch.utils.data.DataLoader(torch.randn(48, 8, 37), batch_size=12, num_workers=2, pin_memory=True):
        with torch.autocast("cuda", torch.bfloat16):
            loss = layers[2](layers[1](stem(x.cuda(non_blocking=True)).mT)[0]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]]()
