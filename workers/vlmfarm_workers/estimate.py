"""A job's memory, disk and time, from the model's config alone."""

import time
from functools import lru_cache

from vlmfarm_core.jobs import Estimate
from vlmfarm_core.spec import CompressionSpec
from vlmfarm_engine.forecast import CORES, Sizes, forecast
from vlmfarm_storage.sources import ModelSummary, check_source, read_config

_LIBRARIES_MEMORY = 2e9


def estimate_job(spec: CompressionSpec, roots: list[str]) -> Estimate:
    if check_source(spec.model, roots).kind == "hub":
        summary = _hub_summary(spec.model, spec.revision, hour=int(time.time() / 3600))
    else:
        summary = read_config(spec.model, roots, spec.revision)
    return estimate_from_config(spec, summary)


def estimate_from_config(spec: CompressionSpec, summary: ModelSummary) -> Estimate:
    sizes, recipe = Sizes.of(summary.config, summary.weights_size), spec.quantization
    width, parameters = sizes.width, sizes.parameters

    # The solver holds a layer and its statistics. Later the checks hold the whole model, in int8 after the last repair.
    statistics = min(3 * width**2 + sizes.mlp**2, 3 * sizes.layer)
    memory = _LIBRARIES_MEMORY + 2 * sizes.head + max(6 * (sizes.layer + statistics), 1.1 * parameters)
    if recipe.method == "nncf":
        memory += 2.5 * parameters
    export = max(summary.weights_size, 2 * parameters)
    expected = forecast(sizes, recipe)
    # In float32: the embeddings, the solver's two streams, and the inputs of the widest projection.
    activations = 4 * expected.tokens * min(3 * width + sizes.mlp, 2**16)
    # The compressed model is there three times over: as progress, in the cache and in the bundle.
    disk = summary.weights_size + export + 2 * parameters + 4 * statistics + activations

    seconds = sum(expected.seconds.values())
    return Estimate(memory=int(memory), disk=int(disk), seconds=round(seconds), cores=CORES, parameters=parameters)


@lru_cache(maxsize=256)
def _hub_summary(model: str, revision: str | None, hour: int) -> ModelSummary:
    """Kept for up to an hour, since the hub takes three requests to answer."""
    return read_config(model, [], revision)
