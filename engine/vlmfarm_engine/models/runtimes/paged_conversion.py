"""SDPA -> PagedAttention, in memory."""

from pathlib import Path

import openvino as ov

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.compat.openvino import sdpa_to_paged_attention
from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.graphs.compiled import core
from vlmfarm_engine.models.graphs.files import LANGUAGE_GRAPH
from vlmfarm_engine.models.runtimes.decoders import PagedDecoder
from vlmfarm_engine.system.errors import error_tail


def to_paged(model: ov.Model) -> ov.Model:
    """Converts a stateful language graph in place, as GenAI does when it loads one."""
    if not any(op.get_type_name() == "ScaledDotProductAttention" for op in model.get_ops()):
        raise _refusal("it has no ScaledDotProductAttention node, so none of its attention layers would be paged")
    try:
        sdpa_to_paged_attention(model)
    except RuntimeError as error:
        raise _refusal(error_tail(error)) from error
    return model


def converted_decoder(family: Family, ov_config: dict[str, str], folder: Path | None = None) -> PagedDecoder:
    """For a folder that has no paged/, or none that can be trusted to be up to date. By default the family's."""
    return PagedDecoder(family, ov_config, to_paged(core.read_model((folder or family.folder) / LANGUAGE_GRAPH)))


def _refusal(reason: str) -> VlmfarmError:
    message = f"{LANGUAGE_GRAPH} cannot be converted to PagedAttention: {reason}."
    return VlmfarmError(ErrorCode.VERIFICATION_FAILED, message)
