"""The questions and pictures that a job calibrates and is checked on."""

from vlmfarm_engine.samples.selection import Selection, select_samples

__all__ = ["Selection", "select_samples"]
