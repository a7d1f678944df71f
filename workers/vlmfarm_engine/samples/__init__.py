"""The questions and pictures that a job calibrates and is checked on."""

from vlmfarm_engine.samples.builtin import builtin_checks
from vlmfarm_engine.samples.selection import Selection, select_samples

__all__ = ["Selection", "builtin_checks", "select_samples"]
