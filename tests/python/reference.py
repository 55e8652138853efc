"""Plain definitions of the operators in numpy, sharing nothing with the library."""

import numpy as np
import scipy.linalg
import scipy.special

import sievelet as sv
from support import host


def _spread(q, parameter):
    parameter = host(parameter)
    axes = [] if q.axis is None else [axis % len(q.shape) for axis in np.atleast_1d(q.axis)]
    shape = [n if axis in axes and parameter.size != 1 else 1 for axis, n in enumerate(q.shape)]
    return parameter.reshape(shape)


def centred(q):
    return host(q.values).astype(np.int64) - _spread(q, q.zero_point)


def real(operand):
    """What a number, an array or a `Quantized` stands for, in float64."""
    if isinstance(operand, sv.Quantized):
        return centred(operand) * _spread(operand, operand.scale).astype(np.float32).astype(float)
    return host(operand).astype(float)


def exact_sums(x, w):
    # float64 holds these sums exactly, and has a fast product.
    return (centred(x).astype(float) @ centred(w).T.astype(float)).astype(np.int64)


def quantize(x, scale, zero_point, dtype):
    limits = np.iinfo(dtype)
    with np.errstate(all="ignore"):
        steps = np.rint(np.asarray(x, np.float32) / np.asarray(scale, np.float32))
    return np.clip(np.nan_to_num(steps).astype(float) + zero_point, limits.min, limits.max).astype(
        dtype
    )


def rotate(x, block):
    if block is None:
        return x
    return (x.reshape(-1, block) @ scipy.linalg.hadamard(block)).reshape(x.shape) / np.sqrt(block)


ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * scipy.special.expit(x),
    "sigmoid": scipy.special.expit,
    "tanh": np.tanh,
    "gelu": lambda x: x * scipy.special.ndtr(x),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
}

BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "minimum": np.minimum,
    "maximum": np.maximum,
}


def iou(box, others):
    with np.errstate(all="ignore"):
        sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
        shared = np.maximum(sides, 0).prod(axis=1)
        areas = (others[:, 2:] - others[:, :2]).prod(axis=1)
        return shared / ((box[2:] - box[:2]).prod() + areas - shared)


def ranking(scores):
    """The best first, with NaN before all and ties to the lower index."""
    return np.lexsort(
        (-np.nan_to_num(scores, nan=0, posinf=np.inf, neginf=-np.inf), ~np.isnan(scores))
    )


def nms(boxes, scores, threshold, classes=None, among=None):
    order = ranking(scores)
    if among is not None:
        order = order[among[order]]
    keep = []
    while len(order):
        best, order = order[0], order[1:]
        keep.append(best)
        gone = iou(boxes[best], boxes[order]).astype(float) > threshold
        order = order[~(gone if classes is None else gone & (classes[order] == classes[best]))]
    return np.array(keep, np.int64)


def soft_nms(boxes, scores, threshold, method, sigma, least):
    scores = scores.copy()
    left = np.flatnonzero(scores > least)
    keep = []
    while len(left):
        best = left[np.argmax(scores[left])]
        keep.append(best)
        left = left[left != best]
        overlap = iou(boxes[best], boxes[left])
        linear = np.where(overlap.astype(float) > threshold, 1 - overlap, 1)
        scores[left] *= linear if method == "linear" else np.exp(-(overlap**2) / np.float32(sigma))
        left = left[scores[left] > least]
    return np.array(keep, np.int64), scores[keep]


def windows(x, kernel, stride, padding, dilation, fill):
    """`[B, C, OH, OW, R, S]`, for padding `((top, bottom), (left, right))`."""
    padded = np.pad(x, ((0, 0), (0, 0), *padding), constant_values=fill)
    reach = [(size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=True)]
    every = np.lib.stride_tricks.sliding_window_view(padded, reach, axis=(2, 3))
    return every[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def conv2d(x, w, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1)):
    """In float64, which holds integer sums exactly."""
    taken = windows(x.astype(float), w.shape[2:], stride, padding, dilation, 0)
    return np.tensordot(taken, w.astype(float), ((1, 4, 5), (1, 2, 3))).transpose(0, 3, 1, 2)
