"""Divides a job's samples among calibration, verification and tuning, with no picture in two of them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.request import EngineRequest
from vlmfarm_engine.cache import Cache, content_key
from vlmfarm_engine.sample import Sample
from vlmfarm_engine.samples.builtin import builtin_samples
from vlmfarm_engine.samples.sets import read_set

VERIFICATION_SAMPLES = 32
TUNING_SAMPLES = 16
_BUILTIN = ("builtin", "contextual")


@dataclass(frozen=True)
class Selection:
    name: str
    calibration: list[Sample]
    verification: list[Sample]
    """The user's own come first."""
    tuning: list[Sample]
    """For choosing repairs, so that the verification samples stay unseen."""
    verification_is_builtin: bool
    """False if any verification sample is the user's."""
    notices: list[str]

    @property
    def digest(self) -> str:
        return samples_digest(self.calibration)

    @property
    def verification_digest(self) -> str:
        return samples_digest(self.verification)

    @property
    def tuning_digest(self) -> str:
        return samples_digest(self.tuning)


def samples_digest(samples: Iterable[Sample]) -> str:
    """Of the words and pixels, in order, however they were saved."""
    return content_key([[part if isinstance(part, str) else [part.digest] for part in s.content] for s in samples])


def select_samples(request: EngineRequest, cache: Cache) -> Selection:
    name, count = request.spec.quantization.dataset, request.spec.quantization.num_samples
    check_set = request.spec.quality.dataset
    notices: list[str] = []
    if "contextual" in (name, check_set):
        notices.append("The contextual set no longer exists upstream, so the builtin set is used in its place.")

    rows: Iterator[Sample] = iter(())
    if name in _BUILTIN:
        name, calibration = "builtin", list(islice(builtin_samples("calibration"), count))
    else:
        rows = read_set(name, request, cache, notices)
        calibration = list(islice(rows, count))

    own = []
    if check_set is None:
        own = _unseen(rows, calibration, VERIFICATION_SAMPLES)
    elif check_set not in _BUILTIN:
        own = _unseen(read_set(check_set, request, cache, notices), calibration, VERIFICATION_SAMPLES)
        if not own:
            message = f"Calibration uses every picture of the verification set {check_set}. Checks need unseen ones."
            raise VlmfarmError(ErrorCode.INVALID_DATASET, message)
    wanted = 0 if own and check_set else VERIFICATION_SAMPLES - len(own)
    verification = own + _unseen(builtin_samples("verification"), calibration, wanted)

    tuning = _unseen(rows, calibration + verification, TUNING_SAMPLES)
    tuning += _unseen(builtin_samples("tuning"), calibration + verification, TUNING_SAMPLES - len(tuning))
    return Selection(name, calibration, verification, tuning, not own, list(dict.fromkeys(notices)))


def _unseen(candidates: Iterator[Sample], used: list[Sample], count: int) -> list[Sample]:
    seen = {subject for sample in used for subject in _subjects(sample)}
    return list(islice((sample for sample in candidates if seen.isdisjoint(_subjects(sample))), count))


def _subjects(sample: Sample) -> list[str]:
    return [picture.digest for picture in sample.pictures] or [sample.question]
