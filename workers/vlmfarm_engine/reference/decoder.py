"""The language model as a chain of residual blocks, each of which can be run in steps and on other weights."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from vlmfarm_engine.families.base import Family
from vlmfarm_engine.products import linear

BATCH_TOKENS = 1024
"""Enough for the products to run at full speed, and few enough for the activations to stay small."""


class Attender(Protocol):
    @property
    def positions(self) -> Tensor: ...

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor: ...


@dataclass(frozen=True)
class Context:
    """What attention needs besides the tokens themselves."""

    attender: Attender
    rotation: Any


@dataclass(frozen=True)
class Block:
    """`hidden + output(mix(norm(hidden)))`, where `mix` holds the projections that read the normed stream."""

    index: int
    norm: Callable[[Tensor], Tensor]
    module: Any
    replaced: Mapping[str, Tensor] = field(default_factory=dict)
    observe: Callable[[str, Tensor], None] = lambda name, output: None
    """Sees each projection's output."""

    path: ClassVar[str]
    readers: ClassVar[tuple[str, ...]]
    writer: ClassVar[str]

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

    def carriers(self) -> Tensor:
        """For each input of the writer, the row of the last reader that it is proportional to."""
        return torch.arange(self.weight(self.writer).shape[1])

    def mix(self, normed: Tensor, context: Context) -> Tensor:
        raise NotImplementedError

    def __call__(self, hidden: Tensor, context: Context) -> Tensor:
        return hidden + self.project(self.writer, self.mix(self.norm(hidden), context))


class AttentionBlock(Block):
    path, readers, writer = "self_attn", ("q_proj", "k_proj", "v_proj"), "o_proj"

    def carriers(self) -> Tensor:
        values = torch.arange(len(self.weight("v_proj"))).view(-1, 1, self.module.head_dim)
        return values.expand(-1, self.weight("o_proj").shape[1] // values.numel(), -1).flatten()

    def mix(self, normed: Tensor, context: Context) -> Tensor:
        # The family's own module rotates and norms the heads. A shallow copy of it takes our projections.
        attention = copy.copy(self.module)
        steps = {name: lambda inputs, name=name: self.project(name, inputs) for name in self.readers}
        vars(attention).update(steps, o_proj=lambda inputs: inputs)
        mixed: Tensor = attention.forward(
            hidden_states=normed[None],
            position_embeddings=context.rotation,
            attention_mask=None,
            attend=lambda *heads: context.attender.attend(self.index, *heads),
        )[0][0]
        return mixed


class MlpBlock(Block):
    path, readers, writer = "mlp", ("gate_proj", "up_proj"), "down_proj"

    def mix(self, normed: Tensor, context: Context) -> Tensor:
        mixed: Tensor = self.module.act_fn(self.project("gate_proj", normed)) * self.project("up_proj", normed)
        return mixed


class Decoder:
    def __init__(self, family: Family, model: nn.Module) -> None:
        self._family = family
        self._module = family.decoder(model)
        self.head = family.head(model)
        self.norm = self._module.norm
        self.end_tokens = family.end_tokens
        self.layers: list[tuple[Block, Block]] = []
        config = copy.deepcopy(self._module.layers[0].self_attn.config)
        config._attn_implementation = _ATTENTION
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

    def context(self, attender: Attender) -> Context:
        like = torch.empty(1, attender.positions.shape[1], 0)
        return Context(attender, self._family.position_embeddings(self._module, like, attender.positions[:, None]))

    def run(self, hidden: Tensor, attender: Attender, layer_inputs: Tensor | None = None) -> Tensor:
        """The residual stream after the last layer."""
        context = self.context(attender)
        for index in range(len(self.layers)):
            hidden = self.run_layer(index, hidden, context, layer_inputs)
        return hidden

    def run_layer(self, index: int, hidden: Tensor, context: Context, layer_inputs: Tensor | None) -> Tensor:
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
