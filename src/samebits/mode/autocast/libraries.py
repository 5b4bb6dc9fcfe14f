"""Gives float16 mixed precision on a CPU where a library would train in another type than on a GPU."""

from collections.abc import Callable
from typing import Any

import torch

from samebits._patching import Patcher
from samebits.mode.compat import patches
from samebits.runtime import level
from samebits.runtime.level import Level

_CONNECTORS = {
    "lightning.pytorch.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "pytorch_lightning.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "lightning.fabric.connector": "_Connector",
    "lightning_fabric.connector": "_Connector",
}


def install() -> None:
    _wrap("accelerate.accelerator", "Accelerator.__init__", _make_accelerator)
    for module, connector in _CONNECTORS.items():
        _wrap(module, f"{connector}._check_and_init_precision", _choose_precision)


def _wrap(module: str, name: str, replacement: Callable[..., Any]) -> None:
    def place(patch: Patcher, found: Any) -> None:
        patch.wrap(found, name, replacement)

    consequence = "float16 mixed precision may give other bits on a CPU than on a GPU"
    patches.patch_or_warn("train in float16 on a CPU too", module, {module: name}, place, consequence)


def _make_accelerator(original: Callable[..., None], accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
    """On a CPU it ignores "fp16", and so does transformers' Trainer."""
    original(accelerator, *args, **kwargs)
    if level.current is Level.HARDWARE and accelerator.mixed_precision == "fp16" and accelerator.device.type == "cpu":
        handler = accelerator.scaler_handler
        accelerator.native_amp = True
        accelerator.scaler = torch.amp.GradScaler("cpu", **(handler.to_kwargs() if handler else {}))


def _choose_precision(original: Callable[..., Any], connector: Any) -> Any:
    """On a CPU, Lightning turns "16-mixed" into "bf16-mixed"."""
    if level.current < Level.HARDWARE or connector._accelerator_flag != "cpu":
        return original(connector)
    connector._accelerator_flag = "cuda"
    try:
        plugin = original(connector)
    finally:
        connector._accelerator_flag = "cpu"
    if getattr(plugin, "device", None) == "cuda":
        plugin.device = "cpu"
    return plugin
