"""For tests that compare a family with a model put together in another way."""

import json
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from tests.support.checkpoints import checkpoint
from vlmfarm_engine.models.families.base.family import open_family
from vlmfarm_engine.models.families.hunyuan_vl.vision import interpolate_as_tencent
from vlmfarm_engine.models.float_model.float32 import compute_in_float32


@dataclass(frozen=True)
class Blotches:
    """A seeded picture, smooth as photos are."""

    width: int
    height: int

    @property
    def digest(self):
        return f"blotches-{self.width}-{self.height}"

    def open(self):
        colours = np.random.default_rng([self.width, self.height]).integers(0, 256, (6, 6, 3), dtype=np.uint8)
        return Image.fromarray(colours).resize((self.width, self.height))


def embed(folder, sample):
    """The prompt that the family's PyTorch model makes."""
    family = open_family(folder)
    return family.prompter.embed(sample, float32_model(family))


def float32_model(family):
    model = family.load_torch_model()
    compute_in_float32(model.module)
    return model


def stock_model(name):
    """A stand-in as transformers loads it. HunYuan-VL's first release is meant for Tencent's own interpolation."""
    model = AutoModelForImageTextToText.from_pretrained(checkpoint(name), dtype=torch.float32)
    if name == "hunyuan_vl":
        interpolate_as_tencent(model.model.vision_tower.embeddings)
    return model


def stored(folder, prefix=""):
    """The checkpoint's tensors under a prefix, without it, in float32."""
    tensors = load_file(folder / "model.safetensors")
    return {name.removeprefix(prefix): value.float() for name, value in tensors.items() if name.startswith(prefix)}


def hollow(shapes):
    """Tensors of these shapes that take no memory."""
    return {name: torch.zeros(1).expand(shape) for name, shape in shapes.items()}


def filled(module, tensors):
    module.load_state_dict(tensors)
    return module.eval().requires_grad_(False)


def rewrite_tensors(folder, drop=lambda name: False, add=()):
    tensors = {name: value for name, value in stored(folder).items() if not drop(name)}
    save_file(tensors | {name: torch.zeros(4) for name in add}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


def rewrite_config(folder, **changes):
    """None removes a key."""
    config = json.loads((folder / "config.json").read_bytes()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
