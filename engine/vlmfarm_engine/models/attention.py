"""Attention in float32. PyTorch's kernel calls MKL, so on CPUs where that is slow, long sequences go to oneDNN."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from vlmfarm_engine.compat.torch import onednn_linear
from vlmfarm_engine.system.hardware import is_intel

_MANY, _LONG, _BLOCK_SCORES = 64, 384, 2**20


class Visibility(NamedTuple):
    """Where a decoder layer's attention differs from plain causal attention."""

    window: int | None = None
    """A token sees this many tokens, itself included."""
    whole_pictures: bool = False
    """A picture's tokens also see its later ones."""


def decoder_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, sees: Visibility, is_image: Tensor | None = None
) -> Tensor:
    """The queries are those of the last tokens. `is_image` marks those that belong to pictures."""
    queries = query.shape[2]
    if sees.window:
        key, value = (part[:, :, -(queries + sees.window - 1) :] for part in (key, value))
    keys = key.shape[2]
    pictures = is_image if sees.whole_pictures and is_image is not None and is_image.any() else None
    if pictures is None and keys <= (sees.window or keys):
        return attention(query, key, value, scale, is_causal=True)
    mask = torch.ones(queries, keys, dtype=torch.bool).tril_(keys - queries)
    if pictures is not None:
        picture = (~pictures).cumsum(0)
        mask[:, -queries:] |= (picture[:, None] == picture) & pictures[:, None] & pictures
    if sees.window:
        mask.triu_(keys - queries - sees.window + 1)
    return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float, is_causal: bool) -> Tensor:
    """Takes and gives [1, heads, tokens, head size]. Under `is_causal`, the queries are those of the last tokens."""
    queries, keys = query.shape[2], key.shape[2]
    if queries == 1:  # Heads that share keys go in as further queries, so that the keys are read once.
        shared = query.reshape(1, key.shape[1], -1, query.shape[3])
        return scaled_dot_product_attention(shared, key, value, scale=scale).reshape(*query.shape[:3], -1)
    if queries >= _MANY and keys >= _LONG and not (is_intel() or query.requires_grad):
        grouped = (query[0] * scale).unflatten(0, (key.shape[1], -1))
        return torch.cat([_in_blocks(*head, is_causal) for head in zip(grouped, key[0], value[0], strict=True)])[None]
    mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries) if is_causal and queries < keys else None
    return scaled_dot_product_attention(
        query, key, value, mask, is_causal=is_causal and mask is None, scale=scale, enable_gqa=True
    )


class FastAttention(TorchFunctionMode):
    """Gives a model's own calls of unmasked attention to `attention`. Holds for this thread only."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        is_plain = len(args) == 3 and options.get("attn_mask") is None and not options.get("is_causal")
        if function is not scaled_dot_product_attention or not is_plain or args[0].ndim != 4:
            return function(*args, **options)
        scale = options.get("scale") or args[0].shape[-1] ** -0.5
        items = zip(*(part.split(1) for part in args), strict=True)
        return torch.cat([attention(query, key, value, scale, False) for query, key, value in items])


def _in_blocks(queries: Tensor, keys: Tensor, values: Tensor, is_causal: bool) -> Tensor:
    """`queries` [heads, tokens, head size] share the keys. A causal block skips the keys that come after it."""
    heads, tokens, _ = queries.shape
    size = max(16, _BLOCK_SCORES // (heads * len(keys)))
    size = min(size, 256) if is_causal else size
    keys, values, contexts = keys.contiguous(), values.contiguous(), []
    for start in range(0, tokens, size):
        block = queries[:, start : start + size]
        count = block.shape[1]
        seen = len(keys) - tokens + start + count if is_causal else len(keys)
        scores = onednn_linear(block.flatten(0, 1), keys[:seen])
        if is_causal:
            scores.view(heads, count, seen)[:, :, -count:] += torch.full((count, count), -torch.inf).triu_(1)
        contexts.append(onednn_linear(scores.softmax(-1), values[:seen].T).view(heads, count, -1))
    return torch.cat(contexts, dim=1)
