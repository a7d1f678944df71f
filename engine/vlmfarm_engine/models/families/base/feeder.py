"""Running graphs: what a family's OpenVINO graphs take as their inputs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray
from torch import Tensor

from vlmfarm_engine.models.families.base.configs import Configs
from vlmfarm_engine.models.families.base.prompter import Inputs
from vlmfarm_engine.models.graphs.compiled import CompiledGraphs
from vlmfarm_engine.models.prompt import Prompt

Feed = dict[str, NDArray[Any]]


class GraphFeeder(ABC):
    def __init__(self, configs: Configs) -> None:
        self.configs = configs

    def embed_tokens(self, graphs: CompiledGraphs, ids: Tensor) -> Tensor:
        return graphs.run("text_embeddings", input=ids, input_ids=ids)[0]

    @abstractmethod
    def image_features(self, graphs: CompiledGraphs, inputs: Inputs) -> Tensor:
        """The same as the family's `TorchModel.image_features`, from the vision graphs."""

    def language_inputs(self, graph: ov.Model, prompt: Prompt, past: int = 0) -> Feed:
        """The inputs for one sequence, of which the graph has already seen `past` tokens.

        A paged graph has no batch axis and takes several sequences end to end. The caller adds its cache inputs.
        """
        ports = {name: port for port in graph.inputs for name in port.get_names()}
        paged = "past_lens" in ports
        token_shape = (len(prompt),) if paged else (1, len(prompt))
        feed: Feed = {
            "inputs_embeds": prompt.embeds.numpy().reshape(*token_shape, -1),
            "attention_mask": np.ones((1, past + len(prompt)), np.int64),
            "beam_idx": np.zeros(1, np.int32),
            "token_type_ids": prompt.is_image.long().numpy().reshape((-1, 1) if paged else (1, -1)),
            **self.extra_language_inputs(graph, prompt, paged),
        }
        if "position_ids" in ports:
            feed["position_ids"] = _positions(ports["position_ids"].get_partial_shape(), prompt, token_shape)
        return {name: np.ascontiguousarray(value) for name, value in feed.items() if name in ports}

    def extra_language_inputs(self, graph: ov.Model, prompt: Prompt, paged: bool) -> Feed:
        """Those that only this family's language graph has."""
        return {}


@dataclass(frozen=True)
class GraphEmbedder:
    """The `Embedder` of a folder's compiled graphs."""

    feeder: GraphFeeder
    graphs: CompiledGraphs

    def embed_tokens(self, ids: Tensor) -> Tensor:
        return self.feeder.embed_tokens(self.graphs, ids)

    def image_features(self, inputs: Inputs) -> Tensor:
        return self.feeder.image_features(self.graphs, inputs)


def _positions(shape: ov.PartialShape, prompt: Prompt, token_shape: tuple[int, ...]) -> NDArray[Any]:
    positions = prompt.positions.numpy()
    if len(shape) == len(token_shape):
        # For a prompt of several axes this fails, as it should: the graph has lost them.
        return positions.reshape(token_shape)
    axes = shape[0].get_length() if shape[0].is_static else len(positions)
    return np.broadcast_to(positions, (axes, len(prompt))).reshape(axes, *token_shape)
