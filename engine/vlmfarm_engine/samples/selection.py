"""Divides a job's samples among calibration, verification and tuning, with no picture in two of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.request import EngineRequest
from vlmfarm_engine.samples.builtin import anchor_samples, builtin_samples
from vlmfarm_engine.samples.sample import Sample, samples_digest
from vlmfarm_engine.samples.sets import SampleSet, read_set
from vlmfarm_engine.system.cache import Cache

BUILTIN = "builtin"
VERIFICATION_SAMPLES = 32
# One answer in 32 is three points, so a target on accuracy may need many more.
ACCURACY_SAMPLES = 256
TUNING_SAMPLES = 16
HELD_BACK_SAMPLES = 8
_BUILTIN_NAMES = (BUILTIN, "contextual")


@dataclass(frozen=True)
class Selection:
    name: str
    calibration: list[Sample]
    anchors: list[Sample]
    """Built-in samples of several kinds, which our solver adds to any set."""
    verification_name: str
    verification: list[Sample]
    """All from the one set that `verification_name` names."""
    tuning: list[Sample]
    """More of that set, if it has more, for the search for a KL target or for the smallest bundle."""
    pictured: Sample
    """A built-in sample with one picture, which calibration never sees and a report may show."""
    notices: list[str]
    rows: int | None = None
    """In the calibration set, if it was read to its end."""

    @property
    def digest(self) -> str:
        return samples_digest(self.calibration)


def select_samples(
    request: EngineRequest, cache: Cache, card_prompts: Sequence[str] = (), in_file_order: bool = False
) -> Selection:
    """`card_prompts` are the model's own, for the built-in samples."""
    recipe, target = request.spec.quantization, request.spec.quality
    notices: list[str] = []
    if "contextual" in (recipe.dataset, target.dataset):
        notices.append("The contextual set no longer exists upstream, so the builtin set is used in its place.")
    name, check_name = (
        BUILTIN if given in _BUILTIN_NAMES else given for given in (recipe.dataset, target.dataset or recipe.dataset)
    )
    wanted = VERIFICATION_SAMPLES if target.max_accuracy_drop is None else ACCURACY_SAMPLES

    def read(dataset: str) -> SampleSet:
        return read_set(dataset, request, cache, notices, recipe.num_samples + wanted + TUNING_SAMPLES, in_file_order)

    own = SampleSet(builtin_samples("calibration", card_prompts), None) if name == BUILTIN else read(name)
    rows = own.samples
    calibration = list(islice(rows, recipe.num_samples))
    verification: list[Sample] = []
    if check_name != BUILTIN and target.dataset:
        rows = read(check_name).samples
        if not (verification := _unseen(rows, calibration, wanted)):
            message = f"Calibration uses every picture of the verification set {check_name}. Checks need unseen ones."
            raise VlmfarmError(ErrorCode.INVALID_DATASET, message)
    elif check_name != BUILTIN:
        calibration, verification = _hold_back(calibration, _unseen(rows, calibration, wanted))
        if not verification:
            notices.append("The set has no second picture to hold back, so quality is scored on built-in samples.")
    if not verification:
        check_name, rows = BUILTIN, builtin_samples("tuning", card_prompts)
        verification = _unseen(builtin_samples("verification", card_prompts), calibration, VERIFICATION_SAMPLES)

    if target.max_accuracy_drop is not None or target.metric:
        verification = _labelled_first(verification, check_name)
    tuning = _unseen(rows, calibration + verification, TUNING_SAMPLES if target.max_kl or target.smallest else 0)
    if target.smallest:
        verification, tuning = _share_with_tuning(verification, tuning)
    return Selection(
        name=name,
        calibration=calibration,
        anchors=anchor_samples(card_prompts),
        verification_name=check_name,
        verification=verification,
        tuning=tuning,
        pictured=next(builtin_samples("verification", card_prompts)),
        notices=list(dict.fromkeys(notices)),
        rows=own.rows,
    )


def _hold_back(calibration: list[Sample], spare: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Where a set has few rows to spare, calibration gives up its last pictures: up to a quarter of the set."""
    wanted = min(HELD_BACK_SAMPLES, max(1, (len(calibration) + len(spare)) // 4))
    kept, held = calibration, spare
    while len(held) < wanted:
        rest = _unseen(iter(kept), kept[-1:], len(kept))
        if not rest or (held and 2 * len(rest) < len(calibration)):
            break
        kept, held = rest, _unseen(iter(calibration + spare), rest, VERIFICATION_SAMPLES)
    return (kept, held) if held else (calibration, spare)


def _share_with_tuning(verification: list[Sample], tuning: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """The search for the smallest bundle cannot do without samples, so it gets up to a third of the two sets."""
    moved = min(TUNING_SAMPLES, (len(verification) + len(tuning)) // 3) - len(tuning)
    given = verification[2::3][: max(0, moved)]
    kept = _unseen(iter(verification), given, len(verification))
    return (kept, given + tuning) if kept else (verification, tuning)


def _labelled_first(samples: list[Sample], name: str) -> list[Sample]:
    if not any(sample.labels for sample in samples):
        raise VlmfarmError(
            ErrorCode.INVALID_DATASET,
            f"Accuracy needs labels, and the samples for the checks, from {name}, have none. Give a set of several "
            "pictures with a column named answer, answers or output, or with the assistant's turn in each chat.",
        )
    return sorted(samples, key=lambda sample: not sample.labels)


def _unseen(candidates: Iterator[Sample], used: list[Sample], count: int) -> list[Sample]:
    seen = {subject for sample in used for subject in _subjects(sample)}
    return list(islice((sample for sample in candidates if seen.isdisjoint(_subjects(sample))), count))


def _subjects(sample: Sample) -> list[str]:
    return [picture.digest for picture in sample.pictures] or [samples_digest([sample])]
