"""The verify stage: prove, on the saved files, that a bundle works."""

from vlmfarm_engine.verify.findings import Findings
from vlmfarm_engine.verify.verifier import Verifier

__all__ = ["Findings", "Verifier"]
