"""The float model: the source of calibration data, and the reference for every check."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from vlmfarm_engine.models.attention import FastAttention
from vlmfarm_engine.models.batching import split_by_total
from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.float_model.answering import Answer, greedy_answers
from vlmfarm_engine.models.float_model.batch import Batch, pack_sequences
from vlmfarm_engine.models.float_model.decoder import BATCH_TOKENS, FloatDecoder
from vlmfarm_engine.models.float_model.float32 import compute_in_float32, refuse_non_finite
from vlmfarm_engine.models.generation import Stepper
from vlmfarm_engine.models.prompt import Prompt, cached_prompt
from vlmfarm_engine.samples.sample import Sample, samples_digest
from vlmfarm_engine.system.cache import Cache, content_key
from vlmfarm_engine.system.own_process import release_freed_memory
from vlmfarm_engine.system.versions import code_version


class FloatModel:
    """Prompts and answers are cached by content. `model_digest` names the checkpoint's files."""

    def __init__(self, family: Family, model_digest: str, cache: Cache, scratch: Path) -> None:
        self._prompter, self._cache, self._scratch = family.prompter, cache, scratch
        self.key = content_key(code_version(__name__, type(family).__module__), model_digest)
        """Names the weights and the code that runs them."""
        self.context_length = family.configs.context_length
        self.open_drafter: Callable[[], Stepper] | None = None
        """A faster runtime of the same model. Its tokens count only if this model would have chosen them too."""
        self._model = family.load_torch_model()
        refuse_non_finite(self._model.module)
        compute_in_float32(self._model.module)
        self.decoder = FloatDecoder(self._model, family.prompter.end_tokens)
        self._answered: dict[str, Answer] = {}

    def embed(self, sample: Sample) -> Prompt:
        key = content_key(self.key, samples_digest([sample]))
        with FastAttention():
            return cached_prompt(self._cache, key, lambda: self._prompter.embed(sample, self._model))

    def release(self) -> None:
        """Its weights are mapped from their files, so the kernel frees them as it needs."""
        release_freed_memory()

    def answer(self, prompts: Sequence[Prompt], max_tokens: int) -> list[list[int]]:
        def build(folder: Path) -> None:
            drafter = self.open_drafter() if self.open_drafter else None
            for index, answer in enumerate(greedy_answers(self.decoder, prompts, max_tokens, drafter, self._scratch)):
                save_file(answer._asdict(), folder / f"{index}.safetensors")

        digests = [prompt.digest() for prompt in prompts]
        folder = self._cache.entry("answers", content_key(self.key, digests, max_tokens), build)
        for index, digest in enumerate(digests):
            self._answered[digest] = Answer(**load_file(folder / f"{index}.safetensors"))
        return [self._answered[digest].tokens.tolist() for digest in digests]

    def logits(self, prompts: Sequence[Prompt], answers: Sequence[Sequence[int]]) -> list[Tensor]:
        return [self.decoder.logits(self._states(*pair)) for pair in zip(prompts, answers, strict=True)]

    def batches(self, prompts: Sequence[Prompt], answers: Sequence[Sequence[Sequence[int]]]) -> Iterable[Batch]:
        """Each prompt with its answers. An answer's last token predicts nothing, so it is left out."""
        if self.decoder.is_recurrent:  # Its state would run on from one sequence into the next.
            prompts = [prompt for prompt, own in zip(prompts, answers, strict=True) for _ in own]
            answers = [[one] for own in answers for one in own]
        sizes = [len(prompt) + sum(map(len, own)) for prompt, own in zip(prompts, answers, strict=True)]
        for run in split_by_total(sizes, 0 if self.decoder.is_recurrent else BATCH_TOKENS):
            yield pack_sequences(
                prompts[run], [[self.decoder.look_up(list(one[:-1])) for one in own] for own in answers[run]]
            )

    def _states(self, prompt: Prompt, tokens: Sequence[int]) -> Tensor:
        """The prompt is not read again for its own answer, or for the start of that."""
        own = self._answered.get(prompt.digest())
        if own and len(tokens) <= len(own.tokens) and own.tokens[: len(tokens) - 1].tolist() == list(tokens[:-1]):
            return own.states[: len(tokens)]
        (batch,) = self.batches([prompt], [[tokens]])
        return self.decoder.run(batch.embeds, batch.layout, batch.layer_inputs)[batch.layout.predicts]
