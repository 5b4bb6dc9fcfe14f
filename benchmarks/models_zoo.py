"""The models of models.py, as their libraries define them, each with a loss on a fresh random batch.

A builder takes the device and whether to be small, which is for a CPU. Nothing is downloaded.
"""

from functools import partial

import torch
from torch import nn
from torch.nn import functional

from samebits.ops._core.calls import needed
from samebits.ops._core.draws import RandomDraw
from samebits.tools.bench.models import language_model


def deeplabv3(device, small):
    batch, side = (2, 48) if small else (8, 512)
    network = needed("torchvision").models.segmentation.deeplabv3_resnet50(weights_backbone=None, aux_loss=True)

    def loss():
        images = torch.randn(batch, 3, side, side, device=device)
        classes = torch.randint(21, (batch, side, side), device=device)
        with torch.autocast("cuda", torch.bfloat16, enabled=device.type == "cuda"):
            return sum(functional.cross_entropy(scores, classes) for scores in network(images).values())

    return network, loss


def boxes_in(side, count, device):
    """Left, top, right, bottom."""
    corner, extent = (torch.rand(count, 2, device=device) * side / 2 for _ in range(2))
    return torch.cat([corner, corner + extent * 0.8 + side / 10], 1)


def mask_rcnn(device, small):
    batch, side, objects = (1, 64, 2) if small else (4, 800, 8)
    options = {"rpn_post_nms_top_n_train": 16, "box_batch_size_per_image": 8} if small else {}
    build = needed("torchvision").models.detection.maskrcnn_resnet50_fpn
    network = build(weights_backbone=None, min_size=side, **options)

    def target():
        boxes = boxes_in(side, objects, device)
        left, top, right, bottom = boxes[:, :, None, None].unbind(1)
        x = torch.arange(side, device=device)
        masks = (left <= x) & (x < right) & (top <= x[:, None]) & (x[:, None] < bottom)
        return {"boxes": boxes, "labels": torch.randint(1, 91, (objects,), device=device), "masks": masks.byte()}

    def loss():
        images = list(torch.rand(batch, 3, side, side, device=device))
        return sum(network(images, [target() for _ in images]).values())

    return network, loss


def rt_detr(device, small):
    batch, side, objects = (2, 64, 2) if small else (8, 640, 8)
    transformers = needed("transformers")
    options = {"num_queries": 16, "decoder_layers": 2, "num_denoising": 4} if small else {}
    network = transformers.RTDetrForObjectDetection(transformers.RTDetrConfig(num_labels=80, **options))

    def target():
        start, end = boxes_in(1, objects, device).chunk(2, 1)
        classes = torch.randint(80, (objects,), device=device)
        return {"class_labels": classes, "boxes": torch.cat([(start + end) / 2, end - start], 1)}

    def loss():
        images = torch.randn(batch, 3, side, side, device=device)
        return network(pixel_values=images, labels=[target() for _ in images]).loss

    return network, loss


class UNet3d(nn.Module):
    """With overlapping pooling, trilinear upsampling and replicated borders."""

    def __init__(self, widths, classes):
        super().__init__()
        self.down = nn.ModuleList(map(self.block, (1, *widths), widths))
        self.up = nn.ModuleList(self.block(widths[i] + widths[i + 1], widths[i]) for i in range(len(widths) - 1))
        self.head = nn.Conv3d(widths[0], classes, 1)

    @staticmethod
    def block(before, after):
        layers = []
        for width, border in ((before, "replicate"), (after, "zeros")):
            convolution = nn.Conv3d(width, after, 3, padding=1, padding_mode=border)
            layers += [convolution, nn.InstanceNorm3d(after, affine=True), nn.LeakyReLU()]
        return nn.Sequential(*layers)

    def forward(self, x):
        skips = []
        for block in self.down:
            x = block(functional.max_pool3d(x, 3, 2, 1) if skips else x)
            skips.append(x)
        for block, skip in zip(reversed(self.up), reversed(skips[:-1]), strict=True):
            x = block(torch.cat([skip, functional.interpolate(x, skip.shape[2:], mode="trilinear")], 1))
        return self.head(x)


def unet3d(device, small):
    side, widths = (8, (4, 8)) if small else (96, (32, 64, 128, 256))
    network = UNet3d(widths, 4)

    def loss():
        volumes = torch.randn(2, 1, side, side, side, device=device)
        return functional.cross_entropy(network(volumes), torch.randint(4, (2, side, side, side), device=device))

    return network, loss


class Speech(nn.Module):
    """Strided convolutions over a spectrogram, then bidirectional LSTMs, as in Deep Speech 2."""

    def __init__(self, width, layers, letters):
        super().__init__()
        stages = [(nn.Conv1d(before, width, 5, 2, 2), nn.BatchNorm1d(width), nn.ReLU()) for before in (80, width)]
        self.front = nn.Sequential(*stages[0], *stages[1])
        self.recurrent = nn.LSTM(width, width, layers, bidirectional=True)
        self.head = nn.Linear(2 * width, letters)

    def forward(self, spectrogram):
        return self.head(self.recurrent(self.front(spectrogram).permute(2, 0, 1))[0]).log_softmax(2)


def ctc_speech(device, small):
    batch, frames, letters, width, layers = (2, 20, 4, 16, 1) if small else (32, 400, 60, 512, 3)
    network = Speech(width, layers, 32)

    def loss():
        scores = network(torch.randn(batch, 80, 4 * frames, device=device))
        text = torch.randint(1, 32, (batch, letters), device=device)
        lengths = [torch.randint(most * 3 // 4, most + 1, (batch,)) for most in (frames, letters)]
        return functional.ctc_loss(scores, text, *lengths)

    return network, loss


def language(kind, device, small):
    """The models of `samebits bench`, on fewer tokens, so that four runs fit on one GPU."""
    batch, length = (2, 80) if small else (1 if kind == "mamba2" else 2, 2048)
    network = language_model(kind, device, small, torch.bfloat16 if device.type == "cuda" else torch.float32)

    def loss():
        # Skewed, so that there is something to learn.
        tokens = RandomDraw(device=device).index(batch, length, size=network.config.vocab_size)
        return network(tokens, labels=tokens, use_cache=False).loss

    return network, loss


MODELS = {build.__name__: build for build in (deeplabv3, mask_rcnn, rt_detr, unet3d, ctc_speech)}
MODELS |= {kind: partial(language, kind) for kind in ("llama", "qwen3_moe", "qwen3_next", "mamba2")}
