"""The language model as a chain of residual blocks, each of which can be run in steps and on other weights."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from vlmfarm_engine.compat.transformers import with_attention, with_projections
from vlmfarm_engine.models.families.base.torch_model import TorchModel
from vlmfarm_engine.models.matmul import linear

BATCH_TOKENS = 1024
"""Enough for the matmuls to run at full speed, and few enough for the activations to stay small."""


class AttentionBackend(Protocol):
    @property
    def positions(self) -> Tensor: ...

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor: ...


@dataclass(frozen=True)
class AttentionContext:
    """What attention needs besides the tokens themselves."""

    backend: AttentionBackend
    rotation: Any


@dataclass(frozen=True)
class Block:
    """One residual block: `hidden + output_projection(mix(norm(hidden)))`, with `hidden` [tokens, width].

    `mix` is the input projections and what combines their outputs: attention, or the MLP's gate.
    """

    index: int
    norm: Callable[[Tensor], Tensor]
    module: Any
    replaced: Mapping[str, Tensor] = field(default_factory=dict)
    observe: Callable[[str, Tensor], None] = lambda name, output: None
    """Sees each projection's output."""

    path: ClassVar[str]
    input_projections: ClassVar[tuple[str, ...]]
    output_projection: ClassVar[str]

    @property
    def projections(self) -> tuple[str, ...]:
        return *self.input_projections, self.output_projection

    def full_name(self, projection: str) -> str:
        return f"layers.{self.index}.{self.path}.{projection}"

    def weight(self, projection: str) -> Tensor:
        return self.replaced.get(projection, getattr(self.module, projection).weight)

    def bias(self, projection: str) -> Tensor | None:
        bias: Tensor | None = getattr(self.module, projection).bias
        return bias

    def with_weights(self, weights: Mapping[str, Tensor]) -> Self:
        return replace(self, replaced={**self.replaced, **weights})

    def project(self, projection: str, inputs: Tensor) -> Tensor:
        output = linear(inputs, self.weight(projection), self.bias(projection))
        self.observe(self.full_name(projection), output)
        return output

    def source_rows(self) -> Tensor:
        """For each input of the output projection, the row of the last input projection that it is linear in.

        A factor on that input can be folded into this row of `v_proj` or `up_proj`. Grouped heads share rows.
        """
        return torch.arange(self.weight(self.output_projection).shape[1])

    def mix(self, normed: Tensor, context: AttentionContext) -> Tensor:
        raise NotImplementedError

    def __call__(self, hidden: Tensor, context: AttentionContext) -> Tensor:
        return hidden + self.project(self.output_projection, self.mix(self.norm(hidden), context))


class AttentionBlock(Block):
    path, input_projections, output_projection = "self_attn", ("q_proj", "k_proj", "v_proj"), "o_proj"

    def source_rows(self) -> Tensor:
        values = torch.arange(len(self.weight("v_proj"))).view(-1, 1, self.module.head_dim)
        return values.expand(-1, self.weight("o_proj").shape[1] // values.numel(), -1).flatten()

    def mix(self, normed: Tensor, context: AttentionContext) -> Tensor:
        projections = {name: partial(self.project, name) for name in self.input_projections}
        attention = with_projections(self.module, {**projections, "o_proj": lambda inputs: inputs})
        mixed: Tensor = attention.forward(
            hidden_states=normed[None],
            position_embeddings=context.rotation,
            attention_mask=None,
            attend=lambda *heads: context.backend.attend(self.index, *heads),
        )[0][0]
        return mixed


class MlpBlock(Block):
    path, input_projections, output_projection = "mlp", ("gate_proj", "up_proj"), "down_proj"

    def mix(self, normed: Tensor, context: AttentionContext) -> Tensor:
        mixed: Tensor = self.module.act_fn(self.project("gate_proj", normed)) * self.project("up_proj", normed)
        return mixed


class FloatDecoder:
    """The language model of a `TorchModel`, as blocks."""

    def __init__(self, model: TorchModel, end_tokens: frozenset[int]) -> None:
        self._model, self._module = model, model.decoder
        self.head = model.head
        self.norm = self._module.norm
        self.end_tokens = end_tokens
        self.layers: list[tuple[Block, Block]] = []
        config = with_attention(self._module.layers[0].self_attn.config, _ATTENTION)
        for index, layer in enumerate(self._module.layers):
            attention = copy.copy(layer.self_attn)
            attention.config = config
            self.layers.append(
                (
                    AttentionBlock(index, layer.input_layernorm, attention),
                    MlpBlock(index, layer.post_attention_layernorm, layer.mlp),
                )
            )

    def look_up(self, tokens: Tensor | list[int]) -> Tensor:
        embeds: Tensor = self._module.embed_tokens(torch.as_tensor(tokens, dtype=torch.long))
        return embeds

    def context(self, backend: AttentionBackend) -> AttentionContext:
        like = torch.empty(1, backend.positions.shape[1], 0)
        return AttentionContext(backend, self._model.position_embeddings(like, backend.positions[:, None]))

    def run(self, hidden: Tensor, backend: AttentionBackend, layer_inputs: Tensor | None = None) -> Tensor:
        """The residual stream after the last layer."""
        context = self.context(backend)
        for index in range(len(self.layers)):
            hidden = self.run_layer(index, hidden, context, layer_inputs)
        return hidden

    def run_layer(self, index: int, hidden: Tensor, context: AttentionContext, layer_inputs: Tensor | None) -> Tensor:
        for block in self.layers[index]:
            hidden = block(hidden, context)
        return hidden + layer_inputs[index] if layer_inputs is not None and index < len(layer_inputs) else hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(self.norm(hidden), self.head.weight, self.head.bias)


def _attention(
    _module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any
) -> tuple[Tensor, None]:
    return options["attend"](query, key, value, options["scaling"]).transpose(1, 2), None


_ATTENTION = "vlmfarm"
AttentionInterface.register(_ATTENTION, _attention)
