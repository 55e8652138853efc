"""Benchmark shapes drawn from a seed, so that nothing is judged on those it was tuned to."""

import math
import random

#: Tune and fit with the first. Figures in the manual use the second.
SEEDS = {"tuning": 1, "publishing": 2}

MOST_TOKENS = 8192

#: The hidden size, the rows of the joined query, key and value projections, and the MLP's width.
TRANSFORMERS = {
    "MiniLM-L6": (384, 1152, 1536),
    "SmolLM2-135M": (576, 960, 1536),
    "ViT-B": (768, 2304, 3072),
    "Qwen2.5-0.5B": (896, 1152, 4864),
    "ViT-L": (1024, 3072, 4096),
    "SigLIP-400M": (1152, 3456, 4304),
    "ViT-H": (1280, 3840, 5120),
    "Qwen2.5-1.5B": (1536, 2048, 8960),
    "Llama-3.2-1B": (2048, 3072, 8192),
    "Qwen2.5-3B": (2048, 2560, 11008),
    "Qwen3-4B": (2560, 6144, 9728),
    "Phi-3-mini": (3072, 9216, 8192),
    "Qwen2.5-7B": (3584, 4608, 18944),
    "Llama-3-8B": (4096, 6144, 14336),
}

#: N and K of ResNet-50's later convolutions as products, its classifier, and a detector's box head.
VISION_LAYERS = [(512, 1024), (2048, 512), (512, 2048), (2048, 1024), (512, 4608), (1000, 2048)]
VISION_LAYERS += [(1024, 12544)]


def layers(least: int = 0) -> list[tuple[int, int]]:
    """N and K of every layer in which both are at least `least`."""
    found = set(VISION_LAYERS)
    for hidden, qkv, mlp in TRANSFORMERS.values():
        found |= {(qkv, hidden), (hidden, hidden), (mlp, hidden), (hidden, mlp)}
    return sorted(layer for layer in found if min(layer) >= least)


def draw_tokens(rng: random.Random, least: int = 1) -> int:
    """Half of the counts are uniform, and half are uniform in the logarithm, as small batches."""
    if rng.random() < 0.5:
        return rng.randint(least, MOST_TOKENS)
    return round(least * math.pow(MOST_TOKENS / least, rng.random()))


def draw_sizes(
    rng: random.Random, count: int, least_side: int = 0, least_tokens: int = 1
) -> list[tuple[int, int, int]]:
    """Tokens, N and K of different layers."""
    return sorted(
        (draw_tokens(rng, least_tokens), *layer) for layer in rng.sample(layers(least_side), count)
    )
