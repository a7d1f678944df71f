"""The interface that every model family implements, with the defaults that suit a model of transformers."""

import copy
import itertools
import json
import shutil
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import openvino as ov
import torch
from accelerate import init_empty_weights
from PIL.Image import Image
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import rename_source_key
from transformers.image_utils import SizeDict

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.families import PIXEL_LIMIT, tracing
from vlmfarm_engine.families.failures import explained
from vlmfarm_engine.families.graphs import Graphs, graph_path
from vlmfarm_engine.families.plain_text import break_markers, drop_breaks
from vlmfarm_engine.families.weights import assign_tensors, read_tensors
from vlmfarm_engine.prompt import Prompt
from vlmfarm_engine.sample import Sample

Inputs = dict[str, Any]

# Processors scale the short side up, so a thinner picture takes gigabytes, or they refuse it.
MAX_ASPECT_RATIO = 100


class Family(ABC):
    """Made from the configs and processor in a folder: a checkpoint, a float export or a bundle. Reads no weights."""

    name: ClassVar[str]
    served_by_genai: ClassVar[bool]
    markers: ClassVar[tuple[str, ...]] = ()
    """Strings that mean something to the processor, besides the tokenizer's added tokens."""
    keeps_picture_size: ClassVar[bool] = False
    """Whether a larger picture makes more tokens, up to `max_pixels`, which is then `size.longest_edge`."""
    default_picture_tokens: ClassVar[int | None] = None
    """The most for one picture unless the job says otherwise, where the published limit is not safe to serve."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._processor_lock = threading.Lock()

    # What a family must say.

    @abstractmethod
    def image_features(self, model: Any, inputs: Inputs) -> Tensor:
        """float32 [image tokens, hidden]; with DeepStack [1 + n, image tokens, hidden], the layer inputs last."""

    @abstractmethod
    def graph_image_features(self, graphs: Graphs, inputs: Inputs) -> Tensor:
        """The same as `image_features`, on the OpenVINO graphs."""

    @abstractmethod
    def export_vision(self, model: Any, out_dir: Path) -> None:
        """Write the graphs that `graph_image_features` runs."""

    # Configs and the processor.

    @cached_property
    def config(self) -> Any:
        with explained("Cannot use config.json"):
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    @property
    def text_config(self) -> Any:
        """The language model's transformers config."""
        return self.config.text_config

    @property
    def image_token_id(self) -> int:
        return int(self.config.image_token_id)

    @property
    def context_length(self) -> int:
        """The most tokens of a prompt and its answer together."""
        return int(getattr(self.text_config, "max_position_embeddings", None) or sys.maxsize)

    def load_processor(self) -> Any:
        """A new processor, as published. Code that comes with a checkpoint never runs."""
        return AutoProcessor.from_pretrained(self.folder, trust_remote_code=False)

    def served_processor(self) -> Any:
        """A new processor, within the job's limit on pixels."""
        processor = self.load_processor()
        if (file := self.folder / PIXEL_LIMIT).is_file():
            self.limit_pixels(processor.image_processor, json.loads(file.read_bytes()))
        return processor

    def limit_pixels(self, images: Any, max_pixels: int | None) -> None:
        """Changes the image processor `images`. None asks for the family's default."""
        if not self.keeps_picture_size:
            if max_pixels is not None:
                message = f"max_pixels cannot be set for {self.name}: its processor gives pictures fixed sizes."
                raise VlmfarmError(ErrorCode.INVALID_REQUEST, message)
            return
        least, most = images.size["shortest_edge"], images.size["longest_edge"]
        token_pixels = (images.patch_size * images.merge_size) ** 2
        if max_pixels is None:
            max_pixels = min(most, max(least, (self.default_picture_tokens or most) * token_pixels))
        require_pixels(max_pixels, max(least, token_pixels))
        images.size = SizeDict(shortest_edge=least, longest_edge=max_pixels)

    @property
    def max_pixels(self) -> int | None:
        """None if it cannot be set."""
        return int(self.processor.image_processor.size["longest_edge"]) if self.keeps_picture_size else None

    @property
    def picture_marker(self) -> str:
        """What stands for a picture in a message that is one string."""
        return f"{self.markers[0] if self.markers else self.processor.image_token}\n"

    @cached_property
    def processor(self) -> Any:
        with explained("Cannot load the model's processor and tokenizer"):
            processor = self.served_processor()
            drop_breaks(processor.tokenizer)
        return processor

    @property
    def tokenizer(self) -> Any:
        return self.processor.tokenizer

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        named = self.generation_end_tokens() or token_list(getattr(self.text_config, "eos_token_id", None))
        return frozenset([*named, *token_list(self.tokenizer.eos_token_id)])

    def generation_end_tokens(self) -> list[int]:
        """Those of generation_config.json: the only ones that GenAI and optimum-intel stop at."""
        path = self.folder / "generation_config.json"
        with explained(f"Cannot read {path.name}"):
            return token_list(json.loads(path.read_bytes()).get("eos_token_id")) if path.is_file() else []

    # From a sample to the model's inputs.

    def encode(self, sample: Sample) -> Inputs:
        """The chat prompt and pixels, as the processor makes them and the PyTorch model takes them."""
        pictures = [_not_too_thin(picture.open()) for picture in sample.pictures]
        with self._processor_lock, explained("The model's processor cannot prepare a sample"):
            return self.process(self.chat_prompt(self._content(sample)), pictures)

    def chat_prompt(self, content: list[dict[str, str]]) -> str:
        """`content` is the user's turn: `{"type": "image"}` and `{"type": "text", "text": ...}` parts."""
        chat = [{"role": "user", "content": content}]
        template = self.processor.chat_template  # the tokenizer's own stands in for a missing one
        return str(
            self.tokenizer.apply_chat_template(chat, chat_template=template, add_generation_prompt=True, tokenize=False)
        )

    def process(self, text: str, pictures: list[Image]) -> Inputs:
        start = self.tokenizer.bos_token
        add_start = not (start and text.startswith(start))
        return dict(
            self.processor(text=text, images=pictures or None, return_tensors="pt", add_special_tokens=add_start)
        )

    def _content(self, sample: Sample) -> list[dict[str, str]]:
        markers = [*self.markers, *self.tokenizer.get_added_vocab()]
        content = []
        for is_text, parts in itertools.groupby(sample.content, key=lambda part: isinstance(part, str)):
            if is_text:
                content.append({"type": "text", "text": break_markers("".join(map(str, parts)), markers)})
            else:
                content.extend({"type": "image"} for _ in parts)
        return content

    # The PyTorch model.

    def load_model(self) -> nn.Module:
        """The whole model, strictly loaded, its weights memory-mapped in their stored type."""
        with explained("Cannot build the model that config.json describes"), init_empty_weights(include_buffers=False):
            model = AutoModelForImageTextToText.from_config(
                copy.deepcopy(self.config), dtype=torch.float32, attn_implementation="sdpa", trust_remote_code=False
            )
        renamings, expected = get_model_conversion_mapping(model), model.state_dict()
        tensors = {}
        for name, tensor in read_tensors(self.folder).items():
            if name not in expected:
                name, _ = rename_source_key(name, renamings, [], model.base_model_prefix, expected)
            tensors[name] = tensor
        return assign_tensors(model, tensors, model.all_tied_weights_keys)

    def decoder(self, model: Any) -> Any:
        """The module with `embed_tokens`, `layers` and `norm`."""
        return model.model.language_model

    def head(self, model: Any) -> nn.Linear:
        head: nn.Linear = model.lm_head
        return head

    def position_embeddings(self, decoder: Any, hidden: Tensor, positions: Tensor) -> Any:
        """What a layer's `self_attn` takes under that name, for positions [axes, batch, tokens]."""
        return decoder.rotary_emb(hidden, positions[0] if len(positions) == 1 else positions)

    # From the model's inputs to a prompt.

    def positions(self, inputs: Inputs) -> Tensor:
        """int64 [axes, tokens]."""
        return torch.arange(inputs["input_ids"].shape[1])[None]

    @torch.no_grad()
    def embed(self, model: nn.Module, inputs: Inputs) -> Prompt:
        """Run the vision tower and the embeddings in PyTorch. The model's modules must compute in float32."""
        return self._prompt(inputs, self.decoder(model).embed_tokens, lambda: self.image_features(model, inputs))

    def graph_embedder(self, ov_config: dict[str, str]) -> Callable[[Inputs], Prompt]:
        """The same as `embed`, on the OpenVINO graphs in this folder."""
        graphs = Graphs(self.folder, ov_config)
        return lambda inputs: self._prompt(
            inputs,
            lambda ids: graphs.run("text_embeddings", input=ids, input_ids=ids)[0],
            lambda: self.graph_image_features(graphs, inputs),
        )

    def _prompt(self, inputs: Inputs, look_up: Callable[[Tensor], Tensor], see: Callable[[], Tensor]) -> Prompt:
        ids = inputs["input_ids"]
        is_image = ids[0] == self.image_token_id
        embeds = look_up(ids.masked_fill(is_image, 0))[0].float()
        layer_inputs = None
        if "pixel_values" in inputs:
            features = see()
            if features.shape[-2] != is_image.sum():
                raise VlmfarmError(
                    ErrorCode.INVALID_MODEL,
                    f"The processor does not fit the model: it leaves room for {is_image.sum()} image tokens, "
                    f"and the vision tower gives {features.shape[-2]}.",
                )
            if features.ndim == 3:
                layer_inputs = embeds.new_zeros(len(features) - 1, *embeds.shape)
                features, layer_inputs[:, is_image] = features[0], features[1:]
            embeds[is_image] = features
        return Prompt(embeds, self.positions(inputs), is_image, layer_inputs)

    # The export.

    def export(self, out_dir: Path) -> None:
        """Write the float OpenVINO graphs and config.json. Runs in a process of its own."""
        model = self.load_model()
        self.export_config(model, out_dir)
        self.export_vision(model, out_dir)
        self.export_language(model, out_dir)

    def adopt_export(self, out_dir: Path) -> None:
        """The same as `export`, for a folder that holds graphs already."""
        shutil.copyfile(self.folder / "config.json", out_dir / "config.json")
        for path in self.folder.glob(graph_path(Path(), "*").name):
            with explained(f"Cannot use {path.name}"):
                graph = ov.Core().read_model(path)
                self.mend(graph)
                ov.save_model(graph, out_dir / path.name, compress_to_fp16=False)

    def mend(self, graph: ov.Model) -> None:  # noqa: B027
        """Change a graph of optimum-intel's making that a stock runtime would get wrong."""

    def export_config(self, model: Any, out_dir: Path) -> None:
        self.config.save_pretrained(out_dir)

    def export_language(self, model: Any, out_dir: Path) -> None:
        """Write the text embeddings and the stateful language model."""
        decoder, like = self.decoder(model), self.text_config.model_type
        tracing.export_text_embeddings(decoder.embed_tokens, decoder.config, out_dir, like)
        tracing.export_language(decoder, self.head(model), out_dir, like)

    def export_processor(self, out_dir: Path) -> tuple[Any, str | None]:
        """Write the processor's files. Gives the tokenizer and the chat template for OpenVINO's tokenizer."""
        processor = self.served_processor()
        processor.save_pretrained(out_dir)
        processor.image_processor.save_pretrained(out_dir)  # preprocessor_config.json, which GenAI reads
        return processor.tokenizer, processor.chat_template or processor.tokenizer.chat_template


def token_list(value: int | list[int] | None) -> list[int]:
    return [token for token in (value if isinstance(value, list) else [value]) if token is not None]


def require_pixels(max_pixels: int, least: int) -> None:
    if max_pixels < least:
        message = f"max_pixels is {max_pixels:,}, and this model's processor gives a picture at least {least:,}."
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, message)


def _not_too_thin(picture: Image) -> Image:
    most = min(picture.size) * MAX_ASPECT_RATIO
    if max(picture.size) <= most:
        return picture
    return picture.resize((min(picture.width, most), min(picture.height, most)))
