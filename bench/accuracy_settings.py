"""The rows of `bench.accuracy`."""

from dataclasses import dataclass
from typing import Any

from .accuracy_tasks import Embeddings, Language, Sst2


@dataclass(frozen=True)
class Setting:
    key: str
    task: Any
    #: What the plot's legend calls the settings like it.
    family: str
    label: str
    #: The arguments of `convert`, or None for the float model.
    conversion: dict[str, Any] | None = None
    calibrated: bool = True
    #: The arguments of `sv.torch.prune`, for a model that is distilled first.
    distilled: dict[str, Any] | None = None


def _dense(task: Any, name: str) -> list[Setting]:
    return [
        Setting(f"{name}-float", task, "float", "float"),
        Setting(f"{name}-int8", task, "int8", "default", {}, calibrated=False),
    ]


def _general(task: Any, name: str) -> list[Setting]:
    vectors = {"weights": "float16", "sparsity": 0.5, "vector": 64}
    return [
        *_dense(task, name),
        Setting(f"{name}-two-four", task, "2:4", "one shot, int8, dynamic", {"pattern": "2:4"}),
        Setting(f"{name}-50-64", task, "one shot", "50%, V = 64, float16, second-order", vectors),
    ]


def _encoder(key: str, sparsity: float, vector: int, note: str, **more: Any) -> Setting:
    conversion = {"weights": "float16", "sparsity": sparsity, "vector": vector, **more}
    label = f"{sparsity:.0%}, V = {vector}, {conversion['weights']}, {note}"
    return Setting(f"all-{key}", Sst2, "one shot", label, conversion)


def _unpermuted(method: str) -> Setting:
    note = f"{method}, no permutation"
    return _encoder(f"50-{method}", 0.5, 32, note, method=method, permute=False)


def _two_four(activations: str) -> Setting:
    conversion = {"pattern": "2:4", "activations": activations}
    return Setting(
        f"two-four-{activations}", Sst2, "2:4", f"one shot, int8, {activations}", conversion
    )


def _distilled(sparsity: float, vector: int) -> Setting:
    return Setting(
        f"tuned-{sparsity * 100:g}-{vector}",
        Sst2,
        "fine-tuned",
        f"{sparsity * 100:g}%, V = {vector}, float16",
        {"weights": "float16", "vector": vector},
        calibrated=False,
        distilled={"sparsity": sparsity, "vector": vector},
    )


_STATIC = {"activations": "static"}
SETTINGS = [
    *_dense(Sst2, "sst2"),
    Setting("sst2-static", Sst2, "int8", "static", _STATIC),
    Setting("sst2-unsmoothed", Sst2, "int8", "static, no smoothing", _STATIC | {"smoothing": None}),
    _two_four("dynamic"),
    _two_four("static"),
    *map(_unpermuted, ("magnitude", "activation", "second-order")),
    _encoder("50-32", 0.5, 32, "second-order"),
    _encoder("50-64", 0.5, 64, "second-order"),
    _encoder("50-64-int8", 0.5, 64, "second-order", weights="int8"),
    _encoder("50-32-allocated", 0.5, 32, "second-order, by sensitivity", allocation="sensitivity"),
    _encoder("75-64", 0.75, 64, "second-order"),
    _distilled(0.75, 64),
    _distilled(0.75, 128),
    _distilled(0.875, 128),
    *_general(Embeddings, "minilm"),
    *_general(Language, "smollm2"),
]
