"""The row kernels, against float64 arithmetic and scipy's Hadamard matrices."""

from functools import partial

import numpy as np
import pytest
import torch
from bench import row_kernels
from torch.nn import functional

import reference
import sievelet as sv
from support import ROUNDING, Guarded, assert_rounded, host, misaligned, on

DTYPES = ["float16", "bfloat16", "float32"]
ACTIVATIONS = {
    None: lambda x: x,
    "relu": torch.relu,
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}
# Part of a warp, a warp and a block to a row; ragged ends; and rows too long to stay resident.
WIDTHS = [1, 7, 8, 40, 64, 384, 768, 1000, 1001, 1280, 4096, 8200, 18944, 24576, 40960]


class Outputs:
    """Guarded `out`, `values` and `scales` for `x`."""

    def __init__(self, x):
        self.dtype = str(x.dtype).removeprefix("torch.")
        self.guarded = {
            "out": Guarded(x.device, x.shape, self.dtype),
            "values": Guarded(x.device, x.shape, "int8"),
            "scales": Guarded(x.device, x.shape[:-1], "float32"),
        }
        self.arrays = {name: guarded.out for name, guarded in self.guarded.items()}

    def check(self, expected, rotation):
        out, values, scales = (guarded.result() for guarded in self.guarded.values())
        assert_rounded(out, expected, self.dtype, 3e-6 * (1 + np.abs(expected).max()))
        assert_quantized(values, scales, out, rotation)


def assert_quantized(values, scales, floats, rotation):
    """Exactly, but for what the rotation's float32 sums may lose."""
    rotated = reference.rotate(floats, rotation)
    reach = np.abs(rotated).max(-1).astype(np.float32)
    expected = np.where(reach == 0, 1, reach / np.float32(127))
    np.testing.assert_allclose(scales, expected, rtol=2e-6 if rotation else 0)
    if rotation:
        assert np.abs(values - rotated / scales[..., None]).max() <= 0.5 + 3e-4
    else:
        assert np.array_equal(values, reference.quantize(floats, scales[..., None], 0, "int8"))


def normed(h, rms, eps=1e-5):
    centred = h if rms else h - h.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + eps)


def draw(rng, device, dtype, *shapes):
    return [on(device, rng.normal(0.3, 1, shape), dtype) for shape in shapes]


def check_norm(rng, device, dtype, shape, rms, rotation):
    x, residual, weight, bias = draw(rng, device, dtype, shape, shape, shape[-1], shape[-1])
    outputs = Outputs(x)
    total = Guarded(device, shape, dtype)
    options = {"rms": rms, "residual": residual, "sum_out": total.out, "rotation": rotation}
    row_kernels.norm(x, weight, bias, **options, **outputs.arrays)
    assert np.array_equal(total.result(), host(x + residual))
    outputs.check(normed(total.result(), rms) * host(weight) + host(bias), rotation)


def check_gate(rng, device, dtype, shape, activation, rotation):
    (both,) = draw(rng, device, dtype, (*shape[:-1], 2 * shape[-1]))
    x, up = both.chunk(2, -1)
    outputs = Outputs(x)
    row_kernels.activate(x, activation, up=up, rotation=rotation, **outputs.arrays)
    outputs.check(host(ACTIVATIONS[activation](x.double()) * up), rotation)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", WIDTHS)
def test_every_width(device, rng, dtype, width):
    for rotation in {None, 64 if width % 64 == 0 else None}:
        check_norm(rng, device, dtype, (3, width), False, rotation)
        check_norm(rng, device, dtype, (1, width), True, rotation)
        check_gate(rng, device, dtype, (2, width), "sigmoid", rotation)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("width", "rotation"),
    [(384, 64), (768, 32), (1152, None), (3072, 64), (1024, 128), (4096, 512), (640, 64)],
)
def test_more_rows_than_the_gpu_holds_at_once(rng, dtype, width, rotation):
    shape = (2_500_000 // width + 1, width)
    check_norm(rng, "cuda", dtype, shape, False, rotation)
    check_gate(rng, "cuda", dtype, shape, "silu", rotation)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [72, 768, 3072, 14336])
