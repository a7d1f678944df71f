"""A job's memory, disk and time: the engine's cost model, for this farm's workers and corrected by its timings."""

import time
from functools import lru_cache

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.jobs import Estimate, JobError, Placement
from vlmfarm_core.progress import Stage
from vlmfarm_core.spec import CompressionSpec
from vlmfarm_engine.models.families import check_supported, find_spec
from vlmfarm_engine.models.families.base.spec import RawConfig, size_setting, text_settings
from vlmfarm_engine.pipeline.cost_model import CostModel, correction_factors
from vlmfarm_engine.pipeline.model_sizes import ModelSizes
from vlmfarm_engine.system.hardware import Cpu
from vlmfarm_services.services import Services
from vlmfarm_storage.database import Database
from vlmfarm_storage.layout import UPLOADS
from vlmfarm_storage.records import views, workers
from vlmfarm_storage.sources import ModelSummary, check_source, summarize_model

_CPU_WITHOUT_WORKERS = Cpu(cores=2, has_bf16=False)
_RECENT_RESULTS = 20


def estimate_job(spec: CompressionSpec, services: Services) -> Estimate:
    return _estimate(spec, _summary(spec, services), services)


def place_job(spec: CompressionSpec, services: Services) -> Placement:
    needs = _estimate(spec, summary := _summary(spec, services), services)
    with services.database.read() as session:
        waiting = workers.why_none_fits(workers.live_rooms(session), needs.memory, needs.disk)
    error = _certain_failure(spec, summary.config)
    return Placement(**needs.model_dump(), fits=waiting is None, waiting=waiting, error=error)


def _certain_failure(spec: CompressionSpec, config: RawConfig) -> JobError | None:
    """Judges only what the config states. The engine, which builds the model, finds the rest."""
    try:
        if "model_type" in config and not find_spec(config):  # A known family may still mend its config.
            check_supported(config)
    except VlmfarmError as error:
        return JobError(code=error.code, message=error.message)
    text = text_settings(config)
    names = (
        ["hidden_size"]
        if any("expert" in name for name in text if text[name])
        else ["hidden_size", "intermediate_size"]
    )
    cause = spec.quantization.why_groups_misfit({size_setting(text, name, 0) for name in names} - {0})
    return JobError(code=ErrorCode.INVALID_REQUEST, message=cause) if cause else None


def _summary(spec: CompressionSpec, services: Services) -> ModelSummary:
    roots = services.source_roots
    if check_source(spec.model, roots).kind == "hub" and not spec.adapter:
        return _hub_summary(spec.model, spec.revision, tuple(roots), hour=int(time.time() / 3600))
    return summarize_model(spec, roots, services.place(UPLOADS))


def _estimate(spec: CompressionSpec, summary: ModelSummary, services: Services) -> Estimate:
    sizes, cpu = ModelSizes.of(summary.config, summary.weights_size), _largest_slot(services.database)
    costs = CostModel(sizes, spec.quantization, cpu)
    seconds = round(sum(costs.seconds(time_factors(services.database)).values()))
    disk = costs.disk + summary.weights_size * summary.has_adapter  # The merged weights are one more copy.
    return Estimate(memory=costs.memory, disk=disk, seconds=seconds, cores=cpu.cores, parameters=sizes.parameters)


def time_factors(database: Database) -> dict[Stage, float]:
    return correction_factors(views.recent_timings(database, _RECENT_RESULTS))


def _largest_slot(database: Database) -> Cpu:
    slots = (Cpu.of(max(1, one.cores // one.slots), one.instruction_sets) for one in workers.list_workers(database))
    return max(slots, default=_CPU_WITHOUT_WORKERS)


@lru_cache(maxsize=256)
def _hub_summary(model: str, revision: str | None, roots: tuple[str, ...], hour: int) -> ModelSummary:
    """Kept for up to an hour, since the hub takes three requests to answer."""
    return summarize_model(CompressionSpec(model=model, revision=revision), roots)
