"""Images in every layout, and geometries, for the tests of convolution and pooling."""

import torch
from hypothesis import strategies as st

import sievelet as sv
from support import misaligned

LAYOUTS = ["channels_last", "contiguous", "slice", "cropped", "misaligned"]


def laid_out(tensor, layout):
    """The same `[B, C, H, W]` values, placed otherwise in memory."""
    batch, channels, height, width = tensor.shape
    if layout == "contiguous":
        return tensor.contiguous()
    if layout == "misaligned":
        return misaligned(tensor)
    spare = 32 if layout == "slice" else 0
    border = 1 if layout == "cropped" else 0
    whole = tensor.new_full((batch, height + border, width + border, channels + spare), 77)
    view = whole[:, border:, :width, spare // 2 : spare // 2 + channels]
    return view.permute(0, 3, 1, 2).copy_(tensor)


def quantized_in(q, layout):
    return sv.Quantized(laid_out(q.values, layout), q.scale, q.zero_point, q.axis)


def is_channels_last(tensor):
    return torch.as_tensor(tensor).permute(0, 2, 3, 1).is_contiguous()


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def geometries(draw):
    """A kernel's size, an image's, and keywords that give an output. The image may be smaller."""
    kernel = draw(st.sampled_from([(1, 1), (3, 3)]) | pairs(1, 5))
    dilation = draw(st.just((1, 1)) | pairs(1, 3))
    stride = draw(st.just((1, 1)) | pairs(1, 3) | pairs(1, 10))
    size = draw(pairs(1, 19))
    padding = []
    for extent, taps, step in zip(size, kernel, dilation, strict=True):
        before, after = draw(st.just((0, 0)) | pairs(0, 4))
        lacking = max((taps - 1) * step + 1 - before - extent - after, 0)
        padding.append((before + lacking // 2, after + lacking - lacking // 2))
    return kernel, size, {"stride": stride, "padding": tuple(padding), "dilation": dilation}
