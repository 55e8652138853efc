"""`sv.torch.save` and `sv.torch.load`."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import sievelet as sv
from tiny_models import convert, error, language_model, mlp, token_batches, with_outliers

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures" / "torch"


def skeleton(folder):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def is_untouched(model):
    return all(p.is_meta for p in model.parameters()) and "Packed" not in repr(model)


class FloatMatrices(TorchDispatchMode):
    """Records the shapes of the float tensors with memory that PyTorch makes."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point() and not result.is_meta:
            self.shapes.add(tuple(result.shape))
        return result


@pytest.mark.parametrize("writer", [sv.torch.save, lambda m, folder: m.save_pretrained(folder)])
@pytest.mark.parametrize(
    ("kind", "options"), [("gpt2", {"activations": "static"}), ("llama", {"sparsity": 0.5})]
)
def test_round_trip_into_a_meta_model(device, tmp_path, writer, kind, options):
    model = with_outliers(language_model(kind)).to(device)
    for parameter in model.parameters():  # as `from_pretrained` does, which keeps buffers exact
        parameter.data = parameter.data.bfloat16()
    batch = token_batches(model)[0]
    _, report = convert(model, calibration=[batch], smoothing=0.5, skip="lm_head", **options)
    writer(model, tmp_path)
    empty = skeleton(tmp_path)
    with FloatMatrices() as made:
        assert sv.torch.load(empty, tmp_path, device) is empty
    matrices = {row.shape[::step] for row in report if row.converted for step in (1, -1)}
    assert (96, 64) in made.shapes
    assert not made.shapes & matrices
    assert torch.equal(empty(**batch).logits, model(**batch).logits)
    assert (empty.lm_head.weight is empty.get_input_embeddings().weight) == (kind == "gpt2")


