"""Which samples calibrate. Pictures keep their served size, so a model with long prompts gets fewer of them."""

from collections.abc import Callable
from dataclasses import dataclass, field

from vlmfarm_core.spec import Quantization
from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.prompt_lengths import with_lengths
from vlmfarm_engine.samples.sample import Sample, samples_digest
from vlmfarm_engine.samples.selection import Selection
from vlmfarm_engine.stages.calibrate.effort import PROMPT_TOKENS_A_SAMPLE, effort_of

_HELD_OUT_EVERY, _MOST_HELD_OUT = 4, 4


@dataclass(frozen=True)
class CalibrationSet:
    own: list[Sample] = field(default_factory=list)
    """From the job's sample set."""
    anchors: list[Sample] = field(default_factory=list)
    """Built-in samples of other kinds, so that a narrow set does not harm other traffic."""
    offered: int = 0
    """How many samples `own` was chosen from."""

    @property
    def samples(self) -> list[Sample]:
        return self.own + self.anchors

    def is_held_out(self, index: int) -> bool:
        """Whether `samples[index]` judges the solver's regularization: some of the set's own, and every anchor."""
        turn, place = divmod(index, _HELD_OUT_EVERY)
        return index >= len(self.own) or (place == _HELD_OUT_EVERY - 1 and turn < _MOST_HELD_OUT)


def choose_samples(
    family: Family, selection: Selection, recipe: Quantization, notice: Callable[[str], None]
) -> CalibrationSet:
    if not recipe.needs_data:
        return CalibrationSet()
    offered, effort = selection.calibration, effort_of(recipe)
    anchors = [] if recipe.method == "nncf" else selection.anchors
    distinct = list({samples_digest([sample]): sample for sample in offered}.values())[: effort.most_samples]
    own, room = [], PROMPT_TOKENS_A_SAMPLE * len(distinct)
    for sample, length in with_lengths(family, distinct, notice):
        own.append(sample)
        room -= length
        if room <= 0 and len(own) >= effort.least_samples:
            break
    fitting = with_lengths(family, anchors, lambda message: None) if anchors else ()
    return CalibrationSet(own, [sample for sample, _ in fitting if sample not in own], len(offered))
