"""Whole convolutional networks after `convert`, against `torch.compile` in float16."""

import argparse
import re
from collections.abc import Iterator
from dataclasses import replace

from .model_cases import Case
from .report import Table
from .transformers import measure
from .vision_models import Network


def _static(model: str, batch: int, side: int) -> Case:
    return Case(Network, model, 0, batch, side, (("activations", "static"),), rounds_residuals=True)


_RESNET = _static("resnet50", 64, 224)
WORK = {
    "ResNet-50, 64 images": _RESNET,
    "ResNet-50, 64 images, dynamic scales": replace(_RESNET, conversion=(), rounds_residuals=False),
    "ResNet-50, 1 image": replace(_RESNET, batch=1),
    "timm's ResNet-50, 64 images": replace(_RESNET, model="timm/resnet50"),
    "ResNet-18, 64 images": replace(_RESNET, model="resnet18"),
    "YOLOv8-m, 16 images of 640²": _static("yolov8_m", 16, 640),
    "MobileNetV3-L, 64 images": _static("mobilenet_v3_large", 64, 224),
    "EfficientNet-B0, 64 images": _static("efficientnet_b0", 64, 224),
    "ConvNeXt-T, 64 images": _static("convnext_tiny", 64, 224),
    "U-Net, 8 images of 256²": _static("unet", 8, 256),
}


def run(options: argparse.Namespace) -> Iterator[Table]:
    table = Table("Convolutional networks with random weights, in CUDA graphs")
    for name, case in WORK.items():
        if re.search(options.work, name):
            ours, peer = measure([case, case.peer], ["graph_us"])
            notes = {"layers converted": ours["converted"], "output error": f"{ours['error']:.1%}"}
            table.add(name, ours["graph_us"], {"`torch.compile`, float16": peer["graph_us"]}, notes)
    yield table
