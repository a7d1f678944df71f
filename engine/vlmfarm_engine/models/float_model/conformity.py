"""Checks the float model, which judges every bundle, against transformers' own forward pass."""

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.float_model.batch import pack_sequences
from vlmfarm_engine.models.float_model.decoder import FloatDecoder
from vlmfarm_engine.models.float_model.float32 import compute_in_float32
from vlmfarm_engine.samples.sample import Sample
from vlmfarm_engine.system.errors import wrap_errors

_TOKENS, _MOST_ERROR = 8, 0.02
"""Above what rounding the pixels or a factor to 16 bits does, and far below what a missing step does."""


def require_conformity(family: Family, sample: Sample) -> None:
    lacking = f"Models of type {family.spec.model_type!r} need code of their own"
    model = family.load_torch_model()
    compute_in_float32(model.module)
    with wrap_errors(lacking, ErrorCode.UNSUPPORTED_MODEL):
        expected = model.module(**family.prompter.encode(sample), logits_to_keep=_TOKENS).logits[0]
        batch = pack_sequences([family.prompter.embed(sample, model)], [[]])
        decoder = FloatDecoder(model, frozenset())
        actual = decoder.logits(decoder.run(batch.embeds, batch.layout, batch.layer_inputs)[-_TOKENS:])
    if not (error := float((actual - expected).std() / expected.std())) <= _MOST_ERROR:
        raise VlmfarmError(
            ErrorCode.UNSUPPORTED_MODEL,
            f"{lacking}: the shared code's logits differ from transformers' by {error:.0%}. The model does more to its "
            "embeddings, positions, attention masks or logits than the general path knows of.",
        )
