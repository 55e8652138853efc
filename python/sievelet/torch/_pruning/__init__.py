"""Choosing what to remove from a trained layer, and making up for it."""

from .allocation import allocate, sensitivities
from .ordering import order_rows
from .pattern import Pattern, pattern_for
from .two_four import is_two_four, looks_two_four, order_columns
from .weights import METHODS, prune_weight

__all__ = [
    "METHODS",
    "Pattern",
    "allocate",
    "is_two_four",
    "looks_two_four",
    "order_columns",
    "order_rows",
    "pattern_for",
    "prune_weight",
    "sensitivities",
]
