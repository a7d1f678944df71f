"""What nanoLLaVA and MiniCPM-V share: their checkpoints come with code, and we run transformers' parts instead.

Both are a SigLIP tower in front of Qwen2, whose settings lie at the top level of config.json.
"""

import copy
import json
from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import Qwen2Config, Qwen2ForCausalLM, Qwen2Tokenizer, SiglipVisionConfig, TokenizersBackend
from transformers.models.siglip.modeling_siglip import SiglipEncoder, SiglipVisionEmbeddings

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.families.base import Family
from vlmfarm_engine.families.failures import explained
from vlmfarm_engine.families.weights import assign_tensors, read_tensors

# optimum-intel reads config.json through transformers, which knows neither model type. A bundle has this class for
# it, in place of the checkpoint's code.
CONFIG_MODULE = '''"""Lets transformers read config.json. Written by vlmfarm."""

from transformers import Qwen2Config, SiglipVisionConfig


class BundleConfig(Qwen2Config):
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


class AssembledFamily(Family):
    served_by_genai = True

    @abstractmethod
    def vision_settings(self) -> dict[str, Any]:
        """The arguments of `SiglipVisionConfig`."""

    @abstractmethod
    def load_image_processor(self) -> Any:
        """An object whose `to_dict()` gives the bundle's preprocessor_config.json."""

    @abstractmethod
    def assemble(self, language: Any) -> nn.Module:
        """The whole model around a `Qwen2ForCausalLM`, with the checkpoint's names. It has no weights yet."""

    @abstractmethod
    def adapt_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """From the checkpoint's tensors to those that the assembled model takes."""

    def language_model(self, model: Any) -> Any:
        return model

    def read_json(self, name: str) -> dict[str, Any]:
        with explained(f"Cannot read {name}"):
            return dict(json.loads((self.folder / name).read_bytes()))

    @cached_property
    def settings(self) -> dict[str, Any]:
        return self.read_json("config.json")

    @cached_property
    def config(self) -> Any:
        with explained("Cannot use config.json"):
            return Qwen2Config(**_without(self.settings, "model_type", "auto_map", "vision_config"))

    @property
    def text_config(self) -> Any:
        return self.config

    @cached_property
    def vision_config(self) -> Any:
        with explained("Cannot use the vision tower's config"):
            settings = self.vision_settings()
            if not (kind := settings.get("model_type") or "siglip").startswith(("siglip", "idefics")):
                raise VlmfarmError(ErrorCode.UNSUPPORTED_MODEL, f"The vision tower is {kind!r}, not SigLIP.")
            return SiglipVisionConfig(**_without(settings, "model_type", "auto_map"))

    def load_processor(self) -> Any:
        # Not AutoTokenizer: the class that tokenizer_config.json names may be the checkpoint's own.
        reader = TokenizersBackend if (self.folder / "tokenizer.json").is_file() else Qwen2Tokenizer
        tokenizer = reader.from_pretrained(self.folder)
        tokenizer.init_kwargs.pop("auto_map", None)
        return Processor(tokenizer, self.load_image_processor())

    def chat_prompt(self, content: list[dict[str, str]]) -> str:
        """The templates take plain strings. A picture is the first of `markers`, on a line of its own."""
        turn = "".join(part.get("text", self.picture_marker) for part in content)
        chat = [{"role": "user", "content": turn}]
        return str(self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))

    def load_model(self) -> nn.Module:
        with explained("Cannot build the model that config.json describes"), init_empty_weights(include_buffers=False):
            config = copy.deepcopy(self.config)
            config._attn_implementation = "sdpa"
            model = self.assemble(Qwen2ForCausalLM(config))
        names = {module: f"{name}.weight" for name, module in model.named_modules()}
        tied = {names[self.head(model)]: names[self.decoder(model).embed_tokens]} if config.tie_word_embeddings else {}
        return assign_tensors(model, self.adapt_tensors(read_tensors(self.folder)), tied)

    def decoder(self, model: Any) -> Any:
        return self.language_model(model).model

    def head(self, model: Any) -> nn.Linear:
        return super().head(self.language_model(model))

    def export_config(self, model: Any, out_dir: Path) -> None:
        """Written with the processor, since the config of another tool's export names the checkpoint's code too."""

    def export_processor(self, out_dir: Path) -> tuple[Any, str | None]:
        processor = self.served_processor()
        processor.tokenizer.save_pretrained(out_dir)
        _write_json(out_dir / "preprocessor_config.json", processor.image_processor.to_dict())
        own_class = {"AutoConfig": "configuration_bundle.BundleConfig"}
        settings = self.settings | {"vision_config": self.vision_config.to_diff_dict(), "auto_map": own_class}
        _write_json(out_dir / "config.json", settings)
        code = CONFIG_MODULE.format(model_type=self.settings["model_type"])
        (out_dir / "configuration_bundle.py").write_text(code, encoding="utf-8")
        return processor.tokenizer, processor.tokenizer.chat_template


class SiglipTower(nn.Module):
    """SigLIP up to its last layer's output, with positions that the caller chooses, as in NaViT and Idefics."""

    def __init__(self, config: Any, layers: int) -> None:
        super().__init__()
        config = copy.deepcopy(config)
        config.num_hidden_layers, config._attn_implementation = layers, "sdpa"
        self.embeddings = SiglipVisionEmbeddings(config)
        self.encoder = SiglipEncoder(config)

    def encode(self, pixel_values: Tensor, position_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        patches = self.embeddings.patch_embedding(pixel_values).flatten(2).transpose(1, 2)
        hidden = patches + self.embeddings.position_embedding(position_ids)
        for layer in self.encoder.layers:
            hidden = layer(hidden, attention_mask)
        return cast(Tensor, hidden)


def _without(settings: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: copy.deepcopy(value) for key, value in settings.items() if key not in keys}


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
