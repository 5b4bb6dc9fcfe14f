"""Scripts for `check --vary batch`, by name. `rounded` depends on the batch on any CPU, as products do on most."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)


class Rounds(nn.Module):
    def forward(self, x, scale=1.0):
        return rounded(x * scale)


def rounded(x):
    return x * (1 + 2**-22 * (len(x) < 3))  # rounded


class Graph(nn.Module):
    def forward(self, x, edges):
        return x.index_add(0, edges[0], x[edges[1]] * 2)


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)  # centred


class CentredByNumPy(nn.Module):
    def forward(self, x):
        return torch.from_numpy(x.numpy() - x.numpy().mean(0)) * 2


class SequenceFirst(nn.Module):
    batch_first = False

    def forward(self, x, lengths):
        return x.cummax(0).values + lengths[:, None]


def products():
    model = nn.Sequential(nn.Linear(512, 96), nn.ReLU(), nn.Linear(96, 3)).eval()
    with torch.no_grad():
        print(model(torch.randn(40, 512)).sum().item())  # products


def loose_product():
    print((torch.randn(40, 512) @ torch.randn(512, 96)).sum().item())  # loose_product


def keywords():
    print(Rounds()(x=torch.randn(6, 4), scale=2.0))


def one_row():
    print(Rounds()(torch.randn(1, 4)))


def _train(model):
    optimizer = torch.optim.SGD([weight := nn.Parameter(torch.ones(4))], 0.1)
    for _ in range(2):
        F.mse_loss(model(torch.randn(6, 4) * weight), torch.ones(6, 4)).backward()  # trained
        optimizer.step()
    print(weight.tolist(), [each.tolist() for each in model.buffers()], torch.rand(1).item())


def batch_norm():
    _train(nn.Sequential(Rounds(), nn.BatchNorm1d(4)))


def dropout():
    _train(nn.Sequential(Rounds(), nn.Dropout()))


def centred():
    print(nn.Sequential(Centred(), nn.Unflatten(1, (2, 2)))(torch.randn(6, 4)))


def either_dimension():
    print(Centred()(torch.randn(6, 3, 4)))


def unexplained():
    print(CentredByNumPy()(torch.randn(6, 4)))


def sequence_first():
    print(SequenceFirst()(torch.randn(5, 3, 4), torch.arange(3.0)))


def graph():
    print(Graph()(torch.randn(6, 4), torch.tensor([[0, 1, 5], [5, 4, 0]])))


def no_rows():
    print(torch.arange(5).sum().item())


globals()[sys.argv[1]]()
