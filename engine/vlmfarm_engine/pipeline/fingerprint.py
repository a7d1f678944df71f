"""Recognises a request that has been answered before."""

from vlmfarm_core.spec import MODEL_FIELDS, CompressionSpec
from vlmfarm_engine.samples.sample import labelled_digest, samples_digest
from vlmfarm_engine.samples.selection import Selection
from vlmfarm_engine.stages.fetch.model import ResolvedModel
from vlmfarm_engine.system.cache import content_key
from vlmfarm_engine.system.hardware import multiplies_in_bf16
from vlmfarm_engine.system.versions import engine_version


def fingerprint(spec: CompressionSpec, resolved_model: ResolvedModel, selection: Selection) -> str:
    """Equal for requests that give the same bundle. The model and the samples count by content, not by name."""
    recipe = spec.model_dump(
        mode="json",
        include=set(CompressionSpec.model_fields),
        exclude={
            **dict.fromkeys(("revision", *MODEL_FIELDS), True),
            "quantization": {"dataset", "num_samples"},
            "quality": {"dataset"},
        },
    )
    return content_key(
        engine_version(),
        multiplies_in_bf16(),
        recipe,
        [resolved_model.revision, resolved_model.digest],
        [adapter.pinned.revision, adapter.base.revision] if (adapter := resolved_model.adapter) else None,
        [
            selection.digest,
            labelled_digest(selection.verification),
            samples_digest(selection.tuning),
            selection.notices,
        ],
    )