class Assorted(nn.Module):
    """One of all that a file can hold. The fixture was saved from it, so it must not change."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv1d(8, 16, 1, stride=2)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16, bias=False)
        self.second.weight = self.first.weight
        self.head = nn.Linear(16, 4)
        self.register_buffer("turn", torch.full((4,), 0.6 + 0.8j), persistent=False)

    def forward(self, x):
        x = self.encoder(self.convolution(x).mT)
        return (self.head(self.second(self.first(x))) * self.turn).imag


def assorted_input():
    return torch.arange(2 * 8 * 10).view(2, 8, 10).sin()


def converted_assorted():
    torch.manual_seed(0)
    options = {"sparsity": {"*.linear2": 0.5}, "vector": 8, "skip": "head", "smoothing": 0.5}
    return convert(Assorted().eval(), "int8", "static", calibration=[assorted_input()], **options)[
        0
    ]


def empty_assorted():
    with torch.device("meta"):
        return Assorted()


def test_format_1_stays_readable(device):
    model = sv.torch.load(empty_assorted(), FIXTURES / "format_1", device)
    expected = torch.tensor(json.loads((FIXTURES / "format_1" / "expected.json").read_text()))
    assert error(model(assorted_input().to(device)), expected) < 0.01
    assert model.first.stored is model.second.stored
    assert model.encoder.linear2.stored.packed.vector == 8


@pytest.mark.parametrize("target", [empty_assorted, Assorted, converted_assorted])
def test_any_instance_can_be_filled(tmp_path, target):
    model, x = converted_assorted(), assorted_input()
    model.head.bias.data += 1
    sv.torch.save(model, tmp_path / "new" / "folder")
    loaded = sv.torch.load(target(), tmp_path / "new" / "folder")
    assert torch.equal(loaded(x), model(x))
    attention = loaded.half().encoder.self_attn
    assert attention.q_proj.input_multiplier is attention.k_proj.input_multiplier is not None


def test_compiling_changes_no_name(tmp_path):
    model, x = torch.compile(Assorted().eval(), backend="eager"), assorted_input()
    model.encoder = torch.compile(model.encoder, backend="eager")
    _, report = convert(model, skip="head")
    assert [row.name for row in report if not row.converted] == ["head"]
    assert "encoder.self_attn.q_proj" in report
    sv.torch.save(model, tmp_path)
    with torch.compiler.set_stance("force_eager"):
        for empty in (empty_assorted(), torch.compile(empty_assorted(), backend="eager")):
            assert torch.equal(sv.torch.load(empty, tmp_path)(x), model(x))


def test_names_that_save_pretrained_would_change(tmp_path):
    model, _ = convert(language_model("gpt_neox"))
    batch = token_batches(model)[0]
    model.save_pretrained(tmp_path, save_original_format=False)
    loaded = sv.torch.load(skeleton(tmp_path), tmp_path)
    assert torch.equal(loaded(**batch).logits, model(**batch).logits)


def test_a_loaded_model_generates_as_it_was_told_to(tmp_path):
    model, _ = convert(language_model("llama"))
    model.generation_config.update(eos_token_id=[1, 7], max_new_tokens=2)
    sv.torch.save(model, tmp_path)
    loaded, prompt = sv.torch.load(skeleton(tmp_path), tmp_path), torch.tensor([[3, 4, 5]])
    assert loaded.generation_config.eos_token_id == [1, 7]
    assert torch.equal(loaded.generate(prompt), model.generate(prompt))


def test_caches_need_not_match(tmp_path):
    model, _ = convert(mlp())
    model.register_buffer("grown", torch.arange(5), persistent=False)
    model.register_buffer("dropped", torch.arange(5), persistent=False)
    sv.torch.save(model, tmp_path)
    with torch.device("meta"):
        empty = mlp()
        empty.register_buffer("grown", torch.arange(2), persistent=False)
        empty.table = torch.ones(2)
    with pytest.warns(UserWarning, match="table: not a buffer"):
        sv.torch.load(empty, tmp_path)
    assert empty.grown.tolist() == [0, 1, 2, 3, 4]


def test_a_file_of_weights_packed_without_their_model(tmp_path):
    model, x = nn.Sequential(nn.Embedding(8, 128), *mlp()), torch.arange(8)
    state = model.state_dict()
    packed = {k: sv.pack(sv.quantize(v, axis=0)) for k, v in state.items() if v.dim() == 2}
    sv.save(tmp_path / "packed.safetensors", state | packed)
    expected = model(x)
    with pytest.warns(UserWarning, match=r"0\.weight is packed, but"):
        sv.torch.load(model.to("meta"), tmp_path / "packed.safetensors")
    assert model[1].stored.packed.dtype == "int8"
    assert error(model(x), expected) < 0.03


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.add_module("extra", nn.LayerNorm(2)), "it lacks extra.weight, extra.bias"),
        (lambda m: delattr(m, "head"), "holds head.bias, head.weight, which the model lacks"),
        (lambda m: setattr(m, "top", m._modules.pop("head")), "lacks top.weight.*; it holds head"),
        (lambda m: setattr(m, "head", nn.Linear(16, 5)), r"head.weight has shape \[4, 16\]"),
        (lambda m: setattr(m, "second", nn.Linear(9, 9)), r"second.weight has shape \[16, 16\]"),
    ],
)
def test_a_model_that_does_not_fit_is_left_alone(change, message):
    with torch.device("meta"):
        change(model := Assorted())
    with pytest.raises(ValueError, match=message):
        sv.torch.load(model, FIXTURES / "format_1")
    assert is_untouched(model)


def test_files_that_cannot_be_read(tmp_path):
    model, path = empty_assorted(), tmp_path / "sievelet.safetensors"
    with pytest.raises(ValueError, match="does not exist"):
        sv.torch.load(model, tmp_path / "absent")
    with pytest.raises(ValueError, match="holds neither"):
        sv.torch.load(model, tmp_path)
    path.write_bytes((FIXTURES / "format_1" / path.name).read_bytes()[:-9])
    with pytest.raises(ValueError, match=path.name):
        sv.torch.load(model, tmp_path)
    sv.save(path, {"sievelet.torch.version": torch.tensor(3)})
    with pytest.raises(ValueError, match="model format 3"):
        sv.torch.load(model, tmp_path)
    language_model("llama").save_pretrained(tmp_path / "float")
    with pytest.raises(ValueError, match="holds a float model"):
        sv.torch.load(model, tmp_path / "float")
    assert is_untouched(model)


def test_a_bad_device_or_folder(tmp_path):
    for device in ("gpu", "meta", "cuda:99"):
        with pytest.raises(ValueError, match=f"device is '{device}'; expected one of .'cpu'"):
            sv.torch.load(empty_assorted(), FIXTURES / "format_1", device)
    (tmp_path / "file").write_text("kept")
    with pytest.raises(ValueError, match="file: cannot be written as a folder"):
        sv.torch.save(mlp(), tmp_path / "file")


def test_a_failed_save_keeps_the_old_files(tmp_path):
    model, _ = convert(language_model("gpt2"))
    sv.torch.save(model, tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    model.config.n_layer = 7
    model.register_buffer("unstorable", torch.eye(2).to_sparse())
    with pytest.raises(TypeError, match="unstorable"):
        sv.torch.save(model, tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.fixture
def w8a8(tmp_path):
    return shutil.copytree(FIXTURES / "compressed_tensors", tmp_path / "w8a8")


def test_compressed_tensors(device, w8a8, tmp_path):
    expected = pytest.importorskip("safetensors.torch").load_file(w8a8 / "expected.safetensors")
    assert len(list(w8a8.glob("model-*.safetensors"))) > 1
    model = sv.torch.load(skeleton(w8a8), w8a8, device)
    tokens, logits = expected.pop("tokens").to(device), expected.pop("logits")
    assert type(model.model.layers[0].self_attn.k_proj) is nn.Linear
    sv.torch.save(model, tmp_path / "ours")
    again = sv.torch.load(skeleton(tmp_path / "ours"), tmp_path / "ours", device)
    assert torch.equal(again(tokens).logits, model(tokens).logits)

    errors = {}

    def compare(name, module, args, y):
        errors[name] = error(y, expected[name])
        return expected[name].to(device)

    for name in expected:
        model.get_submodule(name).register_forward_hook(partial(compare, name))
    assert error(model(tokens).logits, logits) < 1e-5
    assert len(errors) == 6
    for name, found in errors.items():
        # That library's dynamic scale is the largest magnitude over 127.5, and ours over 127.
        assert found < (1e-5 if ".mlp." in name else 0.01)


INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
FLOAT8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
BY_TENSOR = {"num_bits": 8, "strategy": "tensor", "dynamic": True, "symmetric": False}


@pytest.mark.parametrize(
    ("top", "group", "message"),
    [
        ({}, {"weights": INT4, "input_activations": None}, r"W4A16 \(int4 weights by group"),
        ({}, {"input_activations": None}, "W8A16"),
        ({}, {"weights": FLOAT8, "input_activations": FLOAT8}, "float8 weights by tensor"),
        ({}, {"input_activations": BY_TENSOR}, "dynamic asymmetric int8 activations by tensor"),
        ({}, {"format": "pack-quantized"}, "the format is 'pack-quantized'"),
        ({}, {"targets": ["re:("]}, "malformed"),
        ({"quant_method": "gptq"}, {}, "quant_method is 'gptq'"),
        ({"kv_cache_scheme": FLOAT8}, {}, "kv_cache_scheme"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparse-24-bitmask"),
        ({"config_groups": {"FP8": ["Linear"]}}, {}, "the scheme is FP8"),
        ({"config_groups": 3}, {}, "malformed"),
        ({"ignore": ["re:.*_proj"]}, {}, "ignores that layer"),
    ],
)
def test_other_schemes_are_refused_by_name(w8a8, top, group, message):
    model, config = skeleton(w8a8), json.loads((w8a8 / "config.json").read_text())
    next(iter(config["quantization_config"]["config_groups"].values())).update(group)
    config["quantization_config"].update(top)
    (w8a8 / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    with pytest.raises(ValueError, match=message):
        sv.torch.load(model, w8a8)
    assert is_untouched(model)


def test_damaged_shards(w8a8):
    model, shard = skeleton(w8a8), max(w8a8.glob("model-*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ValueError, match=f"{shard.name} is damaged"):
        sv.torch.load(model, w8a8)
    shard.unlink()
    with pytest.raises(ValueError, match=f"{shard.name} is missing"):
        sv.torch.load(model, w8a8)
    assert is_untouched(model)
