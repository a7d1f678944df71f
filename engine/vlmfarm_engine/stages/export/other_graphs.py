"""Int8 without data: for every graph but the language model's, and for a working copy of a large one."""

from pathlib import Path

import nncf

from vlmfarm_engine.compat.nncf import compress_weights_quietly
from vlmfarm_engine.models.graphs.compiled import core, save_graph
from vlmfarm_engine.models.graphs.files import LANGUAGE_GRAPH, model_graphs


def compress_other_graphs(float_export: Path, out_dir: Path, weight_format: str) -> None:
    """A recipe that keeps the language model in float keeps these in float too."""
    for path in model_graphs(float_export):
        if path.name == LANGUAGE_GRAPH:
            continue
        graph = core.read_model(path)
        if weight_format not in ("fp32", "fp16"):
            graph = compress_weights_quietly(graph, mode=nncf.CompressWeightsMode.INT8_SYM)
        save_graph(graph, out_dir / path.name, to_fp16=weight_format == "fp16")


def compress_language_graph(float_export: Path, out_dir: Path) -> None:
    graph = core.read_model(float_export / LANGUAGE_GRAPH)
    save_graph(compress_weights_quietly(graph, mode=nncf.CompressWeightsMode.INT8_ASYM), out_dir / LANGUAGE_GRAPH)
