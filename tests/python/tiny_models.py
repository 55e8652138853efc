"""Small models with random weights, for the tests of whole-model conversion."""

import pytest
import torch
from torch import nn

import sievelet as sv


def convert(model, *args, **options):
    """Layers this small are all predicted to get slower on a GPU."""
    return sv.torch.convert(model, *args, **{"min_speedup": 0, **options})


def error(found, expected):
    found, expected = found.detach().float(), expected.detach().float().to(found.device)
    assert found.shape == expected.shape
    return float((found - expected).norm() / expected.norm())


def mlp(width=128, hidden=256):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)).eval()


def with_outliers(model):
    """Makes a few channels of every norm as large as trained transformers have them."""
    with torch.no_grad():
        for module in model.modules():
            if "Norm" in type(module).__name__:
                module.weight[:3] = 40
    return model


def language_model(kind):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    common = {"vocab_size": 96, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
    if kind == "t5":
        sizes = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 1, "num_heads": 4}
        config = transformers.T5Config(**common, **sizes, decoder_start_token_id=0)
        return transformers.T5ForConditionalGeneration(config).eval()
    common |= {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    if kind != "gpt2":
        common |= {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.AutoConfig.for_model(kind, max_position_embeddings=32, **common)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def token_batches(model, count=2):
    generator = torch.Generator().manual_seed(1)
    keys = ["input_ids"] + ["decoder_input_ids"] * model.config.is_encoder_decoder
    return [
        {key: torch.randint(2, 96, (4, 16), generator=generator).to(model.device) for key in keys}
        for _ in range(count)
    ]
