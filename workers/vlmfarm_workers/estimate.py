"""A job's memory, disk and time, from the model's config alone."""

import time
from functools import lru_cache
from typing import Any

from vlmfarm_core.jobs import Estimate
from vlmfarm_core.spec import CompressionSpec
from vlmfarm_storage.sources import ModelSummary, check_source, read_config

_CORES = 2
_LIBRARIES_MEMORY = 2e9
# Configs leave out what equals the library's defaults, which are Llama-7B's.
_DEFAULT_SIZES = {"hidden_size": 4096, "intermediate_size": 11008, "vocab_size": 32000}
_START_SECONDS = 40
_SECONDS_PER_BILLION = {"fast": 250, "auto": 450, "best": 1800, "nncf": 2000}
_USUAL_SAMPLES = 32


def estimate_job(spec: CompressionSpec, roots: list[str]) -> Estimate:
    kind = check_source(spec.model, roots).kind
    if kind == "hub":
        summary = _hub_summary(spec.model, spec.revision, hour=int(time.time() / 3600))
    else:
        summary = read_config(spec.model, roots, spec.revision)
    return estimate_from_config(spec, summary, downloaded=kind != "folder")


def estimate_from_config(spec: CompressionSpec, summary: ModelSummary, downloaded: bool = True) -> Estimate:
    width, mlp, vocabulary = _sizes(summary.config)
    dtype = summary.config.get("dtype") or summary.config.get("torch_dtype")
    parameters = summary.weights_size // (4 if dtype == "float32" else 2)
    recipe = spec.quantization
    # No part is larger than the whole, so a config that is wrong cannot keep its job from the engine's clear error.
    layer = min(4 * width**2 + 3 * width * mlp, parameters)
    embeddings = min(width * vocabulary, parameters)

    # The solver holds one float32 layer and its input statistics, a few times over, beside the compressed model.
    statistics = min(3 * width**2 + mlp**2, 3 * layer)
    memory = _LIBRARIES_MEMORY + 12 * (layer + statistics) + 8 * embeddings + 0.55 * parameters
    if recipe.method == "nncf":
        memory += 2.5 * parameters
    export = max(summary.weights_size, 2 * parameters)
    activations = 8192 * min(width, 16384) * recipe.num_samples
    # The compressed model is there three times over: as progress, in the cache and in the bundle.
    disk = downloaded * summary.weights_size + export + 2 * parameters + 4 * statistics + activations

    # About half of the time goes on the samples.
    effort = _SECONDS_PER_BILLION[recipe.method] * (1 + recipe.num_samples / _USUAL_SAMPLES) / 2
    seconds = _START_SECONDS + effort * parameters / 1e9
    return Estimate(memory=int(memory), disk=int(disk), seconds=round(seconds), cores=_CORES, parameters=parameters)


def _sizes(config: dict[str, Any]) -> list[int]:
    text = config.get("text_config")
    found = text if isinstance(text, dict) else config
    return [
        size if isinstance(size := found.get(name), int) and 0 < size < 2**24 else default
        for name, default in _DEFAULT_SIZES.items()
    ]


@lru_cache(maxsize=256)
def _hub_summary(model: str, revision: str | None, hour: int) -> ModelSummary:
    """Kept for up to an hour, since the hub takes three requests to answer."""
    return read_config(model, [], revision)
