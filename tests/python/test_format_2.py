"""Stored files of format 2 stand for those that users have, and are never written again.

These hold each form that the fixtures of test_rotation.py, test_two_four.py, test_images.py,
test_graph_images.py, test_graph_norms.py, test_rotated_layers.py and
test_converted_convolutions.py leave out. Each was saved from the function above its test.
"""

import hashlib
import itertools
import json

import numpy as np
import pytest
import torch
from torch import nn

import reference
import sievelet as sv
from sievelet.torch._filling import LAYER_KEYS
from sievelet.torch._layers import PackedLayer, describe
from sievelet.torch._stored import Grid
from stored import FIXTURES, scattered, tensors_and_metadata
from support import host, on
from tiny_models import convert, error
from tiny_networks import Unit

DIGESTS = {
    "torch/assorted_2/expected.json": "f71504e7637ce12d",
    "torch/assorted_2/sievelet.safetensors": "6c91c3467f83c0c5",
    "torch/convolutions/sievelet.safetensors": "b94fc83d016547c2",
    "torch/format_2/sievelet.safetensors": "73cf06c9225b03d9",
    "torch/pretrained_2/config.json": "97817d60a9b7f68a",
    "torch/pretrained_2/expected.json": "203efbdc59a4246d",
    "torch/pretrained_2/generation_config.json": "9e7d8258c2f2d7da",
    "torch/pretrained_2/model-00001-of-00002.safetensors": "777622d00a79bc2d",
    "torch/pretrained_2/model-00002-of-00002.safetensors": "f7e3bd3e6664932d",
    "torch/pretrained_2/model.safetensors.index.json": "9c4d5ddacd1326be",
    "weights-2.safetensors": "d4f75c7b433b9657",
}


@pytest.mark.parametrize("name", DIGESTS)
def test_no_fixture_was_written_again(name):
    assert hashlib.sha256((FIXTURES / name).read_bytes()).hexdigest()[:16] == DIGESTS[name]


BYTES, FLOATS = ["int8", "uint8"], ["float16", "bfloat16", "float32"]
FORMS = {
    f"{dtype} {form}{' gated' * gated}": (dtype, form, gated)
    for dtype, form, gated in [
        *itertools.product(BYTES + FLOATS, ["2:4"], [False]),
        *itertools.product(["int8", "float16"], ["2:4"], [True]),
        *itertools.product(BYTES, ["rotated"], [False, True]),
    ]
}


