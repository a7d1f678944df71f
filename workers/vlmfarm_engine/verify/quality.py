"""How far a model is from the float one: KL and top-1 over the float model's greedy answers."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from scipy.special import stdtrit
from torch import Tensor

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.manifest import Quality
from vlmfarm_engine.prompt import Model, Prompt
from vlmfarm_engine.runtime.graph_model import GraphModel
from vlmfarm_engine.runtime.graphs import LANGUAGE_GRAPH, model_graphs
from vlmfarm_engine.sample import Sample

ANSWER_TOKENS = 48
IMAGE_TOKENS = 64


class QualityMeter:
    """Works out the float model's side once, when it is made. Then it scores any number of models."""

    def __init__(
        self,
        reference: Model,
        samples: Sequence[Sample],
        answer_tokens: int = ANSWER_TOKENS,
        image_tokens: int | None = IMAGE_TOKENS,
        asides: Sequence[Prompt] = (),
    ) -> None:
        """`asides` are not scored. They are answered in the same batch, where that costs next to nothing."""
        self.samples = samples
        self.answer_tokens = answer_tokens
        self.prompts = [reference.embed(sample, image_tokens) for sample in samples]
        answers = reference.answer([*self.prompts, *asides], answer_tokens)
        self.answers, self.aside_answers = answers[: len(samples)], answers[len(samples) :]
        self._image_tokens = image_tokens
        self._expected = [_kept(logits) for logits in reference.logits(self.prompts, self.answers)]
        self._embedded: tuple[list[bytes], list[Prompt]] | None = None
        release(reference)

    def measure(self, model: GraphModel) -> Quality:
        """Score a folder of graphs, its vision tower included. Give the model `EXACT` to measure the weights alone."""
        prompts = self.embed(model)
        return self.score(
            model.logits([prompt], [answer])[0] for prompt, answer in zip(prompts, self.answers, strict=True)
        )

    def embed(self, model: GraphModel) -> list[Prompt]:
        """The samples through the model's own vision tower, which is run again only if its files have changed."""
        digests = _embedder_digests(model.family.folder)
        if self._embedded is None or self._embedded[0] != digests:
            self._embedded = digests, [model.embed(sample, self._image_tokens) for sample in self.samples]
            model.release()
        return self._embedded[1]

    def score(self, logits: Iterable[Tensor]) -> Quality:
        """Score a model's logits on `prompts` and `answers`. Logits that are not finite give an infinite KL."""
        divergences, agreed = [], 0
        for kept, actual in zip(self._expected, logits, strict=True):
            expected = kept.float().log_softmax(-1)
            divergences.append((expected.exp() * (expected - actual.log_softmax(-1))).sum(-1).double())
            agreed += int((expected.argmax(-1) == actual.argmax(-1)).sum())
        tokens = sum(map(len, divergences))
        kl, error = mean_with_error(divergences)
        if not math.isfinite(kl):
            kl = error = math.inf
        return Quality(kl=max(kl, 0), kl_error=error, top1=agreed / tokens, samples=len(divergences), tokens=tokens)


def mean_with_error(samples: Sequence[Tensor]) -> tuple[float, float]:
    """The mean over all tokens, and half its 95% interval.

    The tokens of one answer rise and fall together, so the sample is the unit. Only a lone sample is split into tokens.
    """
    clusters = samples if len(samples) > 1 else samples[0].split(1)
    sums = torch.stack([cluster.sum() for cluster in clusters])
    sizes = torch.tensor([len(cluster) for cluster in clusters])
    mean, count = float(sums.sum() / sizes.sum()), len(clusters)
    if count == 1:
        return mean, abs(mean)
    variance = float((sums - mean * sizes).square().sum()) * count / (count - 1) / int(sizes.sum()) ** 2
    return mean, float(stdtrit(count - 1, 0.975)) * math.sqrt(variance)


def release(reference: Model) -> None:
    """A float export that is the reference must not stay compiled beside the bundle."""
    if isinstance(reference, GraphModel):
        reference.release()


def _kept(logits: Tensor) -> Tensor:
    """Half the memory. With the top logit at zero, float16 is most exact where the probability is."""
    if not logits.isfinite().all():
        raise VlmfarmError(ErrorCode.INVALID_MODEL, "The float model itself gives logits that are not finite.")
    return (logits - logits.amax(-1, keepdim=True)).clamp(min=-1e4).half()


def _embedder_digests(folder: Path) -> list[bytes]:
    digests = []
    for graph in model_graphs(folder):
        if graph.name != LANGUAGE_GRAPH:
            with graph.with_suffix(".bin").open("rb") as weights:
                digests.append(hashlib.file_digest(weights, "sha256").digest())
    return digests
