"""What the checks found."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.manifest import Check, Example, Quality, RuntimeFigures
from vlmfarm_engine.samples.sample import Picture

TARGET_CHECK = "quality target"
_NAMED_PROBLEMS = 5


@dataclass
class Findings:
    checks: list[Check] = field(default_factory=list)
    repairable: bool = False
    """The files are sound and the answers are not good enough, so more bits may help."""
    quality: Quality | None = None
    """None when a check failed before it was measured."""
    runtimes: list[RuntimeFigures] = field(default_factory=list)
    examples: list[tuple[Example, Sequence[Picture]]] = field(default_factory=list)
    """With their pictures, for the report. Those whose answers differ most come first."""

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def cause(self) -> str:
        return " ".join(f"Check '{check.name}' failed: {check.detail}" for check in self.checks if not check.passed)

    def error(self) -> VlmfarmError:
        missed_target = any(check.name == TARGET_CHECK and not check.passed for check in self.checks)
        return VlmfarmError(ErrorCode.QUALITY_NOT_MET if missed_target else ErrorCode.VERIFICATION_FAILED, self.cause)


def check_result(name: str, problems: Sequence[str], otherwise: str) -> Check:
    if not problems:
        return Check(name=name, passed=True, detail=otherwise)
    more = [f"and {len(problems) - _NAMED_PROBLEMS} more"] if len(problems) > _NAMED_PROBLEMS else []
    return Check(name=name, passed=False, detail="; ".join([*problems[:_NAMED_PROBLEMS], *more]).rstrip(".") + ".")
