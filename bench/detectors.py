"""Detectors from pixels to boxes, and `roi_align`, against torchvision. Weights are random."""

import argparse
import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torchvision import ops
from torchvision.models import detection

import sievelet as sv

from .nms import proposals
from .report import Table
from .timing import check, host_us

SIZE = (800, 1333)
MODELS = {
    "Faster R-CNN": (detection.fasterrcnn_resnet50_fpn, "roi_heads.box_predictor.cls_score", 1.0),
    "RetinaNet": (detection.retinanet_resnet50_fpn, "head.classification_head.cls_logits", 0.45),
}
COMPILED_PARTS = ("backbone", "head", "rpn.head", "roi_heads.box_head", "roi_heads.box_predictor")


def pictures(count: int) -> Tensor:
    return torch.rand(count, 3, *SIZE, dtype=torch.float16)


@torch.no_grad()
def random_model(name: str) -> Any:
    """In float16 and channels-last, and scaled as training would leave it.

    Its norms have seen a batch, and a few thousand of an image's scores pass the threshold.
    """
    torch.manual_seed(0)
    build, classifier_name, logit_deviation = MODELS[name]
    model = build(weights=None, weights_backbone=None, min_size=SIZE[0], max_size=SIZE[1])
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
            module.weight.fill_(0.2 if path.endswith("bn3") else 1)
    batch = pictures(1).float()
    model.backbone(model.transform(batch)[0].tensors)
    classifier, logits = model.get_submodule(classifier_name), []
    with classifier.register_forward_hook(lambda *call: logits.append(call[-1])):
        model.eval()(batch)
    classifier.weight *= logit_deviation / logits[0].std()
    return model.half().to(memory_format=torch.channels_last)


def peer(model: Any, compiles: bool) -> Callable[[Tensor], Any]:
    model = copy.deepcopy(model)
    for path, module in model.named_modules():
        if compiles and path in COMPILED_PARTS:
            module.compile(dynamic=False)
    return torch.no_grad()(lambda batch: model(list(batch)))


def padded(model: Any, int8: bool, compiles: bool) -> Any:
    detector = sv.torch.padded_detector(copy.deepcopy(model))
    if int8:
        sv.torch.convert(detector, activations="static", calibration=[pictures(2)], progress=False)
    if compiles:
        detector.compile(backend="sievelet", fullgraph=True, dynamic=False)
    return torch.no_grad()(detector)


def replaying(detector: Any, batch: Tensor) -> Callable[[Tensor], Any]:
    """A call copies its images in, and replays a CUDA graph."""
    batch = batch.clone()
    detector(batch)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = detector(batch)

    def replay(images: Tensor, _keeps_weights: Any = detector) -> Any:
        batch.copy_(images)
        graph.replay()
        return found

    return replay


def in_turn(run: Callable[[Tensor], Any], batches: list[Tensor]) -> Callable[[], Any]:
    turns = itertools.cycle(batches)
    return lambda: run(next(turns))


def model_table(compiles: bool) -> Table:
    table = Table("Detectors with R50-FPN at 800 × 1333, `padded_detector` in a CUDA graph")
    for name, count in (("Faster R-CNN", 8), ("Faster R-CNN", 1), ("RetinaNet", 8)):
        torch.compiler.reset()
        model, batches = random_model(name), [pictures(count) for _ in range(3)]
        theirs = peer(model, compiles)
        # Random weights leave near ties everywhere, so the ranked scores are compared.
        expected = torch.stack([each["scores"][:50] for each in theirs(batches[0])])
        peers = {"torchvision, float16, compiled": host_us(in_turn(theirs, batches))}
        for kind in ("float16", "int8"):
            ours = replaying(padded(model, kind == "int8", compiles), batches[0])
            check(ours(batches[0]).scores[:, :50], expected, 0.15)
            work = f"{name}, {kind}, batch {count}"
            table.add(work, host_us(in_turn(ours, batches)), peers)
    return table


def roi_align_table() -> Table:
    table = Table("`roi_align`, 8 × 1,000 boxes on four levels of 256 channels, host clock")
    strides = (4, 8, 16, 32)
    boxes = torch.stack([proposals(1000, objects=100)[0] for _ in range(8)])
    boxes = ops.clip_boxes_to_image(boxes, SIZE).half()
    pool = ops.MultiScaleRoIAlign([str(stride) for stride in strides], 7, 2)
    for work, dtype, layout in (
        ("float16, channels-last", torch.float16, torch.channels_last),
        ("int8, channels-last; torchvision's in float16", torch.float16, torch.channels_last),
        ("float32, contiguous NCHW", torch.float32, torch.contiguous_format),
    ):
        maps = {
            str(stride): torch.randint(-127, 128, (8, 256, 800 // stride, 1344 // stride))
            .to(dtype)
            .contiguous(memory_format=layout)
            for stride in strides
        }
        given: list[Any] = list(maps.values())
        options: dict[str, Any] = {}
        if "int8" in work:
            given, options = [sv.Quantized(m.to(torch.int8)) for m in given], {"out_scale": 1.0}
        scales = [1 / stride for stride in strides]
        ours: Any = functools.partial(sv.roi_align, given, boxes, 7, scales, 2, **options)
        exact = pool({k: m.float() for k, m in maps.items()}, list(boxes.float()), [SIZE] * 8)
        check(ours().values if options else ours(), exact, 0.005)
        theirs = functools.partial(pool, maps, list(boxes.to(dtype)), [SIZE] * 8)
        table.add(work, host_us(ours), {"`MultiScaleRoIAlign`": host_us(theirs, 7)})
    return table


def run(options: argparse.Namespace) -> Iterator[Table]:
    yield roi_align_table()
    yield model_table(not options.quick)
