"""Whole torchvision models before and after `patch_torchvision`. Their weights are random."""

import argparse
import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torchvision.models import detection

import sievelet as sv

from .report import Table
from .timing import host_us


def step(model: Any, images: list[torch.Tensor]) -> None:
    if not model.training:
        with torch.no_grad():
            model(images)
        return
    target = {
        "boxes": images[0].new_tensor([[90, 60, 400, 500]]),
        "labels": torch.tensor([3], device="cuda"),
    }
    torch.stack(list(model(images, [target] * len(images)).values())).sum().backward()


def run(options: argparse.Namespace) -> Iterator[Table]:
    table = Table("Faster R-CNN R50-FPN with random weights, two images of 800 × 1333, host clock")
    # Random weights spread their scores evenly, so a low threshold leaves something to suppress.
    model = detection.fasterrcnn_resnet50_fpn(
        weights=None, weights_backbone=None, box_score_thresh=0.02
    )
    patched = sv.torch.patch_torchvision(copy.deepcopy(model))
    images = list(torch.rand(2, 3, 800, 1333))
    for work, training in (("`eval()`", False), ("`train()`, forward and backward", True)):
        ours, theirs = (
            host_us(functools.partial(step, m.train(training), images), 9) for m in (patched, model)
        )
        table.add(work, ours, {"unpatched": theirs})
    yield table
