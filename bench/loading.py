"""How long a converted Llama takes to load, beside `from_pretrained` of its bfloat16 self.

python -m bench.loading [--device cuda] [--layers 16]
"""

import argparse
import gc
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import sievelet as sv
import sievelet.torch

_ROUNDS = 3


def loaders(root: Path, device: str, layers: int) -> dict[str, Callable[[], Any]]:
    """Writes a model with the widths of Llama 3.2 1B in each format. The first is the peer."""
    kind: Any = transformers.LlamaForCausalLM
    config = kind.config_class(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    with torch.device(device):
        model = kind(config).bfloat16()
    model.save_pretrained(root / "float", max_shard_size="500MB")
    sv.torch.convert(model, min_speedup=0, rotation=None, progress=False)
    model.save_pretrained(root / "pretrained", max_shard_size="500MB")
    sv.torch.save(model, root / "own")
    sv.torch.save(model, root / "w8a8", format="compressed-tensors")

    def load(name: str) -> Any:
        with torch.device("meta"):
            empty = kind(config)
        return sv.torch.load(empty, root / name, device, progress=False)

    return {
        "from_pretrained, bfloat16": lambda: kind.from_pretrained(
            root / "float", device_map=device
        ),
        "from_pretrained, int8": lambda: kind.from_pretrained(
            root / "pretrained", device_map=device
        ),
        "load": lambda: load("own"),
        "load, compressed-tensors": lambda: load("w8a8"),
    }


def seconds(load: Callable[[], Any]) -> float:
    """Until the first token, since a mapped file is read only when it is used."""
    gc.collect()
    start = time.perf_counter()
    model = load()
    with torch.no_grad():
        model(torch.tensor([[1]], device=model.device)).logits.cpu()
    return time.perf_counter() - start


def report(cases: dict[str, Callable[[], Any]], rounds: int = _ROUNDS) -> None:
    peer = None
    for name, load in cases.items():
        best = min(seconds(load) for _ in range(rounds))
        peer = peer or best
        print(f"{name:28} {best:6.2f} s {best / peer:5.2f}×", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, default=16)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        report(loaders(Path(root), flags.device, flags.layers))


if __name__ == "__main__":
    main()
