"""NMS and `detect` against torchvision."""

import argparse
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision import ops
from torchvision.models import detection

import sievelet as sv

from .report import Table
from .timing import device_us, host_us, rotate

#: Anchors in each level of a feature pyramid over an image of 800 × 1344.
LEVELS = [201_600, 50_400, 12_600, 3_150, 819]


def proposals(count: int, objects: int | None = None) -> tuple[Tensor, Tensor]:
    """Boxes in an image of 1333 × 800 that crowd round objects, by default one for each hundred."""
    objects = objects or max(10, count // 100)
    owner = torch.randint(objects, (count,))
    sides = (3 + 2.5 * torch.rand(objects, 2)).exp()[owner]
    centres = (torch.rand(objects, 2) * torch.tensor([1333, 800]))[owner]
    centres += 0.15 * sides * torch.randn(count, 2)
    sides *= (0.2 * torch.randn(count, 2)).exp()
    return torch.cat([centres - sides / 2, centres + sides / 2], dim=1), torch.rand(count)


def real_sets(shared: Path) -> Iterator[tuple[str, Tensor, Tensor]]:
    for path in sorted(shared.glob("nms/real/*.boxes.npy")):
        name = path.name.removesuffix(".boxes.npy")
        yield (
            name,
            torch.tensor(np.load(path)),
            torch.tensor(np.load(path.with_name(f"{name}.scores.npy"))),
        )


def compare(table: Table, work: str, name: str, *arguments: Any) -> None:
    ours, theirs = (functools.partial(getattr(module, name), *arguments) for module in (sv, ops))
    # torchvision's GPU kernel rounds the test a little differently, which moves a box now and then.
    if len(set(ours().tolist()) ^ set(theirs().tolist())) > 2 + len(arguments[0]) // 2000:
        raise AssertionError(f"{work}: the boxes differ from torchvision's")
    repeats = 15 if len(arguments[0]) < 50_000 else 3
    table.add(work, host_us(ours, 51), {"torchvision": host_us(theirs, repeats)})


def synthetic_table() -> Table:
    table = Table("NMS at IoU 0.7, host clock")
    for count in (300, 1000, 6000, 12_000, 30_000, 100_000):
        compare(table, f"{count:,} boxes", "nms", *proposals(count), 0.7)
    classes = torch.randint(80, (30_000,))
    compare(
        table,
        "`batched_nms`, 80 classes, 30,000 boxes",
        "batched_nms",
        *proposals(30_000),
        classes,
        0.7,
    )
    places = torch.arange(12_000.0)
    for name, step in (("all identical", 0), ("all disjoint", 20), ("one chain of overlaps", 1)):
        boxes = torch.stack([places * step, places * 0, places * step + 10, places * 0 + 10], dim=1)
        compare(table, f"12,000 boxes, {name}", "nms", boxes, -places, 0.7)
    return table


def compare_stage(
    table: Table, work: str, ours: Callable[[], sv.Detections], theirs: Callable[[], Any]
) -> None:
    found, expected = ours(), theirs()[1]
    for image, scores in enumerate(expected):
        torch.testing.assert_close(
            found.scores[image, : found.count[image]], scores, rtol=0, atol=2e-3
        )
    table.add(work, host_us(ours, 51), {"torchvision": host_us(theirs)})


def add_faster_rcnn(table: Table, model: Any, batch: int) -> None:
    sizes = [(800, 1333)] * batch
    boxes = torch.stack([proposals(sum(LEVELS))[0] for _ in sizes])
    logits = 2 * torch.randn(batch, sum(LEVELS), 1) - 5
    common: dict[str, Any] = {"image_sizes": sizes[0]}
    compare_stage(
        table,
        f"Faster R-CNN's RPN, batch {batch}",
        lambda: sv.detect(
            boxes,
            logits,
            activation="sigmoid",
            levels=LEVELS,
            top_k=1000,
            min_size=1e-3,
            iou_threshold=0.7,
            max_out=1000,
            **common,
        ),
        lambda: model.rpn.filter_proposals(boxes, logits, sizes, LEVELS),
    )
    anchors = torch.stack([proposals(1000)[0] for _ in sizes])
    deltas, classes = torch.randn(batch, 1000, 91 * 4), 2 * torch.randn(batch, 1000, 91)
    common |= {"box_weights": (10, 10, 5, 5), "min_size": 1e-2, "score_threshold": 0.05}
    compare_stage(
        table,
        f"Faster R-CNN's box head, batch {batch}",
        lambda: sv.detect(
            deltas,
            classes,
            anchors=anchors,
            activation="softmax",
            background=0,
            max_out=100,
            **common,
        ),
        lambda: model.roi_heads.postprocess_detections(
            classes.flatten(0, 1), deltas.flatten(0, 1), list(anchors), sizes
        ),
    )


def yolo_head() -> tuple[Tensor]:
    """About 3% of the boxes have a score above 0.25, and 4% of all scores are above 0.01."""
    boxes = ops.box_convert(proposals(8400)[0], "xyxy", "cxcywh")
    return (
        torch.cat([boxes, (2 * torch.randn(8400, 80) - 8).sigmoid()], dim=1).T[None].contiguous(),
    )


def peak_mib(call: Callable[..., object], *arguments: Any) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call(*arguments)
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def graph_table() -> Table:
    table = Table("NMS, device time in a CUDA graph")
    padded = functools.partial(sv.nms_padded, iou_threshold=0.7)
    sets = rotate(lambda: proposals(6000), 6000 * 20)
    table.add(
        "`nms_padded`, 6,000 boxes to 1,000",
        device_us(functools.partial(padded, max_out=1000), sets),
        {},
    )
    heads = rotate(yolo_head, 8400 * 84 * 4)
    for multi_label in (False, True):
        for threshold in (0.25, 0.01):
            detect = functools.partial(
                sv.detect, score_threshold=threshold, iou_threshold=0.45, multi_label=multi_label
            )
            work = f"`detect`, YOLO's 8400 × 80 to 300, score {threshold}"
            work += ", multi-label" * multi_label
            table.add(work, device_us(detect, heads), {})
    logits, deltas = torch.randn(8, sum(LEVELS[1:]) * 3, 91).half() - 6.5, torch.randn(1, 1, 4)
    retinanet = functools.partial(
        sv.detect,
        deltas.expand(8, logits.shape[1], 4),
        anchors=proposals(logits.shape[1])[0],
        activation="sigmoid",
        score_threshold=0.05,
        levels=[3 * level for level in LEVELS[1:]],
        across_levels=True,
        top_k=1000,
    )
    work = "`detect`, RetinaNet's 8 × 200,907 × 91 in float16"
    notes = {"peak memory": f"{peak_mib(retinanet, logits):.0f} MiB"}
    table.add(work, device_us(retinanet, [[logits]]), {}, notes)
    million = proposals(1_000_000)
    notes = {
        "peak memory": f"{peak_mib(padded, *million):.0f} MiB",
        "boxes kept": f"{padded(*million)[1].item():,}",
    }
    table.add("`nms_padded`, 1,000,000 boxes", host_us(lambda: padded(*million), 3), {}, notes)
    return table


def rotated_table() -> Table:
    table = Table("`nms_rotated` at IoU 0.7 beside `nms` on the same boxes upright, host clock")
    for count in (1000, 6000, 30_000):
        corners, scores = proposals(count)
        angles = 0.6 + 0.1 * torch.randn(count, 1)
        boxes = torch.cat([ops.box_convert(corners, "xyxy", "cxcywh"), angles], dim=1)
        upright = host_us(functools.partial(sv.nms, corners, scores, 0.7), 51)
        for overlap in ("polygon", "probiou"):
            rotated = functools.partial(sv.nms_rotated, iou_threshold=0.7, overlap=overlap)
            if rotated(boxes, scores).tolist() != rotated(boxes.cpu(), scores.cpu()).tolist():
                raise AssertionError(f"{overlap}: the boxes differ from the CPU's")
            ours = host_us(functools.partial(rotated, boxes, scores), 51)
            table.add(f"{count:,} boxes, {overlap}", ours, {"`nms`": upright})
    return table


def run(options: argparse.Namespace) -> Iterator[Table]:
    yield synthetic_table()
    real = Table("NMS on real detectors' outputs at IoU 0.7, host clock", has_mean=True)
    for name, boxes, scores in real_sets(options.shared):
        compare(real, name, "nms", boxes, scores, 0.7)
    if real.rows:
        yield real
    else:
        print(f"the real sets are left out, since {options.shared} is absent")
    stages = Table("`detect`, host clock")
    model = detection.fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None).eval()
    for batch in (1, 8):
        add_faster_rcnn(stages, model, batch)
    yield stages
    yield graph_table()
    yield rotated_table()
