"""`roi_align`, against torchvision's on the CPU."""

import numpy as np
import pytest
import torch
from torchvision import ops

import reference
import sievelet as sv
from support import assert_rounded, host, misaligned, on, random_quantized

LAYOUTS = {
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "planes": lambda x: x,
    "misaligned": misaligned,
}


def regions(rng, images, count, reach):
    """Tiny to larger than the map, with some partly or wholly outside it."""
    corners = rng.uniform(-0.3, 1.1, (images, count, 2)) * reach
    sides = reach * 1.5 ** rng.uniform(-12, 1, (images, count, 2))
    return torch.tensor(np.concatenate([corners, corners + sides], -1), dtype=torch.float32)


def pooled(features, boxes, *options):
    return host(ops.roi_align(torch.tensor(features, dtype=torch.float32), list(boxes), *options))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("channels", "size", "ratio", "aligned"),
    [
        (264, (7, 7), 2, False),
        (72, (14, 14), 2, True),
        pytest.param(16, (3, 5), -1, True, marks=pytest.mark.sanitize),
        pytest.param(3, (1, 2), 0, False, marks=pytest.mark.sanitize),
        (8, (45, 40), 3, False),
    ],
)
def test_one_map(device, rng, dtype, layout, channels_last, channels, size, ratio, aligned):
    x = LAYOUTS[layout](on(device, rng.normal(size=(2, channels, 19, 23)), dtype))
    boxes, options = regions(rng, 2, 9, 80), (size, 0.25, ratio, aligned)
    got = sv.roi_align(x, boxes.to(device), *options, channels_last=channels_last)
    assert (got.permute(0, 2, 3, 1) if channels_last else got).is_contiguous()
    assert got.dtype == x.dtype
    assert_rounded(host(got), pooled(host(x), boxes, *options), dtype, 2e-5)


@pytest.mark.parametrize("strides", [(4, 8, 16, 32), (8, 16), (4, 16), (16, 16)])
def test_a_pyramid_gives_each_box_the_level_that_torchvision_does(device, rng, strides):
    maps = [on("cpu", rng.normal(size=(2, 8, 512 // s, 640 // s)), "float32") for s in strides]
    boxes = regions(rng, 2, 200, 500)
    for place, side in enumerate((112, 224, 448, 111.99, 223.99, 447.99, 0)):
        boxes[0, place] = torch.tensor([8, 8, 8 + side, 8 + side])
    names = [str(index) for index in range(len(maps))]
    pool = ops.MultiScaleRoIAlign(names, 7, 2)
    expected = pool(dict(zip(names, maps, strict=True)), list(boxes), [(512, 640)] * 2)
    given = [LAYOUTS["channels-last"](each.to(device)) for each in maps]
    got = sv.roi_align(given, boxes.to(device), 7, [1 / s for s in strides], 2)
    torch.testing.assert_close(got.cpu(), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("axis", [None, 0, 1, (0, 1)])
@pytest.mark.parametrize("layout", ["channels-last", "planes"])
def test_bytes_in_and_out(device, rng, dtype, axis, layout):
    q = random_quantized(rng, device, (2, 24, 11, 13), dtype, axis)
    x = sv.Quantized(LAYOUTS[layout](q.values), q.scale, 17, axis)
    boxes = regions(rng, 2, 9, 12)
    floats = host(sv.roi_align(x, boxes.to(device), 7))
    assert_rounded(floats, pooled(reference.real(x), boxes, 7), "float32", 2e-5)
    for channels_last in (False, True):
        options = {"out_dtype": dtype, "out_scale": 0.004, "out_zero_point": 5}
        got = sv.roi_align(x, boxes.to(device), 7, channels_last=channels_last, **options)
        assert np.array_equal(host(got.values), reference.quantize(floats, 0.004, 5, dtype))
        assert (got.scale, got.zero_point) == (0.004, 5)


def test_boxes_may_name_their_images(device, rng):
    x, boxes = on(device, rng.normal(size=(3, 8, 9, 9)), "float32"), regions(rng, 1, 7, 9)[0]
    rows = torch.cat([torch.tensor([[2, 0, 2, 1, 3, -1, np.nan]]).T, boxes], 1)
    got = sv.roi_align(x, rows.to(device), 3).cpu()
    torch.testing.assert_close(got[:4], ops.roi_align(x.cpu(), rows[:4], 3))
    assert not got[4:].any()


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [-1, 2, 7])
def test_odd_boxes(device, rng, aligned, ratio):
    x = on(device, rng.normal(size=(1, 8, 9, 9)), "float32")
    usual = [[3, 3, 3, 3], [6, 7, 2, 1], [-1, -1, 9, 9], [-300, -200, 400, 500], [20, 20, 30, 30]]
    vast = [
        [-1e30, -1e30, 1e30, 1e30],
        [0, 0, np.inf, 5],
        [np.nan, 0, 5, 5],
        [-1e7, -1e7, 1e7, 1e7],
    ]
    boxes = torch.tensor([usual + vast], dtype=torch.float32)
    got = host(sv.roi_align(x, boxes.to(device), 2, 1.0, ratio, aligned))
    assert_rounded(got[:5], pooled(host(x), boxes[:, :5], 2, 1.0, ratio, aligned), "float32", 2e-5)
    assert np.abs(got[5:]).max() < 1e-9


def test_empty_arrays_and_numpy():
    x, boxes = np.ones((2, 3, 4, 5), np.float32), np.float32([[[0, 0, 2, 2]]] * 2)
    assert sv.roi_align(x, boxes[:, :0], 2).shape == (0, 3, 2, 2)
    assert sv.roi_align(x[:, :0], boxes, 2).shape == (2, 0, 2, 2)
    assert not sv.roi_align(x[:, :, :0], boxes, 2).any()
    assert np.array_equal(sv.roi_align(x, boxes, (1, 2), channels_last=True), np.ones((2, 3, 1, 2)))


X = np.ones((2, 3, 4, 5), np.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"features": X[0]}, r"features has shape \[3, 4, 5\]; expected \[B, C, H, W\]"),
        ({"features": X.astype(float)}, "features is float64; expected"),
        ({"features": [X, X]}, "spatial_scale is 1.0; expected one for each of 2 maps"),
        ({"features": [X, X[:1]], "spatial_scale": [1, 1]}, "the same images and channels"),
        ({"features": [X, X], "spatial_scale": [0.5, 1]}, "expected the finest map first"),
        ({"boxes": X[0, :, :, :4]}, r"boxes has shape \[3, 4, 4\]; expected \[2, n, 4\], or"),
        ({"output_size": (1, 2, 3)}, r"output_size is \(1, 2, 3\); expected a side"),
        ({"spatial_scale": 0}, "spatial_scale is 0; expected a positive"),
        ({"out_dtype": "int8"}, "out_dtype is int8 without out_scale"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sv.roi_align(**{"features": X, "boxes": X[:, 0, :, :4], "output_size": 2} | changes)
