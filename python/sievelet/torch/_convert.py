"""Converting a whole model."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch
from torch import nn

from .._weights import Pattern, Vector
from ._attention import leave_fused_paths, split_attention
from ._calibration import batches_of
from ._conversion import Conversion
from ._dispatch import undispatched
from ._edits import Edits
from ._layers import PackedLayer, join_siblings, mark_odd_types
from ._options import Options, checked_options
from ._output_error import output_errors, sample_outputs
from ._parallel import LocalLayers, move_biases_to_first_ranks
from ._report import Report, model_bytes, other_matrices
from ._stored_forms import adopt_stored_forms
from ._walk import check_model, matches, named_modules, warn_of_unmatched


def convert(
    model: nn.Module,
    weights: Literal["int8", "float16", "bfloat16"] = "int8",
    activations: Literal["dynamic", "static"] = "dynamic",
    sparsity: float | Mapping[str, float] = 0,
    vector: Vector = "auto",
    calibration: Iterable[Any] | Callable[..., Any] | None = None,
    skip: str | Iterable[str] = (),
    *,
    pattern: Pattern = None,
    rotation: int | Literal["auto"] | None = "auto",
    smoothing: float | Literal["auto"] | None = "auto",
    method: Literal["auto", "magnitude", "activation", "second-order"] = "auto",
    permute: bool = True,
    allocation: Literal["uniform", "sensitivity"] = "uniform",
    min_speedup: float = 1.0,
    tokens: int | None = None,
    compiled: bool = True,
    progress: bool = True,
) -> tuple[Any, Report]:
    """Replaces the model's linear layers and convolutions by packed ones, in place.

    Returns the model, and a report with a row for each layer. `calibration` holds model inputs, or
    is a function that runs the model; `skip` holds name globs. A layer is left to PyTorch if its
    predicted speed-up is below `min_speedup`: on its device, for calls of `tokens` rows, in a model
    that is to be `compiled` or not. If anything fails, the model is as it was.
    """
    check_model(model)
    options = checked_options(
        calibrated=calibration is not None,
        weights=weights,
        activations=activations,
        sparsity=sparsity,
        vector=vector,
        pattern=pattern,
        skip=skip,
        method=method,
        permute=permute,
        allocation=allocation,
        rotation=rotation,
        smoothing=smoothing,
        min_speedup=min_speedup,
        tokens=tokens,
        compiled=compiled,
        progress=progress,
    )
    batches = [] if calibration is None else batches_of(calibration)
    with torch.inference_mode(False), torch.no_grad(), Edits(model) as edits, undispatched(edits):
        report = _convert(edits, options, batches)
    adopt_stored_forms(edits.model, options.min_speedup)
    if not any(row.converted for row in report):
        warnings.warn("convert changed no layer; the report says why", stacklevel=2)
    elif report.error is not None and report._is_far_off():
        worst = max((row for row in report if row.converted), key=lambda row: row.error or 0)
        warnings.warn(
            f"the converted model's output is off by {report._errors()} on the calibration "
            f"inputs; the worst layer is {worst.name!r}, at {worst.error:.1%}. Skip such layers, "
            "prune less, or use dynamic activations",
            stacklevel=2,
        )
    return edits.model, report


def _convert(edits: Edits, options: Options, batches: list[Any]) -> Report:
    local = LocalLayers(edits)
    original_bytes = model_bytes(edits.model)
    originals = split_attention(edits, lambda name: not any(matches(name, g) for g in options.skip))
    warn_of_unmatched(edits.model, stacklevel=3, skip=options.skip, sparsity=options.sparsities)
    order = {name: index for index, (name, _) in enumerate(named_modules(edits.model))}
    conversion = Conversion(edits, options, batches)
    matrices, embeddings = other_matrices(edits.model, conversion.layers)
    order |= {row.name: order[row.name.rpartition(".")[0]] for row in matrices}
    expected = sample_outputs(edits.model, batches)
    rows = conversion.run() + matrices
    for split, original in originals.items():
        if not any(isinstance(child, PackedLayer) for child in split.children()):
            edits.replace(split, original)
    local.put_back()
    move_biases_to_first_ranks(edits.model)
    leave_fused_paths(edits)
    join_siblings(edits.model)
    mark_odd_types(edits.model)
    error, divergence = output_errors(expected, sample_outputs(edits.model, batches))
    return Report(
        sorted(rows, key=lambda row: order[row.name]),
        bool(batches),
        speedup=conversion.speedup,
        tokens=conversion.tokens,
        embeddings=embeddings,
        original_bytes=original_bytes,
        bytes=model_bytes(edits.model),
        error=error,
        divergence=divergence,
    )
