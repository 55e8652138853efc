"""MXNet's and ONNX's operators."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import reference
import sievelet as sv
from support import crowded_boxes, host, on


def onnx_runtime_nms(boxes, scores, per_class, iou_threshold, score_threshold, centres):
    inputs = {
        "boxes": boxes,
        "scores": scores,
        "most": np.array([per_class]),
        "iou": np.float32([iou_threshold]),
    }
    if score_threshold is not None:
        inputs["least"] = np.float32([score_threshold])
    helper = onnx.helper
    graph = helper.make_graph(
        [helper.make_node("NonMaxSuppression", list(inputs), ["kept"], center_point_box=centres)],
        "nms",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), None)
            for n, a in inputs.items()
        ],
        [helper.make_tensor_value_info("kept", onnx.TensorProto.INT64, None)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=8)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)[0]


@pytest.mark.parametrize("centres", [0, 1])
@pytest.mark.parametrize(
    "limits",
    [
        pytest.param((5, 0.5, 0.3), marks=pytest.mark.sanitize),
        (2**62, 0.3, None),
        (0, 0.5, None),
        (9, 0.0, 2.0),
    ],
)
def test_agrees_with_onnx_runtime(device, rng, centres, limits):
    boxes = rng.integers(-2, 12, (2, 300, 4)).astype(np.float32)
    scores = rng.normal(size=(2, 4, 300)).round(1).astype(np.float32)
    kept = sv.onnx_nms(on(device, boxes), on(device, scores), *limits, centres)
    assert np.array_equal(host(kept), onnx_runtime_nms(boxes, scores, *limits, centres))


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 0, 3), (2, 3, 0)])
def test_onnx_with_nothing(device, shape):
    boxes = torch.zeros(shape[0], shape[2], 4, device=device)
    assert sv.onnx_nms(boxes, torch.zeros(shape, device=device), 3).shape == (0, 3)


def records(rng, shape):
    boxes, scores = crowded_boxes(rng, int(np.prod(shape)), objects=4)
    ids = rng.integers(-1, 3, len(scores)) * 1.25
    extra = rng.normal(size=len(scores))
    return (
        np.column_stack([ids, scores - 0.2, boxes - 300, extra])
        .astype(np.float32)
        .reshape(*shape, 7)
    )


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"id_index": 0},
        {"id_index": 0, "force_suppress": True, "background_id": 2},
        {"topk": 30, "valid_thresh": -0.1},
    ],
)
def test_box_nms(device, rng, options):
    data = records(rng, (2, 2, 150))
    out = host(sv.box_nms(on(device, data), overlap_thresh=0.4, **options))
    for image in np.ndindex(2, 2):
        rows = data[image]
        ids = rows[:, 0].astype(int) if "id_index" in options else np.zeros(150, int)
        among = (rows[:, 1] > np.float32(options.get("valid_thresh", 0))) & (
            ids != options.get("background_id", -1)
        )
        order = reference.ranking(rows[:, 1])
        among[order[among[order]][options.get("topk", 150) :]] = False
        classes = None if options.get("force_suppress") else ids
        keep = reference.nms(rows[:, 2:6], rows[:, 1], np.float32(0.4), classes, among)
        assert np.array_equal(out[image][: len(keep)], rows[keep])
        assert (out[image][len(keep) :] == -1).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_box_nms_converts_rows_with_a_negative_start(device, dtype):
    corner = on(device, [[0, 0.5, -4, 2, 8, 6], [0, 0, 1, 1, 2, 2]], dtype)
    centre = sv.box_nms(corner, out_format="center")
    assert centre.tolist() == [[0, 0.5, 2, 4, 12, 4], [-1] * 6]
    assert torch.equal(sv.box_nms(centre, in_format="center")[0], corner[0])
    assert torch.equal(sv.box_nms(corner, topk=0, out_format="center"), corner)


def test_box_nms_sends_gradients_to_the_source_rows(device, rng):
    data = on(device, records(rng, (3, 60))).requires_grad_()
    out = sv.box_nms(data, id_index=0)
    gradient = on(device, rng.normal(size=out.shape), "float32")
    out.backward(gradient)
    is_source = (out[:, :, None] == data[:, None]).all(-1)
    assert 0 < is_source.sum() < 180
    assert np.array_equal(host(data.grad), host(is_source.mT) @ host(gradient))
