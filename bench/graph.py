"""Whole pieces of models as one `Graph`. Their weights and inputs are random."""

import argparse
import functools
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import faster_rcnn, roi_heads

import sievelet as sv

from .report import Table
from .timing import check, device_us, rotate, without_default_device

POOLED = (256, 7, 7)
CLASSES = 91
MOST_PROPOSALS = 1000
IMAGE = (800, 1333)


def int8(weight: Tensor) -> sv.Weight:
    return sv.pack(sv.quantize(weight.detach(), axis=0))


def scale_for(sample: Tensor) -> float:
    return float(sample.abs().max()) / 127


class TorchvisionHead(roi_heads.RoIHeads):  # type: ignore[misc]
    """Faster R-CNN's, with its default thresholds."""

    def __init__(self) -> None:
        layers = faster_rcnn.TwoMLPHead(256 * 7 * 7, 1024)
        predictor = faster_rcnn.FastRCNNPredictor(1024, CLASSES)
        super().__init__(None, layers, predictor, 0.5, 0.5, 512, 0.25, None, 0.05, 0.5, 100)
        for layer in (layers.fc6, layers.fc7):
            nn.init.kaiming_normal_(layer.weight)
        # As in a trained head, the background leads and a few scores pass the threshold.
        nn.init.normal_(predictor.cls_score.weight, std=0.05)
        predictor.cls_score.bias.data[0] = 6
        self.half().requires_grad_(False)

    def raw(self, pooled: Tensor) -> list[Tensor]:
        # Its batched NMS shifts each class's boxes, which would overflow float16.
        return [each.float() for each in self.box_predictor(self.box_head(pooled))]

    def forward(self, pooled: Tensor, proposals: Tensor) -> Any:
        return self.postprocess_detections(*self.raw(pooled), [proposals], [IMAGE])


def box_head_graph(head: TorchvisionHead, sample: Tensor, shows_raw: bool = False) -> sv.Graph:
    """The three layers in int8, with the hidden scales taken from `sample`."""
    g = sv.Graph(sample.device)
    x = g.reshape(g.input("pooled", ["n", *POOLED], "float16"), ["n", -1])
    sample = sample.flatten(1)
    for layer in (head.box_head.fc6, head.box_head.fc7):
        sample = layer(sample).relu()
        x = g.quantize(g.relu(g.linear(x, int8(layer.weight), layer.bias)), scale_for(sample))
    both = (head.box_predictor.cls_score, head.box_predictor.bbox_pred)
    raw = g.linear(x, int8(torch.cat([p.weight for p in both])), torch.cat([p.bias for p in both]))
    found = g.detect(
        g.slice(raw, 1, CLASSES, 5 * CLASSES),
        g.slice(raw, 1, 0, CLASSES),
        anchors=g.input("proposals", ["n", 4]),
        box_weights=head.box_coder.weights,
        activation="softmax",
        background=0,
        image_sizes=IMAGE,
        min_size=1e-2,
        score_threshold=head.score_thresh,
        iou_threshold=head.nms_thresh,
        max_out=head.detections_per_img,
    )
    g.set_outputs(found._asdict() | ({"raw": raw} if shows_raw else {}))
    return g


def random_proposals() -> tuple[Tensor, Tensor]:
    corners = torch.rand(MOST_PROPOSALS, 2) * torch.tensor(IMAGE[::-1]) * 0.8
    sizes = 30 + 250 * torch.rand(MOST_PROPOSALS, 2)
    pooled = torch.randn(MOST_PROPOSALS, *POOLED, dtype=torch.half)
    return pooled, torch.cat([corners, corners + sizes], dim=1)


def check_box_head(head: TorchvisionHead, graph: sv.Graph, pooled: Tensor, boxes: Tensor) -> None:
    """The layers to what int8 allows, and the detections of those very outputs exactly."""
    inputs = {"pooled": pooled, "proposals": boxes}
    raw = box_head_graph(head, pooled, shows_raw=True).run(inputs)["raw"]
    check(raw, torch.cat(head.raw(pooled), dim=1), 0.04)
    expected = head.postprocess_detections(*raw.split([CLASSES, 4 * CLASSES], 1), [boxes], [IMAGE])
    found = graph.run(inputs)
    for name, (theirs,) in zip(("boxes", "scores", "classes"), expected, strict=True):
        check(found[name][: found["count"]], theirs, 1e-4)


def each_us(call: Callable[..., object], calls: Sequence[Sequence[Any]]) -> list[float]:
    """Host time round each call and the wait for it."""
    times = []
    with without_default_device():
        torch.cuda.synchronize()
        for arguments in calls:
            start = time.perf_counter()
            call(*arguments)
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start) * 1e6)
    return times


