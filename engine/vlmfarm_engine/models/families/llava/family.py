"""LLaVA 1.5: one square view of each picture through CLIP and a projector."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaTokenizer

from vlmfarm_engine.models.families.base.exporter import Exporter
from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.families.base.feeder import GraphFeeder
from vlmfarm_engine.models.families.base.prompter import Inputs, Prompter
from vlmfarm_engine.models.families.base.torch_model import TorchModel
from vlmfarm_engine.models.families.base.tracing import export_module
from vlmfarm_engine.models.graphs.compiled import CompiledGraphs

_VICUNA = (
    "{% for m in messages %}{% if m['role'] != 'system' %}{{ m['role'] | upper }}: {% endif %}"
    "{{ m['content'] + ' ' }}{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
_MISTRAL = (
    "{% for m in messages %}{% if m['role'] == 'user' %}{{ '[INST] ' + m['content'] + ' [/INST]' }}"
    "{% elif m['role'] == 'assistant' %}{{ ' ' + m['content'] + eos_token }}"
    "{% else %}{{ m['content'] + '\\n\\n' }}{% endif %}{% endfor %}"
)
_LLAMA_3 = (
    "{% for m in messages %}{{ '<|start_header_id|>' + m['role'] + '<|end_header_id|>\\n\\n' + m['content'] }}"
    "<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"
)


class LlavaPrompter(Prompter):
    def load_processor(self) -> Any:
        processor = super().load_processor()
        folder = self.configs.folder
        if (folder / "tokenizer.model").is_file() and not (folder / "tokenizer.json").is_file():
            # The class that transformers picks for a LLaVA drops the space that SentencePiece puts before a text.
            processor.tokenizer = LlamaTokenizer.from_pretrained(folder)
        # Older processors lack some of these, and would count the image tokens wrongly. The model's config has them.
        processor.patch_size = self.configs.vision.patch_size
        processor.vision_feature_select_strategy = self.configs.model.vision_feature_select_strategy
        processor.num_additional_image_tokens = int(self.configs.vision.model_type == "clip_vision_model")
        return processor

    def default_template(self) -> str | None:
        if chatml := super().default_template():
            return chatml
        if "<|start_header_id|>" in self.tokenizer.get_added_vocab():
            return _LLAMA_3
        return _MISTRAL if self.configs.text.model_type == "mistral" else _VICUNA


class LlavaTorchModel(TorchModel):
    def image_features(self, inputs: Inputs) -> Tensor:
        return ProjectedTower(self.module).forward(inputs["pixel_values"]).flatten(0, 1)


class LlavaFeeder(GraphFeeder):
    def image_features(self, graphs: CompiledGraphs, inputs: Inputs) -> Tensor:
        return graphs.run("vision_embeddings", pixel_values=inputs["pixel_values"])[0].flatten(0, 1)


class LlavaExporter(Exporter):
    def export_config(self, model: TorchModel, out_dir: Path) -> None:
        # optimum-intel takes a prompt with fewer image tokens than this, by default 576, for one of an older form.
        vision = self.configs.vision
        self.configs.model.image_seq_length = (vision.image_size // vision.patch_size) ** 2
        super().export_config(model, out_dir)

    def export_vision(self, model: TorchModel, out_dir: Path) -> None:
        side = self.configs.vision.image_size
        example = {"pixel_values": torch.zeros(1, 3, side, side)}
        export_module(ProjectedTower(model.module), out_dir, "vision_embeddings", example, {"pixel_values": [0, 2, 3]})


class Llava(Family):
    name = "llava"
    prompter_class = LlavaPrompter
    torch_model_class = LlavaTorchModel
    exporter_class = LlavaExporter
    feeder_class = LlavaFeeder


class ProjectedTower(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.vision_tower = model.model.vision_tower
        self.multi_modal_projector = model.model.multi_modal_projector
        layers = model.config.vision_feature_layer
        self.feature_layers = [layers] if isinstance(layers, int) else layers
        self.first_token = int(model.config.vision_feature_select_strategy == "default")

    def forward(self, pixel_values: Tensor) -> Tensor:
        states = self.vision_tower(pixel_values, output_hidden_states=True).hidden_states
        features = torch.cat([states[layer][:, self.first_token :] for layer in self.feature_layers], dim=-1)
        projected: Tensor = self.multi_modal_projector(features)
        return projected
