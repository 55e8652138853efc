"""The rows of `bench.accuracy`."""

from dataclasses import dataclass
from typing import Any

from .accuracy_tasks import Sst2, WikiText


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


def _int8(task: Any, name: str) -> list[Setting]:
    static = {"activations": "static"}
    return [
        Setting(f"{name}-dense", task, "float", "float"),
        Setting(
            f"{name}-int8-plain", task, "int8", "dynamic, no calibration", {}, calibrated=False
        ),
        Setting(f"{name}-int8", task, "int8", "dynamic", {}),
        Setting(f"{name}-static", task, "int8", "static", static),
        Setting(
            f"{name}-unsmoothed", task, "int8", "static, no smoothing", static | {"smoothing": None}
        ),
    ]


def _feed_forward(sparsity: float, method: str) -> Setting:
    return Setting(
        f"ffn-{sparsity * 100:.0f}-{method}",
        Sst2,
        "one shot",
        f"feed-forward {sparsity:.0%}, V = 32, int8, {method}",
        {"sparsity": {"*.ffn.*": sparsity}, "vector": 32, "method": method},
    )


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


def _distilled(sparsity: float, vector: int, weights: str, scores: str = "gradient") -> Setting:
    return Setting(
        f"tuned-{sparsity * 100:g}-{vector}-{weights}-{scores}",
        Sst2,
        "fine-tuned",
        f"{sparsity * 100:g}%, V = {vector}, {weights}, {scores} scores",
        {"weights": weights, "vector": vector},
        calibrated=weights == "int8",
        distilled={"sparsity": sparsity, "vector": vector, "scores": scores},
    )


SETTINGS = [
    *_int8(Sst2, "sst2"),
    _feed_forward(0.5, "magnitude"),
    _feed_forward(0.5, "second-order"),
    *map(_unpermuted, ("magnitude", "activation", "second-order")),
    _encoder("50-32", 0.5, 32, "second-order"),
    _encoder("50-64", 0.5, 64, "second-order"),
    _encoder("50-32-allocated", 0.5, 32, "second-order, by sensitivity", allocation="sensitivity"),
    _encoder("75-32", 0.75, 32, "second-order"),
    _encoder("75-64", 0.75, 64, "second-order"),
    _distilled(0.75, 32, "int8"),
    _distilled(0.75, 32, "float16"),
    _distilled(0.75, 32, "float16", "magnitude"),
    _distilled(0.75, 64, "float16"),
    _distilled(0.875, 32, "float16"),
    *_int8(WikiText, "gpt2"),
    _two_four("dynamic"),
    _two_four("static"),
]
