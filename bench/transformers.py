"""Converted transformers under the `sievelet` backend, against `torch.compile` in float16.

The architectures are the `transformers` library's, and their weights are random.
"""

import argparse
import contextlib
import gc
import multiprocessing
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.llama import modeling_llama

import sievelet as sv
from sievelet.torch._walk import survey

from .report import Table
from .timing import device_us


class Bert(nn.Module):
    """BERT-base, from token ids to the last hidden states."""

    def __init__(self, layers: int = 12) -> None:
        super().__init__()
        config = transformers.BertConfig(num_hidden_layers=layers)
        self.model = transformers.BertModel(config, add_pooling_layer=False)

    def inputs(self, tokens: int) -> tuple[Tensor, ...]:
        return (torch.randint(30000, (tokens // 128, 128)),)

    def forward(self, ids: Tensor) -> Any:
        # Compiled, the whole model makes a mask of ones, which rules out the fused attention.
        return self.model.encoder(self.model.embeddings(ids)).last_hidden_state


class Llama(nn.Module):
    """One decoder layer of Llama 3's 8B size, on one sequence with no earlier tokens."""

    def __init__(self) -> None:
        super().__init__()
        config = transformers.LlamaConfig(
            hidden_size=4096,
            intermediate_size=14336,
            num_attention_heads=32,
            num_key_value_heads=8,
        )
        config._attn_implementation = "sdpa"
        self.layer = modeling_llama.LlamaDecoderLayer(config, 0)

    def inputs(self, tokens: int) -> tuple[Tensor, ...]:
        angles = torch.rand(1, tokens, 64).repeat(1, 1, 2) * 6
        return torch.randn(1, tokens, 4096).half(), angles.cos().half(), angles.sin().half()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        return self.layer(x, position_embeddings=(cos, sin))


@dataclass(frozen=True)
class Case:
    """Without `conversion`, the arguments of `convert`, it is the peer."""

    model: Callable[[], Any]
    tokens: int
    conversion: dict[str, Any] | None = None


_SPARSE = {"sparsity": 0.75, "method": "magnitude", "permute": False}
BERT: dict[str, dict[str, Any]] = {
    "int8, dynamic": {},
    "int8, static": {"activations": "static"},
    "75% sparse, V = 32, int8, dynamic": {**_SPARSE, "vector": 32},
    "75% sparse, V = 32, int8, static": {**_SPARSE, "vector": 32, "activations": "static"},
    "75% sparse, V = 128, float16": {**_SPARSE, "vector": 128, "weights": "float16"},
}
WORK = {f"BERT-base, 32 × 128, {name}": Case(Bert, 4096, how) for name, how in BERT.items()}
WORK |= {f"Llama layer, int8, dynamic, T = {n}": Case(Llama, n, {}) for n in (1, 16, 2048)}

#: A worker's compiled model and its inputs.
_prepared: list[Any] = []


def _allocated() -> int:
    gc.collect()
    return int(torch.cuda.memory_stats()["requested_bytes.all.current"])


def _bytes_of_layers(model: nn.Module) -> int:
    """It keeps no reference to them, which would keep their weights on the GPU."""
    layers = [layer.modules[0] for layer in survey(model) if layer.reason is None]
    return sum(p.nbytes for layer in layers for p in layer.parameters())


def _convert(model: Any, case: Case) -> float:
    """Returns the bytes that the layers ask of PyTorch's allocator, over those in float16."""
    options: dict[str, Any] = {"min_speedup": 0, "progress": False, **(case.conversion or {})}
    if options.get("activations") == "static":
        options["calibration"] = [model.inputs(case.tokens)]
    floats = _bytes_of_layers(model)
    others = _allocated() - floats
    sv.torch.convert(model, **options)
    return (_allocated() - others) / floats


def _error(got: Tensor, expected: Tensor) -> float:
    return float((got.float() - expected.float()).norm() / expected.float().norm())


@torch.no_grad()
def prepare(case: Case) -> str:
    """Builds, compiles and checks a worker's model, and returns a note on it."""
    torch.manual_seed(0)
    # Other workers have the other cores. Static scales give each layer kernels of its own.
    is_static = (case.conversion or {}).get("activations") == "static"
    torch._inductor.config.compile_threads = 3 if is_static else 1
    with torch.device("cuda"):
        model = case.model().half().eval()
        inputs = model.inputs(case.tokens)
        floats = model(*inputs)
        memory = 1 if case.conversion is None else _convert(model, case)
    backend = "inductor" if case.conversion is None else "sievelet"
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    _prepared[:] = compiled, inputs
    result = compiled(*inputs)
    # One rounding less before a quantizer moves some values by a step, so it is no closer.
    if not (error := _error(result, model(*inputs))) < 0.05:
        raise AssertionError(f"the compiled model is off by {error}")
    is_pruned = "sparsity" in (case.conversion or {})
    accuracy = "" if is_pruned else f"; {_error(result, floats):.1%} from float16's result"
    return f"{memory:.3f} of the memory{accuracy}"


@torch.no_grad()
def measure() -> float:
    compiled, inputs = _prepared
    return device_us(compiled, [inputs])


@contextlib.contextmanager
def workers(cases: Sequence[Case]) -> Iterator[list[ProcessPoolExecutor]]:
    """A process for each case, since compiling takes far longer than timing."""
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in cases]


def run(options: argparse.Namespace) -> Iterator[Table]:
    peers = list(dict.fromkeys(Case(case.model, case.tokens) for case in WORK.values()))
    cases = [*peers, *WORK.values()]
    with workers(cases) as pool:
        started = [worker.submit(prepare, case) for worker, case in zip(pool, cases, strict=True)]
        notes = [each.result() for each in started]
        rounds = [[worker.submit(measure).result() for worker in pool] for _ in range(5)]
    times = [statistics.median(each) for each in zip(*rounds, strict=True)]
    table = Table("Transformers with random weights, in CUDA graphs")
    for index, (work, case) in enumerate(WORK.items(), len(peers)):
        peer = times[peers.index(Case(case.model, case.tokens))]
        table.add(work, times[index], {"`torch.compile`, float16": peer}, notes[index])
    yield table
