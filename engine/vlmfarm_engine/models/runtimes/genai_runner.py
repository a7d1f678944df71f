"""Run a bundle in stock OpenVINO GenAI, in its own process: a crash is then a finding, and its memory is known."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.graphs.compiled import thread_settings
from vlmfarm_engine.models.runtimes.serving import (
    GenAiRequest,
    NotFiniteError,
    Served,
    ServingError,
    Tokenized,
)
from vlmfarm_engine.samples.sample import Sample
from vlmfarm_engine.system.child import ChildDiedError, ChildProcess
from vlmfarm_engine.system.errors import error_tail

_CHILD_MODULE = "vlmfarm_engine.models.runtimes.genai_process"
_NOT_FINITE = "log_sum_exp was not computed"  # What GenAI's sampler says when that sum is NaN.


def serve_genai(
    family: Family, ov_config: dict[str, str], samples: Sequence[Sample], limits: Sequence[int], timed: int = 0
) -> Served:
    """GenAI applies the chat template and prepares the pictures itself, and puts them before the question.

    `limits` are the most tokens of each answer. The first token is timed on the sample at index `timed`.
    """
    requests = [
        GenAiRequest(sample.question, [np.array(picture.open()) for picture in sample.pictures], limit)
        for sample, limit in zip(samples, limits, strict=True)
    ]
    properties = thread_settings() | ov_config
    served: Served = _call("generate_replies", family.folder, properties, requests, timed, family.prompter.end_tokens)
    return served


def tokenize_in_genai(
    bundle: Path, texts: Sequence[str], tokens: Sequence[list[int]], chats: Sequence[list[dict[str, str]]]
) -> Tokenized:
    """The tokens of each of `texts`, the text of each of `tokens`, and the prompt of each of `chats`."""
    tokenized: Tokenized = _call("tokenize", bundle, texts, tokens, chats)
    return tokenized


def _call(function: str, *arguments: object) -> Any:
    with tempfile.TemporaryFile() as log, ChildProcess(_CHILD_MODULE, log=log) as child:
        try:
            return child.call(f"{_CHILD_MODULE}:{function}", *arguments)
        except ChildDiedError as death:
            if death.ran_out_of_memory:
                message = "GenAI was killed while it ran the bundle, probably for its memory."
                raise VlmfarmError(ErrorCode.OUT_OF_MEMORY, message) from None
            log.seek(0)
            said = error_tail(log.read().decode(errors="replace"))
            if _NOT_FINITE in said:
                raise NotFiniteError from None
            raise ServingError(f"{said} (exit status {death.status})".lstrip()) from None
