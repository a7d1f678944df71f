"""Qwen3.5: Qwen3-VL's vision tower, before a language model most of whose layers have linear attention."""

import torch
from torch import Tensor

from vlmfarm_engine.models.families.base.prompter import Inputs
from vlmfarm_engine.models.families.qwen_vl.family import Qwen2Vl, QwenPrompter
from vlmfarm_engine.models.families.qwen_vl.qwen3 import Qwen3Feeder


class Qwen35Prompter(QwenPrompter):
    def positions(self, inputs: Inputs) -> Tensor:
        """The graph takes each token's place in the text as a further axis."""
        spatial = super().positions(inputs)
        return torch.cat([torch.arange(spatial.shape[1])[None], spatial])


class Qwen35(Qwen2Vl):
    name = "qwen3_5"
    prompter_class = Qwen35Prompter
    feeder_class = Qwen3Feeder


class Qwen35Moe(Qwen35):
    name = "qwen3_5_moe"
