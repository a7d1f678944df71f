"""MiniCPM-V: an overview and slices of each picture through SigLIP and a resampler into the language model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.models.families.base.assembled import (
    AssembledConfigs,
    AssembledExporter,
    AssembledPrompter,
    AssembledTorchModel,
)
from vlmfarm_engine.models.families.base.configs import Configs
from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.families.base.feeder import GraphFeeder
from vlmfarm_engine.models.families.base.prompter import Inputs
from vlmfarm_engine.models.families.base.torch_model import TorchModel
from vlmfarm_engine.models.families.base.tracing import export_module
from vlmfarm_engine.models.families.minicpmv import LANGUAGE_TYPES
from vlmfarm_engine.models.families.minicpmv.slices import Slicer
from vlmfarm_engine.models.families.minicpmv.vision import NavitTower, Resampler, patch_positions, sincos_positions
from vlmfarm_engine.models.graphs.compiled import CompiledGraphs

PLACEHOLDER = "<unk>"


class MiniCpmConfigs(AssembledConfigs):
    @property
    def queries(self) -> int:
        """The image tokens of one view."""
        return int(self.settings.get("query_num", 64))

    @property
    def language_type(self) -> str:
        return LANGUAGE_TYPES[str(self.settings.get("version") or "2.6")]

    def vision_settings(self) -> dict[str, Any]:
        return dict(self.settings["vision_config"])


class MiniCpmPrompter(AssembledPrompter):
    configs: MiniCpmConfigs
    markers = ("<image>./</image>", PLACEHOLDER, "<image>", "</image>", "<slice>", "</slice>")

    @property
    def image_token_id(self) -> int:
        return int(self.tokenizer.convert_tokens_to_ids(PLACEHOLDER))

    def load_processor(self) -> Any:
        processor = super().load_processor()
        for token in self.markers[1:]:
            if processor.tokenizer.tokenize(token) != [token]:
                raise VlmfarmError(ErrorCode.INVALID_MODEL, f"The tokenizer is not MiniCPM-V's: it has no {token}.")
        return processor

    def load_image_processor(self) -> Slicer:
        return Slicer(
            **self.configs.read_json("preprocessor_config.json") | {"image_size": self.configs.vision.image_size}
        )

    def process(self, text: str, pictures: list[Image]) -> Inputs:
        """`pixel_values` is a list, since views differ in size."""
        slicer: Slicer = self.processor.image_processor
        room = PLACEHOLDER * self.configs.queries
        prompt, *rest = text.split(self.markers[0])
        views = []
        for index, (picture, after) in enumerate(zip(pictures, rest, strict=True)):
            overview, rows = slicer.cut(picture)
            views += [overview, *(view for row in rows for view in row)]
            if self.configs.settings.get("use_image_id", True):
                prompt += f"<image_id>{index}</image_id>"
            prompt += f"<image>{room}</image>" + "\n".join(f"<slice>{room}</slice>" * len(row) for row in rows) + after
        inputs = self.tokenize(prompt)
        return inputs | {"pixel_values": views} if views else inputs


class MiniCpmTorchModel(AssembledTorchModel):
    configs: MiniCpmConfigs

    def assemble(self, language: Any) -> nn.Module:
        vision = self.configs.vision
        tower = NavitTower(
            vision, vision.num_hidden_layers - bool(self.configs.settings.get("drop_vision_last_layer", True))
        )
        resampler = Resampler(self.configs.queries, vision.hidden_size, self.configs.model.hidden_size)
        return nn.ModuleDict({"llm": language, "vpm": tower, "resampler": resampler})

    def adapt_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return Resampler.as_linear_layers(tensors, "resampler.")

    def image_features(self, inputs: Inputs) -> Tensor:
        return _encode(self.configs, inputs, self.module.vpm, self.module.resampler)


class MiniCpmFeeder(GraphFeeder):
    def image_features(self, graphs: CompiledGraphs, inputs: Inputs) -> Tensor:
        return _encode(
            self.configs,
            inputs,
            lambda **feed: graphs.run("vision_embeddings", **feed)[0],
            lambda **feed: graphs.run("resampler", **feed)[0],
        )


class MiniCpmExporter(AssembledExporter):
    def export_vision(self, model: TorchModel, out_dir: Path) -> None:
        side = self.configs.vision.patch_size
        example = _tower_inputs(self.configs, torch.zeros(3, 2 * side, 3 * side))
        axes = {"pixel_values": [0, 2, 3], "patch_attention_mask": [0, 1, 2], "position_ids": [0, 1]}
        export_module(model.module.vpm, out_dir, "vision_embeddings", example, axes)
        example = _resampler_inputs(self.configs, torch.zeros(1, 6, self.configs.vision.hidden_size), 2, 3)
        export_module(model.module.resampler, out_dir, "resampler", example, dict.fromkeys(example, (0, 1)))


class MiniCpmV(Family):
    name = "minicpmv"
    configs_class = MiniCpmConfigs
    prompter_class = MiniCpmPrompter
    torch_model_class = MiniCpmTorchModel
    exporter_class = MiniCpmExporter
    feeder_class = MiniCpmFeeder


def _encode(configs: Configs, inputs: Inputs, tower: Callable[..., Tensor], resampler: Callable[..., Tensor]) -> Tensor:
    """One view at a time, which needs no padding."""
    features = []
    for view in inputs["pixel_values"]:
        patches = tower(**_tower_inputs(configs, view))
        features.append(resampler(**_resampler_inputs(configs, patches, *_patch_grid(configs, view)))[0])
    return torch.cat(features)


def _patch_grid(configs: Configs, view: Tensor) -> tuple[int, int]:
    return view.shape[1] // configs.vision.patch_size, view.shape[2] // configs.vision.patch_size


def _tower_inputs(configs: Configs, view: Tensor) -> dict[str, Tensor]:
    positions = patch_positions(*_patch_grid(configs, view), configs.vision.image_size // configs.vision.patch_size)
    return {
        "pixel_values": view[None],
        "patch_attention_mask": torch.ones(1, 1, len(positions)),
        "position_ids": positions[None],
    }


def _resampler_inputs(configs: Configs, patches: Tensor, rows: int, columns: int) -> dict[str, Tensor]:
    return {
        "image_feature": patches,
        "pos_embed": sincos_positions(rows, columns, configs.model.hidden_size)[:, None],
        "key_padding_mask": torch.zeros(1, rows * columns),
    }
