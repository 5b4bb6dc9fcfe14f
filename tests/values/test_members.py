"""What `samebits.digest` makes of modules that hold callables, or whose code is data."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import samebits
from samebits.values.contents import MAX_DEPTH

pytestmark = pytest.mark.filterwarnings("ignore")

CHOSEN = F.gelu


class Given(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Fixed(nn.Module):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.act, self.norm = F.gelu, norm
        self.last = torch.tanh
        self.double = lambda x: 2 * x
        self.step = self.forward


class Either(nn.Module):
    def __init__(self, first):
        super().__init__()
        if first:
            self.act = F.silu
        else:
            self.act = F.gelu


class ByVariable(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = CHOSEN


def by_variable(v):
    global CHOSEN
    CHOSEN = [F.silu, F.gelu][v - 1]
    return ByVariable()


class Shift:
    def __init__(self, by):
        self.by = by

    def __call__(self, x):
        return x + self.by


def full(v):
    return torch.full((2, 2), float(v))


def closure(w):
    return lambda x: x @ w


def filled(module, v=1):
    for at, parameter in enumerate(module.parameters()):
        nn.init.constant_(parameter, v + at)
    return module


def swapped(module, **members):
    vars(module).update(members)
    return module


class Items(dict):
    pass


def program(v, weight=1, constant=1):
    w = full(constant)
    return nn.Sequential(filled(nn.Linear(2, 2), weight), Given([lambda x: x.sin() @ w, lambda x: x.cos() @ w][v - 1]))


def sine(x):
    return x.sin()


def cosine(x):
    return x.cos()


def scripted(v=1, weight=1, slope=1):
    return torch.jit.script(
        nn.Sequential(filled(nn.Linear(2, 2), weight), nn.LeakyReLU(slope / 10), Given([sine, cosine][v - 1]))
    )


MAKERS = {
    "partial": lambda v: Given(partial(F.linear, weight=full(v))),
    "partial of a number": lambda v: Given(partial(F.softmax, dim=v)),
    "closure": lambda v: Given(closure(full(v))),
    "default": lambda v: Given(lambda x, w=v: x * w),
    "callable object": lambda v: Given(Shift(full(v))),
    "method": lambda v: Given(Shift(v).__call__),
    "tensor's method": lambda v: Given(full(v).matmul),
    "function": lambda v: Given([F.relu, torch.tanh][v - 1]),
    "function in a list": lambda v: Given([F.relu, torch.tanh][v - 1 : v]),
    "op": lambda v: Given([torch.ops.aten.sin, torch.ops.aten.cos][v - 1]),
    "lambda": lambda v: Given([lambda x: x + 1, lambda x: x - 1][v - 1]),
    "class": lambda v: Fixed([nn.LayerNorm, nn.RMSNorm][v - 1]),
    "branch": lambda v: Either(v == 1),
    "global variable": by_variable,
    "swapped": lambda v: swapped(Fixed(), last=[torch.tanh, F.relu][v - 1]),
    "swapped forward": lambda v: swapped(nn.ReLU(), forward=[sine, cosine][v - 1]),
    "unregistered child": lambda v: swapped(nn.ReLU(), teacher=filled(nn.Linear(1, 1), v)),
    "encoder": lambda v: filled(nn.TransformerEncoderLayer(2, 1, 2, activation=[F.silu, F.mish][v - 1])),
    "decoder": lambda v: filled(nn.TransformerDecoderLayer(2, 1, 2, activation=["relu", "gelu"][v - 1])),
    "on a dict": lambda v: swapped(Items(), shift=Shift(full(v))),
    "lstm": lambda v: filled(nn.LSTM(1, 1), v),
    "script code": scripted,
    "script weight": lambda v: scripted(weight=v),
    "script constant": lambda v: scripted(slope=v),
    "traced code": lambda v: torch.jit.trace(program(v), full(1)),
    "traced weight": lambda v: torch.jit.trace(program(1, weight=v), full(1)),
    "traced constant": lambda v: torch.jit.trace(program(1, constant=v), full(1)),
    "frozen": lambda v: torch.jit.freeze(scripted(weight=v).eval()),
    "fx code": lambda v: torch.fx.symbolic_trace(program(v)),
    "fx weight": lambda v: torch.fx.symbolic_trace(program(1, weight=v)),
    "fx constant": lambda v: torch.fx.symbolic_trace(program(1, constant=v)),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_all_that_a_module_holds_counts(make):
    first, same, other = (samebits.digest(make(v)) for v in (1, 1, 2))
    assert first == same != other


def nest(depth):
    value = 1
    for _ in range(depth):
        value = [value]
    return value


STORED = {
    "fc3190429eda171458d14386878b0636": Fixed,
    "dc1fe5a36e543eb77437709adfed2929": lambda: Given(F.relu),
    "0896a7005ada57f5cd9ddb49c6c15dbc": lambda: Either(False),
    "42df4b320d6f71f2cb914a339880dd4a": lambda: filled(nn.TransformerEncoderLayer(2, 1, 2)),
    "115a33b6643e7a43cae742c3b1e287d6": lambda: filled(nn.TransformerEncoderLayer(2, 1, 2, activation="gelu")),
    "bc28ffe7698f175c7d64da1880dff32c": lambda: filled(nn.TransformerDecoderLayer(2, 1, 2)),
    "fb8f53d80d45c893d3efe6cb45e766bf": lambda: swapped(Items(), act=F.relu),
    "86beb3482b9db64c16191ff8979ad887": lambda: nest(500),
}


@pytest.mark.parametrize("stored", STORED)
def test_digests_that_the_first_release_gave(stored):
    assert samebits.digest(STORED[stored]()) == stored


def test_a_nest_past_the_limit_is_refused():
    assert samebits.digest(nest(MAX_DEPTH)) != samebits.digest(nest(MAX_DEPTH - 1))
    deep = ()
    for _ in range(5000):
        deep = (deep,)
    for value in (nest(MAX_DEPTH + 1), nest(100_000), {deep}):
        with pytest.raises(samebits.SamebitsError, match="The limit is 1,000 levels"):
            samebits.digest(value)


def test_a_generation_configs_hash_of_itself_is_left_out_and_its_settings_count():
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=12, vocab_size=8, n_positions=4))
    before = samebits.digest(model)
    model.generation_config._original_object_hash += 1  # as in a process with another hash seed
    assert samebits.digest(model) == before
    model.generation_config.top_k = 3
    assert samebits.digest(model) != before


def test_a_lightning_modules_trainer_is_left_out_but_not_another_modules():
    lightning = pytest.importorskip("lightning")
    attached, other = lightning.LightningModule(), nn.Module()
    before = samebits.digest(attached), samebits.digest(other)
    attached.trainer, other._trainer = lightning.Trainer(logger=False), 1
    assert samebits.digest(attached) == before[0] and samebits.digest(other) != before[1]
