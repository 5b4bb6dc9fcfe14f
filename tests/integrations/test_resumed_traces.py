"""An exact resume through a framework, with no callback of ours, is identical for `samebits diff`."""

import pytest
import torch
from torch import nn

import samebits

ROWS = [{"x": row, "labels": row.sum(0, keepdim=True)} for row in torch.arange(32.0).view(8, 4) / 32]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(self.layers(x), labels)}


def through_accelerate(folder, resume):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    model = Model()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    if resume:
        accelerator.load_state(folder)
    for step in range(4 * resume, 8):
        optimizer.zero_grad()
        accelerator.backward(model(**ROWS[step])["loss"])
        optimizer.step()
        if step == 3:
            accelerator.save_state(folder)


def through_trainer(folder, resume):
    transformers = pytest.importorskip("transformers")
    options = {"max_steps": 8, "save_steps": 3, "logging_steps": 2, "per_device_train_batch_size": 2, "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, report_to=[], disable_tqdm=True, **options)
    transformers.Trainer(Model(), arguments, train_dataset=ROWS).train(str(folder / "checkpoint-3") if resume else None)


def through_lightning(folder, resume):
    lightning = pytest.importorskip("lightning.pytorch")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch, _):
            self.log("loss", loss := self.model(**batch)["loss"], on_epoch=True)
            return loss

        def on_train_epoch_start(self):
            torch.manual_seed(self.current_epoch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    saving = lightning.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1, enable_version_counter=False)
    options = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=2, callbacks=[saving], default_root_dir=folder, **options)
    loader = torch.utils.data.DataLoader(ROWS, 2, generator=torch.Generator())
    trainer.fit(Module(), loader, ckpt_path=folder / "epoch=0.ckpt" if resume else None)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("level", ["op", "step"])
@pytest.mark.parametrize(("train", "steps"), [(through_accelerate, 4), (through_trainer, 5), (through_lightning, 4)])
def test_an_exact_resume_is_identical(tmp_path, monkeypatch, level, train, steps):
    def recorded(name, resume):
        with samebits.reproducible(0, deterministic=False), samebits.record(tmp_path / name, level=level):
            train(tmp_path / "state", resume)
        return tmp_path / name

    whole = recorded("whole", False)
    found = samebits.diff(whole, recorded("resumed", True))
    assert (found.verdict, found.compared.steps) == ("identical", steps), str(found)
    monkeypatch.setattr(torch.optim.Optimizer, "load_state_dict", lambda *_: None)
    assert samebits.diff(whole, recorded("forgetful", True)).verdict == "different"
