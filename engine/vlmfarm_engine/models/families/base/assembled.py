"""Parts for a checkpoint that comes with its own code. We assemble it from transformers' modules instead.

Most such models are a SigLIP tower in front of a language model, whose settings lie at the top level of config.json.
"""

import copy
import json
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, Qwen2Tokenizer, SiglipVisionConfig, TokenizersBackend
from transformers.models.siglip.modeling_siglip import SiglipEncoder, SiglipVisionEmbeddings

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.compat.transformers import forget_remote_class, with_attention
from vlmfarm_engine.models.families.base.configs import Configs
from vlmfarm_engine.models.families.base.exporter import Exporter
from vlmfarm_engine.models.families.base.prompter import Prompter
from vlmfarm_engine.models.families.base.torch_model import TorchModel
from vlmfarm_engine.system.errors import wrap_errors

# optimum-intel reads config.json through transformers, which knows none of these model types. A bundle has this class
# for it, in place of the checkpoint's code.
CONFIG_MODULE = '''"""Lets transformers read config.json. Written by vlmfarm."""

from transformers import {text_config}, SiglipVisionConfig


class BundleConfig({text_config}):
    model_type = "{model_type}"

    def __init__(self, vision_config=None, **kwargs):
        super().__init__(**kwargs)
        self.vision_config = SiglipVisionConfig(**(vision_config or {{}}))
        self.patch_size = self.vision_config.patch_size
'''


@dataclass(frozen=True)
class Processor:
    tokenizer: Any
    image_processor: Any


class AssembledConfigs(Configs):
    @abstractmethod
    def vision_settings(self) -> dict[str, Any]:
        """The arguments of `SiglipVisionConfig`."""

    @property
    def language_type(self) -> str:
        return "qwen2"

    @cached_property
    def model(self) -> Any:
        with wrap_errors("Cannot use config.json"):
            return AutoConfig.for_model(
                self.language_type, **without(self.settings, "model_type", "auto_map", "vision_config")
            )

    @property
    def text(self) -> Any:
        return self.model

    @cached_property
    def vision(self) -> Any:
        with wrap_errors("Cannot use the vision tower's config"):
            settings = self.vision_settings()
            if not (kind := settings.get("model_type") or "siglip").startswith(("siglip", "idefics")):
                raise VlmfarmError(ErrorCode.UNSUPPORTED_MODEL, f"The vision tower is {kind!r}, not SigLIP.")
            return SiglipVisionConfig(**without(settings, "model_type", "auto_map"))


class AssembledPrompter(Prompter):
    @abstractmethod
    def load_image_processor(self) -> Any:
        """An object whose `to_dict()` gives the bundle's preprocessor_config.json."""

    def load_processor(self) -> Any:
        # Not AutoTokenizer: the class that tokenizer_config.json names may be the checkpoint's own.
        reader = TokenizersBackend if (self.configs.folder / "tokenizer.json").is_file() else Qwen2Tokenizer
        tokenizer = reader.from_pretrained(self.configs.folder)
        forget_remote_class(tokenizer)
        return Processor(tokenizer, self.load_image_processor())


class AssembledTorchModel(TorchModel):
    configs: AssembledConfigs

    @abstractmethod
    def assemble(self, language: Any) -> nn.Module:
        """The whole model around a causal language model, with the checkpoint's names."""

    def build(self) -> nn.Module:
        self._language = AutoModelForCausalLM.from_config(
            copy.deepcopy(self.configs.model), dtype=torch.float32, attn_implementation="sdpa"
        )
        return self.assemble(self._language)

    def current_names(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The checkpoint's own code chose them, so they never change."""
        return dict(tensors)

    def final_logits(self, head_output: Tensor) -> Tensor:
        return head_output

    @property
    def decoder(self) -> Any:
        return self._language.model

    @property
    def head(self) -> nn.Linear:
        return cast(nn.Linear, self._language.lm_head)


class AssembledExporter(Exporter):
    config_module = CONFIG_MODULE

    def vision_settings(self) -> dict[str, Any]:
        return dict(self.configs.vision.to_diff_dict())

    def export_config(self, model: TorchModel, out_dir: Path) -> None:
        """Written with the processor, since the config of another tool's export names the checkpoint's code too."""

    def export_processor(self, out_dir: Path) -> Any:
        processor = self.prompter.served_processor()
        processor.tokenizer.save_pretrained(out_dir)
        _write_json(out_dir / "preprocessor_config.json", processor.image_processor.to_dict())
        own_class = {"AutoConfig": "configuration_bundle.BundleConfig"}
        settings = self.configs.settings | {"vision_config": self.vision_settings(), "auto_map": own_class}
        _write_json(out_dir / "config.json", settings)
        code = self.config_module.format(
            model_type=settings["model_type"], text_config=type(self.configs.text).__name__
        )
        (out_dir / "configuration_bundle.py").write_text(code, encoding="utf-8")
        return processor.tokenizer


class SiglipTower(nn.Module):
    """SigLIP up to its last layer's output, with positions that the caller chooses, as in NaViT."""

    def __init__(self, config: Any, layers: int) -> None:
        super().__init__()
        config = with_attention(config, "sdpa")
        config.num_hidden_layers = layers
        self.embeddings = SiglipVisionEmbeddings(config)
        self.encoder = SiglipEncoder(config)

    def encode(self, pixel_values: Tensor, position_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        patches = self.embeddings.patch_embedding(pixel_values).flatten(2).transpose(1, 2)
        hidden = patches + self.embeddings.position_embedding(position_ids)
        for layer in self.encoder.layers:
            hidden = layer(hidden, attention_mask)
        return cast(Tensor, hidden)


def without(settings: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: copy.deepcopy(value) for key, value in settings.items() if key not in keys}


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
