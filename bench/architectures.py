"""The models that the whole-model benchmark runs, with random weights.

Each takes its number of blocks, makes its own inputs for a batch and a length, and returns one
tensor. All but the diffusion blocks are the `transformers` library's, unmodified.
"""

from typing import Any, cast

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

_VOCABULARY = 1000


def _sizes(width: int, heads: int, hidden: int | None = None) -> dict[str, int]:
    return {
        "hidden_size": width,
        "num_attention_heads": heads,
        "intermediate_size": hidden or 4 * width,
    }


_LLAMA = _sizes(4096, 32, 14336) | {"num_key_value_heads": 8, "max_position_embeddings": 8192}
#: The type of each model in `transformers`, and its sizes.
CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    "MiniLM": ("bert", _sizes(384, 12)),
    "DistilBERT": ("distilbert", {}),
    "BERT-base": ("bert", _sizes(768, 12)),
    "BERT-large": ("bert", _sizes(1024, 16)),
    "RoBERTa-base": ("roberta", {}),
    "MPNet-base": ("mpnet", {}),
    "ModernBERT-base": ("modernbert", {"pad_token_id": 0, "cls_token_id": 1, "sep_token_id": 2}),
    "DINOv2-B": ("dinov2", {}),
    "Swin-T": ("swin", {}),
    "ViT-B": ("vit", _sizes(768, 12)),
    "ViT-L": ("vit", _sizes(1024, 16)),
    "Whisper-small": ("whisper", {"d_model": 768, "encoder_attention_heads": 12}),
    "Llama-8B": ("llama", _LLAMA),
    "Qwen3-4B": ("qwen3", _LLAMA | _sizes(2560, 32, 9728)),
    "Gemma-2B": ("gemma", _LLAMA | _sizes(2048, 8, 16384) | {"num_key_value_heads": 1}),
    "SmolLM2": ("llama", _LLAMA | _sizes(576, 9, 1536) | {"num_key_value_heads": 3}),
    "GPT-2-large": ("gpt2", {"n_embd": 1280, "n_head": 20}),
    "T5-large": ("t5", {"d_model": 1024, "num_heads": 16, "d_ff": 4096}),
}
#: The types of those that get a padding mask.
_PADDED = ("bert", "distilbert", "mpnet", "modernbert", "t5")


