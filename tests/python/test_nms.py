"""`nms`, `batched_nms`, `nms_padded` and `soft_nms`."""

import time

import numpy as np
import pytest
import torch
import torchvision

import reference
import sievelet as sv
from support import crowded_boxes, host, on

sanitize = pytest.mark.sanitize


def torchvision_nms(boxes, scores, threshold):
    return torchvision.ops.nms(torch.as_tensor(boxes), torch.as_tensor(scores), threshold).numpy()


def unpadded(keep, count):
    assert (keep[count:] == -1).all()
    return host(keep[:count])


# A group is 32 candidates, a sorted run 1,024, a merge 32 runs, and an H100's wave 4,224.
@pytest.mark.parametrize(
    "count",
    [
        0,
        300,
        384,
        385,
        1,
        2,
        31,
        32,
        pytest.param(33, marks=sanitize),
        1023,
        1024,
        pytest.param(1025, marks=pytest.mark.memcheck),
        4223,
        4225,
        33_001,
    ],
)
def test_agrees_with_torchvision(device, rng, count):
    boxes, scores = crowded_boxes(rng, count)
    for threshold in (0.3, 0.7):
        keep = sv.nms(on(device, boxes), on(device, scores), threshold)
        assert keep.dtype == torch.int64
        assert np.array_equal(host(keep), torchvision_nms(boxes, scores, threshold))


@pytest.mark.parametrize("threshold", [-0.5, 0, 1e-9, 0.25, 0.3, 1 / 3, 0.5, 0.6, 0.999, 1, 7])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exact_ties_and_odd_boxes(device, rng, threshold, dtype):
    """Small whole coordinates put many an IoU exactly on the threshold."""
    corners = rng.integers(0, 6, (600, 2))
    boxes = np.concatenate([corners, corners + rng.integers(-1, 7, (600, 2))], axis=1).astype(dtype)
    boxes[:200] *= rng.choice([1e-22, 1e-18, 1e18, 1e30], (200, 1))
    boxes.flat[rng.integers(boxes.size, size=30)] = rng.choice([np.nan, np.inf, -np.inf], 30)
    scores = rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 0.5, 0.25], 600).astype(dtype)
    keep = sv.nms(on(device, boxes), on(device, scores), threshold)
    assert np.array_equal(host(keep), torchvision_nms(boxes, scores, threshold))


