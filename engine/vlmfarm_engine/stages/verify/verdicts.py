"""The scale of verdicts, and what a job demands of its bundle. docs/quality.md has the measurements behind it."""

from dataclasses import dataclass
from typing import Self, get_args

from vlmfarm_core.manifest import Check, Quality, Verdict
from vlmfarm_core.spec import PER_CHANNEL, CompressionSpec, QualityTarget
from vlmfarm_engine.stages.verify.findings import TARGET_CHECK, check_result

_VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
# The most that a good and a fair bundle may have.
_KL, _ACCURACY_DROP = (0.05, 0.15), (0.01, 0.05)
_FAIR_TOP1 = 0.5
_BROKEN_KL, _BROKEN_TOP1 = 1.0, 0.25
_NEARLY_LOSSLESS = ("fp32", "fp16", "int8")


def grade(quality: Quality, has_runaways: bool) -> Verdict:
    """The worst of its measures. Of a drop in accuracy, only the part that the interval proves counts."""
    if has_runaways or quality.top1 < _FAIR_TOP1:
        return "poor"
    return _verdict(quality.kl, quality.accuracy.drop - quality.accuracy.drop_error if quality.accuracy else 0)


def verdict_range(quality: Quality) -> tuple[Verdict, Verdict]:
    """The best and the worst verdict that more samples might give."""
    drop, drop_error = (quality.accuracy.drop, quality.accuracy.drop_error) if quality.accuracy else (0, 0)
    return _verdict(quality.kl - quality.kl_error, drop - drop_error), _verdict(quality.kl + quality.kl_error, drop)


def _verdict(kl: float, drop: float) -> Verdict:
    return _VERDICTS[max(sum(kl > limit for limit in _KL), sum(drop > limit for limit in _ACCURACY_DROP))]


@dataclass(frozen=True)
class Requirements:
    target: QualityTarget
    accepts_poor: bool = False

    @classmethod
    def of(cls, spec: CompressionSpec) -> Self:
        recipe = spec.quantization
        is_lossy = recipe.method == "nncf" or recipe.weight_format != "int4" or recipe.group_size == PER_CHANNEL
        asks_for_loss = is_lossy and recipe.weight_format not in _NEARLY_LOSSLESS and not spec.quality.smallest
        is_loose = (spec.quality.max_kl or 0) > _KL[-1] or (spec.quality.max_accuracy_drop or 0) > _ACCURACY_DROP[-1]
        return cls(spec.quality, asks_for_loss or is_loose)

    @property
    def max_kl(self) -> float:
        return self.target.max_kl or (_BROKEN_KL if self.accepts_poor else _KL[-1])

    @property
    def kl_to_spend(self) -> float:
        """The most that the smallest bundle may have. With no target it must stay good."""
        return self.max_kl if self.target.is_stated else _KL[0]

    def are_decided(self, quality: Quality) -> bool:
        """Whether more samples could hardly change if the bundle passes."""
        best, worst = verdict_range(quality)
        if abs(quality.kl - self.max_kl) < quality.kl_error or (not self.accepts_poor and best != worst == "poor"):
            return False
        accuracy, limit = quality.accuracy, self.target.max_accuracy_drop
        return limit is None or (accuracy is not None and abs(accuracy.drop - limit) >= accuracy.drop_error)

    def check(self, quality: Quality) -> Check:
        kl = f"KL is {quality.kl:.3g} ± {quality.kl_error:.2g} over {quality.tokens:,} tokens"
        accuracy = f"accuracy is {quality.accuracy}" if quality.accuracy else ""
        missed = []
        if self.target.max_kl is not None and quality.kl > self.target.max_kl:
            missed.append(f"{kl}, and the limit is {self.target.max_kl:g}")
        if (limit := self.target.max_accuracy_drop) is not None and quality.accuracy and quality.accuracy.drop > limit:
            missed.append(f"{accuracy}, and the limit is {100 * limit:g} points")
        if missed:
            return check_result(TARGET_CHECK, missed, "")
        figures = ", ".join(filter(None, (kl, f"top-1 is {quality.top1:.1%}", accuracy)))
        is_broken = self.target.max_kl is None and (quality.kl > _BROKEN_KL or quality.top1 < _BROKEN_TOP1)
        passed = not is_broken and (self.accepts_poor or quality.verdict != "poor")
        name = TARGET_CHECK if passed and self.target.is_stated else "quality floor"
        return Check(
            name=name, passed=passed, detail=f"The bundle is {'broken' if is_broken else quality.verdict}: {figures}."
        )
