"""`torch.compile(backend="sievelet")` as users call it, and on the models of `transformers`."""

import copy
import functools
import inspect
import logging
import re
import unittest
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

import sievelet as sv
from compiling import Fused, assert_near, awkward_tokens, quantized_after_a_kernel
from sievelet.torch._backend import backend

pytestmark = pytest.mark.usefixtures("fresh_compiler")

#: The first has sizes unlike each other and the model's, or PyTorch would take them to stay equal.
SIZES = [(batch, length) for length in range(13, 3, -1) for batch in range(11, 1, -1)]


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.up, self.down = norm, nn.Linear(32, 48), nn.Linear(48, 32)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def converted(model, device, **options):
    return sv.torch.convert(model.to(device).eval(), min_speedup=0, progress=False, **options)[0]


@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_a_hundred_sizes_take_one_compilation(device, mode):
    calibration = [torch.randn(64, 32, device=device)]
    model = converted(
        Block(nn.LayerNorm(32)), device, activations="static", calibration=calibration
    )
    compiled = torch.compile(model, backend="sievelet", fullgraph=True, dynamic=True, mode=mode)
    compiled(torch.randn(*SIZES[0], 32, device=device))
    counters.clear()
    with torch.compiler.set_stance("fail_on_recompile"):
        for size in SIZES * 3 if mode else SIZES:  # to warm up, record and replay
            x = torch.randn(*size, 32, device=device)
            assert_near(compiled(x), model(x))
    assert device == "cpu" or not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_repeated_layers_share_code_and_never_weights(device, mode):
    x = torch.randn(5, 32, device=device)
    for _ in range(2):  # the second time from Inductor's cache
        torch.compiler.reset()
        counters.clear()
        layers = [converted(Block(nn.Identity()), device) for _ in range(12)]
        expected = [layer(x) for layer in layers]
        for layer in layers:
            layer.compile(backend="sievelet", fullgraph=True, mode=mode)
        for layer, result in [*zip(layers, expected, strict=True)] * 3:
            assert_near(layer(x), result)
        assert counters["stats"]["unique_graphs"] == 1
    assert counters["inductor"]["fxgraph_cache_hit"] == 1

    layers[0].load_state_dict(layers[1].state_dict())
    assert_near(layers[0](x), expected[1])


@pytest.mark.parametrize("is_listed", [False, True])
def test_options_reach_inductor_and_the_log_says_what_was_fused(is_listed):
    model, x, seen = converted(Block(nn.Identity()), "cpu"), torch.randn(5, 32), []
    options = {"post_grad_custom_pre_pass": [seen.append] * 2 if is_listed else seen.append}
    with unittest.TestCase().assertLogs("sievelet", logging.INFO) as logs:
        assert_near(torch.compile(model, backend="sievelet", options=options)(x), model(x))
    assert len(seen) == 1 + is_listed
    assert sv.torch.explain(model, x) in logs.output[0]


@torch.no_grad()
def test_a_compilation_may_have_a_name():
    model, x = converted(Block(nn.Identity()), "cpu"), torch.randn(5, 32)
    if "name" in inspect.signature(torch.compile).parameters:
        compiled = torch.compile(model, backend="sievelet", name="block")
    else:
        compiled = torch.compile(model, backend=functools.partial(backend, name="block"))
    assert_near(compiled(x), model(x))


@torch.no_grad()
def test_inductors_code_calls_the_kernels_past_the_dispatcher():
    model, x = converted(Block(nn.Identity()), "cpu"), torch.randn(5, 32)
    result, (code,) = run_and_get_code(torch.compile(model, backend="sievelet"), x)
    assert_near(result, model(x))
    assert code.count("sievelet.product.default.python_kernel(") == 2


def from_the_manual(name):
    names = {}
    page = Path(__file__).resolve().parents[2] / "docs" / "compile.md"
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        if name in example:
            exec(example, names := {"torch": torch, "nn": nn, "sv": sv})
    return names[name]


@pytest.mark.gpu
def test_the_manuals_server_compiles_once_and_ignores_its_padding():
    config = transformers.BertConfig(num_hidden_layers=1, vocab_size=50)
    model = transformers.BertModel(config).to("cuda", torch.float16).eval()
    floats, encoder = copy.deepcopy(model), from_the_manual("Encoder")(model)
    counters.clear()
    for size in [(3, 20), (9, 70), (1, 5), (64, 64)] * 3:
        ids = torch.randint(50, size, device="cuda")
        mask = (torch.arange(size[1]) < torch.randint(1, size[1], (size[0], 1))).long().cuda()
        assert_near(encoder(ids, mask), floats(ids, mask).last_hidden_state)
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
def test_the_manuals_generation_is_compiled_and_agrees_with_eager_calls():
    config = transformers.LlamaConfig(**SMALL, intermediate_size=256, num_key_value_heads=1)
    model = converted(transformers.LlamaForCausalLM(config).half(), "cuda")
    model.generation_config.eos_token_id = None
    counters.clear()
    tokens = from_the_manual("complete")(model, torch.randint(3, 50, (2, 7), device="cuda"), 9)
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["inductor"]["cudagraph_skips"]
    logits = model(tokens).logits[:, 6:-1]
    chosen = logits.gather(-1, tokens[:, 7:, None])[..., 0]
    assert (logits.amax(-1) - chosen).max() < 0.1 * logits.std()  # near ties may go either way


