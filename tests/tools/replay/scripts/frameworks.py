"""Real models under real frameworks. The first argument chooses one, and "callback" records through ours."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

KIND, WORDS = sys.argv[1], set(sys.argv[2:])
torch.manual_seed(0)


def lightning():
    import lightning as L

    class Classifier(L.LightningModule):
        def __init__(self):
            super().__init__()
            layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Dropout(), nn.LazyLinear(3)
            self.body = nn.Sequential(*layers)
            self.temperature = nn.Parameter(torch.ones(()))

        def training_step(self, batch, _):
            x, y, weight = batch
            losses = F.cross_entropy(self.body(x) * self.temperature, y, reduction="none")
            loss = (losses / weight).mean()  # divide
            self.log("loss", loss, on_epoch=True)
            return loss

        def validation_step(self, batch, _):
            self.log("validation", F.cross_entropy(self.body(batch[0]), batch[1]))

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    L.seed_everything(0)
    weights = torch.ones(48)
    weights[37] = 0
    data = torch.utils.data.TensorDataset(torch.randn(48, 3, 8, 8), torch.randint(3, (48,)), weights)
    callbacks = []
    if "callback" in WORDS:
        from samebits.integrations.lightning import ReproducibleCallback

        callbacks = [ReproducibleCallback(run_dir="trace", snapshot=["nonfinite", 2])]
    model = Classifier()
    model.body(data[:2][0])
    trainer = L.Trainer(
        max_epochs=1,
        accelerator="cpu",
        accumulate_grad_batches=2,
        gradient_clip_val=1,
        val_check_interval=4,
        callbacks=callbacks,
        enable_progress_bar=False,
    )
    loader = torch.utils.data.DataLoader(data, 4, num_workers=2)
    trainer.fit(model, loader, torch.utils.data.DataLoader(data, 24))


def trainer():
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, attention_dropout=0.1, **sizes))
    rows = [torch.arange(4 + at % 7) + at % 3 + 1 for at in range(128)]

    def pad(rows):
        tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"input_ids": tokens, "attention_mask": tokens > 0, "labels": tokens.masked_fill(tokens == 0, -100)}

    callbacks = []
    if "callback" in WORDS:
        from samebits.integrations.transformers import ReproducibleCallback

        callbacks = [ReproducibleCallback(run_dir="trace", snapshot=5)]
    arguments = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=4,
        gradient_accumulation_steps=3,
        gradient_checkpointing=True,
        max_steps=7,
        warmup_steps=3,
        learning_rate=0.01,
        use_cpu=True,
        bf16="bf16" in WORDS,
        remove_unused_columns=False,
        disable_tqdm=True,
        save_steps=3,
    )
    transformers.Trainer(model, arguments, pad, rows, callbacks=callbacks).train()


def nanogpt():
    """Random slices of one tensor, each drawn before the last one's backward pass, and a rate that is set by hand."""

    class GPT(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.head = nn.Embedding(16, 16), nn.Linear(16, 16, bias=False)
            self.block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
            self.head.weight = self.tokens.weight
            self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(8))

        def forward(self, x, y):
            logits = self.head(self.block(self.tokens(x), self.mask))
            return logits, F.cross_entropy(logits.view(-1, 16), y.view(-1))

    def batch():
        starts = torch.randint(len(data) - 9, (4,))
        return [torch.stack([data[at + shift : at + shift + 8] for at in starts]) for shift in (0, 1)]

    data, model = torch.randint(16, (500,)), GPT()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    model = torch.compile(model) if "compile" in WORDS else model
    x, y = batch()
    for step in range(6):
        optimizer.param_groups[0]["lr"] = 0.001 * (step + 1)
        if step % 4 == 0:
            with torch.no_grad():
                model.eval()(*batch())
            model.train()
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(x, y)[1] / 2
            x, y = batch()
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def gan():
    made, judge = nn.Sequential(nn.Linear(2, 4)), nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 1)))
    optimizers = [torch.optim.Adam(each.parameters()) for each in (made, judge)]
    for _ in range(4):
        real = torch.randn(8, 4, requires_grad=True)
        score = judge(real)
        (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
        optimizers[1].zero_grad()
        (judge(made(torch.randn(8, 2)).detach()).mean() - score.mean() + slope.square().mean()).backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        (-judge(made(torch.randn(8, 2))).mean()).backward()
        optimizers[0].step()


def bare():
    """No module at all."""
    weight = torch.randn(4, 2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1, momentum=0.9)
    for _ in range(5):
        x = torch.randn(8, 4)
        optimizer.zero_grad()
        (x @ weight - x[:, :2]).square().mean().backward()
        optimizer.step()


def by_hand():
    """No optimizer, and a hidden state that is carried from step to step."""
    import samebits

    model, hidden = nn.LSTM(2, 3), None
    for _ in range(5):
        output, hidden = model(torch.randn(4, 2, 2), hidden)
        hidden = tuple(each.detach() for each in hidden)
        model.zero_grad()
        output.square().mean().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad
        samebits.mark_step(model)


def mixup():
    """A number from NumPy's generator enters the loss, and two optimizers share one backward pass."""
    import numpy as np

    np.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))
    optimizers = torch.optim.SGD(model[0].parameters(), 0.1), torch.optim.Adam(model[1].parameters())
    for _ in range(4):
        x, y, share = torch.randn(8, 4), torch.randint(3, (8,)), np.random.beta(1, 1)
        logits = model(share * x + (1 - share) * x.flip(0))
        (share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y.flip(0))).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def graphs():
    """Batches that are objects, each of another size."""
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader
    from torch_geometric.nn import GCNConv, global_mean_pool

    def graph(nodes):
        return Data(torch.randn(nodes, 3), torch.randint(nodes, (2, 2 * nodes)), y=torch.randn(1, 1))

    model = GCNConv(3, 1)
    optimizer = torch.optim.Adam(model.parameters())
    for batch in DataLoader([graph(3 + at) for at in range(14)], 4, shuffle=True):
        optimizer.zero_grad()
        F.mse_loss(global_mean_pool(model(batch.x, batch.edge_index), batch.batch), batch.y).backward()
        optimizer.step()


if __name__ == "__main__":
    globals()[KIND]()
