"""Prompting: from a sample, through the chat template and the processor, to the language model's input."""

import itertools
import json
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, Protocol

import torch
from PIL.Image import Image
from torch import Tensor
from transformers import AutoProcessor
from transformers.image_utils import SizeDict

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.models.chat_template import CHATML, Chat, render, taking_any_content
from vlmfarm_engine.models.families.base.configs import Configs, token_list
from vlmfarm_engine.models.families.base.plain_text import break_markers, drop_breaks
from vlmfarm_engine.models.families.base.spec import PIXEL_LIMIT
from vlmfarm_engine.models.prompt import Prompt
from vlmfarm_engine.samples.sample import Picture, Sample
from vlmfarm_engine.system.errors import wrap_errors

Inputs = dict[str, Any]
"""What a processor gives: `input_ids` [1, tokens] and, with pictures, `pixel_values` and the family's own keys."""

# Processors scale the short side up, so a thinner picture takes gigabytes, or they refuse it.
MAX_ASPECT_RATIO = 100


class Embedder(Protocol):
    """The token table and the vision tower, in PyTorch or in OpenVINO."""

    def embed_tokens(self, ids: Tensor) -> Tensor:
        """From [1, tokens] to [1, tokens, hidden]."""

    def image_features(self, inputs: Inputs) -> Tensor:
        """float32 [image tokens, hidden], or [1 + n, image tokens, hidden] with n of `Prompt.layer_inputs` last."""


