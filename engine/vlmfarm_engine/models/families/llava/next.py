"""LLaVA-NeXT: an overview and a grid of views, without the padding and with a newline after each row of patches."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from transformers.models.llava_next.modeling_llava_next import image_size_to_num_patches

from vlmfarm_engine.compat.transformers import pack_grid_views
from vlmfarm_engine.models.families.base.configs import Configs
from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.families.base.feeder import GraphFeeder
from vlmfarm_engine.models.families.base.prompter import Inputs
from vlmfarm_engine.models.families.base.torch_model import TorchModel
from vlmfarm_engine.models.families.llava.family import LlavaExporter, LlavaPrompter, ProjectedTower
from vlmfarm_engine.models.graphs.compiled import CompiledGraphs


class LlavaNextTorchModel(TorchModel):
    def image_features(self, inputs: Inputs) -> Tensor:
        return _encode(self.configs, inputs, ProjectedTower(self.module), self.module.model.image_newline)


class LlavaNextFeeder(GraphFeeder):
    def image_features(self, graphs: CompiledGraphs, inputs: Inputs) -> Tensor:
        def tower(views: Tensor) -> Tensor:
            return graphs.run("vision_embeddings", pixel_values=views)[0]

        return _encode(self.configs, inputs, tower, torch.tensor(self.configs.model.image_newline))


class LlavaNextExporter(LlavaExporter):
    def export_config(self, model: TorchModel, out_dir: Path) -> None:
        self.configs.model.image_newline = model.module.model.image_newline.tolist()  # where the runtimes look for it
        super().export_config(model, out_dir)


class LlavaNext(Family):
    name = "llava_next"
    prompter_class = LlavaPrompter
    torch_model_class = LlavaNextTorchModel
    exporter_class = LlavaNextExporter
    feeder_class = LlavaNextFeeder


def _encode(configs: Configs, inputs: Inputs, tower: Callable[[Tensor], Tensor], newline: Tensor) -> Tensor:
    """The processor pads every picture to the same number of views. Only the real ones go through `tower`."""
    grids, side = configs.model.image_grid_pinpoints, configs.vision.image_size
    counts = [image_size_to_num_patches(size, grids, side) for size in inputs["image_sizes"]]
    views = torch.cat([padded[:count] for padded, count in zip(inputs["pixel_values"], counts, strict=True)])
    return torch.cat(pack_grid_views(configs.model, tower(views).split(counts), inputs["image_sizes"], newline))
