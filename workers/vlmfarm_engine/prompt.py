"""A sample as the language model sees it, in a form that no family differs in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from vlmfarm_engine.sample import Sample


@dataclass(frozen=True)
class Prompt:
    embeds: Tensor
    """float32 [tokens, hidden]: the graph's `inputs_embeds`."""
    positions: Tensor
    """int64 [axes, tokens]. Plain RoPE has one axis. A prompt ends in text; each later token adds 1 to each axis."""
    is_image: Tensor
    """bool [tokens]."""
    layer_inputs: Tensor | None = None
    """float32 [n, tokens, hidden], added to the outputs of the first n layers (DeepStack); zero at text tokens."""

    def __len__(self) -> int:
        return len(self.embeds)


class Model(Protocol):
    """A model that can be run: the float one in PyTorch, or a folder of OpenVINO graphs."""

    def embed(self, sample: Sample, image_tokens: int | None = None) -> Prompt:
        """`image_tokens` is the budget of `Family.encode`."""

    def answer(self, prompts: Sequence[Prompt], max_tokens: int) -> list[list[int]]:
        """Greedy answers, each with its end token if it came to one."""

    def logits(self, prompts: Sequence[Prompt], answers: Sequence[Sequence[int]]) -> list[Tensor]:
        """For each prompt, float32 [len(answer), vocabulary]: row i predicts the answer's token i."""
