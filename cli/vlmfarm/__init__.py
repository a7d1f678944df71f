"""The command line and the Python client."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vlmfarm.client import Client
    from vlmfarm.local import ask, compress, evaluate
    from vlmfarm_core.errors import VlmfarmError
    from vlmfarm_core.jobs import Job
    from vlmfarm_core.manifest import Evaluation, Manifest

__all__ = ["Client", "Evaluation", "Job", "Manifest", "VlmfarmError", "ask", "compress", "evaluate"]

# Loaded on first use, so that `vlmfarm --help` pays for none of them.
_HOMES = {
    "Client": "vlmfarm.client",
    "Evaluation": "vlmfarm_core.manifest",
    "Job": "vlmfarm_core.jobs",
    "Manifest": "vlmfarm_core.manifest",
    "VlmfarmError": "vlmfarm_core.errors",
    "ask": "vlmfarm.local",
    "compress": "vlmfarm.local",
    "evaluate": "vlmfarm.local",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
