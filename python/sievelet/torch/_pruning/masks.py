"""A shrinking mask on a parameter that is being trained."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..._weights import is_missed
from .pattern import Pattern, scores_of


class Mask:
    """`weight` is `[N, K, 1, ...]`, or `[K, N]` if `transposed`. `sparsity` is where it ends."""

    def __init__(self, weight: Tensor, transposed: bool, sparsity: float, pattern: Pattern) -> None:
        self.weight = weight
        self.sparsity = sparsity
        self._transposed = transposed
        self._pattern = pattern
        self._removed = torch.zeros_like(weight, dtype=torch.bool)
        #: For each column vector, or each entry in 2:4: the squared change of the loss that
        #: removing it would have made, to first order, summed since the mask last shrank.
        self._worth = torch.zeros_like(self._matrix(weight)[:: pattern.vector], dtype=torch.float32)

    @property
    def kept(self) -> Tensor:
        return ~self._removed

    def reached(self) -> float:
        return int(self._removed.count_nonzero()) / self._removed.numel()

    def has_missed(self) -> bool:
        """2:4 removes all that it can, which is less than half where 4 does not divide K."""
        return not self._pattern.two_four and is_missed(self.sparsity, self.reached())

    def has_a_strip(self) -> bool:
        return len(self._matrix(self.weight)) >= self._pattern.vector

    def hold(self) -> RemovableHandle:
        """Keeps removed entries out of the gradient, and so out of its norm and its moments."""

        def masked(gradient: Tensor) -> Tensor:
            self._follow()
            return gradient.masked_fill(self._removed, 0)

        handle: RemovableHandle = self.weight.register_hook(masked)
        return handle

    def apply(self) -> None:
        """Undoes what an optimizer's momentum has done to the removed entries."""
        self._follow()
        self.weight.detach().masked_fill_(self._removed, 0)

    def observe(self) -> bool:
        """Takes in the present gradient, if there is one."""
        if self.weight.grad is None:
            return False
        self._follow()
        entries = self._matrix(self.weight.detach().float() * self.weight.grad)
        vectors = torch.nn.functional.avg_pool2d(
            entries[None], (self._pattern.vector, 1), ceil_mode=True, divisor_override=1
        )[0]
        vectors.nan_to_num_(0, 0, 0)  # a loss scaler lets some steps overflow
        self._worth.addcmul_(vectors, vectors)
        return True

    def shrink(self, share: float) -> None:
        """Goes to this share of the final sparsity. Without gradients, magnitudes decide."""
        self._follow()
        weight, removed = self._matrix(self.weight), self._matrix(self._removed)
        if self._worth.any():
            scores = self._worth.repeat_interleave(self._pattern.vector, dim=0)[: len(weight)]
        else:
            scores = scores_of(weight, None)
        removed.copy_(~self._pattern.mask(scores.masked_fill(removed, -1), share * self.sparsity))
        self._worth.zero_()
        self.apply()

    def state_dict(self) -> dict[str, Tensor]:
        return {"removed": self._removed.clone(), "worth": self._worth.clone()}

    def check_state(self, name: str, state: Mapping[str, Any]) -> None:
        for key, own in (("removed", self._removed), ("worth", self._worth)):
            if state[key].shape != own.shape:
                raise ValueError(
                    f"state has {list(state[key].shape)} for {name}; expected {list(own.shape)}, "
                    "from the same model and vector"
                )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._removed.copy_(state["removed"])
        self._worth.copy_(state["worth"])

    def _matrix(self, like_weight: Tensor) -> Tensor:
        return like_weight.T if self._transposed else like_weight.flatten(1)

    def _follow(self) -> None:
        """The model may have been moved since the mask was made."""
        if self._removed.device != self.weight.device:
            self._removed = self._removed.to(self.weight.device)
            self._worth = self._worth.to(self.weight.device)
