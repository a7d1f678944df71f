"""Keeps dependencies from reporting usage to outside services."""

import os

_SWITCHES = {
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "1",
}


def opt_out_of_telemetry() -> None:
    """Call before importing the libraries: they read these once. An operator's own values stand."""
    for name, value in _SWITCHES.items():
        os.environ.setdefault(name, value)