class Prompter:
    """Code that comes with a checkpoint never runs."""

    markers: ClassVar[tuple[str, ...]] = ()
    """Strings that mark a picture's place, besides the processor's own image and video tokens."""
    keeps_picture_size: ClassVar[bool] = False
    """Whether a larger picture makes more tokens, up to `max_pixels`, which is then `size.longest_edge`."""
    tokenizes_in_pieces: ClassVar[bool] = False
    """Whether the text between pictures is tokenized piece by piece, each with a start token, by the servers too."""
    default_picture_tokens: ClassVar[int | None] = None
    """The most for one picture unless the job says otherwise, where the published limit is not safe to serve."""

    def __init__(self, configs: Configs) -> None:
        self.configs = configs
        self._processor_lock = threading.Lock()

    # The processor.

    def load_processor(self) -> Any:
        """A new processor, as published."""
        return AutoProcessor.from_pretrained(self.configs.folder, trust_remote_code=False)

    def served_processor(self) -> Any:
        """A new processor, within the job's limit on pixels."""
        processor = self.load_processor()
        if (file := self.configs.folder / PIXEL_LIMIT).is_file():
            self.limit_pixels(processor.image_processor, json.loads(file.read_bytes()))
        return processor

    def limit_pixels(self, images: Any, max_pixels: int | None) -> None:
        """Changes the image processor `images`. None asks for the family's default."""
        if not self.keeps_picture_size:
            if max_pixels is not None:
                message = "max_pixels cannot be set for this model: its processor gives pictures fixed sizes."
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
        """What stands for a picture in a message that is one string: by default the first marker, on its own line."""
        return f"{self.markers[0] if self.markers else self.processor.image_token}\n"

    @cached_property
    def processor(self) -> Any:
        with wrap_errors("Cannot load the model's processor and tokenizer"):
            processor = self.served_processor()
            drop_breaks(processor.tokenizer)
        return processor

    @property
    def tokenizer(self) -> Any:
        return self.processor.tokenizer

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        named = self.configs.generation_end_tokens or token_list(getattr(self.configs.text, "eos_token_id", None))
        return frozenset([*named, *token_list(self.tokenizer.eos_token_id)])

    @property
    def image_token_id(self) -> int:
        return int(self.configs.model.image_token_id)

    @property
    def filler_token_id(self) -> int:
        """Looked up in place of the image token, which the table may not have."""
        return 0

    # From a sample to a prompt.

    @cached_property
    def published_template(self) -> str | None:
        template = getattr(self.processor, "chat_template", None) or self.tokenizer.chat_template
        return template.get("default") if isinstance(template, dict) else template or None

    def default_template(self) -> str | None:
        """The family's usual prompt format, for a model that has no chat template."""
        return CHATML if "<|im_end|>" in self.tokenizer.get_added_vocab() else None

    @cached_property
    def chat_template(self) -> str:
        """It takes a message as a string or as a list of parts, with pictures."""
        if not (template := self.published_template or self.default_template()):
            message = "The model has no chat template. Give the model that it was trained from as --processor."
            raise VlmfarmError(ErrorCode.INVALID_MODEL, message)
        with wrap_errors("Cannot use the model's chat template"):
            template = taking_any_content(self.tokenizer, template, self.picture_marker)
            render(self.tokenizer, template, [{"role": "user", "content": "Hello"}])  # A broken one fails here.
        return template

    def encode(self, sample: Sample) -> Inputs:
        """The chat prompt and pixels, as the processor makes them and the PyTorch model takes them."""
        pictures = [_not_too_thin(picture.open()) for picture in sample.pictures]
        with self._processor_lock, wrap_errors("The model's processor cannot prepare a sample"):
            chat = [{"role": turn.role, "content": self._parts(turn.content)} for turn in sample.turns]
            return self.process(self.chat_prompt(chat), pictures)

    def chat_prompt(self, chat: Chat) -> str:
        """Each message is a list of `{"type": "image"}` and `{"type": "text", "text": ...}` parts."""
        return render(self.tokenizer, self.chat_template, chat)

    def process(self, text: str, pictures: list[Image]) -> Inputs:
        return dict(self.processor(text=text, images=pictures or None, **self._tokenizer_options(text)))

    def tokenize(self, text: str) -> Inputs:
        return {"input_ids": self.tokenizer(text, **self._tokenizer_options(text)).input_ids}

    def _tokenizer_options(self, text: str) -> dict[str, Any]:
        start = self.tokenizer.bos_token
        return {"return_tensors": "pt", "add_special_tokens": not (start and text.startswith(start))}

    def positions(self, inputs: Inputs) -> Tensor:
        """int64 [axes, tokens]."""
        return torch.arange(inputs["input_ids"].shape[1])[None]

    @torch.no_grad()
    def embed(self, sample: Sample, embedder: Embedder) -> Prompt:
        inputs = self.encode(sample)
        ids = inputs["input_ids"]
        is_image = ids[0] == self.image_token_id
        embeds = embedder.embed_tokens(ids.masked_fill(is_image, self.filler_token_id))[0].float()
        layer_inputs = None
        if "pixel_values" in inputs:
            features = embedder.image_features(inputs)
            if features.shape[-2] != is_image.sum():
                raise VlmfarmError(
                    ErrorCode.INVALID_MODEL,
                    f"The processor does not fit the model: it leaves room for {is_image.sum()} image tokens, "
                    f"and the vision tower gives {features.shape[-2]}.",
                )
            if features.ndim == 3:
                layer_inputs = embeds.new_zeros(len(features) - 1, *embeds.shape)
                features, layer_inputs[:, is_image] = features[0], features[1:]
            embeds[is_image, : features.shape[-1]] = features
        return Prompt(embeds, self.positions(inputs), is_image, layer_inputs)

    @cached_property
    def picture_tokens(self) -> list[str]:
        """In a user's text these would break a picture's place, so they stay plain. All other tokens are as served."""
        names = ("image_token", "video_token", "image_start_token", "image_end_token")
        return [*self.markers, *(str(token) for name in names if (token := getattr(self.processor, name, None)))]

    def _parts(self, turn: Sequence[str | Picture]) -> list[dict[str, str]]:
        content = []
        for is_text, parts in itertools.groupby(turn, key=lambda part: isinstance(part, str)):
            if is_text:
                content.append({"type": "text", "text": break_markers("".join(map(str, parts)), self.picture_tokens)})
            else:
                content.extend({"type": "image"} for _ in parts)
        return content


def require_pixels(max_pixels: int, least: int) -> None:
    if max_pixels < least:
        message = f"max_pixels is {max_pixels:,}, and this model's processor gives a picture at least {least:,}."
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, message)


def _not_too_thin(picture: Image) -> Image:
    most = min(picture.size) * MAX_ASPECT_RATIO
    if max(picture.size) <= most:
        return picture
    return picture.resize((min(picture.width, most), min(picture.height, most)))
