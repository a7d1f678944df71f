"""`method: nncf`: optimum-cli's weight-compression flags, run by NNCF."""

import math
from collections.abc import Sequence
from typing import Any

import nncf
import numpy as np
import openvino as ov
from openvino import opset13 as ops

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.manifest import Layer
from vlmfarm_core.spec import FIXED_GROUP_SIZES, GROUP_SIZES, NNCF_ALGORITHMS, Quantization
from vlmfarm_engine.compat.nncf import compress_weights_quietly, recording_awq_targets
from vlmfarm_engine.compat.openvino import decompression_of
from vlmfarm_engine.models.families.base.feeder import GraphFeeder
from vlmfarm_engine.models.graphs.weights import Weight, graph_weights
from vlmfarm_engine.models.prompt import Prompt
from vlmfarm_engine.stages.compress.plan import largest_group_size
from vlmfarm_engine.stages.export.activations import quantize_activations

_FLOAT_FORMATS: dict[str, type[np.floating[Any]]] = {"fp32": np.float32, "fp16": np.float16}
_WITHOUT_DATA = ("int8", "mxfp4", "nvfp4", "fp4", "mxfp8_e4m3", "fp8_e4m3")
_NO_LAYERS = 1e-12  # NNCF reads a ratio of 0 as "not given"


def compress_with_nncf(
    language_graph: ov.Model, recipe: Quantization, feeder: GraphFeeder, prompts: Sequence[Prompt]
) -> tuple[ov.Model, list[Layer]]:
    """Uses up `language_graph`. `prompts` may be empty unless the recipe `needs_data`."""
    if recipe.weight_format in _FLOAT_FORMATS:
        _convert_floats(language_graph, _FLOAT_FORMATS[recipe.weight_format])
        return language_graph, _layers(language_graph, recipe, set())
    options = _options(recipe, {weight.shape[1] for weight in graph_weights(language_graph)})
    feeds = [feeder.language_inputs(language_graph, prompt) for prompt in prompts if recipe.needs_data]
    if feeds and recipe.weight_format not in _WITHOUT_DATA:
        options |= {"dataset": nncf.Dataset(feeds), "subset_size": len(feeds)}
    try:
        with recording_awq_targets() as scaled:
            is_whole_mode = recipe.quant_mode is not None and recipe.quant_mode == recipe.vision_activations
            graph = language_graph if is_whole_mode else compress_weights_quietly(language_graph, **options)
    except (nncf.ValidationError, nncf.ParameterNotSupportedError, nncf.UnsupportedModelError) as error:
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, f"NNCF cannot run this recipe on this model: {error}") from error
    if recipe.quant_mode:
        graph = quantize_activations(graph, feeds, recipe)
    if graph.has_rt_info(["runtime_options", "KV_CACHE_PRECISION"]):  # optimum-cli sets it on float exports only
        kept = graph.get_rt_info("runtime_options").value
        del kept["KV_CACHE_PRECISION"]
        graph.set_rt_info(kept, "runtime_options")
    return graph, _layers(graph, recipe, scaled)


def _options(recipe: Quantization, widths: set[int]) -> dict[str, Any]:
    mode: str = recipe.weight_format
    if mode.startswith("int"):
        mode += "_sym" if recipe.sym or mode in ("int3", "int2") else "_asym"
    if recipe.weight_format == "int8":
        return {"mode": nncf.CompressWeightsMode(mode)}
    group_size, fallback = _grouping(recipe, widths)
    advanced = nncf.AdvancedCompressionParameters(group_size_fallback_mode=nncf.GroupSizeFallbackMode(fallback))
    if recipe.codebook:
        advanced.codebook = np.array(recipe.codebook, np.float32)
    if recipe.group_size_fallback is None:
        advanced.min_adjusted_group_size = GROUP_SIZES[-1]
    return {
        "mode": nncf.CompressWeightsMode(mode),
        "group_size": group_size,
        "ratio": recipe.ratio or _NO_LAYERS,
        "all_layers": recipe.all_layers,
        "backup_mode": recipe.backup_precision and nncf.BackupMode(recipe.backup_precision),
        "sensitivity_metric": recipe.sensitivity_metric and nncf.SensitivityMetric(recipe.sensitivity_metric),
        "advanced_parameters": advanced,
        **{name: getattr(recipe, name) for name in NNCF_ALGORITHMS},
    }


def _grouping(recipe: Quantization, widths: set[int]) -> tuple[int, str]:
    """The group size, and what becomes of a layer that it does not divide. Only `ignore` leaves one in float."""
    size = largest_group_size(recipe)
    is_ours_to_choose = recipe.group_size is None and recipe.weight_format not in FIXED_GROUP_SIZES
    if is_ours_to_choose and recipe.weight_format in ("fp4", "fp8_e4m3"):
        size = math.gcd(size, *widths)  # their backup precision has the same groups, which NNCF never adjusts
    fallback = recipe.group_size_fallback or ("adjust" if is_ours_to_choose else "error")
    if fallback == "error" and (misfits := sorted(width for width in widths if width % size)):
        raise VlmfarmError(
            ErrorCode.INVALID_REQUEST,
            f"{recipe.weight_format} in groups of {size} does not fit the language model's layers that are "
            f"{' and '.join(map(str, misfits))} wide. A size fits if it divides {math.gcd(*widths)}.",
        )
    return size, fallback


def _convert_floats(graph: ov.Model, dtype: type[np.floating[Any]]) -> None:
    for weight in graph_weights(graph):
        if weight.values.get_element_type() != ov.Type(np.dtype(dtype)):
            values = ops.constant(
                weight.rows().astype(dtype).reshape(weight.stored_shape), name=weight.values.get_friendly_name()
            )
            source = values if dtype is np.float32 else decompression_of(values)
            weight.consumer.input(weight.port).replace_source_output(source.output(0))


def _layers(graph: ov.Model, recipe: Quantization, scaled: set[str]) -> list[Layer]:
    weights = graph_weights(graph)
    corrected = {weight.name.rpartition(".")[0] for weight in weights if weight.is_adapter}

    def method(weight: Weight) -> str:
        if weight.is_float:
            return "none"
        ran = {
            "awq": weight.consumer.get_friendly_name() in scaled,
            "scale_estimation": recipe.scale_estimation and weight.bits < 8,
            "gptq": recipe.gptq and weight.bits < 8,
            "lora_correction": weight.name in corrected,
        }
        return "+".join(["nncf", *(name for name in NNCF_ALGORITHMS if ran[name])])

    return [
        Layer(name=weight.name, precision=weight.precision, group_size=weight.group_size, method=method(weight))
        for weight in weights
        if not weight.is_adapter
    ]
