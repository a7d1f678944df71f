"""Serves a bundle from its paged graph, several requests at once, with the runtime's default settings."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
from torch import Tensor

from vlmfarm_core.files import file_sha256
from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.generation import generate
from vlmfarm_engine.models.graphs.files import LANGUAGE_GRAPH, MOST_FLOAT_BYTES, model_graphs
from vlmfarm_engine.models.prompt import Prompt, cached_prompt
from vlmfarm_engine.models.runtimes.decoders import PagedDecoder
from vlmfarm_engine.models.runtimes.graph_model import GraphModel
from vlmfarm_engine.models.runtimes.paged_stepper import PagedStepper
from vlmfarm_engine.models.runtimes.serving import NotFiniteError, Reply, Served, ServingError, Speed
from vlmfarm_engine.samples.sample import Sample, samples_digest
from vlmfarm_engine.system.cache import Cache, content_key
from vlmfarm_engine.system.errors import error_tail
from vlmfarm_engine.system.versions import code_version

_TIMED_REQUESTS, _TIMED_STEPS = 8, 32


@contextmanager
def _serving() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ServingError(error_tail(error)) from error


class PagedRunner(GraphModel):
    """Raises `ServingError` and `NotFiniteError`.

    Prompts are cached by content, so a repair of the language model does not run the vision tower again.
    """

    decoder: PagedDecoder

    def __init__(
        self,
        family: Family,
        cache: Cache,
        decoder: Callable[[Family, dict[str, str]], PagedDecoder] = PagedDecoder,
        graphs: Path | None = None,
    ) -> None:
        super().__init__(family, decoder=decoder, graphs=graphs)
        self._cache, self._resident_before = cache, psutil.Process().memory_info().rss
        self._replies: dict[tuple[str, int], Reply] = {}
        digests = _embedder_digests(family.folder, self._graphs)
        self._key = content_key(code_version(__name__, type(family).__module__), digests)

    @_serving()
    def embed(self, sample: Sample) -> Prompt:
        return self._cached(sample, lambda: GraphModel.embed(self, sample))

    @_serving()
    def logits(self, prompts: Sequence[Prompt], answers: Sequence[Sequence[int]]) -> list[Tensor]:
        return [_finite(logits) for logits in super().logits(prompts, answers)]

    @_serving()
    def serve(self, samples: Sequence[Sample], limits: Sequence[int]) -> Served:
        """Greedy answers. `limits` are the most tokens of each. A request that was served before is not run again."""
        requests = [(samples_digest([sample]), limit) for sample, limit in zip(samples, limits, strict=True)]
        if new := {own: sample for own, sample in zip(requests, samples, strict=True) if own not in self._replies}:
            prompts, end_tokens = [self.embed(sample) for sample in new.values()], self.family.prompter.end_tokens
            answers = generate(self._stepper(), prompts, [limit for _, limit in new], end_tokens)
            self._replies.update(zip(new, (Reply.of(answer, end_tokens) for answer in answers), strict=True))
        return Served([self._replies[request] for request in requests])

    def release_if_large(self) -> None:
        """For a small model, compiling again would cost more than its memory is worth."""
        if (self.family.folder / LANGUAGE_GRAPH).with_suffix(".bin").stat().st_size > MOST_FLOAT_BYTES / 2:
            self.release()

    def _cached(self, sample: Sample, embed: Callable[[], Prompt]) -> Prompt:
        return cached_prompt(self._cache, content_key(self._key, samples_digest([sample])), embed)

    def _stepper(self) -> PagedStepper:
        return _CheckedStepper(self.decoder, self.embed_tokens)

    @_serving()
    def speed(self, sample: Sample, for_memory: Sequence[Sample] = ()) -> Speed:
        """Decoding goes on past an end token, so that a short answer is timed as well as a long one.

        The samples `for_memory` are served and not timed. OpenVINO keeps the buffers of the largest request.
        """
        self.answer([super().embed(Sample(("Hello",)))], 2)  # Loads the processor and compiles the graphs.
        start = time.perf_counter()
        prompt = super().embed(sample)
        seconds = time.perf_counter() - start
        self._cached(sample, lambda: prompt)
        stepper = self._stepper()
        first = stepper.prefill([prompt], _TIMED_REQUESTS, 2 * _TIMED_STEPS)
        seconds += stepper.prefill_seconds

        def tokens_per_second(requests: int) -> float:
            logits, start = first.expand(requests, -1), time.perf_counter()
            for _ in range(_TIMED_STEPS):
                logits = stepper.step(list(range(requests)), logits.numpy().argmax(-1).tolist())
            return requests * _TIMED_STEPS / (time.perf_counter() - start)

        alone, together = tokens_per_second(1), tokens_per_second(_TIMED_REQUESTS)
        for other in for_memory:
            self.answer([GraphModel.embed(self, other)], 1)
        return Speed(seconds, alone, max(psutil.Process().memory_info().rss - self._resident_before, 0), together)


class _CheckedStepper(PagedStepper):
    def prefill(self, prompts: Sequence[Prompt], count: int, max_tokens: int) -> Tensor:
        return _finite(super().prefill(prompts, count, max_tokens))

    def step(self, rows: list[int], tokens: list[int]) -> Tensor:
        return _finite(super().step(rows, tokens))


def _finite(logits: Tensor) -> Tensor:
    if not np.isfinite(logits.numpy()).all():
        raise NotFiniteError
    return logits


def _embedder_digests(folder: Path, graphs_folder: Path) -> dict[str, str]:
    """Of all that makes a prompt: the processor's files, and every graph but the language model's."""
    graphs = [graph for graph in model_graphs(graphs_folder) if graph.name != LANGUAGE_GRAPH]
    files = [*graphs, *(graph.with_suffix(".bin") for graph in graphs)]
    files += [path for suffix in ("json", "jinja", "txt", "model") for path in folder.glob(f"*.{suffix}")]
    return {path.name: file_sha256(path) for path in files}