@pytest.mark.parametrize("case", ["identical", "disjoint", "chain"])
def test_worst_cases(device, case):
    count = 9000
    left = np.arange(count) * {"identical": 0, "disjoint": 20, "chain": 1}[case]
    boxes = np.stack([left, 0 * left, left + 10, 0 * left + 10], axis=1)
    keep = sv.nms(on(device, boxes, "float32"), on(device, -np.arange(count), "float32"), 0.7)
    assert keep.tolist() == list(
        range(0, count, {"identical": count, "disjoint": 1, "chain": 2}[case])
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_areas_do_not_overflow(device, rng, dtype):
    boxes, scores = (on(device, array, dtype) for array in crowded_boxes(rng, 700))
    assert torch.equal(sv.nms(4 * boxes, scores, 0.5), sv.nms(boxes.float(), scores.float(), 0.5))


def test_float64_scores_keep_their_precision(device):
    scores = on(device, [1, 1 + 1e-12, 1 - 1e-12])
    assert sv.nms(torch.zeros(3, 4, device=device), scores, 0.5).tolist() == [1, 0, 2]


@pytest.mark.parametrize("labels", [[0, 1, 2], [-5, 7, 2**32 + 7, 2**62]])
def test_classes_are_compared_as_integers(device, rng, labels):
    boxes, scores = crowded_boxes(rng, 5000)
    classes = rng.choice(labels, 5000)
    keep = sv.batched_nms(on(device, boxes - 600), on(device, scores), on(device, classes), 0.5)
    assert np.array_equal(host(keep), reference.nms(boxes - 600, scores, 0.5, classes))


@pytest.mark.parametrize(
    ("batch", "count"),
    [((), 3000), pytest.param((2, 3), 300, marks=sanitize), ((150,), 70), ((0,), 5)],
)
@pytest.mark.parametrize(
    ("top_k", "max_out"), [(None, None), (57, None), (None, 20), (0, 3), (5000, 3100)]
)
def test_padded_batches_from_a_wider_record(device, rng, batch, count, top_k, max_out):
    boxes, scores = crowded_boxes(rng, int(np.prod(batch)) * count, objects=6)
    boxes, scores = boxes.reshape(*batch, count, 4), scores.round(1).reshape(*batch, count)
    classes = rng.integers(3, size=scores.shape)
    counts = rng.integers(count // 2, count + 9, batch)
    record = on(
        device, np.concatenate([classes[..., None], scores[..., None], boxes], -1), "float32"
    )
    keep, kept = sv.nms_padded(
        record[..., 2:],
        record[..., 1],
        0.4,
        classes=record[..., 0],
        counts=on(device, counts, "int32"),
        score_threshold=0.2,
        top_k=top_k,
        max_out=max_out,
    )
    assert keep.shape == (*batch, max_out or min(top_k or count, count))
    for image in np.ndindex(batch):
        among = (scores[image] > np.float32(0.2)) & (np.arange(count) < counts[image])
        order = reference.ranking(scores[image])
        among[order[among[order]][count if top_k is None else top_k :]] = False
        expected = reference.nms(boxes[image], scores[image], 0.4, classes[image], among)
        assert np.array_equal(unpadded(keep[image], kept[image]), expected[:max_out])


def test_box_formats(device, rng):
    boxes, scores = crowded_boxes(rng, 500)
    low, high = np.split(boxes.round(), 2, axis=1)
    expected = torchvision_nms(boxes.round(), scores, 0.5)
    for name, first in (("xywh", low), ("cxcywh", (low + high) / 2)):
        given = on(device, np.concatenate([first, high - low], axis=1))
        kept = sv.nms_padded(given, on(device, scores), 0.5, box_format=name)
        assert np.array_equal(unpadded(*kept), expected)


@pytest.mark.parametrize("method", ["linear", "gaussian"])
@pytest.mark.parametrize("count", [0, pytest.param(90, marks=sanitize), 1500])
def test_soft_nms(device, rng, method, count):
    boxes, _ = crowded_boxes(rng, count)
    scores = rng.random(count).astype(np.float32)
    keep, kept, decayed = sv.soft_nms(
        on(device, boxes), on(device, scores), 0.3, method=method, sigma=0.4, score_threshold=0.05
    )
    expected, expected_scores = reference.soft_nms(boxes, scores, 0.3, method, 0.4, 0.05)
    assert np.array_equal(unpadded(keep, kept), expected)
    np.testing.assert_allclose(host(decayed[:kept]), expected_scores, rtol=1e-5)
    assert not decayed[kept:].any()


def test_too_many_boxes_are_refused_at_once(device):
    one = torch.zeros(1, device=device)
    start = time.monotonic()
    with pytest.raises(ValueError, match="the limit is 67108864"):
        sv.nms(one.expand(2**36, 4), one.expand(2**36), 0.5)
    assert time.monotonic() - start < 10


def test_explain_plans_for_the_limits_that_it_is_given(device, rng):
    boxes, scores = (on(device, array) for array in crowded_boxes(rng, 5000))

    def workspace(**limits):
        text = sv.explain(sv.nms_padded, boxes, scores, 0.5, **limits)
        return int(text.split("workspace: ")[1].split()[0])

    assert workspace(top_k=100, max_out=10) < workspace()


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_quantized_tensors_stand_for_their_values(rng):
    boxes, scores = map(torch.tensor, crowded_boxes(rng, 300))
    boxes = torch.quantize_per_tensor(boxes, 8, 20, torch.quint8)
    scores = torch.quantize_per_tensor(scores, 0.004, 0, torch.quint8)
    expected = torchvision.ops.nms(boxes.dequantize(), scores.dequantize(), 0.5)
    assert torch.equal(sv.nms(boxes, scores, 0.5), expected)


def test_batched_nms_of_an_empty_list_reads_no_other_argument(device):
    keep = sv.batched_nms(torch.empty(0, dtype=torch.int64, device=device), None, None, None)
    assert (keep.shape, keep.dtype, keep.device.type) == ((0,), torch.int64, device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "count",  # racecheck takes minutes over the blocks of a larger one that wait for each other
    [
        *(pytest.param(n, marks=sanitize) for n in (1, 31, 33, 257)),
        *(pytest.param(n, marks=pytest.mark.memcheck) for n in (513, 1025, 2047, 2048, 2049, 4096)),
    ],
)
@pytest.mark.parametrize("kind", ["crowds", "odd", "chain", "identical", "float16"])
def test_few_boxes_on_a_gpu_give_the_cpus_result(rng, count, kind):
    boxes, scores = crowded_boxes(rng, count)
    if kind == "odd":
        for array in (boxes, scores):
            array.flat[::17] = rng.choice([np.nan, np.inf, -np.inf, 0, -0.0], len(array.flat[::17]))
    elif kind in ("chain", "identical"):
        scores = -np.arange(count, dtype=np.float32)
        boxes = np.float32([0, 0, 10, 10]) - scores[:, None] * np.float32([2, 0, 2, 0]) * (
            kind == "chain"
        )
    record = np.column_stack([boxes, scores]).astype("float16" if kind == "float16" else "float32")
    classes = rng.integers(3, size=count) << 32

    def results(record, classes):
        given = record[:, :4], record[:, 4]
        return (
            sv.nms(*given, 0.5),
            sv.nms(*given, -1.0),
            sv.batched_nms(*given, classes, 0.1),
            *sv.nms_padded(*given, 0.7, max_out=40),
            *sv.nms_padded(*given, 0.7, max_out=0),
        )

    on_gpu = results(on("cuda", record), on("cuda", classes))
    for got, expected in zip(on_gpu, results(record, classes), strict=True):
        assert np.array_equal(host(got), expected)
