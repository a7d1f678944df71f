"""Serve a bundle in stock OpenVINO GenAI, in its own process: a crash is then a finding, and its memory is known."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.families.base import Family
from vlmfarm_engine.runtime.graph_model import thread_settings
from vlmfarm_engine.runtime.serving import NotFiniteError, Reply, Served, ServingError, last_words
from vlmfarm_engine.sample import Sample

_KILLED = -9
_NOT_FINITE = "log_sum_exp was not computed"  # What GenAI's sampler says when that sum is NaN.


def serve_genai(family: Family, ov_config: dict[str, str], samples: Sequence[Sample], max_tokens: int) -> Served:
    """GenAI applies the chat template and prepares the pictures itself, and puts them before the question."""
    with tempfile.TemporaryDirectory(prefix="vlmfarm-genai-") as name:
        folder = Path(name)
        for index, sample in enumerate(samples):
            np.savez(folder / f"{index}.npz", *(np.asarray(picture.open()) for picture in sample.pictures))
        request = {
            "bundle": str(family.folder),
            "properties": thread_settings() | ov_config,
            "questions": [sample.question for sample in samples],
            "max_tokens": max_tokens,
            "end_tokens": sorted(family.end_tokens),
        }
        (folder / "request.json").write_text(json.dumps(request))
        _run(folder)
        served = json.loads((folder / "served.json").read_text())
    return Served([Reply(**reply) for reply in served["replies"]], served["memory"])


def _run(folder: Path) -> None:
    command = [sys.executable, "-P", "-m", "vlmfarm_engine.runtime.genai_process", str(folder)]
    log = folder / "log"
    # The child ends when its input closes, so it never outlives this process.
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
