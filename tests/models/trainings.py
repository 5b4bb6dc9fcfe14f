"""Whole trainings of other people's models, which must end in the same bits on all hardware.

    python -m tests.models.trainings [--device cuda] [--stock] [NAME ...]    prints their digests as JSON
    python -m tests.models.trainings --write                                 stores them in trainings.json

The training code is ordinary, and knows nothing of samebits.
"""

import argparse
import json
import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib import import_module, metadata
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import samebits
from samebits.mode import machine
from samebits.version import NUMERICS_VERSION

STORED = Path(__file__).with_name("trainings.json")
EPOCHS, BATCHES, ROWS = 4, 5, 4
VOCABULARY, CLASSES = 256, 10

# PyTorch Geometric 2.8 needs this name, which torch 2.16 dropped.
vars(torch.jit).setdefault("script", lambda code: code)


def images():
    return [{"images": torch.randn(3, 32, 32), "labels": torch.randint(CLASSES, ())} for _ in range(BATCHES * ROWS)]


def texts():
    """Padded on the right, to 40 tokens."""
    masks = torch.arange(40) < torch.randint(20, 41, (BATCHES * ROWS, 1))
    tokens = torch.randint(1, VOCABULARY, masks.shape) * masks
    columns = tokens, masks.long(), tokens.masked_fill(~masks, -100)
    return [
        dict(zip(("input_ids", "attention_mask", "labels"), row, strict=True)) for row in zip(*columns, strict=True)
    ]


def masked(rows):
    """For BERT, which is asked for a third of the tokens."""
    hidden = [torch.rand(row["labels"].shape) < 0.3 for row in rows]
    return [
        row | {"input_ids": row["input_ids"].masked_fill(at, 1), "labels": row["labels"].masked_fill(~at, -100)}
        for row, at in zip(rows, hidden, strict=True)
    ]


def graphs():
    from torch_geometric.data import Data

    return [
        Data(torch.randn(nodes, 16), torch.randint(nodes, (2, 6 * nodes)), y=torch.randint(CLASSES, (nodes,)))
        for nodes in range(30, 30 + BATCHES * ROWS)
    ]


def resnet18():
    return import_module("torchvision").models.resnet18(num_classes=CLASSES)


def vit():
    kind = import_module("torchvision").models.VisionTransformer
    return kind(32, 8, 2, 4, 64, 160, dropout=0.1, attention_dropout=0.1, num_classes=CLASSES)


def transformer(name, **options):
    kind = getattr(import_module("transformers"), name)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 3}
    return kind(kind.config_class(**sizes, **options, use_cache=False))


def graph_network(name, **options):
    return getattr(import_module("torch_geometric.nn"), name)(16, 32, 3, CLASSES, dropout=0.1, **options)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 32, padding_idx=0)
        self.lstm = nn.LSTM(32, 48, num_layers=2, dropout=0.1, batch_first=True)
        self.head = nn.Linear(48, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0])


def image_loss(model, batch):
    return F.cross_entropy(model(batch["images"]), batch["labels"], label_smoothing=0.1)


def own_loss(model, batch):
    return model(**batch).loss


def node_loss(model, batch):
    return F.cross_entropy(model(batch.x, batch.edge_index), batch.y)


def next_token_loss(model, batch):
    return F.cross_entropy(model(batch["input_ids"][:, :-1]).mT, batch["labels"][:, 1:])


class Recipe(NamedTuple):
    package: str | None
    model: Callable
    data: Callable
    loss: Callable
    optimizer: Callable = partial(torch.optim.AdamW, lr=2e-3)


_SGD = partial(torch.optim.SGD, lr=0.02, momentum=0.9, weight_decay=5e-4, nesterov=True)
_ADAM = partial(torch.optim.Adam, lr=0.01, weight_decay=5e-4)
_GPT2 = partial(transformer, "GPT2LMHeadModel", n_positions=64, bos_token_id=0, eos_token_id=0)
_BERT = partial(transformer, "BertForMaskedLM", intermediate_size=160, max_position_embeddings=64)
_LLAMA = partial(transformer, "LlamaForCausalLM", intermediate_size=160, num_key_value_heads=1, attention_dropout=0.1)
RECIPES = {
    "resnet18": Recipe("torchvision", resnet18, images, image_loss, _SGD),
    "vit": Recipe("torchvision", vit, images, image_loss),
    "gpt2": Recipe("transformers", _GPT2, texts, own_loss),
    "bert": Recipe("transformers", _BERT, lambda: masked(texts()), own_loss),
    "llama": Recipe("transformers", _LLAMA, texts, own_loss),
    "gcn": Recipe("torch_geometric", partial(graph_network, "GCN"), graphs, node_loss, _ADAM),
    "gat": Recipe("torch_geometric", partial(graph_network, "GAT", heads=4), graphs, node_loss, _ADAM),
    "lstm": Recipe(None, Recurrent, texts, next_token_loss, _ADAM),
}
NAMES = [f"{model}-{precision}" for model in RECIPES for precision in ("float32", "bfloat16")]


