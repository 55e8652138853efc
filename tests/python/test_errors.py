"""Bad arguments get an error that names them."""

import numpy as np
import pytest

import sievelet as sv

X = np.ones((3, 8), np.float32)
BYTES = np.ones((4, 8), np.int8)
W = sv.pack(sv.Quantized(BYTES))
BOXES, SCORES = np.zeros((5, 4), np.float32), np.zeros(5, np.float32)
CHAIN = sv.Epilogue()
SQUARE = np.ones((8, 8), np.float32)
READ_ONLY = np.broadcast_to(np.float32(0), (3, 4))

VALUE_ERRORS = {
    r"x has shape \[3, 7\]; expected \[..., 8\]": lambda: sv.linear(X[:, :7], W),
    r"x has shape \[3, 8\]; expected \[..., 8, T\]": lambda: sv.spmm(W, X),
    r"bias has shape \[8\]; expected \[4\]": lambda: sv.linear(X, W, X[0]),
    r"shape \[3, 8\]; .* of shape \[3, 4\]": lambda: sv.linear(X, W, None, CHAIN.add(X)),
    r"out has shape \[3, 8\]; expected \[3, 4\]": lambda: sv.linear(X, W, out=X.copy()),
    "out is read-only": lambda: sv.linear(X, W, out=READ_ONLY),
    "out overlaps x": lambda: sv.linear(SQUARE, sv.pack(SQUARE), out=SQUARE),
    "out overlaps an operand": lambda: sv.linear(
        SQUARE.copy(), sv.pack(SQUARE), None, CHAIN.add(SQUARE.T), out=SQUARE
    ),
    "x has a scale .* varies along K": lambda: sv.linear(sv.quantize(X, axis=1), W),
    "weight has a scale .* varies along K": lambda: sv.pack(sv.quantize(X, axis=1)),
    "row 0 of weight has scale nan": lambda: sv.pack(sv.quantize(X * np.inf, axis=0)),
    r"scale has shape \[3\]; expected \[4\]": lambda: sv.Quantized(BYTES, X[:, 0], axis=0),
    "scale of values is -1": lambda: sv.Quantized(BYTES, -1),
    "zero_point of values is 200; .* -128 to 127": lambda: sv.Quantized(BYTES, 1, 200),
    "axis is 2": lambda: sv.quantize(X, axis=2),
    "epilogue has a gate": lambda: sv.linear(X, W, None, CHAIN.gate()),
    "w was packed with a gate": lambda: sv.linear(X, sv.pack(X, gate=X)),
    "gate is step 2": lambda: sv.linear(X, sv.pack(X, gate=X), None, CHAIN.relu().gate()),
    "approximate is 'fast'": lambda: CHAIN.gelu("fast"),
    "vector is 3": lambda: sv.pack(X, vector=3),
    "device is .tpu.": lambda: sv.pack(X, device="tpu"),
    "device is cuda:99": lambda: sv.pack(X, device="cuda:99"),
    "sparsity is 75": lambda: sv.prune(X, 75),
    "x has 9 axes": lambda: sv.linear(X[(None,) * 7], W),
    r"boxes has shape \[3, 8\]": lambda: sv.nms(X, X[:, 0], 0.5),
    r"scores has shape \[4\]; expected \[5\]": lambda: sv.nms(BOXES, SCORES[1:], 0.5),
    "iou_threshold is nan": lambda: sv.nms(BOXES, SCORES, np.nan),
    "max_out is -1": lambda: sv.nms_padded(BOXES, SCORES, 0.5, max_out=-1),
    "box_format is 'ltrb'": lambda: sv.nms_padded(BOXES, SCORES, 0.5, box_format="ltrb"),
    "score_index is 3": lambda: sv.box_nms(X, score_index=3),
    "iou_threshold is 2": lambda: sv.onnx_nms(BOXES[None], SCORES[None, None], 1, 2),
    "levels add up to 4": lambda: sv.detect(BOXES, SCORES[:, None], levels=[2, 2]),
    "threads is 0": lambda: sv.set_num_threads(0),
}

TYPE_ERRORS = {
    "x is float64": lambda: sv.linear(X.astype(float), W),
    "x is float16; expected float32, as w is": lambda: sv.linear(X.astype("f2"), sv.pack(X)),
    "x is a list": lambda: sv.linear([1.0] * 8, W),
    "x is a NoneType": lambda: sv.linear(None, W),
    "x is a ndarray of complex64": lambda: sv.linear(X.astype("c8"), W),
    "x is a ndarray of >f4": lambda: sv.linear(X.astype(">f4"), W),
    "w is a ndarray": lambda: sv.linear(X, X),
    "out is int32": lambda: sv.linear(X, W, out_dtype="int32"),
    "without a last quantize step, is int8": lambda: sv.linear(X, W, out_dtype="int8"),
    "numpy lacks": lambda: sv.linear(X, W, out_dtype="bfloat16"),
    "values is float32": lambda: sv.Quantized(X),
    "operand is a str": lambda: CHAIN.add("1"),
    "boxes is int32": lambda: sv.nms(BOXES.astype("i4"), SCORES, 0.5),
    "iou_threshold is '0.5'": lambda: sv.nms(BOXES, SCORES, "0.5"),
    "levels is 5": lambda: sv.detect(BOXES, SCORES[:, None], levels=5),
    "top_k is 1.5": lambda: sv.nms_padded(BOXES, SCORES, 0.5, top_k=1.5),
}


@pytest.mark.parametrize("message", [*VALUE_ERRORS, *TYPE_ERRORS])
def test_the_error_says_what_is_wrong(message):
    with pytest.raises(ValueError if message in VALUE_ERRORS else TypeError, match=message):
        (VALUE_ERRORS | TYPE_ERRORS)[message]()


def test_neighbouring_columns_of_one_array_do_not_overlap():
    record = np.ones((3, 12), np.float32)
    sv.linear(record[:, :8], W, out=record[:, 8:])
    np.testing.assert_allclose(record[:, 8:], 8, rtol=1e-6)
