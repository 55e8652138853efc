"""The feed-forward blocks of a real model, quantized by ONNX Runtime with its default settings."""

from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import onnxruntime
import pytest
import tokenizers

import sievelet as sv
from onnx_support import FORMS, initializer, kernels, last_step, quantize, reference, run

MODEL = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "A sieve keeps the large grains and lets the small ones fall through to the tray below.",
    "Each layer multiplies by a matrix, adds a bias, and hands its result to the next one.",
]
LAYERS = range(6)
INPUTS = [f"/encoder/layer.{n}/attention/output/LayerNorm/Add_1_output_0" for n in LAYERS]
OUTPUTS = [f"/encoder/layer.{n}/output/Add_output_0" for n in LAYERS]


@pytest.fixture(scope="module")
def original():
    """The model's path, its inputs for some text, and what each block then reads."""
    try:
        path = huggingface_hub.hf_hub_download(MODEL, "onnx/model.onnx")
        vocabulary = huggingface_hub.hf_hub_download(MODEL, "tokenizer.json")
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    tokenizer = tokenizers.Tokenizer.from_file(vocabulary)
    tokenizer.enable_padding()
    ids = np.array([encoding.ids for encoding in tokenizer.encode_batch(SENTENCES)])
    feeds = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}
    model = onnx.load(path)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in INPUTS)
    return path, feeds, onnxruntime.InferenceSession(model.SerializeToString()).run(INPUTS, feeds)


@pytest.fixture(scope="module", params=FORMS)
def quantized(request, original, tmp_path_factory):
    path = tmp_path_factory.mktemp("minilm") / "model.onnx"
    # ONNX Runtime writes a file beside its input, so that is not left in the hub's cache.
    path.write_bytes(Path(original[0]).read_bytes())
    quantize(path, path, request.param, [original[1]])
    return request.param, path, onnx.load(path)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_block_agrees_with_the_reference(device, original, quantized, layer):
    form, path, model = quantized
    x, source, target = original[2][layer], INPUTS[layer], OUTPUTS[layer]
    if form == "QDQ":  # the plain name is from before the last quantize pair
        target += "_DequantizeLinear_Output"
    graph = sv.from_onnx(path, [source], [target], device=device)

    # All is in the two products, but for quantizing the input, and the dynamic form's second range.
    others = [line for line in kernels(graph) if " linear " not in line]
    assert len(kernels(graph)) - len(others) == 2
    assert len(others) == (2 if form == "dynamic" else 1)
    assert all("quantize" in line and " + " not in line for line in others)

    feeds = {source: x}
    if form == "QOperator":  # where the block's input exists only as bytes
        scale, zero_point = (initializer(model, f"{source}_{n}") for n in ("scale", "zero_point"))
        feeds = {
            f"{source}_quantized": (np.rint(x / scale) + zero_point).clip(-128, 127).astype("i1")
        }
    expected = reference(model, feeds, [target], opset=21)[target]
    errors = np.abs(run(graph, {source: x})[target] - expected)

    # The evaluator's float sums, which depend on the machine's BLAS, or the last bit of a GELU may
    # put a value on the other side of a tie. That moves its token's results by about one step.
    if form == "dynamic":
        assert np.median(errors.max(axis=-1)) < 1e-5
        assert np.linalg.norm(errors) < 1e-3 * np.linalg.norm(expected)
    else:
        assert np.mean(errors > 0) < 1e-3
        assert errors.max() <= 1.001 * last_step(model, target)
