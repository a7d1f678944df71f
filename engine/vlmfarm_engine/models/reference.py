"""The model that a bundle is compared with."""

from pathlib import Path

from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.float_model.model import FloatModel
from vlmfarm_engine.models.graphs.compiled import EXACT, thread_settings
from vlmfarm_engine.models.prompt import RunnableModel
from vlmfarm_engine.models.runtimes.graph_model import GraphModel
from vlmfarm_engine.models.runtimes.paged_conversion import converted_decoder
from vlmfarm_engine.models.runtimes.paged_stepper import PagedStepper
from vlmfarm_engine.system.cache import Cache


def open_reference(family: Family, is_export: bool, model_digest: str, cache: Cache, scratch: Path) -> RunnableModel:
    """The float model in PyTorch. A source without PyTorch weights is its own reference, run with no rounding."""
    return GraphModel(family, EXACT) if is_export else FloatModel(family, model_digest, cache, scratch)


def draft_answers_in(graph_dir: Path, is_float: bool, reference: RunnableModel, family: Family) -> None:
    """Lets the language graph in `graph_dir` draft the float model's answers, which PyTorch then confirms."""
    if isinstance(reference, FloatModel):
        # Without the runtime's own rounding, a float graph's drafts are nearly always right to their end.
        settings = thread_settings() | (EXACT | {"KV_CACHE_PRECISION": "f16"} if is_float else {})
        look_up = reference.decoder.look_up
        reference.open_drafter = lambda: PagedStepper(converted_decoder(family, settings, graph_dir), look_up)
