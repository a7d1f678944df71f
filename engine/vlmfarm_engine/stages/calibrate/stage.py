"""The calibrate stage."""

from collections.abc import Sequence
from dataclasses import dataclass

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.spec import Quantization
from vlmfarm_engine.models.families.base.family import Family, open_family
from vlmfarm_engine.models.float_model.model import FloatModel
from vlmfarm_engine.models.prompt import Prompt, RunnableModel
from vlmfarm_engine.models.runtimes.paged_runner import PagedRunner
from vlmfarm_engine.models.runtimes.serving import ServingError
from vlmfarm_engine.samples.sample import Sample
from vlmfarm_engine.stages.calibrate.choice import CalibrationSet
from vlmfarm_engine.stages.calibrate.effort import effort_of
from vlmfarm_engine.stages.calibrate.sequences import Sequences, sample_sequences
from vlmfarm_engine.stages.context import JobContext
from vlmfarm_engine.stages.export.stage import Export
from vlmfarm_engine.system.own_process import release_freed_memory

_FEW_SAMPLES = 4


@dataclass(frozen=True)
class CalibrationData:
    chosen: CalibrationSet
    prompts: Sequence[Prompt]
    sequences: Sequences | None = None
    """The prompts with the float model's answers, for our solver. NNCF takes the prompts alone."""

    @property
    def tokens(self) -> int:
        return self.sequences.tokens if self.sequences else sum(map(len, self.prompts))


def calibrate(
    reference: RunnableModel,
    family: Family,
    exported: Export,
    chosen: CalibrationSet,
    recipe: Quantization,
    pictures_share: float,
    context: JobContext,
) -> CalibrationData:
    """Making the prompts is the first `pictures_share` of this stage."""
    prompts = _served_prompts(exported, chosen.samples, pictures_share, context)
    if recipe.method == "nncf" or not isinstance(reference, FloatModel):
        return CalibrationData(chosen, prompts)

    def answering(share: float) -> None:
        done = pictures_share + (1 - pictures_share) * share
        context.progress.advance(done, "The float model is answering the samples")

    answering(0)
    assert exported.drafting_dir, "the export stage makes one for our solver"
    effort = effort_of(recipe)
    sequences = sample_sequences(
        reference, exported.drafting_dir, family, chosen, prompts, effort, context.cache, answering
    )
    release_freed_memory()
    if notice := _scarcity_notice(sequences):
        context.progress.notice(notice)
    return CalibrationData(chosen, prompts, sequences)


def _served_prompts(
    exported: Export, samples: Sequence[Sample], stage_share: float, context: JobContext
) -> list[Prompt]:
    """Through the processor, the vision tower and the token table that the bundle will have."""
    runner, prompts = PagedRunner(open_family(exported.float_dir), context.cache, graphs=exported.other_graphs_dir), []
    try:
        for sample in samples:
            prompts.append(runner.embed(sample))
            done = stage_share * len(prompts) / len(samples)
            context.progress.advance(done, f"Read sample {len(prompts)} of {len(samples)}")
    except ServingError as error:
        raise VlmfarmError(
            ErrorCode.EXPORT_FAILED, f"OpenVINO cannot run the exported vision tower: {error}"
        ) from error
    finally:
        runner.release()
    return prompts


def _scarcity_notice(sequences: Sequences) -> str | None:
    widest = max(inputs for _, inputs in sequences.model.decoder.shapes.values())
    distinct = len(sequences.chosen.own)
    if distinct >= _FEW_SAMPLES and sequences.tokens >= widest:
        return None
    return (
        f"Calibration has {distinct} distinct samples of {sequences.chosen.offered}, with {sequences.tokens:,} tokens "
        f"for layers up to {widest:,} wide. Its Hessians are singular or nearly so, and stronger damping solves them. "
        "More samples would lower the error, unless the method is `fast`, which takes only the first few."
    )
