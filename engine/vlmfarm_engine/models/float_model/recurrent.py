"""The state of one sequence in a layer such as linear attention, which cannot forget tokens once it has read them."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import DynamicCache


class RecurrentState:
    """Keeps the state from before the last tokens too, since a draft may turn out to be wrong."""

    def __init__(self, config: Any) -> None:
        self._before = self._after = DynamicCache(config=config)
        self._before_tokens = self._after_tokens = 0
        self._last: Tensor | None = None

    def read(self, forward: Callable[..., Tensor], hidden: Tensor, past: int) -> Tensor:
        """`hidden` [1, tokens, width] follows the first `past` tokens. The first tokens that it reads always stay."""
        if self._last is not None and past < self._after_tokens:
            forward(self._last[:, : past - self._before_tokens], cache_params=self._before)
            self._after = self._before
        self._before, self._before_tokens = copy.deepcopy(self._after), past
        self._last, self._after_tokens = hidden if past else None, past + hidden.shape[1]
        return forward(hidden, cache_params=self._after)
