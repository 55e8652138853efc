"""Files with the time of every plan of some products, to which the cost model is fitted.

The first line describes the GPU. Each further line is one product: what the planner was told, and
the microseconds of each plan. All lines are JSON.
"""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from sievelet import _native

T = TypeVar("T")


@dataclasses.dataclass
class Product:
    #: The last arguments of `_native.priced_plans`: the type, N, K, V or 0, the density, and
    #: true for 2:4.
    weight: tuple[Any, ...]
    size: _native.ProductSize
    times: dict[str, float]

    def __str__(self) -> str:
        return f"{self.weight} {_changed_fields(self.size)}"


def _changed_fields(struct: object) -> dict[str, Any]:
    blank = type(struct)()
    fields = {name: getattr(struct, name) for name in dir(struct) if not name.startswith("_")}
    return {name: value for name, value in fields.items() if value != getattr(blank, name)}


def _filled(struct: T, fields: dict[str, Any]) -> T:
    for name, value in fields.items():
        setattr(struct, name, value)
    return struct


def write(path: Path, products: Iterable[Product]) -> None:
    lines: list[Any] = [_changed_fields(_native.device_facts(0))]
    lines += [[each.weight, _changed_fields(each.size), each.times] for each in products]
    path.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))


def read(path: Path) -> tuple[_native.DeviceFacts, list[Product]]:
    device, *lines = map(json.loads, path.read_text().splitlines())
    return _filled(_native.DeviceFacts(), device), [
        Product(tuple(weight), _filled(_native.ProductSize(), size), times)
        for weight, size, times in lines
    ]