def matrix(form, gate=False):
    """As it is stored. In the 2:4 one, K ends within a group, and some groups keep one value."""
    values = scattered(3, 16) * (-1 if gate else 1)
    rows, columns = np.indices(values.shape)
    kept = (columns % 4 == (rows + gate) % 4) | (columns % 4 == columns // 4)
    return values if form == "rotated" else (values * kept)[:, :13]


def typed(values, dtype, rotation=None):
    if dtype in FLOATS:
        return on("cpu", values, dtype)
    zero_point = np.int32([-9, 0, 5]) + 100 * (dtype == "uint8")
    scale = np.float32([1, 0.5, 0.25])
    stored = (values.T / scale + zero_point).T.astype(dtype)
    return sv.Quantized(stored, scale, zero_point.astype(dtype), axis=0, rotation=rotation)


def every_form():
    def packed(dtype, form, gated):
        rotation, pattern = (16, None) if form == "rotated" else (None, form)
        weight, gate = (typed(matrix(form, gate), dtype, rotation) for gate in (False, True))
        return sv.pack(weight, pattern=pattern, gate=gate if gated else None)

    filters = {f"{dtype} filter": sv.pack(typed(scattered(3, 2, 2, 3), dtype)) for dtype in BYTES}
    return {name: packed(*form) for name, form in FORMS.items()} | filters


@pytest.fixture
def weights(device):
    return sv.load(FIXTURES / "weights-2.safetensors", torch.device(device))


def test_each_form_of_matrix_opens_and_multiplies(device, weights):
    for name, (dtype, form, gated) in FORMS.items():
        w = weights[name]
        assert (w.dtype, w.pattern or w.rotation) == (dtype, 16 if form == "rotated" else form)
        x = scattered(5, w.shape[1]) // 4
        expected = x @ matrix(form).T
        if gated:
            expected *= np.maximum(x @ matrix(form, gate=True).T, 0)
        tokens = on(device, x, dtype if dtype in FLOATS else "int8")
        tokens = tokens if dtype in FLOATS else sv.Quantized(tokens, rotation=w.rotation)
        epilogue = sv.Epilogue().gate("relu") if gated else None
        y = sv.linear(tokens, w, None, epilogue, out_dtype="float32")
        assert np.array_equal(host(y), expected), name


@pytest.mark.parametrize("dtype", BYTES)
def test_each_type_of_filter_opens_and_convolves(device, weights, dtype):
    x = scattered(1, 2, 4, 5).astype(np.int8)
    y = sv.conv2d(sv.Quantized(on(device, x)), weights[f"{dtype} filter"])
    assert np.array_equal(host(y), reference.conv2d(x, scattered(3, 2, 2, 3)))


def patterned(model):
    for tensor in model.parameters():
        tensor.data = torch.tensor(scattered(*tensor.shape) / 32 + (tensor.dim() == 1))
    return model.eval()


class Assorted(nn.Module):
    """The fixture was saved from it, so it must not change."""

    def __init__(self):
        super().__init__()
        self.body, self.shortcut = (Unit(2, 8, size, activation=nn.Identity) for size in (3, 1))
        self.dynamic = nn.Conv2d(8, 4, 2, stride=2)
        self.sparse, self.half_sparse, self.asymmetric = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        x = self.dynamic((self.body(x) + self.shortcut(x)).relu()).flatten(1)
        return self.asymmetric(self.half_sparse(self.sparse(x)))


IMAGES = torch.tensor(scattered(3, 2, 4, 4) / 8)
LAYERS = {
    "body.conv": "int8, static",
    "shortcut.conv": "int8, static",
    "dynamic": "int8, dynamic",
    "sparse": "int8, dynamic, 2:4",
    "half_sparse": "float16, 2:4",
    "asymmetric": "int8, dynamic, asymmetric",
}


def converted_assorted():
    model = patterned(Assorted())
    left = ["dynamic", "sparse", "half_sparse", "asymmetric"]
    convert(model, "int8", "static", calibration=[IMAGES], skip=left)
    convert(model, skip=left[1:], calibration=[IMAGES])
    convert(model, pattern="2:4", skip=left[2:])
    convert(model, "float16", pattern="2:4", skip=left[3:])
    convert(model, rotation=None)
    model.asymmetric._set_grid(Grid(None))  # as a compressed-tensors checkpoint may ask
    model.asymmetric._describe_weight()
    return model


def is_stored_result(y, folder):
    """It was computed on a CPU. Elsewhere, a layer's input may round to another integer."""
    expected = torch.tensor(json.loads((folder / "expected.json").read_text()))
    return error(y, expected) < (0.01 if y.is_cuda else 2e-3)


def forms_of(model):
    layers = ((name, m) for name, m in model.named_modules() if isinstance(m, PackedLayer))
    return {name: describe(layer) for name, layer in layers}


def test_a_model_with_each_form_of_layer_opens(device):
    folder = FIXTURES / "torch" / "assorted_2"
    model = sv.torch.load(Assorted().to("meta"), folder, device)
    assert forms_of(model) == LAYERS
    assert model.shortcut.conv.result_scale > 0
    assert is_stored_result(model(IMAGES.to(device)), folder)


def test_the_stored_models_hold_every_key_of_a_layer():
    files = FIXTURES.glob("torch/*/sievelet.safetensors")
    keys = {key.rpartition(".")[2] for path in files for key in tensors_and_metadata(path)[0]}
    assert keys >= set(LAYER_KEYS)


def converted_llama():
    """Its `save_pretrained` wrote the fixture, in two shards."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 1, "head_dim": 8}
    config = transformers.LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes)
    model = patterned(transformers.LlamaForCausalLM(config))
    convert(model, pattern="2:4", skip=["*.self_attn.*", "lm_head"])
    return convert(model, rotation=16, skip="lm_head")[0]


@pytest.mark.parametrize("by_transformers", [True, False])
def test_a_folder_from_save_pretrained_opens(device, by_transformers):
    transformers = pytest.importorskip("transformers", "5")
    folder = FIXTURES / "torch" / "pretrained_2"
    if by_transformers:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device)
    else:
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(folder))
        model = sv.torch.load(model, folder, device)
    block = model.model.layers[0]
    assert block.self_attn.q_proj.stored.packed.rotation == 16
    assert block.mlp.down_proj.stored.packed.pattern == "2:4"
    logits = model(torch.tensor([[3, 1, 7, 4]], device=device)).logits
    assert is_stored_result(logits, folder)