def _model(name: str, blocks: int) -> Any:
    kind, sizes = CONFIGS[name]
    if kind == "whisper":
        sizes = sizes | {"encoder_ffn_dim": 3072, "encoder_layers": blocks}
        config = transformers.AutoConfig.for_model(kind, **sizes)
        return transformers.models.whisper.modeling_whisper.WhisperEncoder(cast(Any, config))
    if kind == "swin":
        config = transformers.AutoConfig.for_model(kind, depths=[blocks // 4] * 4)
        return transformers.AutoModel.from_config(config)
    sizes = sizes | {"vocab_size": _VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=blocks, **sizes)
    if kind == "t5":
        return transformers.T5EncoderModel(cast(Any, config))
    return transformers.AutoModel.from_config(config)


class Whole(nn.Module):
    """A model through its own forward, from token ids, pixels or a spectrogram."""

    def __init__(self, name: str, blocks: int) -> None:
        super().__init__()
        self.kind = CONFIGS[name][0]
        self.model = _model(name, blocks)
        self.model.config.use_cache = False

    def inputs(self, batch: int, length: int) -> tuple[Tensor, ...]:
        if self.kind in ("vit", "dinov2", "swin"):
            return (torch.randn(batch, 3, 224, 224),)
        if self.kind == "whisper":
            return (torch.randn(batch, 80, 2 * length),)
        ids = torch.randint(_VOCABULARY, (batch, length))
        if self.kind not in _PADDED:
            return (ids,)
        lengths = torch.randint(length // 2, length, (batch, 1))
        return ids, (torch.arange(length) < lengths).long()

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Any:
        options = {} if mask is None else {"attention_mask": mask}
        return self.model(x, **options).last_hidden_state


class Blocks(nn.Module):
    """An encoder's blocks alone, from hidden states to hidden states."""

    def __init__(self, name: str, blocks: int) -> None:
        super().__init__()
        model = _model(name, blocks)
        self.config = model.config
        self.blocks = next(each for each in model.modules() if isinstance(each, nn.ModuleList))

    def inputs(self, batch: int, length: int) -> tuple[Tensor, ...]:
        return (torch.randn(batch, length, self.config.hidden_size),)

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return x


class Decoding(nn.Module):
    """One token for each sequence, at the last position of a static cache."""

    def __init__(self, name: str, blocks: int) -> None:
        super().__init__()
        self.model = _model(name, blocks)

    def inputs(self, batch: int, length: int) -> tuple[Tensor, ...]:
        self.cache: Any = transformers.StaticCache(config=self.model.config, max_cache_len=length)
        self.model(torch.zeros(batch, 1, dtype=torch.long), past_key_values=self.cache)
        for layer in cast(Any, self.cache.layers):
            layer.keys.normal_()
            layer.values.normal_()
        return torch.randint(_VOCABULARY, (batch, 1)), torch.tensor(length - 1)

    def forward(self, ids: Tensor, position: Tensor) -> Any:
        for layer in self.cache.layers:
            layer.cumulative_length.copy_(position)  # so that every call does the same
        return self.model(ids, past_key_values=self.cache, use_cache=True).last_hidden_state


class _DiffusionBlock(nn.Module):
    """Adaptive layer norm, with normalized queries and keys. A `parallel` block is Flux's single-
    stream one, whose attention and feed-forward layers share a norm and an output layer."""

    def __init__(self, width: int, heads: int, parallel: bool) -> None:
        super().__init__()
        self.heads, self.parallel = heads, parallel
        self.modulation = nn.Linear(width, (3 if parallel else 6) * width)
        self.norm = nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)
        self.to_q, self.to_k, self.to_v = (nn.Linear(width, width) for _ in range(3))
        self.norm_q, self.norm_k = (nn.RMSNorm(width // heads, eps=1e-6) for _ in range(2))
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear((5 if parallel else 4) * width, width)
        if not parallel:
            self.to_out = nn.Linear(width, width)

    def _attention(self, x: Tensor) -> Tensor:
        q, k, v = (
            layer(x).unflatten(-1, (self.heads, -1)) for layer in (self.to_q, self.to_k, self.to_v)
        )
        q, k, v = (each.transpose(1, 2) for each in (self.norm_q(q), self.norm_k(k), v))
        return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)

    def forward(self, x: Tensor, condition: Tensor) -> Any:
        terms = self.modulation(functional.silu(condition))[:, None]
        shift, scale, gate, *later = terms.split(x.shape[-1], -1)
        normed = self.norm(x) * (1 + scale) + shift
        if self.parallel:
            hidden = functional.gelu(self.up(normed), approximate="tanh")
            return x + gate * self.down(torch.cat([self._attention(normed), hidden], -1))
        x = x + gate * self.to_out(self._attention(normed))
        shift, scale, gate = later
        hidden = functional.gelu(self.up(self.norm(x) * (1 + scale) + shift), approximate="tanh")
        return x + gate * self.down(hidden)


class Diffusion(nn.Module):
    """Blocks of Flux's size."""

    def __init__(self, name: str, blocks: int, width: int = 3072, heads: int = 24) -> None:
        super().__init__()
        self.width = width
        self.blocks = nn.ModuleList(
            _DiffusionBlock(width, heads, parallel=name == "Flux") for _ in range(blocks)
        )

    def inputs(self, batch: int, length: int) -> tuple[Tensor, ...]:
        return torch.randn(batch, length, self.width), torch.randn(batch, self.width)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, condition)
        return x
