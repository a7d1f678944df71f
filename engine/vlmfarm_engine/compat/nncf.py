"""Changes to NNCF."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import nncf
import openvino as ov
from nncf.quantization.algorithms.weight_compression.awq import AWQ

from vlmfarm_engine.compat.patching import replaced


@contextmanager
def quiet_nncf() -> Iterator[None]:
    """Reason: NNCF prints tables and progress bars to standard output, and has no switch for the bars."""
    nncf.set_log_level(logging.ERROR)
    with redirect_stdout(io.StringIO()):
        yield


def compress_weights_quietly(graph: ov.Model, **options: Any) -> ov.Model:
    with quiet_nncf():
        return nncf.compress_weights(graph, **options)


@contextmanager
def recording_awq_targets() -> Iterator[set[str]]:
    """Collects the names of the nodes that AWQ scales.

    Reason: AWQ takes only the nodes that match its patterns, the graph keeps no sign of which, and the manifest
    must say what really ran on each layer.
    """
    names: set[str] = set()
    apply = AWQ.apply

    def recording(awq: Any, *args: Any, **kwargs: Any) -> Any:
        model = apply(awq, *args, **kwargs)
        names.update(awq._scale_per_target_node)
        return model

    with replaced(AWQ, "apply", recording):
        yield names
