"""Decides how many bits each round of compress, page and verify spends."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vlmfarm_core.errors import VlmfarmError
from vlmfarm_core.manifest import Layer, Repair
from vlmfarm_engine.pipeline.search import MixResult, largest_passing_share, share_after_failure, share_for_smallest
from vlmfarm_engine.stages.compress.stage import Compressor
from vlmfarm_engine.stages.context import StageProgress
from vlmfarm_engine.stages.verify.baseline import Baseline
from vlmfarm_engine.stages.verify.findings import Findings
from vlmfarm_engine.stages.verify.quality import Measurement
from vlmfarm_engine.stages.verify.verdicts import Requirements


@dataclass(frozen=True)
class Round:
    error_share: float = 1.0
    """How much of the recipe's rounding error to keep."""
    failures: int = 0
    """The earlier rounds that failed their checks."""
    cause: str = ""
    """Why it spends more bits than `earlier_layers` have."""
    earlier_layers: Sequence[Layer] = ()


def _round_for_kl_target(
    target: float,
    compress_to: Callable[[float], list[Layer]],
    measure: Callable[[], Measurement | None],
    progress: StageProgress,
) -> Round:
    """Searches for the fewest bits that meet the target. `measure` scores what `compress_to` wrote last."""
    first_layers, measured = compress_to(1.0), []
    progress.advance(1, "Measuring the distance to the quality target")

    def kl_at(error_share: float) -> float:
        layers = compress_to(error_share)
        # A bundle that does not run ends the search, and the checks then name the fault.
        measured.append(found.quality.kl if (found := measure()) else 0.0)
        progress.advance(1, f"KL is {measured[-1]:.3g} with {_census(layers)}")
        return measured[-1]

    error_share = largest_passing_share(kl_at, target)
    cause = f"KL was {measured[0]:.3g} on the tuning samples, and the target is {target:g}."
    return Round(error_share, 0, cause, first_layers)


def _round_for_smallest(
    requirements: Requirements,
    compress_to: Callable[[float], list[Layer]],
    measure: Callable[[], Measurement | None],
    progress: StageProgress,
) -> Round:
    """Searches for the smallest bundle that meets the requirements, with fewer bits than the recipe's or with more."""
    trials: dict[str, MixResult] = {}

    def try_share(error_share: float) -> MixResult:
        layers = compress_to(error_share)
        if (plan := str(list(map(_grid, layers)))) not in trials:
            found = measure()
            trial = trials[plan] = judge_trial(found, requirements) if found else MixResult(0, passed=False)
            verdict = "Good enough" if trial.passed else "Not good enough"
            outcome = f"{verdict}, {_figures(found)}" if found else "Broken"
            progress.advance(1, f"{outcome}: {_census(layers, by_group=False)}")
        return trials[plan]

    return Round(share_for_smallest(try_share, requirements.kl_to_spend))


def judge_trial(found: Measurement, requirements: Requirements) -> MixResult:
    """Only half of the allowed drop in accuracy is spent, so that the bundle is likely to pass on other samples too.

    Beating the float model on a sample is luck that other samples will not repeat, so it pays for no loss elsewhere.
    """
    quality, limit = found.quality, requirements.target.max_accuracy_drop
    if quality.verdict == "poor" and (found.runaways or not requirements.accepts_poor):
        return MixResult(quality.kl, passed=False)
    if quality.kl > requirements.kl_to_spend:
        return MixResult(quality.kl, passed=False)
    if limit is None or quality.accuracy is None:
        return MixResult(quality.kl, passed=found.passes_gate, is_clear=False)
    drop, error, lost = quality.accuracy.drop, quality.accuracy.drop_error, quality.accuracy.lost or 0
    return MixResult(
        quality.kl, passed=found.passes_gate and drop <= limit / 2 and lost <= limit, is_clear=drop - error > limit
    )


def first_round(
    baseline: Baseline,
    compressor: Compressor,
    compress_to: Callable[[float], list[Layer]],
    measure: Callable[[], Measurement | None],
    progress: StageProgress,
) -> Round:
    """The recipe as it stands, unless a target calls for a search and there are samples to search on."""
    target = baseline.spec.quality
    if not (compressor.can_raise_precision and baseline.selection.tuning):
        if target.smallest:
            progress.notice(
                "The set has too few samples to search for the smallest bundle on, so the recipe stands as given."
            )
        return Round()
    if target.smallest:
        return _round_for_smallest(baseline.requirements, compress_to, measure, progress)
    return _round_for_kl_target(target.max_kl, compress_to, measure, progress) if target.max_kl else Round()


def repair_round(
    failed: Round, layers: Sequence[Layer], findings: Findings, requirements: Requirements, compressor: Compressor
) -> Round:
    """The round that follows one whose checks failed. Raises the job's error if more bits cannot help."""
    error = findings.error()
    if not findings.repairable:
        raise error
    if all(layer.precision.startswith("int8") for layer in layers) or failed.error_share == 0:
        raise VlmfarmError(error.code, f"{error} That is the best reached, with every layer in int8.")
    if all(layer.method == "none" for layer in layers):
        raise VlmfarmError(error.code, f"{error} Its layers are in float already, so a repair has no bits to add.")
    if not compressor.can_raise_precision:
        raise VlmfarmError(error.code, f"{error} This recipe has no backup precision that a repair could use.")
    kl = findings.quality.kl if findings.quality else None
    error_share = share_after_failure(failed.error_share, kl, requirements.max_kl, failed.failures)
    return Round(error_share, failed.failures + 1, findings.cause, layers)


def report_repair(this_round: Round, layers: Sequence[Layer], progress: StageProgress) -> list[Repair]:
    """Tells the user what the round changed. Empty for a first round, and for one that changed nothing."""
    earlier = {layer.name: _grid(layer) for layer in this_round.earlier_layers}
    changed = [layer for layer in layers if _grid(layer) != earlier.get(layer.name)]
    if not (earlier and changed):
        return []
    action = f"Raised {_census(changed, 'to')}."
    progress.notice(f"{this_round.cause} {action}")
    return [Repair(cause=this_round.cause, layers=[layer.name for layer in changed], action=action)]


def _figures(found: Measurement) -> str:
    figures = [f"at a KL of {found.quality.kl:.3g}"]
    if accuracy := found.quality.accuracy:
        figures.append(f"a drop of {100 * accuracy.drop:.2f} points, {100 * (accuracy.lost or 0):.2f} lost")
    figures += ["a failure at the gate"] * (not found.passes_gate) + ["answers that run away"] * bool(found.runaways)
    return ", ".join(figures)


def _grid(layer: Layer) -> str:
    return f"{layer.precision} with groups of {layer.group_size}" if layer.group_size else layer.precision


def _census(layers: Sequence[Layer], link: str = "in", by_group: bool = True) -> str:
    counts = Counter(_grid(layer) if by_group else layer.precision for layer in layers)
    return ", ".join(f"{count} layers {link} {grid}" for grid, count in counts.most_common())
