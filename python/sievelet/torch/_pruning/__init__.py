"""Choosing what to remove from a trained layer, and making up for it."""

from .allocation import allocate, sensitivities
from .ordering import order_rows
from .pattern import Pattern, pattern_for
from .weights import METHODS, prune_weight

__all__ = [
    "METHODS",
    "Pattern",
    "allocate",
    "order_rows",
    "pattern_for",
    "prune_weight",
    "sensitivities",
]
