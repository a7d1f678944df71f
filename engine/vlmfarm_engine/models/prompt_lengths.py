"""How many tokens samples make in a model. No sample is ever shrunk: one that does not fit is left out."""

from collections.abc import Callable, Iterable, Iterator

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.samples.sample import Sample

_ROOM_TO_ANSWER = 16


def with_lengths(
    family: Family, samples: Iterable[Sample], notice: Callable[[str], None]
) -> Iterator[tuple[Sample, int]]:
    """Those that the model could serve, each with its prompt's length. The processor runs only as they are read."""
    fault = f"more than the {family.configs.context_length:,} tokens that the model can read"
    any_fits = False
    for sample in samples:
        length = family.prompter.encode(sample)["input_ids"].shape[1]
        if length + _ROOM_TO_ANSWER <= family.configs.context_length:
            any_fits = True
            yield sample, length
        else:
            notice(f"Samples that make {fault} were left out.")
    if not any_fits:
        raise VlmfarmError(ErrorCode.INVALID_DATASET, f"Every sample that was to be used makes {fault}.")
