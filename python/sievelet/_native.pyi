import enum
import os
from collections.abc import Sequence
from typing import Any

from ._frameworks import Framework

VERSION: str
MAX_STEPS: int

class Step(enum.Enum):
    add = 0
    sub = 1
    mul = 2
    div = 3
    minimum = 4
    maximum = 5
    activate = 6
    leaky_relu = 7
    clamp = 8
    gate = 9
    quantize = 10

class Activation(enum.Enum):
    relu = 0
    silu = 1
    sigmoid = 2
    tanh = 3
    gelu = 4
    gelu_tanh = 5

class BoxFormat(enum.Enum):
    xyxy = 0
    xywh = 1
    cxcywh = 2

class Decay(enum.Enum):
    linear = 0
    gaussian = 1

class ScoreActivation(enum.Enum):
    none = 0
    sigmoid = 1
    softmax = 2

class Matrix:
    shape: tuple[int, int]
    nnz: int
    def to_dense(self, framework: Framework, /) -> Any: ...

class Weight:
    shape: tuple[int, int]
    dtype: str
    device: str
    vector: int
    density: float
    has_gate: bool
    nbytes: int
    def to_dense(self, framework: Framework, gate: bool, /) -> tuple[Any, ...]: ...
    def relocated(self, framework: Framework, buffer: Any, /) -> Weight: ...

class Archive:
    kind: str
    entries: list[tuple[str, bool, str]]
    def __init__(self, path: str | os.PathLike[str], /) -> None: ...
    def read_weight(
        self, framework: Framework, index: int, device: str, /
    ) -> tuple[Weight, Any]: ...
    def read_array(self, framework: Framework, index: int, device: str, /) -> Any: ...

class BoxNmsOptions:
    def __init__(self, *fields: float | BoxFormat) -> None: ...

class DetectOptions:
    box_weights: Sequence[float]
    box_format: BoxFormat
    activation: ScoreActivation
    background: int | None
    multi_label: bool
    score_threshold: float | None
    across_levels: bool
    top_k: int | None
    top_k_per_class: bool
    image_size: Sequence[float] | None
    min_size: float | None
    agnostic: bool
    iou_threshold: float

def devices() -> dict[str, str]: ...
def set_num_threads(threads: int, /) -> None: ...
def limit_to_avx2(limits: bool, /) -> None: ...
def new_buffer(device: int, shape: Sequence[int], dtype: str, /) -> Any: ...
def synchronize(device: int, /) -> None: ...
def inspect(framework: Framework, name: str, array: Any, /) -> tuple[int, tuple[int, ...], str]: ...
def read_matrix(path: str | os.PathLike[str], vector: int, /) -> Matrix: ...
def matrix_from_coordinates(rows: int, columns: int, /, *arrays: Any) -> Matrix: ...
def pack(framework: Framework, weight: Any, /, *options: Any) -> tuple[Weight, Any]: ...
def prune(framework: Framework, weight: Any, /, *options: Any) -> tuple[Any, float]: ...
def layout_of(weight: Weight, /) -> str: ...
def read_layout(layout: str, /) -> Weight: ...
def weight_over(weight: Weight, framework: Framework, buffer: Any, /) -> Weight: ...
def bytes_of(weight: Weight, /) -> Any: ...
def weight_parts(framework: Framework, weight: Weight, /) -> dict[str, Any]: ...
def weight_from_parts(
    framework: Framework, parts: dict[str, Any], device: str, /
) -> tuple[Weight, Any]: ...
def save_weight(path: str | os.PathLike[str], weight: Weight, /) -> None: ...
def save_checkpoint(
    framework: Framework, path: str | os.PathLike[str], items: dict[str, Any], /
) -> None: ...
def multiply(*arguments: Any) -> Any: ...
def explain_product(*arguments: Any) -> str: ...
def force_candidate(index: int, /) -> None: ...
def quantize(framework: Framework, x: Any, q: tuple[Any, ...], dynamic: bool, /) -> None: ...
def dequantize(framework: Framework, q: tuple[Any, ...], dtype: str, /) -> Any: ...
def check_quantized(framework: Framework, q: tuple[Any, ...], /) -> None: ...
def nms(framework: Framework, /, *arguments: Any) -> tuple[Any, int]: ...
def nms_padded(framework: Framework, /, *arguments: Any) -> tuple[Any, Any, Any]: ...
def explain_nms(framework: Framework, boxes: Any, scores: Any, /) -> str: ...
def box_nms(
    framework: Framework, data: Any, options: BoxNmsOptions, sources: bool, /
) -> tuple[Any, Any]: ...
def onnx_nms(framework: Framework, /, *arguments: Any) -> tuple[Any, int]: ...
def detect(framework: Framework, /, *arguments: Any) -> tuple[Any, ...]: ...
