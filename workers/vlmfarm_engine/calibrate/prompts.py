"""Samples through the vision tower, within a budget of image tokens."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import torch

from vlmfarm_engine.hardware import multiplies_in_bf16
from vlmfarm_engine.products import bf16_products
from vlmfarm_engine.prompt import Model, Prompt
from vlmfarm_engine.sample import Sample

# Most samples get few tiles. One in eight gets more, so that the solver also sees how tiles are laid out.
_USUAL_IMAGE_TOKENS, _DETAILED_IMAGE_TOKENS, _DETAILED_EVERY = 128, 320, 8
# Some families have no smaller setting than 576 tokens or more. Answers matter more than that many image tokens.
_KEPT_IMAGE_TOKENS = 128
_MOST_PICTURES_AT_ONCE = 16


def calibration_prompt(model: Model, index: int, sample: Sample) -> Prompt:
    detailed = index % _DETAILED_EVERY == _DETAILED_EVERY - 1
    with bf16_products(multiplies_in_bf16()):
        prompt = model.embed(sample, _DETAILED_IMAGE_TOKENS if detailed else _USUAL_IMAGE_TOKENS)
    return thinned(prompt, _KEPT_IMAGE_TOKENS, seed=index)


def thinned(prompt: Prompt, image_tokens: int, seed: int) -> Prompt:
    """The prompt with a random choice of its image tokens, each at its own position."""
    pictured = prompt.is_image.nonzero()[:, 0]
    kept = torch.ones_like(prompt.is_image)
    kept[pictured[torch.randperm(len(pictured), generator=torch.Generator().manual_seed(seed))[image_tokens:]]] = False
    layer_inputs = None if prompt.layer_inputs is None else prompt.layer_inputs[:, kept]
    return Prompt(prompt.embeds[kept], prompt.positions[:, kept], prompt.is_image[kept], layer_inputs)


@contextmanager
def embedding_in_background(model: Model, samples: Sequence[Sample]) -> Iterator[list[Future[None]]]:
    """Fills the model's cache. Whole pictures on separate threads lose no time when the export takes a core."""
    cores = torch.get_num_threads()
    workers = min(cores, _MOST_PICTURES_AT_ONCE)

    def embed(index: int, sample: Sample) -> None:
        torch.get_num_threads()  # A thread's first call sets its count from the process's, undoing an earlier choice.
        torch.set_num_threads(cores // workers)
        calibration_prompt(model, index, sample)

    pool = ThreadPoolExecutor(workers)
    try:
        yield [pool.submit(embed, index, sample) for index, sample in enumerate(samples)]
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)
