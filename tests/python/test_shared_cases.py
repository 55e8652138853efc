"""The cases with known answers, and the real inputs, of the shared data."""

import json

import numpy as np
import pytest
import scipy.sparse
import torch
import torchvision

import sievelet as sv
from support import assert_rounded, host, on, tensor_of


def quantized(values, scale=None, zero_point=None, axis=None):
    parameters = [1.0 if scale is None else scale, 0 if zero_point is None else zero_point]
    per_tensor = all(np.size(host(parameter)) == 1 for parameter in parameters)
    return sv.Quantized(values, *parameters, None if per_tensor else axis)


def run_int8_case(op, given, params):
    axis = params.get("axis", 1)
    if op == "QuantizeLinear":
        x, scale, zero_point = given.values()
        along = None if scale.numel() == 1 else axis
        return [sv.quantize(x, scale, zero_point, axis=along, dtype=zero_point.dtype).values]
    if op == "DequantizeLinear":
        return [sv.dequantize(quantized(*given.values(), axis=axis))]
    if op == "DynamicQuantizeLinear":
        q = sv.quantize(given["x"], dtype="uint8", symmetric=False)
        return [q.values, q.scale, q.zero_point]
    if op == "FullyConnectedEltwise":
        step = getattr(sv.Epilogue(), params["eltwise"])
        epilogue = step(given["operand"], reverse=params["operand_first"])
        w = sv.pack(sv.Quantized(given["weight"]))
        return [sv.linear(sv.Quantized(given["x"]), w, given.get("bias"), epilogue)]
    given = {name.lower(): value for name, value in given.items()}
    x = quantized(given["a"], given.get("a_scale"), given.get("a_zero_point"), axis=-2)
    w = sv.pack(quantized(given["b"].T, given.get("b_scale"), given.get("b_zero_point"), axis=0))
    if op == "MatMulInteger":
        return [sv.linear(x, w, out_dtype="int32")]
    zero_point = given["y_zero_point"]
    return [
        sv.linear(
            x, w, None, sv.Epilogue().quantize(given["y_scale"], zero_point, zero_point.dtype)
        ).values
    ]


def test_int8_cases(device, shared):
    cases = json.loads((shared / "int8/cases.json").read_text())
    assert cases
    for case in cases:
        given = {name: on(device, tensor_of(tensor)) for name, tensor in case["inputs"].items()}
        results = run_int8_case(case["op"], given, case["params"])
        for result, expected in zip(results, case["expected"].values(), strict=True):
            np.testing.assert_array_equal(
                result.cpu().numpy(), tensor_of(expected), case["name"], strict=True
            )


def test_nms_cases(device, shared):
    cases = json.loads((shared / "nms/cases.json").read_text())
    assert cases
    for case in cases:
        given = {
            name: on(device, np.array(values, np.int64 if name == "idxs" else np.float32))
            for name, values in case["inputs"].items()
        }
        if "boxes" in given and not given["boxes"].numel():
            given["boxes"] = given["boxes"].reshape(*given["boxes"].shape[:-1], 0, 4)
        params = {
            k: float(np.float32(v)) if isinstance(v, float) else v
            for k, v in case["params"].items()
        }
        result = host(getattr(sv, case["op"])(**given, **params))
        expected = np.array(case["expected"], float).reshape(-1, *result.shape[1:])
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-6, err_msg=case["name"])


@pytest.mark.parametrize(
    "name",
    [
        "faces_1k",
        "faces_4k",
        "faces_18k",
        "masks_6k",
        "masks_30k",
        "coco_1k5",
        "coco_4k",
        "coco_14k",
        "coco_30k",
    ],
)
def test_real_detections(device, shared, name):
    boxes, scores, classes = (
        torch.from_numpy(np.load(shared / f"nms/real/{name}.{part}.npy"))
        for part in ("boxes", "scores", "classes")
    )
    given = [array.to(device) for array in (boxes, scores, classes)]
    for threshold in (0.5, 0.7):
        assert torch.equal(
            sv.nms(*given[:2], threshold).cpu(), torchvision.ops.nms(boxes, scores, threshold)
        )
    if len(classes.unique()) == 1:
        return
    groups = [(classes == label).nonzero()[:, 0] for label in classes.unique()]
    keep = (
        torch.cat(
            [group[torchvision.ops.nms(boxes[group], scores[group], 0.5)] for group in groups]
        )
        .sort()
        .values
    )
    assert torch.equal(
        sv.batched_nms(*given, 0.5).cpu(), keep[scores[keep].argsort(descending=True, stable=True)]
    )


@pytest.mark.parametrize("folder", ["dlmc", "mtx"])
def test_matrix_files(shared, folder):
    files = json.loads((shared / "sparse" / folder / "expected.json").read_text())
    assert files
    for name, expected in files.items():
        path = shared / "sparse" / folder / name
        if "refuse" in expected:
            with pytest.raises(ValueError, match=expected["refuse"]):
                sv.read_matrix(path)
            continue
        matrix = sv.read_matrix(path)
        dense = matrix.to_dense().astype(float)
        weights = np.outer(1 + np.arange(expected["rows"]), 1 + np.arange(expected["cols"]))
        assert (*matrix.shape, matrix.nnz) == (
            expected["rows"],
            expected["cols"],
            expected["nnz"],
        ), name
        assert abs(dense.sum() - expected["sum"]) <= 1e-7 * abs(dense).sum(), name
        assert (
            abs((dense * weights).sum() - expected["weighted"]) <= 1e-7 * abs(dense * weights).sum()
        ), name
        general = path.with_stem(path.stem + "_general")
        assert not general.exists() or np.array_equal(sv.read_matrix(general).to_dense(), dense), (
            name
        )


@pytest.mark.parametrize("vector", [1, 4, 16, 64])
def test_dlmc_patterns_widened(device, shared, rng, vector):
    paths = sorted((shared / "sparse/dlmc").glob("*.smtx"))
    assert paths
    for path in paths:
        pattern = scipy.sparse.csr_array(sv.read_matrix(path).to_dense().astype(float))
        x = on(device, rng.normal(size=(pattern.shape[1], 40)), "float16")
        w = sv.pack(
            sv.read_matrix(path, vector=vector), vector=vector, dtype="float16", device=device
        )
        y = host(sv.spmm(w, x)).reshape(pattern.shape[0], vector, 40)
        expected = np.broadcast_to((pattern @ host(x))[:, None], y.shape)
        assert_rounded(y, expected, "float16", 1e-6 * (pattern @ abs(host(x)))[:, None], path.name)