def test_a_block_takes_many_rows_in_turn(rng, dtype, width):
    """Seven rows repeat in each of three samples, and so must their results."""
    rows, scale = draw(rng, "cuda", dtype, (3, 7, width), (3, 1, width))
    x = rows.repeat(1, 700_000 // width + 1, 1)
    rotation = 64 if width % 64 == 0 else None
    for run, expected in [
        (
            partial(row_kernels.norm, residual=x, scale=scale),
            normed(2 * host(rows), False) * (1 + host(scale)),
        ),
        (partial(row_kernels.activate, up=scale), host(rows) * host(scale)),
    ]:
        outputs, first = Outputs(x), Outputs(rows)
        run(x, rotation=rotation, **outputs.arrays)
        for name, array in outputs.arrays.items():
            outputs.guarded[name].check_guards()
            periods = array.unflatten(1, (-1, 7))
            assert (periods == periods[:, :1]).all()
            first.arrays[name].copy_(periods[:, 0])
        first.check(expected, rotation)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("block", [2**power for power in range(1, 10)])
def test_every_block_size(device, rng, dtype, block):
    for width in (block, 3 * block, 1536, 20480):
        (x,) = draw(rng, device, dtype, (3, width))
        outputs = Outputs(x)
        row_kernels.activate(x, rotation=block, **outputs.arrays)
        outputs.check(host(x), block)
        rotated = row_kernels.rotate(x, block, "float32")
        np.testing.assert_allclose(host(rotated), reference.rotate(host(x), block), atol=5e-6)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("width", [136, 137])
def test_activations(device, rng, activation, width):
    x = on(device, rng.normal(0, 3, (5, width)), "float16")
    outputs = Outputs(x)
    row_kernels.activate(x, activation, **outputs.arrays)
    outputs.check(host(ACTIVATIONS[activation](x.double())), None)
    check_gate(rng, device, "bfloat16", (5, width), activation, None)


@pytest.mark.parametrize("parameter_dtype", DTYPES)
@pytest.mark.parametrize("given", range(16))
def test_any_of_the_parameters_may_be_left_out(device, rng, parameter_dtype, given):
    (x,) = draw(rng, device, "bfloat16", (2, 5, 192))
    weight, bias, table = draw(rng, device, parameter_dtype, 192, 192, (2, 1, 6 * 192))
    every = {"weight": weight, "bias": bias, "scale": table[..., :192], "shift": table[..., -192:]}
    chosen = {name: every[name] for bit, name in enumerate(every) if given >> bit & 1}
    outputs = Outputs(x)
    row_kernels.norm(x, eps=1e-3, rotation=64, **chosen, **outputs.arrays)
    of = {"weight": 1, "bias": 0, "scale": 0, "shift": 0} | {k: host(v) for k, v in chosen.items()}
    y = normed(host(x), False, 1e-3) * of["weight"] + of["bias"]
    outputs.check(y * (1 + of["scale"]) + of["shift"], 64)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "rearranged",
    [
        misaligned,
        lambda x: x.transpose(0, 2).contiguous().transpose(0, 2),
        lambda x: x.mT.contiguous().mT,
    ],
)
def test_any_strides_and_mixed_types(device, rng, rearranged):
    shape = (2, 3, 4, 128)
    (x,) = draw(rng, device, "float16", shape)
    residual, scale = draw(rng, device, "float32", shape[1:], (2, 1, 4, 1))
    total, out = (rearranged(torch.empty(shape, device=device)) for _ in range(2))
    values = rearranged(torch.empty(shape, dtype=torch.int8, device=device))
    scales = misaligned(torch.empty(*shape[:-1], 1, device=device))
    outputs = {"sum_out": total, "out": out, "values": values, "scales": scales}
    row_kernels.norm(rearranged(x), residual=residual, scale=scale, rotation=32, **outputs)
    assert torch.equal(total, x + residual)
    assert_rounded(host(out), normed(host(total), False) * (1 + host(scale)), "float32", 1e-5)
    assert_quantized(host(values), host(scales)[..., 0], host(out), 32)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [(1, 1, 64), (1, 45, 72), (3, 48, 768), (2, 21, 4096), (1, 4099, 192), (1, 2200, 1280)]
)
def test_values_may_be_feature_major(device, rng, dtype, shape):
    batch, tokens, width = shape
    x, residual, scale = draw(rng, device, dtype, shape, shape, (batch, 1, width))
    run = partial(row_kernels.norm, x, residual=residual, scale=scale)
    expected = normed(host(x + residual), False) * (1 + host(scale))
    for value_type in ("int8", dtype):
        padded = Guarded(device, (width, batch, tokens // 16 * 16 + 16), value_type)
        values, outputs = padded.out[..., :tokens].movedim(0, -1), Outputs(x)
        if value_type == "int8":
            run(**outputs.arrays | {"values": values})
            outputs.arrays["values"].copy_(values)
            outputs.check(expected, None)
        else:
            run(out=outputs.arrays["out"], values=values)
            assert torch.equal(values, outputs.arrays["out"])
        padded.check_guards()
        assert (padded.out[..., tokens:].view(torch.uint8) == 0xFF).all()


@pytest.mark.parametrize("width", [768, 1001, 40960])
def test_outputs_may_be_the_inputs(device, rng, width):
    x, residual = draw(rng, device, "float16", (4, width), (4, width))
    total = host(x + residual)
    outputs = Outputs(x)
    row_kernels.norm(x, residual=residual, sum_out=residual, **outputs.arrays | {"out": x})
    assert np.array_equal(host(residual), total)
    outputs.arrays["out"].copy_(x)
    outputs.check(normed(total, False), None)


@pytest.mark.parametrize(("dtype", "zero_point"), [("int8", 0), ("int8", -7), ("uint8", 131)])
@pytest.mark.parametrize("width", [1806, 1808])
def test_static_scales_round_as_a_true_division_does(device, dtype, zero_point, width):
    halves = np.arange(-129, 129, dtype=np.float32) + 0.5
    for scale in np.float32([1 - 2**-24, 1 / 3, 0.1, 1e-25, 1e25]):
        near_ties = (halves * scale).view(np.int32)[:, None] + np.arange(-3, 4, dtype=np.int32)
        x = np.resize(near_ties.view(np.float32), width)
        x[:4] = np.inf, -np.inf, np.nan, 3e38
        with np.errstate(all="ignore"):
            expected = reference.quantize(np.where(x == x, x, 0), scale, zero_point, dtype)
        arrays = on(device, [scale]), on(device, zero_point, dtype)
        for static in ((float(scale), zero_point), arrays):
            values = Guarded(device, x.shape, dtype)
            row_kernels.activate(on(device, x), values=values.out, static=static)
            assert np.array_equal(values.result(), expected)


@pytest.mark.parametrize("rotation", [None, 64])
@pytest.mark.parametrize("dtype", DTYPES)
def test_extreme_rows_spoil_no_others(device, rng, dtype, rotation):
    limits = torch.finfo(getattr(torch, dtype))
    largest = limits.max if dtype == "float16" else 1e37
    rows = rng.uniform(0.9, 1, (6, 128)) * [[1], [1], [0], [largest], [limits.tiny * 256], [1]]
    rows[0, 5], rows[1, 100] = np.nan, np.inf
    x = on(device, rows, dtype)
    q = sv.quantize(x, axis=0, rotation=rotation)
    assert q.scale[:2].isnan().all()
    assert not q.values[:2].any()
    assert_quantized(host(q.values)[2:], host(q.scale)[2:], host(x)[2:], rotation)


@pytest.mark.parametrize("width", [768, 769])
def test_a_large_mean_costs_no_precision(device, rng, width):
    x = on(device, rng.normal(1000, 1, (3, width)), "float32")
    x[0] = 1000
    out = torch.empty_like(x)
    row_kernels.norm(x, eps=1e-12, out=out)
    assert_rounded(host(out), normed(host(x), False, 1e-12), "float32", 4000 * ROUNDING["float32"])


def test_empty_arrays(device):
    assert sv.quantize(torch.empty(0, 64, device=device), axis=0, rotation=64).scale.shape == (0,)
    assert sv.quantize(torch.empty(2, 0, device=device), axis=0, rotation=64).scale.tolist() == [
        1,
        1,
    ]


X = np.ones((2, 96), np.float32)
BYTES = np.empty((2, 96), np.int8)
SCALES = np.empty(2, np.float32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "there is no output"),
        ({"values": BYTES}, "neither scales nor static"),
        ({"values": BYTES, "scales": SCALES, "static": (1, 0)}, "both scales and static"),
        ({"out": X, "rotation": 32}, "given without values"),
        ({"values": BYTES, "scales": SCALES, "rotation": 64}, "a multiple of the rotation, 64"),
        ({"values": BYTES, "scales": SCALES, "rotation": 48}, "rotation is 48; expected a power"),
        ({"values": BYTES, "scales": SCALES[:1]}, r"scales has shape \[1, 1\]; expected \[2, 1\]"),
        ({"values": BYTES, "static": (0, 0)}, "expected a positive, finite float32"),
        ({"values": BYTES, "static": (X[0].copy(), 0)}, "varies along the last axis"),
        ({"out": X, "weight": X[0, :5].copy()}, r"weight has shape \[5\]"),
        ({"out": X, "weight": X[0]}, "out overlaps weight"),
        ({"out": X[::-1]}, "out overlaps x"),
        ({"out": X, "sum_out": X, "residual": X}, "out overlaps sum_out"),
        ({"sum_out": X}, "without a residual"),
        ({"out": X, "eps": -1}, "eps is -1"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        row_kernels.norm(X, **arguments)
    assert (X == 1).all()