def box_head() -> Table:
    table = Table("Faster R-CNN's box head, from pooled features to detections, host clock")
    head = TorchvisionHead()
    pools = rotate(random_proposals, MOST_PROPOSALS * 256 * 7 * 7 * 2)
    graph = box_head_graph(head, pools[0][0])
    check_box_head(head, graph, *pools[0])

    def ours(pooled: Tensor, proposals: Tensor) -> object:
        return graph.run({"pooled": pooled, "proposals": proposals})

    def calls(counts: list[int]) -> list[list[Tensor]]:
        return [[each[:n] for each in pools[i % len(pools)]] for i, n in enumerate(counts)]

    # A kernel is loaded on its first use, so the even counts warm up and the odd ones are timed.
    counts = random.Random(0).sample(range(1, MOST_PROPOSALS, 2), 300)
    each_us(ours, calls(list(range(2, MOST_PROPOSALS + 1, 2))))
    twice = each_us(ours, calls([n for n in counts for _ in range(2)]))
    changing = each_us(ours, calls(counts))
    each_us(head, calls(counts))
    peer = "torchvision fp16"
    theirs = each_us(head, calls(counts))
    mean = statistics.mean
    table.add("1 to 1,000 proposals, changing on every call", mean(changing), {peer: mean(theirs)})
    table.add("a count never seen", mean(twice[::2]), {"the same count again": mean(twice[1::2])})
    for n in (1, 100, MOST_PROPOSALS):
        fixed = calls([n] * 21)
        mine, other = (statistics.median(each_us(call, fixed)) for call in (ours, head))
        notes = {"sievelet in a CUDA graph, µs": f"{device_us(ours, fixed[: len(pools)]):.1f}"}
        table.add(f"{n:,} in every call", mine, {peer: other}, notes)
    return table


def bert_layers() -> list[nn.Linear]:
    return [nn.Linear(*size).half().requires_grad_(False) for size in ((768, 3072), (3072, 768))]


def int8_block(sample: Tensor) -> tuple[sv.Graph, Tensor]:
    """The block with static scales, and its float result for `sample`."""
    up, down = bert_layers()
    hidden = nn.functional.gelu(up(sample))
    g = sv.Graph(sample.device)
    x = g.input("x", ["tokens", 768], "float16")
    y = g.linear(g.quantize(x, scale_for(sample)), int8(up.weight), up.bias, out_dtype="float16")
    y = g.quantize(g.gelu(y), scale_for(hidden))
    g.set_outputs({"y": g.linear(y, int8(down.weight), down.bias, out_dtype="float16") + x})
    return g, down(hidden) + sample


def sparse_block(sample: Tensor) -> tuple[sv.Graph, Tensor]:
    up, down = bert_layers()
    for layer in (up, down):
        layer.weight *= sv.prune(layer.weight, 0.75, vector=32)
    g = sv.Graph(sample.device)
    x = g.input("x", ["tokens", 768], "float16")
    y = g.gelu(g.linear(x, sv.pack(up.weight), up.bias))
    g.set_outputs({"y": g.linear(y, sv.pack(down.weight), down.bias) + x})
    return g, down(nn.functional.gelu(up(sample))) + sample


def run_block(graph: sv.Graph, x: Tensor, fuse: bool) -> Tensor:
    y: Tensor = graph.run({"x": x}, fuse=fuse)["y"]
    return y


def feed_forward(kind: str, block: Callable[[Tensor], tuple[sv.Graph, Tensor]]) -> Table:
    table = Table(f"BERT-base's feed-forward block with its residual, {kind}")
    for tokens in (128, 4096):
        sets = []
        nbytes = 2 * 768 * (3072 + 2 * tokens)
        for x in rotate(functools.partial(torch.randn, tokens, 768, dtype=torch.half), nbytes):
            graph, expected = block(x)
            for fuse in (True, False):
                check(run_block(graph, x, fuse), expected, 0.01)
            sets.append((graph, x))
        fused, unfused = (functools.partial(run_block, fuse=fuse) for fuse in (True, False))
        work = f"{tokens:,} tokens"
        table.add(work, device_us(fused, sets), {"`fuse=False`": device_us(unfused, sets)})
        turns = each_us(run_block, [(*one, fuse) for fuse in (True, False) for one in sets] * 10)
        rounds = [turns[i : i + len(sets)] for i in range(0, len(turns), len(sets))]
        ours, theirs = (statistics.median(map(statistics.median, rounds[i::2])) for i in (0, 1))
        table.add(f"{work}, host clock", ours, {"`fuse=False`": theirs})
    return table


def run(options: argparse.Namespace) -> Iterator[Table]:
    yield box_head()
    yield feed_forward("int8", int8_block)
    yield feed_forward("float16, 75% sparse in strips of 32", sparse_block)
