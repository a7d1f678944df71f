"""What is settled about a job before any model library is loaded."""

from dataclasses import dataclass

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.request import EngineRequest
from vlmfarm_core.spec import CompressionSpec, Quantization
from vlmfarm_engine.models.families import read_model_config
from vlmfarm_engine.pipeline.cost_model import CostModel
from vlmfarm_engine.pipeline.model_sizes import ModelSizes
from vlmfarm_engine.samples.selection import BUILTIN, Selection
from vlmfarm_engine.stages.context import StageProgress
from vlmfarm_engine.stages.fetch.model import ResolvedModel
from vlmfarm_engine.system.hardware import Cpu, engine_threads, multiplies_in_bf16


@dataclass(frozen=True)
class JobPlan:
    spec: CompressionSpec
    """The request as it was made."""
    recipe: Quantization
    """The recipe that really runs."""
    model: ResolvedModel
    selection: Selection
    costs: CostModel
    progress_url: str | None


def plan_job(request: EngineRequest, model: ResolvedModel, selection: Selection, progress: StageProgress) -> JobPlan:
    recipe = request.spec.quantization
    if request.spec.quality.smallest:
        if model.is_export:
            raise VlmfarmError(
                ErrorCode.INVALID_REQUEST, "smallest needs PyTorch weights, and this model is an export."
            )
        recipe = recipe.model_copy(update={"all_layers": True})
    if recipe.dataset != BUILTIN and not recipe.needs_data:
        progress.notice("This recipe needs no calibration, so the dataset does not change its weights.")
    if model.is_export and recipe.method != "nncf":
        recipe = recipe.model_copy(update={"method": "nncf", "awq": True, "scale_estimation": True})
        progress.notice("Our solver needs PyTorch weights, so NNCF's AWQ and scale estimation compress this export.")
    if request.spec.trust_remote_code:
        progress.notice("trust_remote_code has no effect: this family loads without the checkpoint's code.")
    sizes = ModelSizes.of(read_model_config(model.configs()), model.weights_size)
    costs = CostModel(sizes, recipe, Cpu(engine_threads(), multiplies_in_bf16()))
    return JobPlan(request.spec, recipe, model, selection, costs, request.progress_url)
