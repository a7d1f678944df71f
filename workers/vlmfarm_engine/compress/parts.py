"""Every graph but the language model's goes to symmetric int8."""

import contextlib
import io
import logging
from pathlib import Path

import nncf
import openvino as ov

from vlmfarm_engine.runtime.graphs import LANGUAGE_GRAPH, core, model_graphs, require_written


def compress_parts(float_export: Path, out_dir: Path, weight_format: str) -> None:
    """A recipe that keeps the language model in float keeps these in float too."""
    nncf.set_log_level(logging.ERROR)
    for path in model_graphs(float_export):
        if path.name == LANGUAGE_GRAPH:
            continue
        graph = core.read_model(path)
        if weight_format not in ("fp32", "fp16"):
            with contextlib.redirect_stdout(io.StringIO()):  # NNCF prints progress bars
                graph = nncf.compress_weights(graph, mode=nncf.CompressWeightsMode.INT8_SYM)
        ov.save_model(graph, out_dir / path.name, compress_to_fp16=weight_format == "fp16")
        require_written(out_dir / path.name)
