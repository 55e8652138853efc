"""A feed-forward layer of a trained model, on its own activations."""

from pathlib import Path

import numpy as np
import pytest

import reference
import sievelet as sv
from support import assert_rounded, host, on

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CACHE = Path(__file__).resolve().parents[2] / "build" / "distilbert_layer.npz"
SENTENCES = [
    "The plot wanders, but the two leads make every scene worth watching.",
    "Two hours of noise in search of an idea, and I wanted my evening back.",
    "A small, patient film about a family that cannot say what it means.",
]


def extract_layer():
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModel.from_pretrained(MODEL).requires_grad_(False)
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    linear = model.transformer.layer[3].ffn.lin1
    seen = []
    linear.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(**tokenizer(SENTENCES, padding=True, return_tensors="pt"))
    CACHE.parent.mkdir(exist_ok=True)
    np.savez(CACHE, x=seen[0], weight=linear.weight, bias=linear.bias)


@pytest.fixture(scope="module")
def layer(device):
    """It is kept on disk, so that a machine without a network can be given it."""
    if not CACHE.exists():
        extract_layer()
    with np.load(CACHE) as arrays:
        return [on(device, arrays[name]) for name in ("x", "weight", "bias")]


def test_as_int8(layer):
    x, weight, bias = layer
    quantized = sv.quantize(weight, axis=0)
    y = host(sv.linear(x, sv.pack(quantized), bias, sv.Epilogue().gelu()))
    product = reference.real(sv.quantize(x, axis=(0, 1))) @ reference.real(quantized).T
    assert_rounded(
        y, reference.ACTIVATIONS["gelu"](product + host(bias)), "float32", 1e-6 * (1 + abs(product))
    )


def test_pruned(layer):
    x, weight, bias = (array.half() for array in layer)
    weight = weight * sv.prune(weight, 0.75, vector=32)
    y = host(sv.linear(x, sv.pack(weight), bias, sv.Epilogue().gelu()))
    expected = reference.ACTIVATIONS["gelu"](host(x) @ host(weight).T + host(bias))
    assert_rounded(y, expected, "float16", 1e-6 * (1 + abs(host(x)) @ abs(host(weight)).T))
