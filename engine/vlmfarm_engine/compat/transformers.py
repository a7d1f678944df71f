"""Private and undocumented parts of transformers."""

import copy
import json
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import rename_source_key
from transformers.models.llava_next.modeling_llava_next import LlavaNextModel


def with_attention(config: Any, implementation: str) -> Any:
    """A copy of `config` whose modules use this attention function.

    Reason: the public argument exists only where a whole model is built, and we also build single modules.
    """
    config = copy.deepcopy(config)
    config._attn_implementation = implementation
    return config


def use_attention(modules: Iterable[nn.Module], implementation: str) -> None:
    """Reason: the public method takes only implementations that make a mask, and we need none."""
    for module in modules:
        if config := getattr(module, "config", None):
            config._attn_implementation = implementation


def with_forwards(module: nn.Module, forwards: Mapping[str, Callable[..., Any]]) -> Any:
    """A shallow copy of a module, in which the modules at these paths run these functions. Each is given its module.

    Reason: the solver swaps weights and skips parts, but only a model's own code knows how the parts fit together.
    """
    module, inner = copy.copy(module), defaultdict[str, dict[str, Callable[..., Any]]](dict)
    for path, forward in forwards.items():
        child, _, rest = path.partition(".")
        inner[child][rest] = forward
    if own := inner.pop("", None):
        # Weakly, or the copy and the weights that it was given would wait for the garbage collector.
        vars(module)["forward"] = partial(own[""], weakref.proxy(module))
    children = {name: with_forwards(module.get_submodule(name), own) for name, own in inner.items()}
    vars(module)["_modules"] = module._modules | children
    return module


def without_ignored(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Drops what published checkpoints have and transformers skips, such as heads that predict several tokens.

    Reason: only `from_pretrained` reads these lists.
    """
    lists = (getattr(module, "_keys_to_ignore_on_load_unexpected", None) or () for module in model.modules())
    ignored, expected = {pattern for own in lists for pattern in own}, model.state_dict()
    return {
        name: tensor
        for name, tensor in tensors.items()
        if name in expected or not any(re.search(pattern, name) for pattern in ignored)
    }


def with_current_names(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Renames the tensors of a checkpoint that an older transformers saved.

    Reason: only `from_pretrained` does this in public, and it would not leave the weights memory-mapped.
    """
    renamings, expected = get_model_conversion_mapping(model), model.state_dict()

    def current(name: str) -> str:
        return (
            name if name in expected else rename_source_key(name, renamings, [], model.base_model_prefix, expected)[0]
        )

    return {current(name): tensor for name, tensor in tensors.items()}


def pack_grid_views(config: Any, views: Sequence[Tensor], image_sizes: Tensor, newline: Tensor) -> list[Tensor]:
    """Each picture's tokens, from the features of its overview and its grid of views.

    Reason: this is a method of the model, though it reads only the config, and a bundle has no PyTorch model.
    """
    owner, strategy = SimpleNamespace(config=config), config.vision_feature_select_strategy
    return list(LlavaNextModel.pack_image_features(owner, views, image_sizes, strategy, newline)[0])


def forget_remote_class(tokenizer: Any) -> None:
    """Reason: `save_pretrained` would write back the name of the checkpoint's own class, which a bundle lacks."""
    tokenizer.init_kwargs.pop("auto_map", None)


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Reason: transformers drops `legacy`, and Mistral's tokenizer then puts no space after a special token."""
    tokenizer.save_pretrained(folder)
    if getattr(tokenizer, "legacy", False):
        file = folder / "tokenizer_config.json"
        file.write_text(json.dumps(json.loads(file.read_bytes()) | {"legacy": True}, indent=2) + "\n", encoding="utf-8")
