"""The fetch stage."""

from pathlib import Path

from vlmfarm_engine.models.families.base.family import Family, open_family
from vlmfarm_engine.models.families.base.weights import read_tensor_file
from vlmfarm_engine.stages.context import JobContext
from vlmfarm_engine.stages.fetch.merged import write_merged
from vlmfarm_engine.stages.fetch.model import ResolvedModel
from vlmfarm_engine.system.cache import content_key


def fetch(model: ResolvedModel, context: JobContext) -> Family:
    """Downloads and checks the weights, and merges any adapter. The family's `folder` is the checkpoint."""
    checkpoint = model.checkpoint(lambda share: context.progress.advance(share, "Fetching the weights"))
    if (adapter := model.adapter) is None:
        return open_family(checkpoint)

    def merge(folder: Path) -> None:
        context.progress.advance(1, "Merging the adapter")
        tensors = read_tensor_file(model.adapter_file(adapter), adapter.weights)
        write_merged(open_family(checkpoint), model.configs(), adapter.config, tensors, folder)

    return open_family(context.cache.entry("merged", content_key(str(checkpoint), model.digest), merge))
