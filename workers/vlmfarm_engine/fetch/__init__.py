"""The fetch stage: from the names in a request to a folder with the model."""

from vlmfarm_engine.fetch.model import ResolvedModel, resolve_model

__all__ = ["ResolvedModel", "resolve_model"]
