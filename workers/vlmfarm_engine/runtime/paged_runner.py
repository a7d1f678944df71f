"""Serve a bundle from paged/, for the families that GenAI does not know."""

import time
from collections.abc import Sequence

import psutil

from vlmfarm_engine.families.base import Family
from vlmfarm_engine.prompt import Prompt
from vlmfarm_engine.runtime.decoders import PagedDecoder
from vlmfarm_engine.runtime.graph_model import GraphModel
from vlmfarm_engine.runtime.serving import NotFiniteError, Reply, Served, ServingError, last_words
from vlmfarm_engine.sample import Sample


def serve_paged(
    family: Family, ov_config: dict[str, str], samples: Sequence[Sample], max_tokens: int, image_tokens: int | None
) -> Served:
    process = psutil.Process()
    before = process.memory_info().rss
    model = GraphModel(family, ov_config, PagedDecoder)
    try:
        replies = [_reply(model, model.embed(sample, image_tokens), max_tokens) for sample in samples]
        return Served(replies, max(process.memory_info().rss - before, 0))
    except RuntimeError as error:
        raise ServingError(last_words(error)) from error
    finally:
        model.release()


def _reply(model: GraphModel, prompt: Prompt, max_tokens: int) -> Reply:
    start = time.perf_counter()
    tokens, times = [], []
    for token, logits in model.steps(prompt, max_tokens):
        times.append(time.perf_counter() - start)
        tokens.append(token)
        if not logits.isfinite().all():
            raise NotFiniteError
    ended = tokens[-1] in model.family.end_tokens
    return Reply(tokens[:-1] if ended else tokens, ended, times[0], times[-1])
