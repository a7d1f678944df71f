"""All that a bundle is compared with."""

from functools import cached_property

from vlmfarm_core.spec import CompressionSpec
from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.prompt import RunnableModel
from vlmfarm_engine.samples.sample import Sample
from vlmfarm_engine.samples.selection import Selection
from vlmfarm_engine.stages.calibrate.effort import effort_of
from vlmfarm_engine.stages.context import JobContext
from vlmfarm_engine.stages.verify.budget import CheckBudget
from vlmfarm_engine.stages.verify.float_answers import FloatAnswers
from vlmfarm_engine.stages.verify.gate import Gate
from vlmfarm_engine.stages.verify.quality import ROUND_SAMPLES, QualityMeter
from vlmfarm_engine.stages.verify.verdicts import Requirements


class Baseline:
    """Keeps the float model's side of every check, so that checking again after a repair costs less.

    `spec` is the request as it was made, which says how much loss the user asked for.
    """

    def __init__(
        self,
        reference: RunnableModel,
        source: Family,
        spec: CompressionSpec,
        selection: Selection,
        budget: CheckBudget,
        context: JobContext,
    ) -> None:
        self.source, self.spec, self.selection = source, spec, selection
        self._budget, self._notice = budget, context.progress.notice
        self.float_answers = FloatAnswers(reference, source)
        self.requirements = Requirements.of(spec)
        self.meter = self._meter_of(selection.verification)
        # Samples that are too long for the model are refused here, before the solver runs.
        self.first_round = self.meter.first_round

    @cached_property
    def tuning_meter(self) -> QualityMeter:
        return self._meter_of(self.selection.tuning)

    @cached_property
    def gate(self) -> Gate:
        return Gate(self.float_answers, self._budget, self.selection.pictured)

    @property
    def first_samples(self) -> list[Sample]:
        """Those that every bundle answers."""
        return [*self.first_round, *(case.sample for case in self.gate.cases)]

    def _meter_of(self, samples: list[Sample]) -> QualityMeter:
        return QualityMeter(
            self.float_answers,
            samples,
            self.selection.verification_name,
            self.requirements,
            self._notice,
            round_samples=ROUND_SAMPLES // 2 if self._budget.is_reduced else ROUND_SAMPLES,
            grading_tokens=effort_of(self.spec.quantization).grading_tokens,
        )
