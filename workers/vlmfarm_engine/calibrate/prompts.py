"""Samples through the vision tower, as the model is served."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import torch

from vlmfarm_engine.hardware import multiplies_in_bf16
from vlmfarm_engine.products import bf16_products
from vlmfarm_engine.prompt import Model, Prompt
from vlmfarm_engine.sample import Sample

_MOST_PICTURES_AT_ONCE = 16


def calibration_prompt(model: Model, sample: Sample) -> Prompt:
    with bf16_products(multiplies_in_bf16()):
        return model.embed(sample)


@contextmanager
def embedding_in_background(model: Model, samples: Sequence[Sample]) -> Iterator[list[Future[None]]]:
    """Fills the model's cache. Whole pictures on separate threads lose no time when the export takes a core."""
    cores = torch.get_num_threads()
    workers = min(cores, _MOST_PICTURES_AT_ONCE)

    def embed(sample: Sample) -> None:
        torch.get_num_threads()  # A thread's first call sets its count from the process's, undoing an earlier choice.
        torch.set_num_threads(cores // workers)
        calibration_prompt(model, sample)

    pool = ThreadPoolExecutor(workers)
    try:
        yield [pool.submit(embed, sample) for sample in samples]
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)
