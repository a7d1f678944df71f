"""The language model as a chain of layers, each of which can be run alone."""

import inspect
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from vlmfarm_engine.compat.transformers import use_attention, with_forwards
from vlmfarm_engine.models.families.base.torch_model import TorchModel
from vlmfarm_engine.models.float_model.layer import ADDED, ATTENTION, DecoderLayer, LayerCall, TokenMixer
from vlmfarm_engine.models.float_model.structure import PROBE_TOKENS, LayerStructure, ProbeMixer, find_structure
from vlmfarm_engine.models.matmul import bf16_matmuls, linear

BATCH_TOKENS = 1024
"""Enough for the matmuls to run at full speed, and few enough for the activations to stay small."""


class FloatDecoder:
    """The language model of a `TorchModel`, whose attention it takes over."""

    def __init__(self, model: TorchModel, end_tokens: frozenset[int]) -> None:
        self._model, self.config = model, model.decoder.config
        self.head, self.norm, self.end_tokens = model.head, model.decoder.norm, end_tokens
        use_attention([model.decoder, *model.decoder.layers.modules()], ATTENTION)
        self.layers = [
            DecoderLayer.of(index, layer, model.sees_whole_pictures(index))
            for index, layer in enumerate(model.decoder.layers)
        ]
        self.is_recurrent = any(layer.recurrent for layer in self.layers)

    @cached_property
    def structure(self) -> list[LayerStructure]:
        mixer, shape = ProbeMixer(), (PROBE_TOKENS, self.look_up([0]).shape[1])
        with bf16_matmuls(False):
            hidden, calls = self.start(torch.randn(shape, generator=torch.Generator().manual_seed(0)), mixer)
            return [find_structure(layer, hidden, call, mixer) for layer, call in zip(self.layers, calls, strict=True)]

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """Of every projection in the layers."""
        return {name: layer.shape(name) for layer in self.layers for name in layer.weights}

    def look_up(self, tokens: Tensor | list[int]) -> Tensor:
        return self._model.embed_tokens(torch.as_tensor(tokens, dtype=torch.long))

    def start(self, embeds: Tensor, mixer: TokenMixer, added: Tensor | None = None) -> tuple[Tensor, list[LayerCall]]:
        """The first layer's input and each layer's other arguments, from the model's own code run with idle layers.

        `added` is [n, tokens, hidden], for the outputs of the first n layers.
        """
        calls: list[LayerCall] = []

        def record(layer: nn.Module, hidden: Tensor, *more: Any, **named: Any) -> Tensor:
            if more:
                named |= zip(list(inspect.signature(layer.__class__.forward).parameters)[2:], more, strict=False)
            inputs = {name: own for name, own in named.items() if torch.is_tensor(own) and own.is_floating_point()}
            calls.append(LayerCall(mixer, {name: own for name, own in named.items() if name not in inputs}, inputs))
            return hidden

        idle = {f"layers.{layer.index}": record for layer in self.layers} | {"norm": lambda _, hidden: hidden}
        arguments = self._model.decoder_arguments(embeds[None], mixer.positions[:, None])
        hidden = with_forwards(self._model.decoder, idle)(**arguments, use_cache=False).last_hidden_state[0]
        for call, own in zip(calls, () if added is None else added, strict=False):
            call.inputs[ADDED] = own
        return hidden, calls

    def run(
        self,
        embeds: Tensor,
        mixer: TokenMixer,
        added: Tensor | None = None,
        layers: Iterable[DecoderLayer] | None = None,
    ) -> Tensor:
        """The residual stream after the last layer. `layers` stand in for the model's own."""
        hidden, calls = self.start(embeds, mixer, added)
        for layer, call in zip(layers or self.layers, calls, strict=True):
            hidden = layer.run(hidden, call)
        return hidden

    def logits(self, hidden: Tensor, observe: Callable[[Tensor], None] = lambda head_output: None) -> Tensor:
        observe(head_output := linear(self.norm(hidden), self.head.weight, self.head.bias))
        return self._model.final_logits(head_output)
