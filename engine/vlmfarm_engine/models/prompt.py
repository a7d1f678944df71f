"""A sample as the language model sees it, in a form that no family differs in."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from vlmfarm_engine.samples.sample import Sample
from vlmfarm_engine.system.cache import Cache

ANSWER_TOKENS = 512
"""Answers run to their end, or to this limit."""


@dataclass(frozen=True)
class Prompt:
    embeds: Tensor
    """float32 [tokens, hidden]: the graph's `inputs_embeds`, and after them the rows of any further token table."""
    positions: Tensor
    """int64 [axes, tokens]. Plain RoPE has one axis. A prompt ends in text; each later token adds 1 to each axis."""
    is_image: Tensor
    """bool [tokens]."""
    layer_inputs: Tensor | None = None
    """float32 [n, tokens, hidden], added to the outputs of the first n layers, and zero at text tokens."""

    def __len__(self) -> int:
        return len(self.embeds)

    def digest(self) -> str:
        tensors = (tensor.contiguous().numpy() for tensor in vars(self).values() if tensor is not None)
        return hashlib.sha256(b"".join(tensor.tobytes() for tensor in tensors)).hexdigest()


class RunnableModel(Protocol):
    """A model that can be run: the float one in PyTorch, or a folder of OpenVINO graphs."""

    def embed(self, sample: Sample) -> Prompt:
        """Through the processor as it is served, and the vision tower."""

    def answer(self, prompts: Sequence[Prompt], max_tokens: int) -> list[list[int]]:
        """Greedy answers, each with its end token if it came to one."""

    def logits(self, prompts: Sequence[Prompt], answers: Sequence[Sequence[int]]) -> list[Tensor]:
        """For each prompt, float32 [len(answer), vocabulary]: row i predicts the answer's token i."""

    def release(self) -> None:
        """Free what memory it can. The model can still be used."""


def continuation(prompt: Prompt, embeds: Tensor) -> Prompt:
    """The text tokens that come straight after a prompt."""
    positions = prompt.positions[:, -1:] + torch.arange(1, len(embeds) + 1)
    return Prompt(embeds, positions, torch.zeros(len(embeds), dtype=torch.bool))


def concatenate(prompts: Sequence[Prompt]) -> Prompt:
    """One prompt of all their tokens, as a paged graph takes a batch."""
    stacked = next((prompt.layer_inputs for prompt in prompts if prompt.layer_inputs is not None), None)
    layer_inputs = None
    if stacked is not None:
        parts = [
            torch.zeros(len(stacked), *prompt.embeds.shape) if prompt.layer_inputs is None else prompt.layer_inputs
            for prompt in prompts
        ]
        layer_inputs = torch.cat(parts, dim=1)
    return Prompt(
        torch.cat([prompt.embeds for prompt in prompts]),
        torch.cat([prompt.positions for prompt in prompts], dim=1),
        torch.cat([prompt.is_image for prompt in prompts]),
        layer_inputs,
    )


def cached_prompt(cache: Cache, key: str, embed: Callable[[], Prompt]) -> Prompt:
    """The result's tensors are memory-mapped, so holding many prompts takes little memory."""

    def build(folder: Path) -> None:
        tensors = {name: tensor.contiguous() for name, tensor in vars(embed()).items() if tensor is not None}
        save_file(tensors, folder / "prompt.safetensors")

    return Prompt(**load_file(cache.entry("embeddings", key, build) / "prompt.safetensors"))
