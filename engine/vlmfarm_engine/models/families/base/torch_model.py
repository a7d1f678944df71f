"""The PyTorch model: building it, loading its weights, and finding its parts."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText

from vlmfarm_core.errors import ErrorCode
from vlmfarm_engine.compat.transformers import with_current_names, with_forwards, without_ignored
from vlmfarm_engine.models.experts import layer_weights
from vlmfarm_engine.models.families.base.configs import Configs
from vlmfarm_engine.models.families.base.prompter import Inputs
from vlmfarm_engine.models.families.base.weights import assign_tensors, read_tensors, refuse_tensors, with_tied
from vlmfarm_engine.system.errors import wrap_errors


class _InnerOutput(tuple[Tensor]):
    """Stands in for what a model without its head returns."""

    def __new__(cls, hidden: Tensor) -> Self:
        return super().__new__(cls, [hidden])

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


class TorchModel:
    """It has no weights until `load` is called."""

    attention: ClassVar[str | dict[str, str]] = "sdpa"

    def __init__(self, configs: Configs) -> None:
        self.configs = configs
        with (
            wrap_errors("Cannot build the model that config.json describes"),
            init_empty_weights(include_buffers=False),
        ):
            self.module: Any = self.build()

    def load(self, tensors: Mapping[str, Tensor] | None = None) -> Self:
        """Strictly. By default from the checkpoint, memory-mapped in their stored type."""
        tensors = read_tensors(self.configs.folder) if tensors is None else tensors
        refuse_tensors(
            "stores each expert apart. Save it with save_pretrained(save_original_format=False), which stacks them",
            [name for name in tensors if ".experts.0." in name],
            ErrorCode.UNSUPPORTED_MODEL,
        )
        named = self.current_names(tensors)
        assign_tensors(self.module, with_tied(self.adapt_tensors(named), self.tied_weights()))
        return self

    def image_features(self, inputs: Inputs) -> Tensor:
        """See `Embedder`. The modules must compute in float32."""
        encode = self.module.model.get_image_features
        taken = {name: inputs[name] for name in inspect.signature(encode).parameters if name in inputs}
        features = encode(**taken).pooler_output
        return torch.cat([own.flatten(0, -2) for own in ([features] if torch.is_tensor(features) else features)])

    def build(self) -> Any:
        """The whole model, with no weights yet."""
        return AutoModelForImageTextToText.from_config(
            copy.deepcopy(self.configs.model),
            dtype=torch.float32,
            attn_implementation=self.attention,
            trust_remote_code=False,
        )

    def current_names(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The same tensors, whichever version of transformers named them."""
        return without_ignored(self.module, with_current_names(self.module, tensors))

    def adapt_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """From the checkpoint's tensors to those that `module` takes."""
        return tensors

    def tied_weights(self) -> dict[str, str]:
        # transformers 4.52 saved the flag in `text_config` alone, where today's models do not look for it.
        text = self.configs.settings.get("text_config") or {}
        is_tied = getattr(self.configs.model, "tie_word_embeddings", False) or text.get("tie_word_embeddings")
        return dict([self.head_and_table_names()]) if is_tied else {}

    def head_and_table_names(self) -> tuple[str, str]:
        names = {module: f"{name}.weight" for name, module in self.module.named_modules()}
        return names[self.head], names[self.decoder.embed_tokens]

    @property
    def decoder(self) -> Any:
        """The module with `embed_tokens`, `layers` and `norm`."""
        return self.module.model.language_model

    @property
    def head(self) -> nn.Linear:
        head: nn.Linear = self.module.lm_head
        return head

    def embed_tokens(self, ids: Tensor) -> Tensor:
        embeds: Tensor = self.decoder.embed_tokens(ids)
        return embeds

    def decoder_arguments(self, embeds: Tensor, positions: Tensor) -> dict[str, Any]:
        """For `decoder`'s own forward pass, from embeds [1, tokens, width] and positions [axes, 1, tokens]."""
        return {"inputs_embeds": embeds, "position_ids": positions[0] if len(positions) == 1 else positions}

    def sees_whole_pictures(self, layer: int) -> bool:
        """Whether a picture's tokens attend to its later tokens too."""
        return False

    def final_logits(self, head_output: Tensor) -> Tensor:
        """Some models scale or cap them, so the model's own code runs, with all before that point left out."""
        skipped = {"model": lambda *_, **__: _InnerOutput(head_output[None]), "lm_head": lambda _, same: same}
        logits: Tensor = with_forwards(self.module, skipped)(return_dict=True).logits[0]
        return logits

    @property
    def projection_widths(self) -> set[int]:
        """The numbers of inputs that the layers' projections have."""
        return {weight.shape[-1] for layer in self.decoder.layers for weight in layer_weights(layer).values()}
