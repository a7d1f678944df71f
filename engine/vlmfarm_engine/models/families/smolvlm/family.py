"""Idefics3, SmolVLM and SmolVLM2: a picture is square tiles and an overview, each of a fixed number of tokens."""

import hashlib
import math
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import openvino as ov
import torch
from torch import Tensor, nn
from transformers import AutoImageProcessor
from transformers.image_utils import SizeDict

from vlmfarm_engine.models.families.base.configs import Configs
from vlmfarm_engine.models.families.base.exporter import Exporter
from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.families.base.feeder import GraphFeeder
from vlmfarm_engine.models.families.base.prompter import Inputs, Prompter, require_pixels
from vlmfarm_engine.models.families.base.torch_model import TorchModel
from vlmfarm_engine.models.families.base.tracing import export_module
from vlmfarm_engine.models.graphs.compiled import CompiledGraphs, input_named

VISION = "vision_embeddings"
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m['role'] | capitalize }}"
    "{{ (':' if m['content'].startswith('<image>') else ': ') + m['content'] + '<end_of_utterance>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


class SmolVlmConfigs(Configs):
    @cached_property
    def tile_size(self) -> int:
        images = AutoImageProcessor.from_pretrained(self.folder, trust_remote_code=False)
        return int(images.max_image_size["longest_edge"])

    @cached_property
    def whole_tile_inputs(self) -> dict[str, Tensor]:
        """What a vision graph by optimum-cli takes besides the pixels."""
        vision = self.vision
        side, learnt_side = self.tile_size // vision.patch_size, vision.image_size // vision.patch_size
        steps = torch.arange(side) * learnt_side // side
        return {
            "patch_attention_mask": torch.ones(1, side, side, dtype=torch.bool),
            "patch_position_ids": (steps[:, None] * learnt_side + steps).view(1, -1),
        }


class SmolVlmPrompter(Prompter):
    configs: SmolVlmConfigs

    def load_processor(self) -> Any:
        processor = super().load_processor()
        # Without processor_config.json, which trainers often leave out, the processor would guess this.
        patches = (self.configs.tile_size // self.configs.vision.patch_size) ** 2
        processor.image_seq_len = patches // self.configs.model.scale_factor**2
        return processor

    @property
    def picture_marker(self) -> str:
        return str(self.processor.image_token)

    def default_template(self) -> str | None:
        return _TEMPLATE if "<end_of_utterance>" in self.tokenizer.get_added_vocab() else None

    def limit_pixels(self, images: Any, max_pixels: int | None) -> None:
        """Every picture is scaled to one longest edge, so a square one gets the most."""
        if max_pixels is not None and max_pixels != self._most_pixels(images):
            require_pixels(max_pixels, self.configs.tile_size**2)
            images.size = SizeDict(
                longest_edge=math.isqrt(max_pixels) // self.configs.tile_size * self.configs.tile_size
            )

    @property
    def max_pixels(self) -> int:
        return self._most_pixels(self.processor.image_processor)

    def _most_pixels(self, images: Any) -> int:
        tiles = math.ceil(images.size["longest_edge"] / self.configs.tile_size) if images.do_image_splitting else 1
        return (tiles * self.configs.tile_size) ** 2


class SmolVlmTorchModel(TorchModel):
    @property
    def decoder(self) -> Any:
        return self.module.model.text_model

    def image_features(self, inputs: Inputs) -> Tensor:
        tower, connector = self.module.model.vision_model, self.module.model.connector
        return _by_tile(inputs, lambda tile: connector(tower(tile).last_hidden_state)[0])


class SmolVlmFeeder(GraphFeeder):
    configs: SmolVlmConfigs

    def image_features(self, graphs: CompiledGraphs, inputs: Inputs) -> Tensor:
        fixed = self.configs.whole_tile_inputs
        return _by_tile(inputs, lambda tile: graphs.run(VISION, pixel_values=tile, **fixed)[0][0])


class SmolVlmExporter(Exporter):
    configs: SmolVlmConfigs

    def export_vision(self, model: TorchModel, out_dir: Path) -> None:
        tile = torch.zeros(1, 3, self.configs.tile_size, self.configs.tile_size)
        export_module(_TileEncoder(model.module, tile), out_dir, VISION, {"pixel_values": tile}, {"pixel_values": [0]})

    def fix_graph(self, graph: ov.Model) -> None:
        """optimum-cli's vision graph takes patch positions, which its runtime gets wrong. Put them inside."""
        if port := input_named(graph, "patch_position_ids"):
            positions = ov.opset13.constant(
                self.configs.whole_tile_inputs["patch_position_ids"].numpy(), port.element_type
            )
            for consumer in port.target_inputs:
                consumer.replace_source_output(positions.output(0))
            graph.remove_parameter(port.node)


class SmolVlm(Family):
    name = "smolvlm"
    configs_class = SmolVlmConfigs
    prompter_class = SmolVlmPrompter
    torch_model_class = SmolVlmTorchModel
    exporter_class = SmolVlmExporter
    feeder_class = SmolVlmFeeder


class _TileEncoder(nn.Module):
    """Takes pixels alone, so that no runtime can give it wrong patch positions, as optimum-intel 2.4 would.

    The processor always fills a whole tile, so every tile has the same positions and no patch is masked.
    """

    def __init__(self, model: Any, tile: Tensor) -> None:
        super().__init__()
        self.vision_model = model.model.vision_model
        self.connector = model.model.connector
        self.patch_positions = _patch_positions(self.vision_model.embeddings, tile)

    def forward(self, pixel_values: Tensor) -> Tensor:
        tower = self.vision_model
        patches = tower.embeddings.patch_embedding(pixel_values).flatten(2).transpose(1, 2)
        hidden = patches + tower.embeddings.position_embedding(self.patch_positions)
        features: Tensor = self.connector(tower.post_layernorm(tower.encoder(inputs_embeds=hidden).last_hidden_state))
        return features


def _patch_positions(embeddings: Any, tile: Tensor) -> Tensor:
    """The positions that the PyTorch model looks up for a whole tile."""
    side = tile.shape[-1] // embeddings.patch_size
    seen: list[Tensor] = []
    with embeddings.position_embedding.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        embeddings.patch_embedding.float()
        embeddings(tile, torch.ones(1, side, side, dtype=torch.bool))
    return seen[0]


def _by_tile(inputs: Inputs, encode: Callable[[Tensor], Tensor]) -> Tensor:
    """One at a time, so that memory does not follow their number. A page's blank tiles are encoded once."""
    tiles = inputs["pixel_values"][0].split(1)
    digests = [hashlib.sha256(tile.numpy().tobytes()).digest() for tile in tiles]
    features = {digest: encode(tile) for digest, tile in dict(zip(digests, tiles, strict=True)).items()}
    return torch.cat([features[digest] for digest in digests])
