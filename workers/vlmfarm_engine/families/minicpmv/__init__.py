"""MiniCPM-V 2.6: an overview and slices of each picture through SigLIP and a resampler into Qwen2."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.families.assembled import AssembledFamily
from vlmfarm_engine.families.base import Inputs
from vlmfarm_engine.families.graphs import Graphs
from vlmfarm_engine.families.minicpmv.slices import Slicer
from vlmfarm_engine.families.minicpmv.vision import NavitTower, Resampler, patch_positions, sincos_positions
from vlmfarm_engine.families.tracing import export_module

PLACEHOLDER = "<unk>"


class MiniCpmV(AssembledFamily):
    name = "minicpmv"
    markers = ("<image>./</image>",)

    @property
    def image_token_id(self) -> int:
        return int(self.tokenizer.convert_tokens_to_ids(PLACEHOLDER))

    @property
    def queries(self) -> int:
        """The image tokens of one view."""
        return int(self.settings.get("query_num", 64))

    def vision_settings(self) -> dict[str, Any]:
        return dict(self.settings["vision_config"])

    def load_processor(self) -> Any:
        processor = super().load_processor()
        for token in (PLACEHOLDER, "<image>", "</image>", "<slice>", "</slice>"):
            if processor.tokenizer.tokenize(token) != [token]:
                raise VlmfarmError(ErrorCode.INVALID_MODEL, f"The tokenizer is not MiniCPM-V's: it has no {token}.")
        return processor

    def load_image_processor(self) -> Slicer:
        return Slicer(**self.read_json("preprocessor_config.json") | {"image_size": self.vision_config.image_size})

    def process(self, text: str, pictures: list[Image]) -> Inputs:
        """`pixel_values` is a list, since views differ in size."""
        slicer: Slicer = self.processor.image_processor
        room = PLACEHOLDER * self.queries
        prompt, *rest = text.split(self.markers[0])
        views = []
        for index, (picture, after) in enumerate(zip(pictures, rest, strict=True)):
            overview, rows = slicer.cut(picture)
            views += [overview, *(view for row in rows for view in row)]
            if self.settings.get("use_image_id", True):
                prompt += f"<image_id>{index}</image_id>"
            prompt += f"<image>{room}</image>" + "\n".join(f"<slice>{room}</slice>" * len(row) for row in rows) + after
        inputs = {"input_ids": self.tokenizer(prompt, add_special_tokens=False, return_tensors="pt").input_ids}
        return inputs | {"pixel_values": views} if views else inputs

    def assemble(self, language: Any) -> nn.Module:
        vision = self.vision_config
        tower = NavitTower(vision, vision.num_hidden_layers - bool(self.settings.get("drop_vision_last_layer", True)))
        resampler = Resampler(self.queries, vision.hidden_size, self.config.hidden_size)
        return nn.ModuleDict({"llm": language, "vpm": tower, "resampler": resampler})

    def adapt_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return Resampler.unpack(tensors, "resampler.")

    def language_model(self, model: Any) -> Any:
        return model.llm

    def image_features(self, model: Any, inputs: Inputs) -> Tensor:
        return self._see(inputs, model.vpm, model.resampler)

    def graph_image_features(self, graphs: Graphs, inputs: Inputs) -> Tensor:
        return self._see(
            inputs,
            lambda **feed: graphs.run("vision_embeddings", **feed)[0],
            lambda **feed: graphs.run("resampler", **feed)[0],
        )

    def export_vision(self, model: Any, out_dir: Path) -> None:
        side = self.vision_config.patch_size
        example = self._tower_inputs(torch.zeros(3, 2 * side, 3 * side))
        axes = {"pixel_values": [0, 2, 3], "patch_attention_mask": [0, 1, 2], "position_ids": [0, 1]}
        export_module(model.vpm, out_dir, "vision_embeddings", example, axes)
        example = self._resampler_inputs(torch.zeros(1, 6, self.vision_config.hidden_size), 2, 3)
        export_module(model.resampler, out_dir, "resampler", example, dict.fromkeys(example, (0, 1)))

    def _see(self, inputs: Inputs, tower: Callable[..., Tensor], resampler: Callable[..., Tensor]) -> Tensor:
        """One view at a time, which needs no padding."""
        features = [
            resampler(**self._resampler_inputs(tower(**self._tower_inputs(view)), *self._grid(view)))[0]
            for view in inputs["pixel_values"]
        ]
        return torch.cat(features)

    def _grid(self, view: Tensor) -> tuple[int, int]:
        return view.shape[1] // self.vision_config.patch_size, view.shape[2] // self.vision_config.patch_size

    def _tower_inputs(self, view: Tensor) -> dict[str, Tensor]:
        edge = self.vision_config.image_size // self.vision_config.patch_size
        positions = patch_positions(*self._grid(view), edge)
        return {
            "pixel_values": view[None],
            "patch_attention_mask": torch.ones(1, 1, len(positions)),
            "position_ids": positions[None],
        }

    def _resampler_inputs(self, patches: Tensor, rows: int, columns: int) -> dict[str, Tensor]:
        return {
            "image_feature": patches,
            "pos_embed": sincos_positions(rows, columns, self.config.hidden_size)[:, None],
            "key_padding_mask": torch.zeros(1, rows * columns),
        }