@pytest.mark.gpu
def test_generated_quantizing_is_exact():
    run, x = quantized_after_a_kernel("cuda"), awkward_tokens("cuda")
    got = torch.compile(run, backend="sievelet", fullgraph=True)(x)
    torch.testing.assert_close(got, run(x), rtol=0, atol=0, equal_nan=True)


@torch.no_grad()
def test_static_sparse_layers_take_any_size(device):
    layers = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128))
    options = {"sparsity": 0.5, "vector": 8, "calibration": [torch.randn(512, 128, device=device)]}
    model = converted(layers, device, activations="static", **options)
    compiled = torch.compile(model, backend="sievelet", fullgraph=True, dynamic=True)
    for size in [SIZES[0], (8, 16), (3, 5)]:
        x = torch.randn(*size, 128, device=device)
        assert_near(compiled(x), model(x))


def test_explain_names_each_layer_and_what_ends_its_chain():
    model = converted(nn.Sequential(Block(nn.Identity()), nn.Softmax(-1)), "cpu")
    expected = """\
0.up: [48, 32] int8 dense
  fused: gelu
  ends: another product reads the result
0.down: [32, 48] int8 dense
  fused: add
  ends: the result has 2 readers: amax, sub"""
    for each in (model, torch.compile(model, backend="sievelet")):
        assert sv.torch.explain(each, torch.randn(5, 32)) == expected
    x = torch.randn(5, 32)
    branches = sv.torch.explain(lambda x: torch.cond(x.sum() > 0, model, model, (x,)), x)
    assert branches.count("fused: gelu") == 2
    assert sv.torch.explain(torch.relu, torch.randn(5)) == "no products"
    with pytest.raises(TypeError, match="model is a str"):
        sv.torch.explain("model")


SMALL = {"vocab_size": 50, "hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
MODELS = {
    "bert": ({"intermediate_size": 256}, ["one product for 3 layers", "kernel of its gelu"]),
    "llama": ({"intermediate_size": 256}, ["one product for 3 layers", "one gated product with"]),
    "gpt2": ({}, ["kernel of its gelu_tanh", "kernel of its LayerNorm"]),
}


def hidden_states(kind, device, dtype=torch.float32):
    config = transformers.AutoConfig.for_model(kind, **SMALL, **MODELS[kind][0])
    model = converted(transformers.AutoModel.from_config(config).to(dtype), device)
    return lambda ids: model(ids).last_hidden_state


@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
@torch._dynamo.config.patch(specialize_float=True)  # or newer releases make an input of math.pi
def test_transformers_fuse_and_take_any_size(kind):
    run = hidden_states(kind, "cpu")
    fused = Fused(run, dynamic=True, as_on_gpu=True)
    for size in SIZES:
        ids = torch.randint(50, size)
        assert_near(fused.compiled(ids), run(ids))
    assert fused.graphs == 1
    assert all(note in fused.notes for note in MODELS[kind][1]), fused.notes


@pytest.mark.gpu
@pytest.mark.parametrize("kind", MODELS)
def test_transformers_compile_with_gradients_left_on(kind):
    run = hidden_states(kind, "cuda", torch.float16)
    compiled = torch.compile(run, backend="sievelet", fullgraph=True, dynamic=True)
    compiled(torch.randint(50, SIZES[0], device="cuda"))
    with torch.compiler.set_stance("fail_on_recompile"):
        for size in SIZES[::11]:  # cuDNN's attention can take a second over each new size
            ids = torch.randint(50, size, device="cuda")
            assert_near(compiled(ids), run(ids))


# monkeypatch would undo this by deleting the setting, which later tests then cannot read.
@torch._inductor.config.patch(fx_graph_cache=False)
def test_an_operator_that_comes_after_many_residuals_compiles(monkeypatch):
    @torch.library.custom_op("sievelet_tests::never_seen", mutates_args=())
    def never_seen(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    never_seen.register_fake(torch.empty_like)
    w = sv.pack(torch.randn(8, 8) / 8)

    def run(x):
        for _ in range(3):
            x = sv.linear(x, w) + x
        return never_seen(x)

    def refuse(_):
        raise AssertionError("a kernel's text doubles with each residual before it")

    monkeypatch.setattr("torch._inductor.ir.ExternKernel.__str__", refuse)
    x = torch.randn(2, 8)
    torch.testing.assert_close(torch.compile(run, backend="sievelet", fullgraph=True)(x), run(x))


@pytest.mark.parametrize("options", [{}, {"weights": "float16", "sparsity": 0.5}], ids=str)
def test_a_compiled_call_checks_nothing_behind_the_layers_own_tables(options):
    """Or Dynamo could skip no guard of the model, and they take longer than a small call does."""
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.Flatten(), nn.Linear(64, 64)).eval()
    sv.torch.convert(model, min_speedup=0, progress=False, **options)
    with torch.no_grad():
        guards = torch._dynamo.explain(model)(torch.randn(2, 16, 4, 4)).out_guards
    names = [guard.name for guard in guards]
    assert any("packed_bytes" in name for name in names)
    assert not [name for name in names if ".stored" in name]
