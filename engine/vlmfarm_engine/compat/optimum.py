"""Changes to optimum-intel's exporter."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import openvino as ov
from optimum.exporters.openvino import convert, model_configs, model_patcher
from torch import nn

from vlmfarm_engine.compat.patching import replaced


def export_graph(
    module: nn.Module, export_config: Any, path: Path, stateful: bool, before_saving: Callable[[ov.Model], None]
) -> None:
    """optimum-intel's `export`, with patches.

    Reason for `save_model`: the exporter has no hook between tracing and saving, and changing a graph afterwards
    would write all its weights twice.
    Reason for `allow_skip_tracing_check`: the check traces twice more, only to compare placeholders. The verify
    stage compares real outputs.
    Reason for the experts' functions: they read weights that the tracer has copied to float32. Ours trace as they are.
    Reason for Phi-3's attention: it has the signature of an older transformers.
    Reason for the version limit: it is the last that optimum-intel tested, and the verify stage tests this one.
    """

    def save(graph: ov.Model, *arguments: Any) -> None:
        before_saving(graph)
        ov.save_model(graph, *arguments)

    def own_forward(part: nn.Module, *inputs: Any, **options: Any) -> Any:
        return type(part).forward(part, *inputs, **options)

    export_config.MAX_TRANSFORMERS_VERSION = None
    with (
        replaced(convert, "save_model", save),
        replaced(convert, "allow_skip_tracing_check", lambda *_: True),
        replaced(model_patcher, "lfm2_moe_experts_forward", own_forward),
        replaced(model_patcher, "patched_qwen3_5_moe_sparse_moe_block", own_forward),
        replaced(model_patcher, "_phi3_self_attn_sdpa_forward", own_forward),
    ):
        # With `patch_16bit_model`, weights of any float type go into the graph as stored, and no matmul is computed.
        convert.export(
            module, export_config, path, stateful=stateful, patch_16bit_model=True, library_name="transformers"
        )


def text_embeddings_config(model_type: str, config: Any) -> Any:
    """optimum-intel's `get_vlm_text_embeddings_config`.

    Reason: it copies a `partial` to a class without its `staticmethod`, and Python 3.14 binds that like a method.
    """
    decoder = model_configs.get_vlm_internal_text_generation_config(model_type, config, "int64", "fp32")
    factory = {"NORMALIZED_CONFIG_CLASS": staticmethod(decoder.NORMALIZED_CONFIG_CLASS)}
    embeddings = type("TextEmbeddingsConfig", (model_configs.InputEmbedOpenVINOConfig,), factory)
    return embeddings(config, task="feature-extraction", int_dtype="int64", float_dtype="fp32")


def add_position_axes(export_config: Any, axes: int) -> None:
    """Makes a text model's export config trace `position_ids` as [axes, batch, tokens].

    Reason: optimum-intel has such configs only for the model types that it knows.
    """
    example = export_config.generate_dummy_inputs()
    example["position_ids"] = example["position_ids"].repeat(axes, 1, 1)
    export_config.generate_dummy_inputs = lambda **_: example
    export_config.input_info_upd = {"position_ids": {1: "batch_size", 2: "sequence_length"}}
