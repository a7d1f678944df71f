"""A model's config files. Each is read when it is first needed."""

import json
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from vlmfarm_engine.system.errors import wrap_errors

GENERATION_CONFIG = "generation_config.json"


class Configs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def settings(self) -> dict[str, Any]:
        """config.json as it stands."""
        return self.read_json("config.json")

    @cached_property
    def model(self) -> Any:
        """The transformers config of the whole model."""
        with wrap_errors("Cannot use config.json"):
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    @property
    def text(self) -> Any:
        return self.model.text_config

    @property
    def vision(self) -> Any:
        return self.model.vision_config

    @property
    def context_length(self) -> int:
        """The most tokens of a prompt and its answer together."""
        return int(getattr(self.text, "max_position_embeddings", None) or sys.maxsize)

    @property
    def attention_layers(self) -> int:
        """Those with keys and values to page. Linear attention has a state of one size instead."""
        return int(
            self.text.num_hidden_layers - (getattr(self.text, "layer_types", None) or []).count("linear_attention")
        )

    @cached_property
    def generation(self) -> dict[str, Any]:
        return self.read_json(GENERATION_CONFIG) if (self.folder / GENERATION_CONFIG).is_file() else {}

    @property
    def generation_end_tokens(self) -> list[int]:
        """The only ones that GenAI and optimum-intel stop at."""
        return token_list(self.generation.get("eos_token_id"))

    def read_json(self, name: str) -> dict[str, Any]:
        with wrap_errors(f"Cannot read {name}"):
            return dict(json.loads((self.folder / name).read_bytes()))


def token_list(value: int | list[int] | None) -> list[int]:
    return [token for token in (value if isinstance(value, list) else [value]) if token is not None]
