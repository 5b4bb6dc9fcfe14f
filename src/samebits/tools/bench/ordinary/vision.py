"""Image models from timm, torchvision and transformers. Images have one size, as after a crop, and boxes vary."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from samebits.ops._core.calls import needed
from samebits.ops._core.draws import Draw
from samebits.tools.bench.ordinary.program import ONE_SIZE, Batch, Program, batch_size, classes, is_tiny, training


def _images(draw: Draw, batch: int, side: int, labels: int, segments: bool = False) -> Iterator[Batch]:
    batch = batch_size(draw, batch)
    for _ in range(ONE_SIZE):
        yield draw.values(batch, 3, side, side), classes(draw, batch, *[side, side] * segments, of=labels)


def _classifier(draw: Draw, network: nn.Module) -> Program:
    batches = _images(draw, 64, 32 if is_tiny(draw) else 224, 1000)
    return training(draw, network, lambda images, labels: F.cross_entropy(network(images), labels), batches, amp=True)


def timm_classifier(draw: Draw, name: str, full: dict[str, Any], tiny: dict[str, Any]) -> Program:
    timm = needed("timm")
    with draw.device:
        network = timm.create_model(name, drop_path_rate=0.1, **(tiny if is_tiny(draw) else full))
    return _classifier(draw, network)


def resnet(draw: Draw) -> Program:
    models = needed("torchvision").models
    with draw.device:
        network = models.resnet18()
    return _classifier(draw, network)


def faster_rcnn(draw: Draw) -> Program:
    detection, side = needed("torchvision").models.detection, 64 if is_tiny(draw) else 512
    options = {"rpn_post_nms_top_n_train": 8, "box_batch_size_per_image": 4} if is_tiny(draw) else {}
    with draw.device:
        backbone = detection.backbone_utils.resnet_fpn_backbone(
            backbone_name="resnet18", weights=None, norm_layer=nn.BatchNorm2d, trainable_layers=5
        )
        network = detection.FasterRCNN(backbone, num_classes=91, min_size=side, max_size=side, **options)

    def target(count: int) -> dict[str, torch.Tensor]:
        corner, extent = draw.between(0, side / 2, count, 2), draw.between(side / 10, side / 2, count, 2)
        return {"boxes": torch.cat([corner, corner + extent], 1), "labels": 1 + classes(draw, count, of=90)}

    def batch(boxes: int) -> Batch:
        images = list(draw.between(0, 1, batch_size(draw, 4), 3, side, side))
        return images, [target(boxes + 2 * number) for number in range(len(images))]

    def loss(*batch: Any) -> Any:
        return sum(network(*batch).values())

    return training(draw, network, loss, map(batch, (5, 2, 9, 4)))


def segformer(draw: Draw) -> Program:
    transformers = needed("transformers")
    config = transformers.SegformerConfig(num_labels=19, depths=[1, 1, 1, 1])
    with draw.device:
        network = transformers.SegformerForSemanticSegmentation(config)
    batches = _images(draw, 8, 32 if is_tiny(draw) else 512, 19, segments=True)
    return training(draw, network, lambda images, labels: network(images, labels=labels).loss, batches, amp=True)
