"""How long a converted Llama takes to load, beside `from_pretrained` of its bfloat16 self."""

import argparse
import gc
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import sievelet as sv
import sievelet.torch

from .report import Table

_ROUNDS = 3
_LAYERS = 16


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
        "bfloat16": lambda: kind.from_pretrained(root / "float", device_map=device),
        "`from_pretrained`": lambda: kind.from_pretrained(root / "pretrained", device_map=device),
        "`sv.torch.load`": lambda: load("own"),
        "`sv.torch.load`, compressed-tensors": lambda: load("w8a8"),
    }


def seconds(load: Callable[[], Any]) -> float:
    """Until the first token, since a mapped file is read only when it is used."""
    gc.collect()
    start = time.perf_counter()
    model = load()
    with torch.no_grad():
        model(torch.tensor([[1]], device=model.device)).logits.cpu()
    return time.perf_counter() - start


def table_of(cases: dict[str, Callable[[], Any]]) -> Table:
    table = Table("Loading a model of Llama 3.2 1B's size, until its first token")
    times = {name: 1e6 * min(seconds(cases[name]) for _ in range(_ROUNDS)) for name in cases}
    peer = {"`from_pretrained`, bfloat16": times.pop("bfloat16")}
    for name, time_taken in times.items():
        table.add(name, time_taken, peer)
    return table


def run(options: argparse.Namespace) -> Iterator[Table]:
    """Onto a GPU if there is one."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as root:
        yield table_of(loaders(Path(root), device, _LAYERS))
