"""Puts the checks' pictures through the float vision tower while another process exports, on cores that would idle."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from vlmfarm_engine.models.float_model.model import FloatModel
from vlmfarm_engine.models.prompt import RunnableModel
from vlmfarm_engine.samples.sample import Sample


@contextmanager
def embedding_meanwhile(model: RunnableModel, samples: Sequence[Sample]) -> Iterator[ThreadPoolExecutor]:
    """The prompts go to the cache, where the checks find them. The checks also meet any error again, and report it."""
    cores = torch.get_num_threads()

    def embed(sample: Sample) -> None:
        torch.get_num_threads()  # A thread's first call sets its count from the process's, undoing an earlier choice.
        torch.set_num_threads(max(1, (cores - 1) // len(samples)))
        model.embed(sample)

    pool = ThreadPoolExecutor(max(1, cores - 1))
    try:
        if isinstance(model, FloatModel):  # Graphs in OpenVINO are not cached.
            for sample in samples:
                pool.submit(embed, sample)
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)
