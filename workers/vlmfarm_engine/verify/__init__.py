"""The verify stage: prove, on the saved files, that a bundle works."""

from vlmfarm_engine.verify.quality import QualityMeter
from vlmfarm_engine.verify.verdict import Verdict
from vlmfarm_engine.verify.verifier import Verifier

__all__ = ["QualityMeter", "Verdict", "Verifier"]
