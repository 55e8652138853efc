"""Fits the constants of src/plan/costs.hpp to timed plans, and judges them on other shapes.

It needs no GPU. bench/timings holds the times, which `python -m bench.products --timings` makes.
Files named `NAME-tuning*.jsonl` are fitted to, and those named `NAME-publishing*.jsonl` only judge.
"""

import argparse
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import scipy.optimize
from numpy.typing import NDArray

from sievelet import _native

from . import sweeps

HEADER = Path(__file__).parents[1] / "src/plan/costs.hpp"
TIMINGS = Path(__file__).parent / "timings"

_CONSTANT = re.compile(r"(?<=^  double )(\w+) = ([\d.e+-]+);", re.MULTILINE)

#: An error that all plans of a product share changes no choice, so it counts this much less.
_SHARED_ERROR = 0.4
#: Doubling a constant costs as much as this error in one time, so that what the times do not
#: determine stays where it is.
_INERTIA = 0.15

Floats = NDArray[np.float64]


def read_constants() -> dict[str, float]:
    return {name: float(value) for name, value in _CONSTANT.findall(HEADER.read_text())}


def write_constants(constants: dict[str, float]) -> None:
    text = _CONSTANT.sub(lambda match: f"{match[1]} = {constants[match[1]]:g};", HEADER.read_text())
    HEADER.write_text(text)


class Timings:
    """The products of some files. Plans that were not timed, or are no longer offered, drop out."""

    def __init__(self, name: str, seed: str) -> None:
        self._products: list[tuple[_native.DeviceFacts, sweeps.Product, list[int]]] = []
        self._times: list[Floats] = []
        constants = list(read_constants().values())
        for path in sorted(TIMINGS.glob(f"{name}-{seed}*.jsonl")):
            device, products = sweeps.read(path)
            for product in products:
                plans = _native.priced_plans(device, product.size, constants, *product.weight)
                names = [plan.description for plan in plans]
                if timed := [i for i, each in enumerate(names) if each in product.times]:
                    self._products.append((device, product, timed))
                    self._times.append(np.array([product.times[names[i]] for i in timed]))

    def __len__(self) -> int:
        return len(self._products)

    def _priced(self, constants: Iterable[float]) -> Iterator[tuple[Floats, Floats]]:
        """The predicted and the measured times of each product."""
        values = list(constants)
        for (device, product, timed), times in zip(self._products, self._times, strict=True):
            plans = _native.priced_plans(device, product.size, values, *product.weight)
            yield np.array([plans[i].microseconds for i in timed]), times

    def residuals(self, constants: Iterable[float]) -> Floats:
        """Errors in the logarithm. Plans that are far behind the best count little."""
        parts = []
        for predicted, times in self._priced(constants):
            errors, weights = np.log(predicted / times), (times.min() / times) ** 2
            shared = errors @ weights / weights.sum()
            parts.append(weights * (errors - (1 - _SHARED_ERROR) * shared))
        return np.concatenate(parts)

    def losses(self, constants: Iterable[float]) -> Floats:
        """How much slower than the best plan of each product the chosen one is."""
        return np.array([t[p.argmin()] / t.min() - 1 for p, t in self._priced(constants)])

    def verdict(self, constants: Iterable[float], shown: int = 0) -> str:
        values = list(constants)
        losses, priced = self.losses(values), list(self._priced(values))
        error = np.mean([abs(p.min() / t[p.argmin()] - 1) for p, t in priced])
        lines = [
            f"on {len(self)} products the choice is {losses.mean():.1%} behind the best plan, and "
            f"at worst {losses.max():.0%}; its predicted time is off by {error:.0%}"
        ]
        for index in np.argsort(-losses)[:shown]:
            (device, product, timed), (predicted, times) = self._products[index], priced[index]
            plans = _native.priced_plans(device, product.size, values, *product.weight)
            lines.append(f"  {losses[index]:.0%}: {product}")
            for i in (predicted.argmin(), times.argmin()):
                plan = plans[timed[i]].description
                lines.append(f"    {times[i]:.1f} µs, predicted {predicted[i]:.1f}: {plan}")
        return "\n".join(lines)


def fit(timings: Timings, constants: dict[str, float]) -> dict[str, float]:
    """Moves only the constants on which these timings depend, and rounds them to three digits."""
    start = np.array(list(constants.values()))
    before = timings.residuals(start)
    nudges = 1 + 0.5 * np.eye(len(start))
    free = np.array([(timings.residuals(start * nudge) != before).any() for nudge in nudges])

    def moved(logarithms: Floats) -> Floats:
        values = start.copy()
        values[free] *= np.exp(logarithms)
        return values

    found = scipy.optimize.least_squares(
        lambda x: np.concatenate([timings.residuals(moved(x)), _INERTIA * x / np.log(2)]),
        np.zeros(free.sum()),
        loss="soft_l1",
        f_scale=0.1,
        ftol=1e-3,
        max_nfev=30,
    )
    return dict(zip(constants, (float(f"{value:.3g}") for value in moved(found.x)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.fit", description=__doc__)
    parser.add_argument("name", help="of the timings, such as sparse")
    parser.add_argument(
        "--write", action="store_true", help="put them in the header; then format it"
    )
    parser.add_argument(
        "--show", type=int, default=0, help="list so many of the worst tuned choices"
    )
    options = parser.parse_args()
    tuning, unseen = Timings(options.name, "tuning"), Timings(options.name, "publishing")
    if not tuning:
        parser.error(f"{TIMINGS} has no {options.name}-tuning*.jsonl with plans of this build")
    old = read_constants()
    new = fit(tuning, old)
    for name in old:
        if new[name] != old[name]:
            print(f"{name}: {old[name]:g} -> {new[name]:g}")
    print("before:", tuning.verdict(old.values()))
    print("after:", tuning.verdict(new.values(), options.show))
    if unseen:
        print("unseen:", unseen.verdict(new.values()))
    if options.write:
        write_constants(new)


if __name__ == "__main__":
    main()