def recipe_of(name):
    return RECIPES[name.partition("-")[0]]


class Training:
    def __init__(self, name, device="cpu", rows=ROWS, epochs=EPOCHS, **changes):
        """`changes` replace parts of its recipe."""
        self.recipe = recipe_of(name)._replace(**changes)
        self.device, self.autocast = device, name.endswith("bfloat16")
        # An import may draw random numbers, and only the first training would make it.
        import_module(self.recipe.package or "torch")
        torch.manual_seed(0)
        graph = self.recipe.package == "torch_geometric"
        loader = import_module("torch_geometric.loader").DataLoader if graph else DataLoader
        self.loader = loader(self.recipe.data(), batch_size=rows, shuffle=True)
        with torch.device(device):
            self.model = self.recipe.model().train()
        self.optimizer = self.recipe.optimizer(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, epochs * len(self.loader))
        self.losses = []

    def run(self, epochs=EPOCHS):
        for _ in range(epochs):
            for batch in self.loader:
                self._step(batch)
        return self

    def _step(self, batch):
        device = self.device
        batch = {key: x.to(device) for key, x in batch.items()} if isinstance(batch, dict) else batch.to(device)
        with torch.autocast(device, torch.bfloat16, enabled=self.autocast):
            loss = self.recipe.loss(self.model, batch)
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        self.scheduler.step()
        self.losses.append(loss.item())

    def save(self, path):
        states = {name: getattr(self, name).state_dict() for name in ("model", "optimizer", "scheduler")}
        torch.save({"states": states, "losses": self.losses, "rng": samebits.rng_state()}, path)

    def load(self, path):
        saved = torch.load(path, map_location="cpu")
        for name, state in saved["states"].items():
            getattr(self, name).load_state_dict(state)
        self.losses = saved["losses"]
        samebits.set_rng_state(saved["rng"])
        return self

    def digest(self):
        """Of every loss, weight and buffer. Names are left out, since a library may change them."""
        assert all(map(math.isfinite, self.losses)), self.losses
        return samebits.digest([torch.tensor(self.losses), *self.model.state_dict().values()])


def level(threads=None):
    return samebits.reproducible(across="hardware", threads=threads)


def release_of(package):
    return metadata.version(package).partition("+")[0]


def write(digests, device):
    """A digest changes only with the numerics version or with its library's release."""
    packages = sorted({recipe.package for recipe in RECIPES.values()} - {None})
    releases = {package: release_of(package) for package in packages}
    old = json.loads(STORED.read_text()) if STORED.exists() else {"numerics_version": None}
    if old["numerics_version"] == NUMERICS_VERSION:
        kept = [None, *(package for package in packages if old["releases"].get(package) == releases[package])]
        changed = [name for name, value in digests.items() if old["digests"].get(name, value) != value]
        if changed := [name for name in changed if recipe_of(name).package in kept]:
            raise SystemExit(f"The bits of {changed} changed. If that is meant, raise NUMERICS_VERSION.")
    software = machine.software()
    cpu = f"a CPU: {software['cpu_model']}, {software['cpu_instruction_set']}"
    where = cpu if device == "cpu" else f"a GPU: {torch.cuda.get_device_name()}"
    made = {"numerics_version": NUMERICS_VERSION, "made_on": f"{where}, torch {torch.__version__}"}
    STORED.write_text(json.dumps(made | {"releases": releases, "digests": digests}, indent=2) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--stock", action="store_true", help="without samebits, as a control")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    if unknown := sorted(set(options.names) - set(NAMES)):
        parser.error(f"no training is called {unknown[0]!r}; choose from {', '.join(NAMES)}")
    if options.write and (options.names or options.stock):
        parser.error("--write stores all the digests under the level, so it takes no names and no --stock")
    with nullcontext() if options.stock else level():
        digests = {name: Training(name, options.device).run().digest() for name in options.names or NAMES}
    if options.write:
        write(digests, options.device)
    print(json.dumps(digests, indent=2))


if __name__ == "__main__":
    main()
