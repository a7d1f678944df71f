"""Run a bundle in stock OpenVINO GenAI, in its own process: a crash is then a finding, and its memory is known."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.families.base import Family
from vlmfarm_engine.runtime.graph_model import thread_settings
from vlmfarm_engine.runtime.serving import NotFiniteError, Reply, Served, ServingError, Speed, last_words
from vlmfarm_engine.sample import Sample

_KILLED = -9
_FOLDER_PREFIX = "vlmfarm-genai-"
_NOT_FINITE = "log_sum_exp was not computed"  # What GenAI's sampler says when that sum is NaN.


def serve_genai(
    family: Family, ov_config: dict[str, str], samples: Sequence[Sample], limits: Sequence[int], timed: int = 0
) -> Served:
    """GenAI applies the chat template and prepares the pictures itself, and puts them before the question.

    `limits` are the most tokens of each answer. The first token is timed on the sample at index `timed`.
    """
    with tempfile.TemporaryDirectory(prefix=_FOLDER_PREFIX) as folder:
        for index, sample in enumerate(samples):
            np.savez(Path(folder, f"{index}.npz"), *(np.asarray(picture.open()) for picture in sample.pictures))
        served = _run(
            Path(folder),
            task="serve",
            bundle=str(family.folder),
            properties=thread_settings() | ov_config,
            questions=[sample.question for sample in samples],
            limits=limits,
            timed=timed,
            end_tokens=sorted(family.end_tokens),
        )
    return Served([Reply(**reply) for reply in served["replies"]], Speed(**served["speed"]))


@dataclass(frozen=True)
class Tokenized:
    tokens: list[list[int]]
    texts: list[str]
    chats: dict[str, list[str]]
    """The prompts, by the template that made them and who reads it so."""


def tokenize_in_genai(
    bundle: Path, texts: Sequence[str], tokens: Sequence[list[int]], chats: Sequence[list[dict[str, str]]]
) -> Tokenized:
    """The tokens of each of `texts`, the text of each of `tokens`, and the prompt of each of `chats`."""
    with tempfile.TemporaryDirectory(prefix=_FOLDER_PREFIX) as folder:
        request = {"bundle": str(bundle), "texts": texts, "tokens": tokens, "chats": chats}
        return Tokenized(**_run(Path(folder), task="tokenize", **request))


def _run(folder: Path, **request: object) -> Any:
    (folder / "request.json").write_text(json.dumps(request))
    command = [sys.executable, "-P", "-m", "vlmfarm_engine.runtime.genai_process", str(folder)]
    log = folder / "log"
    with (
        log.open("wb") as output,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output) as child,
    ):
        status = child.wait()
    if status == _KILLED:
        raise VlmfarmError(
            ErrorCode.OUT_OF_MEMORY, "GenAI was killed while it ran the bundle, probably for its memory."
        )
    if status != 0:
        said = last_words(log.read_text(errors="replace"))
        if _NOT_FINITE in said:
            raise NotFiniteError
        raise ServingError(f"{said} (exit status {status})".lstrip())
    return json.loads((folder / "result.json").read_text())
