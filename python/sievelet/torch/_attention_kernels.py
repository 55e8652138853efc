"""Attention on a GPU, in Triton: under a boolean mask, with an additive bias, or with neither.

A compiled `transformers` model always spells its mask out, even a causal one, and PyTorch's kernels
then read all of it and attend to every key. Here the mask is packed once for all layers, 64 keys to
a word, and each of its rows has three `extents`: the first key that it sees, the end of those that
it sees, and the first that it does not see. A thread block visits only keys that its rows can see.
A bias has its rows padded to a multiple of 64 keys.

The query heads that share a key head are rows of one tile, so keys and values are neither repeated
nor read twice. When there are too few tiles to fill the GPU, as in decoding, the keys are split and
a second kernel combines the parts.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

#: The keys of one step, which are those of one word of the mask.
_KEYS = tl.constexpr(64)
_LOG2_E = tl.constexpr(math.log2(math.e))
_MOST_SPLITS = 16
#: A100 and H100 have this much shared memory. Other GPUs have 99 KiB, and take smaller tilings.
_LARGEST_TILING_BYTES = 160 << 10


@triton.jit
def _attend(
    state, q, keys, values, k_row, v_row, words, biases, scale, start, stop, masks: tl.constexpr
):
    """Adds the keys from `start` to `stop` to a running softmax."""
    total, weight, peak = state
    index = tl.arange(0, _KEYS)
    for at in range(start, stop, _KEYS):
        first = tl.cast(at, tl.int64)
        tile_k = keys + first * k_row + index[:, None] * k_row
        tile_v = values + first * v_row + index[:, None] * v_row
        if masks:
            k = tl.load(tile_k, index[:, None] < stop - at, 0.0)
            v = tl.load(tile_v, index[:, None] < stop - at, 0.0)
        else:
            k, v = tl.load(tile_k), tl.load(tile_v)
        scores = tl.dot(q, tl.trans(k))
        if biases is not None:
            scores = scores * scale + tl.load(biases + at + index[None, :]).to(tl.float32)
        if masks and words is None:
            scores = tl.where(index[None, :] < stop - at, scores, -math.inf)
        elif masks:
            word = tl.load(words + at // _KEYS)[:, None]
            half = tl.where(index[None, :] < 32, word.to(tl.int32), (word >> 32).to(tl.int32))
            scores = tl.where(half & (1 << index % 32)[None, :] != 0, scores, -math.inf)
        if biases is not None:
            # A bias may be the lowest float, so the peak is subtracted before any multiplying.
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            shift = tl.where(new_peak == -math.inf, 0.0, new_peak)
            shares = tl.exp2((scores - shift[:, None]) * _LOG2_E)
            decay = tl.exp2((peak - shift) * _LOG2_E)
        else:
            new_peak = tl.maximum(peak, tl.max(scores, 1) * (scale * _LOG2_E))
            shift = tl.where(new_peak == -math.inf, 0.0, new_peak)
            shares = tl.exp2(scores * (scale * _LOG2_E) - shift[:, None])
            decay = tl.exp2(peak - shift)
        total = tl.dot(shares.to(v.dtype), v, total * decay[:, None])
        weight = weight * decay + tl.sum(shares, 1)
        peak = new_peak
    return total, weight, peak


@triton.jit
def _quantized(x, step, zero_point):
    """As `_fusion.arithmetic.on_grid` does it: exactly, and without a division for each value."""
    x = tl.clamp(tl.where(x == x, x, 0.0), step * (-128 - zero_point), step * (127 - zero_point))
    reciprocal = tl.div_rn(1.0, step)
    estimate = x * reciprocal
    quotient = tl.fma(tl.fma(estimate, -step, x), reciprocal, estimate)
    return ((quotient + 1.5 * 2**23).to(tl.int32, bitcast=True) + zero_point).to(tl.int8)


@triton.jit(
    do_not_specialize=[
        "zero_point", "queries", "key_count", "splits", "mask_batch", "mask_row", "extents_batch"
    ]
)  # fmt: skip
def _attention(
    q, k, v, mask, extents, bias, out, scale, step, zero_point, queries, key_count, splits,
    q_batch, q_head, q_row, k_batch, k_head, k_row, v_batch, v_head, v_row,
    mask_batch, mask_row, extents_batch, extents_row, bias_batch, bias_head, bias_row,
    out_batch, out_feature,
    key_heads: tl.constexpr, group: tl.constexpr, depth: tl.constexpr, tile_rows: tl.constexpr,
    is_split: tl.constexpr, feature_major: tl.constexpr, pdl: tl.constexpr,
):  # fmt: skip
    """`out` is `[batch, queries, heads, depth]`. If the keys are split, it has an axis of splits
    before the last, and the logarithm of each part's weight lies behind all the parts."""
    row_tiles = tl.cdiv(queries * group, tile_rows)
    heads = tl.num_programs(0) // row_tiles
    # Under a causal mask the last rows have the most keys, so they start first.
    tile = row_tiles - 1 - tl.program_id(0) // heads
    batch = (tl.program_id(0) % heads // key_heads).to(tl.int64)
    key_head = (tl.program_id(0) % key_heads).to(tl.int64)
    rows = tile * tile_rows + tl.arange(0, tile_rows)
    query = tl.minimum(rows // group, queries - 1).to(tl.int64)
    head = key_head * group + rows % group
    channels = tl.arange(0, depth)[None, :]

    if pdl:
        gdc_wait()
        gdc_launch_dependents()
    tile_q = tl.load(q + (batch * q_batch + head * q_head + query * q_row)[:, None] + channels)
    start, stop, words, biases = 0, key_count, None, None
    if mask is not None:
        words = mask + batch * mask_batch + query * mask_row
        extents += batch * extents_batch + query * extents_row
        start, stop = tl.min(tl.load(extents)) // _KEYS * _KEYS, tl.max(tl.load(extents + 1))
    if bias is not None:
        biases = bias + (batch * bias_batch + head * bias_head + query * bias_row)[:, None]
    if is_split:
        share = tl.cdiv(tl.maximum(stop - start, 0), splits * _KEYS) * _KEYS
        start += tl.program_id(1) * share
        stop = tl.minimum(stop, start + share)

    keys = k + batch * k_batch + key_head * k_head + channels
    values = v + batch * v_batch + key_head * v_head + channels
    state = (
        tl.zeros([tile_rows, depth], tl.float32),
        tl.zeros([tile_rows], tl.float32),
        tl.full([tile_rows], -math.inf, tl.float32),
    )
    given = (tile_q, keys, values, k_row, v_row)
    if tile_rows > 64:  # smaller tiles have too few steps for a second loop to pay
        seen = stop if mask is None else tl.min(tl.load(extents + 2))
        unmasked = tl.maximum(seen // _KEYS * _KEYS, start)
        state = _attend(state, *given, words, biases, scale, start, unmasked, False)
        start = unmasked
    state = _attend(state, *given, words, biases, scale, start, stop, True)

    total, weight, peak = state
    result = total * (1 / tl.where(weight == 0, 1.0, weight))[:, None]  # no keys give zeros
    place = (batch * queries + query) * (key_heads * group) + head
    exists = rows < queries * group
    if is_split:
        place = place * splits + tl.program_id(1)
        parts = heads * group * queries * splits
        tl.store(out + parts * depth + place, peak + tl.log2(weight), exists)
    elif step is not None:
        result = _quantized(result, step, zero_point)
    if feature_major:
        # In these terms Triton sees which tokens are neighbours, and whether they are aligned.
        token = rows // group
        features = (key_head * group + rows % group)[:, None] * depth + channels
        out += batch * out_batch + token[:, None] + features * out_feature
        tl.store(out, result, (token < out_batch)[:, None])
    else:
        tl.store(out + place[:, None] * depth + channels, result, exists[:, None])


@triton.jit(do_not_specialize=["zero_point", "splits"])
def _combine(
    parts, out, step, zero_point, splits,
    depth: tl.constexpr, most_splits: tl.constexpr, pdl: tl.constexpr,
):  # fmt: skip
    if pdl:
        gdc_wait()
        gdc_launch_dependents()
    index = tl.arange(0, most_splits)
    place, channels = tl.program_id(0) * splits + index, tl.arange(0, depth)
    logs = tl.load(parts + tl.num_programs(0) * splits * depth + place, index < splits, -math.inf)
    each = tl.load(parts + place[:, None] * depth + channels[None, :], index[:, None] < splits, 0.0)
    peak = tl.max(logs)
    weights = tl.exp2(logs - tl.where(peak == -math.inf, 0.0, peak))
    result = tl.sum(each * weights[:, None], 0) / tl.maximum(tl.sum(weights), 1.0)
    if step is not None:
        result = _quantized(result, step, zero_point)
    tl.store(out + tl.program_id(0) * depth + channels, result)


class Tiling(NamedTuple):
    rows: int
    warps: int
    stages: int
    splits: int = 1


@functools.cache
def _facts(device: torch.device) -> tuple[int, int, bool]:
    """Its SMs, the shared memory of a thread block, and whether a kernel may start while the one
    before drains."""
    facts: Any = torch.cuda.get_device_properties(device)
    return facts.multi_processor_count, facts.shared_memory_per_block_optin, facts.major >= 9


def tiling_for(
    heads: int, rows: int, keys: int, depth: int, has_bias: bool, sms: int, shared_bytes: int
) -> Tiling:
    """For `heads` key heads in all, each with `rows` rows of queries."""
    is_roomy = shared_bytes >= _LARGEST_TILING_BYTES
    is_cramped = depth > 128 and not is_roomy
    if rows <= 16:
        splits = min(_MOST_SPLITS, keys // 64, sms // heads) if keys > 256 else 1
        return Tiling(16, 4, 2 if is_cramped else 3, max(splits, 1))
    # A tall tile reads the keys half as often. Narrow heads need more rows to gain by that.
    least_rows = {64: 512, 128: 128}.get(depth, math.inf) * sms
    if is_roomy and keys > 256 and heads * rows >= least_rows and not has_bias:
        return Tiling(128, 8, 3)
    return Tiling(32 if is_cramped else 64, 4, 3 if depth <= 64 and keys > 128 else 2)


@functools.lru_cache(maxsize=1024)
def _compiled_for(*_: Any) -> list[Any]:
    """A place for the compiled kernel that such a call takes."""
    return []


def _launch(
    kernel: Any,
    grid: tuple[int, int, int],
    arrays: tuple[Any, ...],
    numbers: tuple[Any, ...],
    options: dict[str, Any],
) -> None:
    """Triton takes longer to choose a kernel for so many arguments than to launch it."""
    kinds = [None if each is None else (each.dtype, each.data_ptr() % 16) for each in arrays]
    place = _compiled_for(
        kernel.__name__, arrays[0].get_device(), numbers, *kinds, *options.values()
    )
    if place:
        place[0][grid](*arrays, *numbers)
    else:
        place.append(kernel[grid](*arrays, *numbers, **options))


def _leading_strides(array: Tensor | None, axes: int) -> list[int]:
    """They are 0 along an axis that is broadcast."""
    if array is None:
        return [0] * axes
    return [array.stride(axis) * (array.shape[axis] > 1) for axis in range(axes)]


def attention(
    arrays: Sequence[Any], scale: float, out: Tensor, static: tuple[float | None, int]
) -> None:
    """`arrays` are q, k, v, the mask, its extents and the bias, and their last axes are contiguous.
    The mask and its extents start with `[batch, queries]`, the bias with `[batch, heads, queries]`,
    and those axes broadcast. `scale` is positive. `static` is the scale and the zero point of an
    int8 `out`."""
    q, k, v, mask, extents, bias = arrays
    batch, heads, queries, depth = q.shape
    _, key_heads, keys, _ = k.shape
    group = heads // key_heads
    rows = queries * group
    sms, shared_bytes, pdl = _facts(q.device)
    tiling = tiling_for(batch * key_heads, rows, keys, depth, bias is not None, sms, shared_bytes)
    feature_major = out.stride(2) != 1
    splits = tiling.splits if bias is None and not feature_major else 1
    parts = out
    if splits > 1:
        parts = q.new_empty(batch * heads * queries * splits * (depth + 1), dtype=torch.float32)
    numbers: tuple[Any, ...] = (
        scale, *static, queries, keys, splits,
        *q.stride()[:3], *k.stride()[:3], *v.stride()[:3],
        *_leading_strides(mask, 2), *_leading_strides(extents, 2), *_leading_strides(bias, 3),
        *((queries, out.stride(2)) if feature_major else (0, 0)),
        key_heads, group, depth, tiling.rows, splits > 1, feature_major, pdl,
    )  # fmt: skip
    grid = batch * key_heads * -(-rows // tiling.rows), splits, 1
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages, "launch_pdl": pdl}
    _launch(_attention, grid, (*arrays, parts), numbers, options)
    if splits > 1:
        numbers = *static, splits, depth, _MOST_SPLITS, pdl
        _launch(
            _combine, (batch * heads * queries, 1, 1), (parts, out), numbers, {"launch_pdl": pdl}
        )
