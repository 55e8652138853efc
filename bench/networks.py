"""Whole convolutional networks after `convert`, against `torch.compile` in float16."""

import argparse
from collections.abc import Iterable, Iterator
from dataclasses import replace

from .model_cases import Case
from .report import Table
from .transformers import Pair, pairs_of
from .vision_models import Network


def _static(model: str, batch: int, side: int) -> Case:
    static = (("activations", "static"),)
    return Case(Network, model, 0, batch, side, static, differs_from_eager=True)


def _dynamic(case: Case) -> Case:
    return replace(case, conversion=(), differs_from_eager=case.model == "yolov8_m")


_RESNET = _static("resnet50", 64, 224)
WORK = {
    "ResNet-50, 64 images": _RESNET,
    "ResNet-50, 64 images, dynamic scales": _dynamic(_RESNET),
    "ResNet-50, 1 image": replace(_RESNET, batch=1),
    "timm's ResNet-50, 64 images": replace(_RESNET, model="timm/resnet50"),
    "ResNet-18, 64 images": replace(_RESNET, model="resnet18"),
    "YOLOv8-m, 16 images of 640²": _static("yolov8_m", 16, 640),
    "YOLOv8-m, 16 images of 640², dynamic scales": _dynamic(_static("yolov8_m", 16, 640)),
    "MobileNetV3-L, 64 images": _static("mobilenet_v3_large", 64, 224),
    "EfficientNet-B0, 64 images": _static("efficientnet_b0", 64, 224),
    "ConvNeXt-T, 64 images": _static("convnext_tiny", 64, 224),
    "U-Net, 8 images of 256²": _static("unet", 8, 256),
    "U-Net, 8 images of 256², dynamic scales": _dynamic(_static("unet", 8, 256)),
}


def table_of(pairs: Iterable[Pair]) -> Table:
    table = Table("Convolutional networks with random weights, in CUDA graphs")
    for name, ours, peer in pairs:
        notes = {"layers converted": ours["converted"], "output error": f"{ours['error']:.1%}"}
        table.add(name, ours["graph_us"], {"`torch.compile`, float16": peer["graph_us"]}, notes)
    return table


def run(options: argparse.Namespace) -> Iterator[Table]:
    yield table_of(pairs_of(WORK, ["graph_us"], options))
