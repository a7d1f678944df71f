"""The float model: the source of calibration data, and the reference for every check."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from vlmfarm_engine.cache import Cache, content_key
from vlmfarm_engine.families.base import Family
from vlmfarm_engine.products import in_bf16
from vlmfarm_engine.prompt import Model, Prompt, cached_prompt
from vlmfarm_engine.reference.batch import Batch, pack, runs
from vlmfarm_engine.reference.decoder import BATCH_TOKENS, Decoder
from vlmfarm_engine.reference.float32 import compute_in_float32, refuse_non_finite
from vlmfarm_engine.reference.generation import generate
from vlmfarm_engine.runtime.graph_model import GraphModel
from vlmfarm_engine.runtime.graphs import EXACT
from vlmfarm_engine.sample import Sample
from vlmfarm_engine.samples.selection import samples_digest

_GENERATION_TOKENS = 24_000
"""Bounds the key and value cache of one batch of answers."""


class FloatModel:
    """Embeddings and answers are cached by content. `key` names the weights and the code that runs them."""

    def __init__(self, family: Family, cache: Cache, key: str, scratch: Path) -> None:
        self._family, self._cache, self._key, self._scratch = family, cache, key, scratch
        model = family.load_model()
        refuse_non_finite(model)
        self._model = compute_in_float32(model)
        self.decoder = Decoder(family, self._model)

    def embed(self, sample: Sample) -> Prompt:
        key = content_key(self._key, samples_digest([sample]), in_bf16())
        return cached_prompt(self._cache, key, lambda: self._family.embed(self._model, self._family.encode(sample)))

    def release(self) -> None:
        """Its weights are mapped from their files, so the kernel frees them as it needs."""

    def answer(self, prompts: Sequence[Prompt], max_tokens: int) -> list[list[int]]:
        return [answers[0] for answers in self.draw_answers(prompts, 1, max_tokens, temperature=0)]

    def draw_answers(
        self,
        prompts: Sequence[Prompt],
        count: int,
        max_tokens: int,
        temperature: float,
        on_progress: Callable[[float], None] = lambda share: None,
    ) -> list[list[list[int]]]:
        """`count` answers to each prompt."""
        done, total = 0, sum(len(prompt) + count * max_tokens for prompt in prompts)

        def advance(tokens: int) -> None:
            nonlocal done
            done += tokens
            on_progress(done / total)

        def build(folder: Path) -> None:
            slots = max(map(len, prompts)) + count * max_tokens
            answers = []
            for run in runs([slots] * len(prompts), _GENERATION_TOKENS):
                answers += generate(self.decoder, prompts[run], count, max_tokens, temperature, self._scratch, advance)
            (folder / "answers.json").write_text(json.dumps(answers))

        key = content_key(self._key, _digest(prompts), count, max_tokens, temperature, in_bf16())
        answers: list[list[list[int]]] = json.loads(
            (self._cache.entry("answers", key, build) / "answers.json").read_bytes()
        )
        return answers

    def logits(self, prompts: Sequence[Prompt], answers: Sequence[Sequence[int]]) -> list[Tensor]:
        logits: list[Tensor] = []
        for batch in self.batches(prompts, [[answer] for answer in answers]):
            hidden = self.decoder.run(batch.embeds, batch.layout, batch.layer_inputs)
            sizes = [int(span.sum()) for span in batch.layout.predicts.split(batch.layout.lengths)]
            logits += self.decoder.logits(hidden[batch.layout.predicts]).split(sizes)
        return logits

    def batches(self, prompts: Sequence[Prompt], answers: Sequence[Sequence[Sequence[int]]]) -> Iterable[Batch]:
        """Each prompt with its answers. An answer's last token predicts nothing, so it is left out."""
        sizes = [len(prompt) + sum(map(len, own)) for prompt, own in zip(prompts, answers, strict=True)]
        for run in runs(sizes, BATCH_TOKENS):
            yield pack(prompts[run], [[self.decoder.look_up(list(one[:-1])) for one in own] for own in answers[run]])


def open_reference(family: Family, is_export: bool, cache: Cache, key: str, scratch: Path) -> Model:
    """A source without PyTorch weights is its own reference, run with none of the runtime's rounding."""
    return GraphModel(family, EXACT) if is_export else FloatModel(family, cache, key, scratch)


def _digest(prompts: Sequence[Prompt]) -> list[str]:
    tensors = (tensor for prompt in prompts for tensor in vars(prompt).values() if isinstance(tensor, torch.Tensor))
    return [hashlib.sha256(tensor.numpy().tobytes()).hexdigest() for tensor in tensors]
