"""PyTorch modules to OpenVINO graphs, through optimum-intel's exporter."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import openvino as ov
from optimum.exporters.openvino import model_configs
from optimum.exporters.openvino.base import OpenVINOConfig
from optimum.utils import NormalizedConfig
from torch import Tensor, nn
from transformers import PreTrainedConfig

from vlmfarm_core.errors import ErrorCode
from vlmfarm_engine.compat.optimum import add_position_axes, export_graph, text_embeddings_config
from vlmfarm_engine.models.graphs.files import graph_path
from vlmfarm_engine.system.errors import wrap_errors

# What optimum-cli records in a language model that it compresses: it keeps fp16 activations in range on a GPU.
LANGUAGE_RUNTIME_OPTIONS = {"ACTIVATIONS_SCALE_FACTOR": "8.0"}


def export_part(
    module: nn.Module,
    export_config: Any,
    out_dir: Path,
    part: str,
    fix_graph: Callable[[ov.Model], None] = lambda _: None,
) -> None:
    """Write `openvino_<part>_model.xml` as one of optimum-intel's export configs describes it, after `fix_graph`."""
    path = graph_path(out_dir, part)
    stateful = getattr(export_config, "use_past", False)
    if stateful:
        export_config.runtime_options = LANGUAGE_RUNTIME_OPTIONS
    with wrap_errors(f"Cannot export {path.name}", ErrorCode.EXPORT_FAILED):
        export_graph(module, export_config, path, stateful, fix_graph)


def export_module(
    module: nn.Module,
    out_dir: Path,
    part: str,
    example: Mapping[str, Tensor],
    dynamic_axes: Mapping[str, Sequence[int]],
    outputs: Sequence[str] = ("last_hidden_state",),
) -> None:
    """Export a module of our own. `example` has the arguments of its `forward`, whose names the inputs take."""
    module.config = PreTrainedConfig()
    export_part(module, _ModuleConfig(example, dynamic_axes, outputs), out_dir, part)


def export_language(decoder: Any, head: nn.Linear, out_dir: Path, like: str, position_axes: int = 1) -> None:
    """Writes the text embeddings, and the stateful graph on `inputs_embeds`.

    `like` is a model type that optimum-intel knows, with the same key/value cache.
    """
    decoder.embed_tokens.config = decoder.config
    export_part(decoder.embed_tokens, text_embeddings_config(like, decoder.config), out_dir, "text_embeddings")
    export_config = model_configs.get_vlm_text_generation_config(like, decoder.config, "int64", "fp32")
    if position_axes > 1:
        add_position_axes(export_config, position_axes)
    export_part(_LanguageModel(decoder, head), export_config, out_dir, "language")


class _LanguageModel(nn.Module):
    """Has the attributes of a `...ForCausalLM`, which optimum-intel's patches look for."""

    def __init__(self, decoder: Any, head: nn.Linear) -> None:
        super().__init__()
        self.model = decoder
        self.lm_head = head
        self.config = decoder.config

    def forward(
        self,
        attention_mask: Tensor,
        position_ids: Tensor,
        past_key_values: Any,
        inputs_embeds: Tensor,
        use_cache: bool = True,
    ) -> dict[str, Any]:
        output = self.model(
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=past_key_values,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
        )
        return {"logits": self.lm_head(output.last_hidden_state), "past_key_values": output.past_key_values}


class _ModuleConfig(OpenVINOConfig):  # type: ignore[misc]
    NORMALIZED_CONFIG_CLASS = NormalizedConfig

    def __init__(
        self, example: Mapping[str, Tensor], dynamic_axes: Mapping[str, Sequence[int]], outputs: Sequence[str]
    ) -> None:
        super().__init__(PreTrainedConfig())
        self._example = example
        self._dynamic_axes = dynamic_axes
        self._outputs = outputs

    @property
    def inputs(self) -> dict[str, dict[int, str]]:
        return {name: {axis: f"{name}_{axis}" for axis in self._dynamic_axes.get(name, ())} for name in self._example}

    @property
    def outputs(self) -> dict[str, dict[int, str]]:
        return {name: {} for name in self._outputs}

    def generate_dummy_inputs(self, **_: Any) -> dict[str, Tensor]:
        return dict(self._example)
