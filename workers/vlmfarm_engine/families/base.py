"""The interface that every model family implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from vlmfarm_engine.prompt import Prompt
from vlmfarm_engine.sample import Sample

Inputs = dict[str, Any]


class Family(ABC):
    """Made from the configs and processor in a folder: a checkpoint, a float export or a bundle. Reads no weights."""

    name: ClassVar[str]
    served_by_genai: ClassVar[bool]

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    @abstractmethod
    def text_config(self) -> Any:
        """The language model's transformers config."""

    @property
    @abstractmethod
    def tokenizer(self) -> Any: ...

    @property
    @abstractmethod
    def end_tokens(self) -> frozenset[int]: ...

    @abstractmethod
    def encode(self, sample: Sample, image_tokens: int | None = None) -> Inputs:
        """The chat prompt and pixels, as the PyTorch model takes them.

        With a budget, pictures get fewer tiles or pixels so that the sample has about that many image tokens at most;
        each still gets the least that the family allows. Without one, the processor works as published.
        """

    @abstractmethod
    def load_model(self) -> nn.Module:
        """The whole model, strictly loaded, its weights memory-mapped in their stored type."""

    @abstractmethod
    def decoder(self, model: nn.Module) -> Any:
        """The module with `embed_tokens`, `layers` and `norm`."""

    @abstractmethod
    def head(self, model: nn.Module) -> nn.Linear: ...

    @abstractmethod
    def position_embeddings(self, decoder: Any, hidden: Tensor, positions: Tensor) -> Any:
        """What a layer's `self_attn` takes under that name, for positions [axes, batch, tokens]."""

    @abstractmethod
    def embed(self, model: nn.Module, inputs: Inputs) -> Prompt:
        """Run the vision tower and the embeddings in PyTorch."""

    @abstractmethod
    def export(self, out_dir: Path) -> None:
        """Write the float OpenVINO graphs, the configs and the processor. Runs in a process of its own."""

    @abstractmethod
    def graph_embedder(self, ov_config: dict[str, str]) -> Callable[[Inputs], Prompt]:
        """The same as `embed`, on the OpenVINO graphs in this folder."""
