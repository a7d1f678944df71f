"""A folder of OpenVINO graphs, float export or bundle, as a model that can be run."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.families.base.feeder import GraphEmbedder
from vlmfarm_engine.models.families.base.prompter import Embedder
from vlmfarm_engine.models.graphs.compiled import CompiledGraphs, thread_settings
from vlmfarm_engine.models.prompt import Prompt, continuation
from vlmfarm_engine.models.runtimes.decoders import GraphDecoder, StatefulDecoder
from vlmfarm_engine.samples.sample import Sample
from vlmfarm_engine.system.own_process import release_freed_memory


def answer_text(family: Family, tokens: Sequence[int], with_markup: bool = False) -> str:
    """`with_markup` keeps the special tokens, in which some models write the structure of their answer."""
    words = [token for token in tokens if token not in family.prompter.end_tokens]
    return str(family.prompter.tokenizer.decode(words, skip_special_tokens=not with_markup)).strip()


class GraphModel:
    """Compiles each graph when it is first needed. Pass `PagedDecoder` to run paged/ and not the stateful graph."""

    def __init__(
        self,
        family: Family,
        ov_config: dict[str, str] | None = None,
        decoder: Callable[[Family, dict[str, str]], GraphDecoder] = StatefulDecoder,
        graphs: Path | None = None,
    ) -> None:
        """`graphs` has the vision tower and the token table, if they are not in the family's folder."""
        self.family, self._graphs = family, graphs or family.folder
        self._ov_config = thread_settings() | (ov_config or {})
        self._open_decoder = decoder

    @cached_property
    def decoder(self) -> GraphDecoder:
        return self._open_decoder(self.family, self._ov_config)

    @cached_property
    def _embedder(self) -> Embedder:
        return GraphEmbedder(self.family.feeder, CompiledGraphs(self._graphs, self._ov_config))

    def release(self) -> None:
        """Free the compiled graphs. The model can still be used, and then compiles them again."""
        for name in ("decoder", "_embedder"):
            vars(self).pop(name, None)
        release_freed_memory()

    def embed(self, sample: Sample) -> Prompt:
        return self.family.prompter.embed(sample, self._embedder)

    def embed_tokens(self, tokens: Sequence[int]) -> Tensor:
        return self._embedder.embed_tokens(torch.tensor([tokens]))[0].float()

    def steps(self, prompt: Prompt, max_tokens: int) -> Iterator[tuple[int, Tensor]]:
        """Each token of the greedy answer as it comes, with the logits that chose it."""
        self.decoder.start(len(prompt) + max_tokens)
        for _ in range(max_tokens):
            logits = self.decoder.feed(prompt)[0]
            token = int(logits.argmax())
            yield token, logits
            if token in self.family.prompter.end_tokens:
                return
            prompt = continuation(prompt, self.embed_tokens([token]))

    def answer(self, prompts: Sequence[Prompt], max_tokens: int) -> list[list[int]]:
        return [[token for token, _ in self.steps(prompt, max_tokens)] for prompt in prompts]

    def logits(self, prompts: Sequence[Prompt], answers: Sequence[Sequence[int]]) -> list[Tensor]:
        return [self._forced(prompt, answer) for prompt, answer in zip(prompts, answers, strict=True)]

    def _forced(self, prompt: Prompt, answer: Sequence[int]) -> Tensor:
        """The answer goes in after the prompt, so that it reads the prompt from the key/value cache, as in service."""
        self.decoder.start(len(prompt) + len(answer))
        logits = [self.decoder.feed(prompt)]
        if len(answer) > 1:
            logits.append(self.decoder.feed(continuation(prompt, self.embed_tokens(answer[:-1])), len(answer) - 1))
        return torch.cat(logits)
