"""Refuses a request from the model's small files and its tensors' headers, before any weights are fetched."""

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.models.families.base.family import Family, open_family
from vlmfarm_engine.models.families.base.torch_model import TorchModel
from vlmfarm_engine.models.families.base.weights import meta_tensors
from vlmfarm_engine.pipeline.plan import JobPlan
from vlmfarm_engine.stages.compress.plan import check_group_size
from vlmfarm_engine.stages.context import StageProgress
from vlmfarm_engine.stages.fetch.headers import read_headers
from vlmfarm_engine.stages.fetch.lora import check_adapter_config
from vlmfarm_engine.stages.fetch.merged import plan_merge
from vlmfarm_engine.stages.fetch.model import ResolvedModel


def check_before_fetching(plan: JobPlan, progress: StageProgress) -> None:
    family = open_family(plan.model.configs())
    empty = family.empty_torch_model()
    check_group_size(empty.projection_widths, plan.recipe)
    _check_prompting(family, plan, progress)
    _check_tensors(family, empty, plan.model)


def _check_prompting(family: Family, plan: JobPlan, progress: StageProgress) -> None:
    prompter = family.prompter
    ids = prompter.encode(plan.selection.pictured)["input_ids"]
    if not (ids == prompter.image_token_id).any():
        message = f"The processor never writes the image token that config.json names, {prompter.image_token_id}."
        raise VlmfarmError(ErrorCode.INVALID_MODEL, message)
    if not prompter.published_template:
        progress.notice("The model has no chat template, so the bundle gets its family's usual one.")
    if plan.spec.max_pixels is None and prompter.default_picture_tokens:
        limit = f"{prompter.max_pixels:,} pixels"
        progress.notice(f"The bundle scales a picture down to at most {limit}. max_pixels changes that.")


def _check_tensors(family: Family, empty: TorchModel, model: ResolvedModel) -> None:
    if adapter := model.adapter:
        check_adapter_config(adapter.config)
    if (headers := model.headers()) is None:
        return
    empty.load(meta_tensors(headers))
    if adapter and (own := read_headers({adapter.weights: adapter.source})) is not None:
        plan_merge(family, meta_tensors(headers), adapter.config, meta_tensors(own))
