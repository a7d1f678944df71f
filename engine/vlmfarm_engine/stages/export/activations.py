"""Static quantization of activations, by NNCF. It can pay only on a CPU with VNNI or AMX, so it is never a default."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import nncf
import openvino as ov
from torch import Tensor

from vlmfarm_core.errors import ErrorCode
from vlmfarm_core.spec import Quantization
from vlmfarm_engine.compat.nncf import quiet_nncf
from vlmfarm_engine.models.families.base.family import open_family
from vlmfarm_engine.models.families.base.feeder import Feed
from vlmfarm_engine.models.graphs.compiled import CompiledGraphs, core, save_graph, thread_settings
from vlmfarm_engine.models.graphs.files import graph_path
from vlmfarm_engine.models.graphs.weights import graph_weights
from vlmfarm_engine.samples.sample import Sample
from vlmfarm_engine.system.errors import wrap_errors

_MODES = {"int8": None, "f8e4m3": nncf.QuantizationMode.FP8_E4M3, "f8e5m2": nncf.QuantizationMode.FP8_E5M2}


def quantize_activations(graph: ov.Model, feeds: Sequence[Feed], recipe: Quantization) -> ov.Model:
    """Weights that are still floats are quantized to the activations' type."""
    mode = _MODES[recipe.vision_activations or "int8"]
    advanced = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.DISABLE)
    if recipe.smooth_quant_alpha is not None:
        advanced.smooth_quant_alphas.matmul = recipe.smooth_quant_alpha
    with quiet_nncf(), wrap_errors("NNCF cannot quantize this model's activations", ErrorCode.INVALID_REQUEST):
        return nncf.quantize(
            graph,
            nncf.Dataset(feeds),
            mode=mode,
            preset=nncf.QuantizationPreset.PERFORMANCE if recipe.sym or mode else nncf.QuantizationPreset.MIXED,
            subset_size=len(feeds),
            model_type=nncf.ModelType.TRANSFORMER,
            # PagedAttention takes floats, and its conversion looks for the cache right before the attention node.
            ignored_scope=nncf.IgnoredScope(types=["ScaledDotProductAttention"], validate=False),
            advanced_parameters=advanced,
        )


def quantize_vision(
    float_dir: Path, other_graphs_dir: Path, samples: Sequence[Sample], recipe: Quantization, out_dir: Path
) -> None:
    """Writes the graphs of `other_graphs_dir`, with those that multiply a picture by matrices quantized anew."""
    family, graphs = open_family(float_dir), _RecordingGraphs(float_dir)
    for sample in samples:
        family.feeder.image_features(graphs, family.prompter.encode(sample))
    shutil.copytree(other_graphs_dir, out_dir, dirs_exist_ok=True)
    for part, feeds in graphs.feeds.items():
        graph = core.read_model(graph_path(float_dir, part))
        if any(weight.consumer.get_type_name() == "MatMul" for weight in graph_weights(graph)):
            taken = {name for port in graph.inputs for name in port.names}
            own = [{name: feed[name].contiguous().numpy() for name in feed.keys() & taken} for feed in feeds]
            save_graph(quantize_activations(graph, own, recipe), graph_path(out_dir, part))


class _RecordingGraphs(CompiledGraphs):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, thread_settings())
        self.feeds: dict[str, list[dict[str, Tensor]]] = defaultdict(list)

    def run(self, part: str, **inputs: Tensor) -> list[Tensor]:
        self.feeds[part].append(inputs)
        return super().run(part, **inputs)
